//! Lending memory that the vendor's own allocator made.
#![allow(unsafe_code, reason = "passes on the caller's promise about an address")]

use std::any::Any;

use storage_core::backend::backend;
use storage_core::{Device, Error, Pool, Result, StorageMut};

use crate::adopter::Request;
use crate::backend::PrivateUse;

/// Makes a storage of the `len` bytes at `address`, on a device whose back end has
/// [`Adoption`](crate::Adoption). `owner` is dropped after the last holder in any process has let
/// go, or at once if the range is empty or refused.
///
/// # Safety
///
/// The range must be memory of `device` that stays valid until `owner` is dropped, and that others
/// write only as the storage's sharing allows.
pub unsafe fn adopt(
    device: Device,
    address: u64,
    len: usize,
    owner: impl Send + Sync + 'static,
) -> Result<StorageMut> {
    let found = (backend(device.backend())? as &dyn Any).downcast_ref::<PrivateUse>();
    let Some(PrivateUse { adopter: Some(adopter), sharing, .. }) = found else {
        let name = format!("adoption on {device}");
        return Err(Error::unavailable(name, "its back end has no `adopt` hook"));
    };
    // An empty tensor has no address.
    if len == 0 {
        return Pool::default_for(device)?.allocate(0);
    }
    let is_exportable = sharing.is_some();
    let request = Request { device: device.index(), address, len, is_exportable };
    // SAFETY: the caller's promise.
    let memory = unsafe { adopter.clone().adopt(request, Box::new(owner)) }?;
    StorageMut::adopt_boxed(memory, device)
}
