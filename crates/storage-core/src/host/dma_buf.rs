//! Brackets the CPU's access to a DMA-BUF, which keeps its caches coherent with devices.
//!
//! A block starts its access when its bytes are first used, so a process that only passes a frame
//! on pays for no cache maintenance. It ends the access before it releases its hold.
#![allow(unsafe_code, reason = "makes an ioctl")]

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::fs::{self, OFlags};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

use crate::backend::Memory;
use crate::{Error, Result};

const DMA_BUF_MAGIC: fs::FsWord = 0x444d_4142;
const DMA_BUF_IOCTL_SYNC: Opcode = opcode::write::<u64>(b'b', 0);

// The ioctl's flags. Without `END` it starts an access.
const READ: u8 = 1;
const READ_WRITE: u8 = 3;
const END: u8 = 4;

/// Issues `DMA_BUF_IOCTL_SYNC` with the given flags.
pub(super) type SyncCall = fn(BorrowedFd<'_>, u8) -> Result<()>;

/// The call that `fd` needs around the CPU's access, or `None` if it is not a DMA-BUF.
pub(super) fn sync_call_for(fd: BorrowedFd<'_>) -> Result<Option<SyncCall>> {
    if !fs::fstatfs(fd).is_ok_and(|found| found.f_type == DMA_BUF_MAGIC) {
        return Ok(None);
    }
    if fs::fcntl_getfl(fd).is_ok_and(|flags| !flags.contains(OFlags::RDWR)) {
        return Err(Error::invalid("DMA-BUF", "it is read-only; export it with O_RDWR"));
    }
    Ok(Some(sync))
}

fn sync(fd: BorrowedFd<'_>, flags: u8) -> Result<()> {
    loop {
        // SAFETY: `fd` is a DMA-BUF, for which this request reads one `u64` of flags.
        match unsafe { ioctl(fd, Setter::<DMA_BUF_IOCTL_SYNC, u64>::new(flags.into())) } {
            Err(Errno::INTR | Errno::AGAIN) => {}
            outcome => return outcome.map_err(|cause| Error::os("DMA_BUF_IOCTL_SYNC", cause)),
        }
    }
}

/// One block's access: the flags that it was started with, or one of the constants below.
pub(crate) struct CpuAccess(AtomicU8);

impl CpuAccess {
    const NOT_NEEDED: u8 = 0;
    const NOT_STARTED: u8 = END;

    #[inline(always)]
    pub fn new(is_dma_buf: bool) -> Self {
        Self(AtomicU8::new(if is_dma_buf { Self::NOT_STARTED } else { Self::NOT_NEEDED }))
    }

    /// Whether the block lies in a DMA-BUF. The other methods do nothing otherwise.
    #[inline(always)]
    pub fn is_needed(&self) -> bool {
        self.0.load(Relaxed) != Self::NOT_NEEDED
    }

    /// Starts the access, unless it has been started.
    #[cold]
    pub fn start(&self, memory: &dyn Memory, may_write: bool) -> Result<()> {
        if self.0.load(Acquire) != Self::NOT_STARTED {
            return Ok(());
        }
        let flags = if may_write { READ_WRITE } else { READ };
        call(memory, flags)?;
        match self.0.compare_exchange(Self::NOT_STARTED, flags, AcqRel, Acquire) {
            Ok(_) => Ok(()),
            // Another thread has started it too, and the block will end only one.
            Err(_) => call(memory, flags | END),
        }
    }

    /// Ends an access that may write and starts another, so that devices see its writes.
    pub fn flush(&self, memory: &dyn Memory) -> Result<()> {
        if self.0.load(Acquire) != READ_WRITE {
            return Ok(());
        }
        call(memory, READ_WRITE | END).and_then(|()| call(memory, READ_WRITE))
    }

    /// Ends the access, if it has been started. No other thread may be using the block.
    #[cold]
    pub fn end(&self, memory: &dyn Memory) {
        if let flags @ (READ | READ_WRITE) = self.0.load(Acquire) {
            self.0.store(Self::NOT_STARTED, Relaxed);
            // The callers drop or share a storage, and have no way to fail.
            if let Err(error) = call(memory, flags | END) {
                tracing::warn!(target: "tensorlend::pool", "a device may miss writes: {error}");
            }
        }
    }
}

fn call(memory: &dyn Memory, flags: u8) -> Result<()> {
    memory.shared_memory().map_or(Ok(()), |memory| memory.sync(flags))
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::cell::RefCell;
    use std::time::Duration;

    use super::*;
    use crate::host::SharedMemory;
    use crate::{BufferSet, Device, Handle};

    thread_local!(static CALLS: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) });

    /// A set of one memfd that passes for a DMA-BUF, since few kernels can make a real one.
    fn set_with(sync: SyncCall) -> BufferSet {
        let mut memory = SharedMemory::create(4096).unwrap();
        memory.sync_call = Some(sync);
        BufferSet::adopt([memory], Device::CPU).unwrap()
    }

    fn recorded_set() -> BufferSet {
        set_with(|_, flags| {
            CALLS.with_borrow_mut(|calls| calls.push(flags));
            Ok(())
        })
    }

    #[test]
    fn a_write_ends_at_the_freeze_and_a_read_at_the_drop() {
        let set = recorded_set();
        let mut frame = set.take(0).unwrap();
        frame.as_mut_slice().unwrap().fill(1);
        frame.write(0, &[2]).unwrap();
        assert_eq!(CALLS.take(), [READ_WRITE]);
        let frame = frame.freeze();
        assert_eq!(CALLS.take(), [READ_WRITE | END]);

        let received = Handle::export([&frame]).unwrap().open().unwrap().remove(0);
        drop(frame);
        assert_eq!(CALLS.take(), [0; 0], "passing a frame on needs no access");
        received.read(0, &mut [0]).unwrap();
        assert_eq!(received.as_slice().unwrap()[..2], [2, 1]);
        assert_eq!(CALLS.take(), [READ]);
        drop(received);
        assert_eq!(CALLS.take(), [READ | END]);
        assert_eq!(set.reclaim(Duration::ZERO).unwrap(), Some(0));
    }

    #[test]
    fn shared_writable_storage_is_flushed_by_write_and_by_synchronize() {
        let frame = recorded_set().take(0).unwrap().share_writable();
        frame.write(0, &[1]).unwrap();
        assert_eq!(CALLS.take(), [READ_WRITE, READ_WRITE | END, READ_WRITE]);
        frame.synchronize().unwrap();
        assert_eq!(CALLS.take(), [READ_WRITE | END, READ_WRITE]);
    }

    #[test]
    fn bytes_are_refused_while_the_access_cannot_start() {
        // A memfd refuses the real call.
        let frame = set_with(sync).take(0).unwrap().freeze();
        for error in [frame.as_slice().unwrap_err(), frame.read(0, &mut [0]).unwrap_err()] {
            assert!(error.to_string().contains("DMA_BUF_IOCTL_SYNC"), "{error}");
        }
    }
}
