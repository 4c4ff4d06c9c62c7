use std::io;
use std::path::PathBuf;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum Error {
    /// This is not Linux.
    #[error("unsupported platform: GPUDirect Storage needs Linux")]
    UnsupportedPlatform,

    /// cuFile is missing or does not start. Transfers still work, by the fallback.
    #[error("cuFile is unavailable: {reason}")]
    Unavailable { reason: String },

    /// Strict mode did not let a transfer go through host buffers.
    #[error("{}: strict mode refuses the fallback through host buffers: {reason}", path.display())]
    FallbackRefused { path: PathBuf, reason: String },

    /// A load would cross the end of the file.
    #[error("{}: cannot read {len} bytes at offset {offset} of a file of {size} bytes", path.display())]
    EndOfFile { path: PathBuf, offset: u64, len: usize, size: u64 },

    /// The system or cuFile reported an error of the file.
    #[error("{}: {call} failed: {cause}", path.display())]
    Io { path: PathBuf, call: &'static str, cause: io::Error },

    /// cuFile gave an error of its own; `code` is a `CUfileOpError`.
    #[error("{call} failed: {reason}")]
    CuFile { call: &'static str, code: i32, reason: String },

    /// A second registration.
    #[error("the {what} is already registered")]
    AlreadyRegistered { what: &'static str },

    /// A transfer or a deregistration with no registration.
    #[error("the {what} is not registered")]
    NotRegistered { what: &'static str },

    /// The storage or its device refused.
    #[cfg(target_os = "linux")]
    #[error(transparent)]
    Storage(#[from] storage_core::Error),
}
