//! Starting a ledger's cache miss early, so that it overlaps with decoding a message.
#![allow(unsafe_code, reason = "prefetch instructions")]

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// The place of a count that is likely to be needed again. It may be out of date, or unmapped: a
/// prefetch never faults.
#[derive(Debug, Default)]
pub struct Hint(AtomicUsize);

impl Hint {
    #[inline]
    pub(super) fn point_at(&self, address: usize) {
        self.0.store(address, Relaxed);
    }

    /// Fetches the count for reading, if it has been pointed at since the last fetch.
    #[inline]
    pub fn fetch_to_read(&self) {
        let address = self.0.load(Relaxed);
        if address != 0 {
            self.0.store(0, Relaxed);
            // SAFETY: a prefetch changes no memory, register or flag, and never faults.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
        }
    }

    /// The same, for writing.
    #[inline]
    pub fn fetch_to_write(&self) {
        let address = self.0.load(Relaxed);
        if address != 0 {
            self.0.store(0, Relaxed);
            // SAFETY: as above. Every x86-64 processor runs `prefetchw`, the oldest as a no-op.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
            }
        }
    }
}
