//! Making room on a full GPU, where torch's allocator keeps the blocks that it has freed.

use pyo3::prelude::*;
use storage_channel::Error as ChannelError;
use storage_channel::internal::reporting_shortages;
use storage_checkpoint::Error as CheckpointError;
use storage_core::Error as CoreError;

use super::torch;
use crate::interop::deferring::without_raising;

/// An error of one of the Rust crates, which may say that a device is full.
pub trait Shortage {
    fn is_out_of_memory(&self) -> bool;
}

impl Shortage for CoreError {
    fn is_out_of_memory(&self) -> bool {
        CoreError::is_out_of_memory(self)
    }
}

impl Shortage for ChannelError {
    fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Storage(cause) if cause.is_out_of_memory())
    }
}

impl Shortage for CheckpointError {
    fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Storage { cause, .. } if cause.is_out_of_memory())
    }
}

/// Runs `attempt` without the GIL. If memory runs out, it runs once more after torch has given back
/// its cache, so it must leave nothing behind when it fails.
#[inline]
pub fn detach_making_room<T: Send, E: Shortage + Send>(
    py: Python<'_>,
    attempt: impl Fn() -> Result<T, E> + Sync,
) -> Result<T, E> {
    match py.detach(|| reporting_shortages(&attempt)) {
        Err(error) if error.is_out_of_memory() => {
            without_raising(py, || torch::empty_cache(py));
            py.detach(&attempt)
        }
        result => result,
    }
}
