//! Lends tensor storage between processes on one Linux host: no copy, any device, and nothing
//! leaks, hangs or goes bad when a process is killed.
//!
//! ```
//! use tensorlend::{Message, Pool, Tensor};
//!
//! let (here, there) = tensorlend::pair()?;
//! let tensor = Tensor::from_slice(&Pool::host(), &[1.0f32, 2.0, 3.0], &[3])?;
//! here.send(&Message::from(tensor))?;
//! assert_eq!(there.recv()?.tensors[0].as_slice::<f32>()?, [1.0, 2.0, 3.0]);
//! # Ok::<(), tensorlend::Error>(())
//! ```
//!
//! The everyday items are at the root. The rest is in [`storage`], [`channel`], [`checkpoint`] and
//! [`serving`]. Call [`register_backends`] before naming a device other than the host.
//!
//! | Feature | Adds |
//! |---|---|
//! | `cli` (default) | The `tensorlend` command, and the `cli` module that runs it |
//! | `cuda` (default) | The `cuda` module, and `cuda:N` devices |
//! | `dlpack` | The `dlpack` module: tensors to and from other libraries, with no copy |
//! | `gds` (default) | The `gds` module, and GPUDirect Storage for checkpoints on CUDA devices |
//! | `privateuse` (default) | The `privateuse` module: hooks and C plug-ins for third-party devices |
//! | `vulkan` (default) | The `vulkan` module, and `vulkan:N` devices |
//! | `half` | `half::f16` and `half::bf16` as elements |
//! | `ndarray` | `Tensor::as_array`, `Tensor::from_array` and `TensorMut::as_array_mut` |
//! | `serde` | `object::to_message` and `object::from_message`, for your own types with tensors |
//! | `tokio` | `AsyncListener`, `AsyncConnection` and `AsyncSubscriber` |
//!
//! On a system other than Linux the crate builds, so that portable programs can depend on it, but
//! has only `gds` and `cli`, whose calls fail with "unsupported platform".

cfg_if::cfg_if! {
    if #[cfg(target_os = "linux")] {
        mod backends;
        #[cfg(feature = "cli")]
        pub mod cli;
        #[cfg(feature = "dlpack")]
        pub mod dlpack;
        mod error;
        pub mod serving;

        pub use backends::register_backends;
        pub use error::{Error, Result};
        pub use serving::{Attached, Attacher, Server, attach, serve};
        pub use storage_channel as channel;
        pub use storage_channel::{
            Connection, Consumer, Exporter, Kind, Listener, Message, Options, Peer, Producer,
            Publisher, QueueReceiver, QueueSender, Receipt, Receiver, Redeemer, Sender, Subscriber,
            Terms, Token, TokenFault, connect, export, listen, object, pair, queue, redeem, revoke,
            shared_queue,
        };
        #[cfg(feature = "tokio")]
        pub use storage_channel::{AsyncConnection, AsyncListener, AsyncSubscriber};
        pub use storage_checkpoint as checkpoint;
        pub use storage_checkpoint::{Checkpoint, Loader, Saver, load, save};
        pub use storage_core as storage;
        pub use storage_core::{
            BufferSet, DType, Device, Handle, Pool, Sharing, Storage, StorageMut, Stream, Tensor,
            TensorMut,
        };
        #[cfg(feature = "half")]
        pub use storage_core::half;
        #[cfg(feature = "ndarray")]
        pub use storage_core::ndarray;
        #[cfg(feature = "cuda")]
        pub use storage_cuda as cuda;
        #[cfg(feature = "privateuse")]
        pub use storage_privateuse as privateuse;
        #[cfg(feature = "vulkan")]
        pub use storage_vulkan as vulkan;
    } else if #[cfg(feature = "cli")] {
        #[path = "unsupported.rs"]
        pub mod cli;
    }
}

#[cfg(feature = "gds")]
pub use storage_gds as gds;

#[cfg(doctest)]
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
struct Readme;

#[cfg(all(doctest, feature = "half", feature = "ndarray", feature = "serde", feature = "tokio"))]
#[doc = include_str!("../../../docs/reference/rust.md")]
struct RustGuide;
