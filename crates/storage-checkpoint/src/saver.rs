//! Saves tensors as a safetensors file, or as several with an index.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::{self, Path};

use storage_core::Tensor;

use crate::job::{Job, Settings, settings_methods};
use crate::layout::{self, Layout};
use crate::mount::Mount;
use crate::shard_set::ShardSet;
use crate::sharded_save::ShardedSave;
use crate::temp_file::replaced_file;
use crate::{Error, Result, Transfer, index, save_id, writing};

/// The outcome of a save.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Saved {
    /// The size of the file in bytes, or of all the shards together.
    pub file_size: u64,
    /// How the bytes reached the file: one sum for each path taken, with its first reason.
    pub transfers: Vec<Transfer>,
}

/// Saves named tensors as a safetensors file. [`Saver`] has the details and the options.
pub fn save(
    tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
    path: impl AsRef<Path>,
) -> Result<Saved> {
    Saver::new().save(tensors, path)
}

/// Options for saving.
///
/// ```no_run
/// use storage_checkpoint::{Saver, load};
///
/// let model = load("gpt2")?;
/// Saver::new().metadata([("step", "100")]).save(&model.tensors, "copy.safetensors")?;
/// # Ok::<(), storage_checkpoint::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Saver {
    metadata: BTreeMap<String, String>,
    max_shard_size: Option<usize>,
    is_in_place: bool,
    settings: Settings,
}

impl Saver {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds to the header's `__metadata__`.
    pub fn metadata(
        mut self,
        pairs: impl IntoIterator<Item = (impl Into<String>, impl Into<String>)>,
    ) -> Self {
        self.metadata.extend(pairs.into_iter().map(|(key, value)| (key.into(), value.into())));
        self
    }

    /// Saves in the Hugging Face Hub's layout, with at most `bytes` of tensors in a file unless one
    /// tensor is larger. The path is then a folder, which is made if need be, or an index in one.
    /// Tensors that fit one file are saved as the folder's `model.safetensors`, with no index.
    ///
    /// The checkpoint there is replaced as a whole, and its shards are removed. A second save to it
    /// waits for the first, and reports a progress of zero meanwhile.
    pub fn max_shard_size(mut self, bytes: usize) -> Self {
        self.max_shard_size = Some(bytes);
        self
    }

    /// With `false`, files are written under their final names and from start to end, for mounts
    /// that cannot rename. A failure or a kill then loses the old checkpoint, and leaves one that
    /// does not load.
    pub fn atomic(mut self, atomic: bool) -> Self {
        self.is_in_place = !atomic;
        self
    }

    settings_methods!();

    /// Saves `tensors`, which may be on any mix of devices, after the work on their streams. A view
    /// is saved as its own elements in row-major order, and tied weights once under each name.
    ///
    /// Whatever fails or is killed, `path` is the old checkpoint or the new, whole; after `Ok`, the
    /// new one is on the disk. A symbolic link to a file is replaced, and its target left alone.
    pub fn save(
        &self,
        tensors: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Tensor>)>,
        path: impl AsRef<Path>,
    ) -> Result<Saved> {
        let path = path.as_ref();
        let owned = tensors.into_iter().map(|(key, it)| (key.as_ref().into(), it.borrow().clone()));
        let tensors: Vec<_> = owned.collect();
        layout::check_names(path, &tensors)?;
        match self.max_shard_size {
            Some(limit) => self.save_shards(tensors, path, limit),
            None => self.save_file(tensors, path),
        }
    }

    fn save_file(&self, tensors: Vec<(String, Tensor)>, path: &Path) -> Result<Saved> {
        let layout = Layout::new(path, tensors, &self.metadata)?;
        if index::is_index(path) {
            return Err(refused(path, "it is for an index of shards; give max_shard_size"));
        }
        // The working directory may change while the file is written.
        let destination = path::absolute(path).map_err(Error::writing(path))?;
        let job = Job::start(&self.settings, path, layout.data_len)?;
        let prepare = || {
            replaced_file(path, !self.is_in_place)?;
            let folder = destination.parent().unwrap_or(&destination);
            Mount::prepare(folder, !self.is_in_place, path.symlink_metadata().is_ok())
        };
        let mount = prepare().map_err(Error::writing(path))?;
        writing::save(&job, &mount, path, None, &layout)?;
        Ok(Saved { file_size: layout.file_size(), transfers: job.into_transfers() })
    }

    fn save_shards(
        &self,
        tensors: Vec<(String, Tensor)>,
        path: &Path,
        limit: usize,
    ) -> Result<Saved> {
        if limit == 0 {
            return Err(refused(path, "max_shard_size is zero"));
        }
        let set = &ShardSet::at(path).map_err(Error::writing(path))?;
        if set.needs_index && tensors.is_empty() {
            return Err(refused(path, "an index needs at least one tensor"));
        }
        let shards = layout::deal(tensors, limit);
        let save_id = (shards.len() > 1 || set.needs_index).then(save_id::new);
        let save_id = save_id.transpose().map_err(Error::writing(path))?;
        // transformers 4 refuses a file whose metadata has no format.
        let mut metadata = BTreeMap::from([("format".into(), "pt".into())]);
        metadata.extend(self.metadata.clone());
        metadata.extend(save_id.clone().map(|id| (save_id::KEY.into(), id)));
        let shards = shards.into_iter().map(|tensors| Layout::new(path, tensors, &metadata));
        let shards = &shards.collect::<Result<Vec<_>>>()?;
        let total = shards.iter().map(|shard| shard.data_len).fold(0, usize::saturating_add);
        let job = Job::start(&self.settings, path, total)?;
        let (save_id, is_atomic) = (save_id.as_deref(), !self.is_in_place);
        ShardedSave { job: &job, set, shards, save_id, is_atomic }.run()?;
        let file_size = shards.iter().map(Layout::file_size).sum();
        Ok(Saved { file_size, transfers: job.into_transfers() })
    }
}

fn refused(path: &Path, reason: &str) -> Error {
    Error::writing(path)(io::Error::new(ErrorKind::InvalidInput, reason))
}
