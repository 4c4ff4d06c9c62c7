//! Virtual memory management: physical allocations, their descriptors and their mappings.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::{mem, ptr};

use cudarc::driver::sys::{CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationGranularity_flags};
use cudarc::driver::sys::{CUmemAllocationHandleType, CUmemAllocationProp, CUmemAllocationType};
use cudarc::driver::sys::{CUmemGenericAllocationHandle, CUmemLocation, CUmemLocationType};

use super::{Context, Hardware, Result};

const BY_DESCRIPTOR: CUmemAllocationHandleType =
    CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

impl Hardware {
    fn location(self) -> CUmemLocation {
        let fields = [CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int, self.raw];
        // SAFETY: it is a type and an ordinal in every version. Later ones put the ordinal in a
        // union, so no field name fits all of cudarc's features.
        unsafe { mem::transmute::<[c_int; 2], CUmemLocation>(fields) }
    }

    fn properties(self, for_rdma: bool) -> CUmemAllocationProp {
        // SAFETY: zero is a variant of each of its enums.
        let mut properties: CUmemAllocationProp = unsafe { mem::zeroed() };
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.requestedHandleTypes = BY_DESCRIPTOR;
        properties.location = self.location();
        properties.allocFlags.gpuDirectRDMACapable = for_rdma.into();
        properties
    }
}

impl Context {
    pub fn granularity(self, hardware: Hardware) -> Result<usize> {
        let minimum = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
        let (mut bytes, properties) = (0, hardware.properties(false));
        // SAFETY: the pointers are to locals.
        self.run(|driver| unsafe {
            call!(driver, cuMemGetAllocationGranularity(&mut bytes, &properties, minimum))
        })?;
        Ok(bytes.max(1))
    }

    pub fn create(self, hardware: Hardware, len: usize, for_rdma: bool) -> Result<Physical> {
        let (mut handle, properties) = (0, hardware.properties(for_rdma));
        // SAFETY: the pointers are to locals, and the flags must be 0.
        self.run(|driver| unsafe { call!(driver, cuMemCreate(&mut handle, len, &properties, 0)) })?;
        Ok(Physical { context: self, handle })
    }

    pub fn import(self, fd: BorrowedFd<'_>) -> Result<Physical> {
        let (mut handle, number) = (0, ptr::without_provenance_mut(fd.as_raw_fd() as usize));
        // SAFETY: the call takes the number in place of a pointer, and leaves the descriptor open.
        self.run(|driver| unsafe {
            call!(driver, cuMemImportFromShareableHandle(&mut handle, number, BY_DESCRIPTOR))
        })?;
        Ok(Physical { context: self, handle })
    }
}

pub(crate) struct Physical {
    context: Context,
    handle: CUmemGenericAllocationHandle,
}

impl Physical {
    /// The descriptor may lack `CLOEXEC`.
    pub fn export(&self) -> Result<OwnedFd> {
        let mut fd: c_int = -1;
        // SAFETY: for this kind of handle the call writes an `int`, a new descriptor.
        self.context.run(|driver| unsafe {
            let into = (&raw mut fd).cast();
            call!(driver, cuMemExportToShareableHandle(into, self.handle, BY_DESCRIPTOR, 0))?;
            Ok(OwnedFd::from_raw_fd(fd))
        })
    }

    /// Maps the first `len` bytes. No device may touch them until [`Mapping::allow`].
    pub fn map(self, len: usize) -> Result<Mapping> {
        let (context, handle, mut address) = (self.context, self.handle, 0);
        // SAFETY: the pointer is to a local. An alignment of 0 asks for the granularity.
        context.run(|driver| unsafe {
            call!(driver, cuMemAddressReserve(&mut address, len, 0, 0, 0))
        })?;
        let range = Reservation { context, address, len };
        // SAFETY: the range is reserved and has no mapping yet.
        context.run(|driver| unsafe { call!(driver, cuMemMap(address, len, 0, handle, 0)) })?;
        Ok(Mapping { range, _physical: self })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        // SAFETY: we own the handle.
        let _ = self.context.run(|driver| unsafe { call!(driver, cuMemRelease(self.handle)) });
    }
}

struct Reservation {
    context: Context,
    address: u64,
    len: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let Self { context, address, len } = *self;
        // SAFETY: it is exactly the range that we reserved, and is not mapped.
        let _ = context.run(|driver| unsafe { call!(driver, cuMemAddressFree(address, len)) });
    }
}

pub(crate) struct Mapping {
    range: Reservation,
    _physical: Physical,
}

impl Mapping {
    pub fn address(&self) -> u64 {
        self.range.address
    }

    /// Lets `hardware` read and write the mapping.
    pub fn allow(&self, hardware: Hardware) -> Result<()> {
        let Reservation { context, address, len } = self.range;
        let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
        let access = CUmemAccessDesc { location: hardware.location(), flags };
        // SAFETY: the range is mapped, and the pointer is to one local.
        context.run(|driver| unsafe { call!(driver, cuMemSetAccess(address, len, &access, 1)) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Reservation { context, address, len } = self.range;
        // SAFETY: it is exactly our mapping, which the core drops after the work recorded on it.
        let _ = context.run(|driver| unsafe { call!(driver, cuMemUnmap(address, len)) });
    }
}
