//! Loads a checkpoint's tensors into a pool.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::{Path, PathBuf};

use storage_core::{DType, Device, Pool, Sharing, StorageMut, Tensor};

use crate::job::{Job, Settings, settings_methods};
use crate::prefetch::Prefetch;
use crate::reading::Reading;
use crate::reopening::until_steady;
use crate::shards::{Shard, Shards};
use crate::wanted::Wanted;
use crate::{DATA_ALIGNMENT, Entry, Error, Result, Slice, Transfer, convert};

/// A loaded checkpoint. It does not depend on the file any more.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The path that the checkpoint was loaded from.
    pub path: PathBuf,
    /// The tensors by name, each contiguous and in a storage of its own.
    pub tensors: BTreeMap<String, Tensor>,
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// How the bytes came from the files: one sum for each path taken, with its first reason.
    pub transfers: Vec<Transfer>,
}

impl Checkpoint {
    /// The size of all the tensors in bytes.
    pub fn nbytes(&self) -> usize {
        self.tensors.values().map(Tensor::nbytes).sum()
    }
}

/// Loads a safetensors file, a sharded index or a model folder into frozen host memory.
/// [`Loader`] has the options.
pub fn load(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Loader::new().load(path)
}

/// Options for loading.
///
/// ```no_run
/// use std::ops::ControlFlow;
/// use storage_checkpoint::Loader;
///
/// let loader = Loader::new().device("cuda:0".parse()?).progress(|progress| {
///     eprint!("\r{} of {} bytes", progress.done, progress.total);
///     ControlFlow::Continue(())
/// });
/// let model = loader.load("gpt2")?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader {
    device: Device,
    pool: Option<Pool>,
    sharing: Sharing,
    is_sealed: bool,
    is_lenient: bool,
    names: Option<BTreeSet<String>>,
    dtype: Option<DType>,
    slices: BTreeMap<String, Vec<Slice>>,
    settings: Settings,
}

impl Loader {
    /// Returns the default options, which load into frozen host memory in a new pool.
    pub fn new() -> Self {
        Self {
            device: Device::CPU,
            pool: None,
            sharing: Sharing::Frozen,
            is_sealed: false,
            is_lenient: false,
            names: None,
            dtype: None,
            slices: BTreeMap::new(),
            settings: Settings::default(),
        }
    }

    /// Loads into a new pool on `device`, which is freed with the last tensor. This replaces
    /// [`Loader::pool`].
    pub fn device(mut self, device: Device) -> Self {
        (self.device, self.pool) = (device, None);
        self
    }

    /// Loads into `pool`, on its device and under its budget. Replaces [`Loader::device`].
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Whether the tensors are frozen, which is the default, or shared writable.
    pub fn sharing(mut self, sharing: Sharing) -> Self {
        self.sharing = sharing;
        self
    }

    /// Has the kernel refuse every other process's writes to host memory once it is loaded, so that
    /// no borrower can change it for another. The tensors must be frozen, and a [`Loader::pool`]
    /// sealable. Other devices have no such protection, and ignore this.
    pub fn sealed(mut self, sealed: bool) -> Self {
        self.is_sealed = sealed;
        self
    }

