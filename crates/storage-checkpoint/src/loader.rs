//! From a path to tensors.

use std::collections::BTreeMap;
use std::num::NonZero;
use std::path::Path;

use storage_core::{Device, Pool, Sharing, Tensor};

use crate::contents::Source;
use crate::{Contents, Entry, Result, transfer};

/// A loaded checkpoint. It does not depend on the file any more.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Checkpoint {
    /// The tensors by name, each contiguous and in a storage of its own.
    pub tensors: BTreeMap<String, Tensor>,
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

impl Checkpoint {
    /// The size of all the tensors in bytes.
    pub fn nbytes(&self) -> usize {
        self.tensors.values().map(Tensor::nbytes).sum()
    }
}

/// Loads a safetensors file into frozen host memory. [`Loader`] has the options.
pub fn load(path: impl AsRef<Path>) -> Result<Checkpoint> {
    Loader::new().load(path)
}

/// Options for loading.
#[derive(Clone, Debug)]
#[must_use]
pub struct Loader {
    target: Target,
    sharing: Sharing,
    threads: Option<NonZero<usize>>,
}

#[derive(Clone, Debug)]
enum Target {
    Device(Device),
    Pool(Pool),
}

impl Loader {
    /// The defaults: frozen host memory, in a pool of its own.
    pub fn new() -> Self {
        Self { target: Target::Device(Device::CPU), sharing: Sharing::Frozen, threads: None }
    }

    /// Loads into a new pool on `device`, which goes with the last tensor. Replaces
    /// [`Loader::pool`].
    pub fn device(mut self, device: Device) -> Self {
        self.target = Target::Device(device);
        self
    }

    /// Loads into `pool`, on its device and under its budget. Replaces [`Loader::device`].
    pub fn pool(mut self, pool: Pool) -> Self {
        self.target = Target::Pool(pool);
        self
    }

    /// Whether the tensors are frozen, which is the default, or shared writable.
    pub fn sharing(mut self, sharing: Sharing) -> Self {
        self.sharing = sharing;
        self
    }

    /// The most threads that read at once. Zero, the default, means one for each core, up to 8.
    /// For a device other than the host, each thread stages at most 4 MiB.
    pub fn threads(mut self, threads: usize) -> Self {
        self.threads = NonZero::new(threads);
        self
    }

    /// Loads the safetensors file at `path`. The whole header is checked before any memory is
    /// taken, and after an error none is kept.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<Checkpoint> {
        let source = Source::open(path.as_ref())?;
        let Contents { entries, metadata } = source.contents()?;
        let failed = |cause| source.storage_error(cause);
        let pool = match &self.target {
            Target::Device(device) => Pool::builder(*device).build().map_err(failed)?,
            Target::Pool(pool) => pool.clone(),
        };
        let lens: Vec<_> = entries.iter().map(Entry::nbytes).collect();
        let mut storages = pool.allocate_many(&lens).map_err(failed)?;
        transfer::fill(&source, &entries, &mut storages, self.threads)?;
        let tensors = entries.into_iter().zip(storages).map(|(entry, storage)| {
            let tensor = Tensor::new(storage.share(self.sharing), entry.dtype, &entry.shape);
            Ok((entry.name, tensor.map_err(failed)?))
        });
        Ok(Checkpoint { tensors: tensors.collect::<Result<_>>()?, metadata })
    }
}

impl Default for Loader {
    fn default() -> Self {
        Self::new()
    }
}
