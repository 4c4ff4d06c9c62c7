//! Lending memory that the vendor's own allocator made.
#![allow(unsafe_code, reason = "passes on the caller's promise about an address")]

use std::any::Any;
use std::sync::Arc;

use storage_core::backend::{Memory, backend};
use storage_core::{Device, Error, Result, StorageMut};

use crate::backend::PrivateUse;
use crate::driver::Driver;
use crate::memory::{DeviceMemory, Whole};
use crate::{Adopted, Adoption};

/// Makes a storage of the `len` bytes at `address`, on a device whose back end has [`Adoption`].
/// `owner` is dropped after the last holder in any process has let go, or at once on an error.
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
    if len == 0 {
        return Err(Error::invalid("adopted memory", "it is empty; allocate it from a pool"));
    }
    let is_exportable = sharing.is_some();
    let request = Request { device: device.index(), address, len, is_exportable };
    // SAFETY: the caller's promise.
    let memory = unsafe { adopter.clone().adopt(request, Box::new(owner)) }?;
    StorageMut::adopt_boxed(memory, device)
}

pub(crate) struct Request {
    device: u32,
    address: u64,
    len: usize,
    is_exportable: bool,
}

/// [`Adoption`], whatever its type.
pub(crate) trait Adopter: Send + Sync {
    /// # Safety
    ///
    /// As for [`adopt`].
    unsafe fn adopt(
        self: Arc<Self>,
        request: Request,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Box<dyn Memory>>;
}

impl<H: Adoption> Adopter for Driver<H> {
    unsafe fn adopt(
        self: Arc<Self>,
        Request { device, address, len, is_exportable }: Request,
        owner: Box<dyn Send + Sync>,
    ) -> Result<Box<dyn Memory>> {
        // SAFETY: `owner` keeps the range alive, and is dropped only after `disown`.
        let find = |hooks: &H| unsafe { hooks.adopt(device, address, len) };
        let Adopted { allocation, size, offset } = self.call_on(device, "adopt", find)?;
        let mut whole = Whole::new(&self, device, size, allocation, H::disown);
        whole.companion = Some(owner);
        Error::check_bounds(offset, len, size)
            .map_err(|error| Error::backend(&self.label, "adopt", error))?;
        let all = DeviceMemory::new(Arc::new(whole));
        Ok(Box::new(DeviceMemory { offset, size: len, is_adopted: true, is_exportable, ..all }))
    }
}
