//! The seam for devices.
//!
//! A [`Backend`] lists devices, allocates [`Memory`] and offers [`Route`]s by which that memory
//! reaches another process. Pooling, counting, liveness and import caching stay in this crate.
//! Nothing registers itself: call [`register`].

mod registry;
mod traits;

pub use registry::{DeviceStatus, backend, backends, devices, register};
pub use traits::{Backend, DeviceInfo, Event, Exported, Fence, Memory, Route};
