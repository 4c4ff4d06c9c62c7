//! Page-locked host memory.

use std::ffi::c_void;
use std::ptr::{self, NonNull};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUresult};
use cudarc::driver::sys::{CU_MEMHOSTREGISTER_DEVICEMAP, CU_MEMHOSTREGISTER_PORTABLE};
use rustix::mm::{Advice, madvise};

use super::{Context, Fault, Result};

/// Memory from the driver's own allocator. It is not initialised.
pub(crate) struct PageLocked {
    context: Context,
    pub start: NonNull<u8>,
}

// SAFETY: the memory belongs to the process, and only a raw pointer is handed out.
unsafe impl Send for PageLocked {}
// SAFETY: as above.
unsafe impl Sync for PageLocked {}

/// Keeps somebody else's memory page-locked, for every context.
pub(crate) struct Registration {
    context: Context,
    start: *mut c_void,
}

// SAFETY: the pointer only names the registration to the driver.
unsafe impl Send for Registration {}
// SAFETY: as above.
unsafe impl Sync for Registration {}

impl Context {
    pub fn allocate_page_locked(self, len: usize) -> Result<PageLocked> {
        let mut start = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        self.run(|driver| unsafe {
            call!(driver, cuMemHostAlloc(&mut start, len, CU_MEMHOSTALLOC_PORTABLE))
        })?;
        let code = CUresult::CUDA_ERROR_OUT_OF_MEMORY as u32;
        let start =
            NonNull::new(start.cast()).ok_or(Fault::Code { call: "cuMemHostAlloc", code })?;
        Ok(PageLocked { context: self, start })
    }

    /// # Safety
    ///
    /// The range must be a shared mapping that outlives the result.
    pub unsafe fn register(self, start: NonNull<u8>, len: usize) -> Result<Registration> {
        let start = start.as_ptr().cast();
        let flags = CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the caller's promise.
        self.run(|driver| unsafe { call!(driver, cuMemHostRegister_v2(start, len, flags)) })?;
        // A driver may keep pinned pages from forked children, for fear of copy-on-write.
        // SAFETY: a shared mapping is never copied on write.
        let _ = unsafe { madvise(start, len, Advice::LinuxDoFork) };
        Ok(Registration { context: self, start })
    }
}

impl Registration {
    /// On Jetson this is not the host's address.
    pub fn device_address(&self) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the memory is registered, the pointer is to a local, and the flags must be 0.
        self.context.run(|driver| unsafe {
            call!(driver, cuMemHostGetDevicePointer_v2(&mut address, self.start, 0))
        })?;
        Ok(address)
    }
}

impl Drop for PageLocked {
    fn drop(&mut self) {
        let start = self.start.as_ptr().cast();
        // SAFETY: we own the memory.
        let _ = self.context.run(|driver| unsafe { call!(driver, cuMemFreeHost(start)) });
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: we own the registration, and the memory is still mapped.
        let _ =
            self.context.run(|driver| unsafe { call!(driver, cuMemHostUnregister(self.start)) });
    }
}
