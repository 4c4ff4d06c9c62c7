//! Shared memory as a back end's allocation.
#![allow(unsafe_code, reason = "implements `Memory` over a mapping")]

use std::ops::Range;
use std::ptr::NonNull;

use rustix::fs::{self, FallocateFlags};

use super::mapping::{HUGE_PAGE, copy_in, copy_out};
use super::{SharedMemory, limits};
use crate::backend::Memory;
use crate::{Error, Result};

// SAFETY: the mapping is fixed, readable and writable, and its file cannot shrink.
unsafe impl Memory for SharedMemory {
    fn size(&self) -> usize {
        self.mapping.bytes().len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        // SAFETY: `self` keeps the mapping alive.
        unsafe { copy_out(self.mapping.bytes(), offset, into) }
    }

    fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        // SAFETY: `self` keeps the mapping alive.
        unsafe { copy_in(self.mapping.bytes(), offset, from) }
    }

    fn host_ptr(&self) -> Option<NonNull<u8>> {
        Some(self.mapping.bytes().cast())
    }

    fn shared_memory(&self) -> Option<&Self> {
        Some(self)
    }

    fn outlives_exporter(&self) -> bool {
        self.owner.is_none()
    }

    fn prepare(&self, range: Range<usize>, in_bulk: bool) -> Result<()> {
        if let Some(fd) = self.fd.as_ref().filter(|_| limits::overcommit_is_strict()) {
            fs::fallocate(fd, FallocateFlags::empty(), range.start as u64, range.len() as u64)
                .map_err(|cause| Error::os("committing memory (vm.overcommit_memory=2)", cause))?;
        }
        if in_bulk {
            for page in range.start / HUGE_PAGE..range.end.div_ceil(HUGE_PAGE) {
                let refusal = self.mapping.collapse(page * HUGE_PAGE).err();
                let code = refusal.and_then(|cause| cause.raw_os_error());
                // Huge pages are optional: these say that the kernel has none to give.
                if matches!(code, Some(libc::EINVAL | libc::EPERM | libc::ENOSYS)) {
                    break;
                }
            }
        }
        Ok(())
    }

    fn discard(&self, range: Range<usize>) {
        self.mapping.punch(range);
    }

    fn close_descriptors(&mut self) {
        // Served weights are in few segments, and a copy-on-write view maps theirs again.
        if !self.is_write_sealed() {
            self.fd = None;
        }
    }
}
