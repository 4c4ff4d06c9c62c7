use std::path::PathBuf;

/// The result of code that calls into several of the crates.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any of the crates' errors, so that `?` works across them.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// From a pool, a storage, a tensor or a device.
    #[error(transparent)]
    Storage(#[from] storage_core::Error),

    /// From a connection or a listener.
    #[error(transparent)]
    Channel(#[from] storage_channel::Error),

    /// From a checkpoint.
    #[error(transparent)]
    Checkpoint(#[from] storage_checkpoint::Error),

    /// From a GDS file or buffer.
    #[cfg(feature = "gds")]
    #[error(transparent)]
    Gds(#[from] storage_gds::Error),

    /// A checkpoint server refused a request or did not answer it.
    #[error("cannot use the server at {}: {reason}", path.display())]
    #[non_exhaustive]
    Server {
        /// Its socket.
        path: PathBuf,
        /// What went wrong.
        reason: String,
    },

    /// A checkpoint server lacks a tensor that was asked for by name.
    #[error("the server at {} has no tensor {tensor:?}", path.display())]
    #[non_exhaustive]
    NoTensor {
        /// Its socket.
        path: PathBuf,
        /// The name.
        tensor: String,
    },
}
