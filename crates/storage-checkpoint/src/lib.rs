//! Loads safetensors checkpoints straight into storage that can be lent, on any device.
//!
//! Each tensor gets a storage of its own, aligned as its pool aligns, wherever it lay in the file.
//!
//! ```no_run
//! use storage_checkpoint::Loader;
//! use storage_core::Sharing;
//!
//! let model = storage_checkpoint::load("model.safetensors")?;
//! println!("{:?}", model.tensors["wte.weight"].shape());
//!
//! let trainable = Loader::new().sharing(Sharing::Writable).load("model.safetensors")?;
//! # Ok::<(), storage_checkpoint::Error>(())
//! ```

mod contents;
mod dtype;
pub mod engine;
mod error;
mod header;
mod loader;
mod lookalike;
mod transfer;

pub use contents::{Contents, Entry, MAX_HEADER_BYTES, MAX_TENSORS, inspect};
pub use error::{Error, Result};
pub use loader::{Checkpoint, Loader, load};
