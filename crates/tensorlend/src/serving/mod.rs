//! Lending one copy of a checkpoint, or of tensors from memory, to every process that attaches.
//!
//! ```
//! # use tensorlend::{Pool, Tensor};
//! # let folder = tempfile::tempdir().unwrap();
//! # let (model, socket) = (folder.path().join("m"), folder.path().join("s"));
//! # tensorlend::save([("bias", Tensor::from_slice(&Pool::host(), &[0.5f32], &[1])?)], &model)?;
//! let server = tensorlend::serve(&model, &socket)?;
//!
//! // In any process:
//! let weights = tensorlend::attach(&socket)?.tensors;
//! assert_eq!(weights["bias"].as_slice::<f32>()?, [0.5]);
//! # Ok::<(), tensorlend::Error>(())
//! ```

mod capacity;
mod client;
pub(crate) mod notice;
mod protocol;
mod server;
mod service;
mod snapshot;
mod status;

pub use client::{Attached, Attacher, attach};
pub use server::{Server, serve};
pub use snapshot::snapshot;
pub use status::{Status, TensorInfo};

/// What the Python package uses beyond the public API. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use super::capacity::{raise_descriptor_limit, shorten_backlog};
    pub use super::client::make_private;
    pub use super::server::start_dedicated;
    pub use super::snapshot::{Place, Snapshot, distinct};
}
