//! Device memory that another library allocated.
#![allow(unsafe_code, reason = "passes on other libraries' word for their addresses")]

use pyo3::prelude::*;
use storage_core::backend::Memory;
use storage_core::{Error, Result, Storage, StorageMut};
use tensorlend::dlpack::internal::Layout;

use crate::error::{DeviceError, OrRaise};

/// A storage of the bytes that `layout` spans, which is lent where a route can export it.
///
/// # Safety
///
/// `owner` must keep the range valid on its device.
pub unsafe fn writable(layout: &Layout, owner: Box<dyn Send + Sync>) -> PyResult<Storage> {
    // SAFETY: the caller vouches for the range. The storage is shared writable, so others may write.
    match unsafe { layout.adopt(owner) } {
        // The device works, so it is adoption that its back end lacks.
        Err(error @ Error::Unavailable { .. }) if layout.device.info().is_ok() => {
            Err(DeviceError::new_err(format!(
                "cannot reach another library's memory ({error}); allocate it with tensorlend, or \
                 move it with tensorlend.torch.share"
            )))
        }
        adopted => adopted.map(StorageMut::share_writable).or_raise(),
    }
}

/// Wraps `adopted` in a storage that no route exports, so that a send copies it on every machine.
pub fn private(adopted: Storage) -> PyResult<Storage> {
    let device = adopted.device();
    StorageMut::adopt(Private(adopted), device).map(StorageMut::share_writable).or_raise()
}

struct Private(Storage);

// SAFETY: a storage's length never changes, and there is no host pointer.
unsafe impl Memory for Private {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.0.read(offset, into)
    }

    fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.0.write(offset, from)
    }

    fn device_address(&self) -> Option<u64> {
        self.0.device_address().ok()?
    }

    fn is_exportable(&self) -> bool {
        false
    }
}
