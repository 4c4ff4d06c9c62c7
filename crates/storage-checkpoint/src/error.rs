use std::io;
use std::path::{Path, PathBuf};

use storage_core::Device;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message is one line that names the file and the cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum Error {
    /// The system could not open or read the file.
    #[error("cannot read {}: {cause}", path.display())]
    #[non_exhaustive]
    Read { path: PathBuf, cause: io::Error },

    /// The path is not a safetensors file.
    #[error("{} is not a safetensors file: {reason}", path.display())]
    #[non_exhaustive]
    NotSafetensors { path: PathBuf, reason: String },

    /// The file ends early.
    #[error("{} is truncated: it has {size} bytes and needs {needed}", path.display())]
    #[non_exhaustive]
    Truncated { path: PathBuf, size: u64, needed: u64 },

    /// The header or index cannot be parsed, or disagrees with itself or the file.
    #[error("{} is malformed: {reason}", path.display())]
    #[non_exhaustive]
    Malformed { path: PathBuf, reason: String },

    /// A tensor's dtype is not one that this release knows.
    #[error("{}: tensor {tensor:?} has the unknown dtype {dtype:?}", path.display())]
    #[non_exhaustive]
    UnknownDType { path: PathBuf, tensor: String, dtype: String },

    /// The file is over [`MAX_HEADER_BYTES`](crate::MAX_HEADER_BYTES) or
    /// [`MAX_TENSORS`](crate::MAX_TENSORS).
    #[error("{} is over the limit of {limit} {what}; split it into shards", path.display())]
    #[non_exhaustive]
    TooLarge { path: PathBuf, what: &'static str, limit: usize },

    /// The pool or the device failed.
    #[error("cannot load {}: {cause}", path.display())]
    #[non_exhaustive]
    Storage { path: PathBuf, cause: storage_core::Error },

    /// A folder has no checkpoint, or several with nothing to choose by.
    #[error("cannot find the checkpoint in {}: {reason}", path.display())]
    #[non_exhaustive]
    Folder { path: PathBuf, reason: String },

    /// A tensor that was asked for, or that an index lists, is not there.
    #[error("{} has no tensor {tensor:?}{}", path.display(), blame(index.as_deref()))]
    #[non_exhaustive]
    NoTensor { path: PathBuf, tensor: String, index: Option<PathBuf> },

    /// Strict mode refused a transfer through host buffers.
    #[error("strict mode refuses the fallback for {} on {device}: {reason}", path.display())]
    #[non_exhaustive]
    FallbackRefused { path: PathBuf, device: Device, reason: String },

    /// The progress callback asked to stop.
    #[error("the transfer of {} was cancelled", path.display())]
    #[non_exhaustive]
    Cancelled { path: PathBuf },

    /// The system could not write the file.
    #[error("cannot write {}: {cause}", path.display())]
    #[non_exhaustive]
    Write { path: PathBuf, cause: io::Error },

    /// The format cannot hold a tensor, or its device failed.
    #[error("cannot save tensor {tensor:?} to {}: {cause}", path.display())]
    #[non_exhaustive]
    Unsaved { path: PathBuf, tensor: String, cause: storage_core::Error },
}

/// How a message names the option that tolerates a fault.
pub(crate) const LENIENT: &str = "pass lenient=True (in Rust, Loader::lenient)";

impl Error {
    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Write { path: path.into(), cause }
    }

    pub(crate) fn no_tensor(path: &Path, tensor: &str) -> Self {
        Self::NoTensor { path: path.into(), tensor: tensor.into(), index: None }
    }
}

fn blame(index: Option<&Path>) -> String {
    index.map_or_else(String::new, |index| {
        let fault = format!("but the index {} lists it there", index.display());
        format!(", {fault}; correct the index, or {LENIENT} to load what the shards have")
    })
}
