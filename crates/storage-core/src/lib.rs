//! Tensor storage that one process lends to another on the same Linux host, without a copy.
//!
//! A [`Pool`] hands out a unique, writable [`StorageMut`]. Freezing it, or sharing it writable,
//! gives a [`Storage`], which a [`Tensor`] views and a [`Handle`] carries to another process. The
//! pool reuses the bytes once no process holds them, whether the holders dropped them or died.
//!
//! ```
//! use storage_core::{Handle, Pool};
//!
//! let pool = Pool::host();
//! let mut storage = pool.allocate(5)?;
//! storage.as_mut_slice()?.copy_from_slice(b"hello");
//!
//! // Plain bytes and file descriptors: send them over any Unix socket.
//! let (bytes, descriptors) = Handle::export([&storage.freeze()])?.into_parts();
//!
//! let received = Handle::from_parts(bytes, descriptors).open()?;
//! assert_eq!(received[0].as_slice()?, b"hello");
//! # Ok::<(), storage_core::Error>(())
//! ```
//!
//! This crate knows no transport and no vendor. Devices plug in through [`backend`]. Its features
//! are `half`, for `f16` and `bf16` elements, `ndarray`, for array views, and `serde`.
//!
//! # Soundness
//!
//! The safe slice methods of [`StorageMut`], [`Storage`] and [`Tensor`] assume that nothing else
//! writes the bytes, and for a mutable slice that nothing else reads them. Within one process,
//! [`StorageMut::adopt`] and [`PoolBuilder::source`] refuse a memfd or DMA-BUF that a pool or a
//! live storage already covers, unless both map it copy-on-write. [`Handle::open`] refuses an
//! edited handle to one of this process's own segments, and an old handle to memory that this
//! process has adopted again and not shared in the same way.
//!
//! The rest cannot be refused, and is **an exception to Rust's rule that safe code has no undefined
//! behaviour**. While a slice lives, no process may:
//!
//! - break that assumption through another descriptor or mapping, such as a second
//!   [`host::SharedMemory`], or adopt memory that another process is using;
//! - edit a handle, or what any transport carries, outside the check above;
//! - write to the segment's ledger, or reuse adopted memory that is still lent.

mod aliasing;
pub mod backend;
mod block;
mod block_ref;
mod closable_fd;
mod device;
mod dtype;
mod error;
pub mod host;
#[doc(hidden)]
pub mod internal;
mod ledger;
mod lending;
mod long_wait;
mod orphans;
mod pinning;
mod pool;
mod segment;
mod storage;
mod survey;
mod tensor;

pub use device::{Device, Stream, Uuid};
pub use dtype::{DType, Element};
pub use error::{Error, Result};
#[cfg(feature = "half")]
pub use half;
pub use lending::{Handle, ImportCache};
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use pool::{BufferSet, Pool, PoolBuilder, PoolStats};
pub use segment::{ProcessStats, process_stats};
pub use storage::{Sharing, Storage, StorageId, StorageMut};
pub use tensor::{Tensor, TensorMut};

/// The version of the format of everything that crosses between processes.
pub const WIRE_VERSION: u32 = 1;
