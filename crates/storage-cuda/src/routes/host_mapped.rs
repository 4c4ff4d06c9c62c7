//! `cuda-host-mapped`: a host segment that each process registers with its driver. On an
//! integrated GPU that is the same RAM as any other allocation.
#![allow(unsafe_code, reason = "implements `Memory` over a registered mapping")]

use std::any::Any;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;

use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY as MAPS_HOST_MEMORY,
    CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED as REGISTERS_HOST_MEMORY,
};
use storage_core::backend::{Exported, Memory};
use storage_core::host::SharedMemory;
use storage_core::{Error, Result};

use super::trial::Outlook;
use crate::driver::Registration;
use crate::gpu::GRANULARITY;
use crate::listing::Listing;
use crate::reaper::Deferred;
use crate::{Gpu, HOST_MAPPED_ROUTE, ROUTE_VARIABLE};

/// The registration goes before the mapping, as fields do.
struct Parts {
    _registration: Registration,
    shared: SharedMemory,
}

/// Its pages are never discarded: the GPU would go on using the old ones.
pub(crate) struct Registered {
    parts: Deferred<Parts>,
    device_address: u64,
    _listing: Listing,
}

impl Drop for Registered {
    fn drop(&mut self) {
        // A child must not keep a pinned host pool's segments mapped for ever.
        self.parts.drop_if_inherited();
    }
}

fn register(gpu: &Gpu, shared: SharedMemory) -> Result<Registered> {
    let start = shared.host_ptr().ok_or_else(|| Error::invalid("segment", "it is not mapped"))?;
    // SAFETY: `Parts` keeps the mapping for longer than the registration.
    let registration = unsafe { gpu.context()?.register(start, shared.size()) }?;
    let device_address = registration.device_address();
    let listing = Listing::new(start, shared.size());
    let parts = Deferred::new(Parts { _registration: registration, shared });
    Ok(Registered { parts, device_address: device_address?, _listing: listing })
}

pub(crate) fn allocate(gpu: &Gpu, len: usize) -> Result<Registered> {
    let shared = SharedMemory::create(len)?;
    // Pinned pages cannot be merged into huge ones later.
    shared.prepare(0..len, true)?;
    register(gpu, shared)
}

pub(super) fn export(memory: &dyn Memory) -> Result<Exported> {
    match (memory as &dyn Any).downcast_ref::<Registered>() {
        Some(memory) => Ok(Exported::new(Vec::new(), vec![memory.parts.shared.descriptor()?])),
        None => Err(Error::not_lendable("the memory was not allocated for this route")),
    }
}

pub(super) fn import(gpu: &Gpu, size: usize, fd: OwnedFd) -> Result<Registered> {
    register(gpu, SharedMemory::from_fd(fd, size)?)
}

pub(crate) fn check_support(gpu: &Gpu) -> Result<()> {
    if !gpu.hardware.has(REGISTERS_HOST_MEMORY) || !gpu.hardware.has(MAPS_HOST_MEMORY) {
        let reason = "the driver cannot register host memory with this GPU";
        return Err(Error::unavailable("pinned shared memory", reason));
    }
    Ok(())
}

pub(super) fn trial(gpu: &Gpu, is_forced: bool) -> Result<Outlook> {
    check_support(gpu)?;
    if !gpu.is_integrated() && !is_forced {
        let reason = format!(
            "the GPU is not integrated, so its kernels would reach the memory over the bus; to \
             use it all the same, set {ROUTE_VARIABLE}={HOST_MAPPED_ROUTE} in each process"
        );
        return Err(Error::unavailable(HOST_MAPPED_ROUTE, reason));
    }
    allocate(gpu, GRANULARITY).map(|_| Outlook::Good)
}

// SAFETY: the size and the pointer are those of the mapping, which lives as long as this does.
unsafe impl Memory for Registered {
    fn size(&self) -> usize {
        self.parts.shared.size()
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        self.parts.shared.read(offset, into)
    }

    fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.parts.shared.write(offset, from)
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        self.parts.shared.host_ptr()
    }

    fn device_address(&self) -> Option<u64> {
        Some(self.device_address)
    }

    fn shared_memory(&self) -> Option<&SharedMemory> {
        Some(&self.parts.shared)
    }

    fn outlives_exporter(&self) -> bool {
        true
    }

    fn close_descriptors(&mut self) {
        self.parts.shared.close_descriptors();
    }
}
