//! A vendor's adopted range as the core's [`Memory`].
#![allow(unsafe_code, reason = "passes on the caller's promise about an address")]

use std::sync::Arc;

use storage_core::backend::Memory;
use storage_core::{Error, Result};

use crate::driver::Driver;
use crate::memory::{DeviceMemory, Whole};
use crate::{Adopted, Adoption};

pub(crate) struct Request {
    pub device: u32,
    pub address: u64,
    pub len: usize,
    pub is_exportable: bool,
}

/// [`Adoption`], whatever its type.
pub(crate) trait Adopter: Send + Sync {
    /// # Safety
    ///
    /// As for [`adopt`](crate::adopt()).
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
        whole.owner = Some(owner);
        Error::check_bounds(offset, len, size)
            .map_err(|error| Error::backend(&self.label, "adopt", error))?;
        let all = DeviceMemory::new(Arc::new(whole));
        Ok(Box::new(DeviceMemory { offset, size: len, is_adopted: true, is_exportable, ..all }))
    }
}
