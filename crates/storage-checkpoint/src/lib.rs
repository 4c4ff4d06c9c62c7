//! Loads safetensors checkpoints straight into storage that can be lent, on any device, and saves
//! them atomically.
//!
//! Each tensor gets a storage of its own, aligned as its pool aligns, wherever it lay in the file.
//!
//! ```
//! use storage_checkpoint::{Loader, load, save};
//! use storage_core::{Pool, Sharing, Tensor};
//!
//! # let folder = tempfile::tempdir()?;
//! # let folder = folder.path();
//! let bias = Tensor::from_slice(&Pool::host(), &[0.5f32, 1.5], &[2])?;
//! save([("bias", bias)], folder.join("model.safetensors"))?;
//!
//! // A file, a sharded index or a model folder.
//! let model = load(folder)?;
//! assert_eq!(model.tensors["bias"].as_slice::<f32>()?, [0.5, 1.5]);
//!
//! let trainable = Loader::new().names(["bias"]).sharing(Sharing::Writable).load(folder)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! This crate knows no vendor: GPUDirect Storage and the like plug in through [`engine`].

mod contents;
mod convert;
mod dtype;
pub mod engine;
mod error;
mod float8;
mod folder;
mod header;
mod index;
mod job;
mod layout;
mod loader;
mod lookalike;
mod mount;
mod prefetch;
mod reading;
mod reopening;
mod save_id;
mod saver;
mod selection;
mod set_lock;
mod shard_set;
mod sharded_save;
mod shards;
mod slice;
mod source;
mod temp_file;
mod temp_names;
mod torch_files;
mod wanted;
mod writing;

pub use contents::{Contents, Entry, MAX_HEADER_BYTES, MAX_TENSORS};
pub use engine::{IoPath, Transfer};
pub use error::{Error, Result};
pub use job::Progress;
pub use layout::DATA_ALIGNMENT;
pub use loader::{Checkpoint, Loader, load};
pub use saver::{Saved, Saver, save};
pub use shards::inspect;
pub use slice::Slice;
#[doc(hidden)]
pub use torch_files::torch_files;