    /// Loads only these tensors, each of which must exist. An index's other shards are not opened.
    pub fn names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.names = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Converts floating-point tensors to `dtype` as they are read, and rounds as PyTorch does.
    /// Other tensors keep their dtype, and so do those of `F4`, `F6*` and `F8E8M0`, which are the
    /// parts of block-scaled formats. The load fails if `dtype` is itself any of those.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.dtype = Some(dtype);
        self
    }

    /// Loads only a part of each of these tensors, given by a subscript for each of its first
    /// dimensions. Each must exist, unless [`Loader::names`] leaves it out. Other tensors load
    /// whole. A further call adds to the earlier ones.
    ///
    /// ```
    /// use storage_checkpoint::{Loader, Slice};
    ///
    /// let rank = Loader::new()
    ///     .slices([("up.weight", [768..1536])])
    ///     .slices([("down.weight", [Slice::ALL, (768..1536).into()])]);
    /// ```
    pub fn slices(
        mut self,
        slices: impl IntoIterator<
            Item = (impl Into<String>, impl IntoIterator<Item = impl Into<Slice>>),
        >,
    ) -> Self {
        for (name, subscripts) in slices {
            self.slices.insert(name.into(), subscripts.into_iter().map(Into::into).collect());
        }
        self
    }

    /// Ignores bytes after a file's last tensor, and an index's entry for a tensor that is not in
    /// that shard. Both are errors by default, since either can be a sign of damage.
    pub fn lenient(mut self, lenient: bool) -> Self {
        self.is_lenient = lenient;
        self
    }

    settings_methods!();

    /// Loads the safetensors file, sharded index or model folder at `path`. Every header is checked
    /// before any memory is taken, and after an error none is kept. If a save replaces the shards
    /// meanwhile, the result is the old checkpoint or the new.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let path = path.as_ref();
        let open = || Shards::open(path, self.names.as_ref(), self.is_lenient);
        until_steady(path, || self.load_from(path, open))
    }

    /// Loads tensors that the caller has found in files of any format, each made by [`Entry::at`].
    /// They may overlap and come in any order. `path` only names the whole in messages.
    #[doc(hidden)]
    pub fn load_entries(&self, path: impl AsRef<Path>, entries: Vec<Entry>) -> Result<Checkpoint> {
        let path = path.as_ref();
        self.load_from(path, || Shards::of(path, entries, self.names.as_ref()))
    }

    fn load_from(&self, path: &Path, open: impl FnOnce() -> Result<Shards>) -> Result<Checkpoint> {
        let failed = |cause| Error::Storage { path: path.into(), cause };
        if self.is_sealed && self.sharing != Sharing::Frozen {
            let cause = storage_core::Error::invalid("sharing", "sealed tensors are frozen");
            return Err(failed(cause));
        }
        self.dtype.map_or(Ok(()), convert::check_target).map_err(failed)?;
        let Shards { mut shards, metadata } = open()?;
        let wanted = self.wanted(path, &mut shards)?;
        let lens: Vec<_> = wanted.iter().flatten().map(|tensor| tensor.nbytes).collect();
        let total = lens.iter().copied().fold(0, usize::saturating_add);
        let new_pool = || self.new_pool(self.device, total, lens.len()).map_err(failed);
        let pool = self.pool.clone().map_or_else(new_pool, Ok)?;
        let job = Job::start(&self.settings, path, total)?;
        let allocate = || pool.allocate_many(&lens).map_err(failed);
        let storages = self.read(&job, pool.device(), &mut shards, &wanted, allocate)?;
        let tensors = wanted.into_iter().flatten().zip(storages).map(|(wanted, storage)| {
            let tensor = Tensor::new(storage.share(self.sharing), wanted.dtype, &wanted.shape);
            Ok((wanted.name, tensor.map_err(failed)?))
        });
        let tensors = tensors.collect::<Result<_>>()?;
        // Some kernels can seal only what is frozen already.
        if self.is_sealed && pool.device().is_host() {
            pool.seal().map_err(failed)?;
        }
        Ok(Checkpoint { path: path.into(), tensors, metadata, transfers: job.into_transfers() })
    }

    /// Turns each shard's entries into the tensors to give.
    fn wanted(&self, path: &Path, shards: &mut [Shard]) -> Result<Vec<Vec<Wanted>>> {
        let is_loaded = |name: &&String| self.names.as_ref().is_none_or(|it| it.contains(*name));
        let mut unused: BTreeSet<_> = self.slices.keys().filter(is_loaded).collect();
        let mut want = |entry: Entry| {
            unused.remove(&entry.name);
            let slices = self.slices.get(&entry.name).map(Vec::as_slice);
            Wanted::new(entry, slices, self.dtype)
        };
        let entries = shards.iter_mut().map(|shard| mem::take(&mut shard.entries));
        let wanted = entries.map(|it| it.into_iter().map(&mut want).collect());
        let wanted = wanted.collect::<Result<_>>()?;
        match unused.first() {
            Some(absent) => Err(Error::no_tensor(path, absent)),
            None => Ok(wanted),
        }
    }

    fn read(
        &self,
        job: &Job<'_>,
        device: Device,
        shards: &mut [Shard],
        wanted: &[Vec<Wanted>],
        allocate: impl Fn() -> Result<Vec<StorageMut>> + Copy,
    ) -> Result<Vec<StorageMut>> {
        let is_streamed =
            self.settings.threads.is_none() && self.settings.engine_for(device).is_none();
        let (mut storages, mut filled) = (Vec::new(), 0);
        for (position, (shard, tensors)) in shards.iter_mut().zip(wanted).enumerate() {
            let source = &shard.take_source()?;
            let prefetch = is_streamed.then(|| Prefetch::new(&source.file)).flatten();
            if position == 0 {
                // Clearing fresh memory takes about as long as a fast disk's read, so the two
                // overlap.
                storages =
                    prefetch.as_ref().map_or_else(allocate, |it| it.during(tensors, allocate))?;
            }
            let reading = Reading { job, source, prefetch: prefetch.as_ref(), device };
            reading.fill(tensors, &mut storages[filled..][..tensors.len()])?;
            source.check_stamp(source.stamp)?;
            filled += tensors.len();
        }
        Ok(storages)
    }

    fn new_pool(&self, device: Device, total: usize, count: usize) -> storage_core::Result<Pool> {
        // The default budget leaves a quarter of a device free, which a large model cannot afford.
        // The host keeps its default, because running out there brings the OOM killer, not an
        // error.
        let mut pool = Pool::builder(device).name("checkpoint");
        if !device.is_host() {
            pool = pool.budget(device.info()?.memory);
        } else if self.is_sealed {
            pool = pool.sealable();
        }
        // Engines are fastest with aligned buffers, which are worth 1% of padding.
        if self.settings.engine_for(device).is_some() && count * DATA_ALIGNMENT <= total / 100 {
            pool = pool.alignment(DATA_ALIGNMENT);
        }
        pool.build()
    }
}

impl Default for Loader {
    fn default() -> Self {
        Self::new()
    }
}
