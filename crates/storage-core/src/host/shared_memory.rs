//! Host memory that other processes can map.
#![allow(unsafe_code, reason = "implements `Memory` over a mapping")]

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapOptions;
use rustix::fs::{self, FallocateFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::MapFlags;
use rustix::param::page_size;
use storage_os::{delay_fork, memfd};

use super::dma_buf::{self, SyncCall};
use super::kernel::{self, huge_page_size};
use super::mapping::{COPY_ON_WRITE, Mapping, copy_in, copy_out};
use super::overcommit;
use crate::backend::Memory;
use crate::closable_fd::ClosableFd;
use crate::{Error, Result};

/// A mapped memfd or DMA-BUF: host memory that can be lent without a copy.
///
/// Whoever has another descriptor or mapping of the memory counts as a peer, and is trusted not to
/// write it while it is frozen or unshared storage. See [Soundness](crate#soundness).
pub struct SharedMemory {
    mapping: Mapping,
    pub(crate) fd: ClosableFd,
    owner: Option<Box<dyn Send + Sync>>,
    is_write_sealed: AtomicBool,
    pub(crate) is_copy_on_write: bool,
    /// The device and inode numbers. DMA-BUFs shared one inode before Linux 5.3, but they also
    /// lacked `DMA_BUF_MAGIC`, so `from_fd` refuses those.
    pub(crate) file: (u64, u64),
    /// Only a DMA-BUF has this.
    pub(super) sync_call: Option<SyncCall>,
}

impl SharedMemory {
    /// A new sealed memfd of `len` zero bytes.
    pub fn create(len: usize) -> Result<Self> {
        Self::create_with(len, SealFlags::SEAL)
    }

    /// Without `SealFlags::SEAL` in `seals`, the memory can later be sealed against writes.
    pub(crate) fn create_with(len: usize, seals: SealFlags) -> Result<Self> {
        Self::map(memfd::create_with("tensorlend", len as u64, seals)?, len, false)
    }

    fn map(fd: OwnedFd, len: usize, is_copy_on_write: bool) -> Result<Self> {
        let stat = fs::fstat(&fd).map_err(|cause| Error::os("fstat", cause))?;
        let sharing = if is_copy_on_write { COPY_ON_WRITE } else { MapFlags::SHARED };
        let mapping = Mapping::new(fd.as_fd(), len, sharing)?;
        let (file, is_write_sealed) = ((stat.st_dev, stat.st_ino), is_copy_on_write.into());
        let fd = ClosableFd::new(fd);
        let (owner, sync_call) = (None, None);
        Ok(Self { mapping, fd, owner, is_write_sealed, is_copy_on_write, file, sync_call })
    }

    /// Makes the kernel refuse every later write, except through existing shared mappings.
    /// `is_frozen` says that this process will not write either, which some kernels need.
    pub(crate) fn seal(&self, is_frozen: bool) -> Result<()> {
        if self.is_write_sealed() {
            return Ok(());
        }
        let fd = self.fd.get()?;
        let seals = if enforces_future_write()? {
            SealFlags::FUTURE_WRITE | SealFlags::SEAL
        } else {
            self.seal_without_writers(fd.as_fd(), is_frozen)?;
            SealFlags::SEAL
        };
        fs::fcntl_add_seals(&fd, seals)
            .map_err(|cause| Error::os("sealing against writes", cause))?;
        self.is_write_sealed.store(true, Relaxed);
        Ok(())
    }

    /// Uses `F_SEAL_WRITE`, which the kernel grants only once no shared mapping is writable.
    fn seal_without_writers(&self, fd: BorrowedFd<'_>, is_frozen: bool) -> Result<()> {
        let refusal = |remedy| {
            let reason = format!("this kernel does not enforce F_SEAL_FUTURE_WRITE; {remedy}");
            Err(Error::unavailable("a write seal", reason))
        };
        if !is_frozen {
            return refusal("freeze every storage of the pool before sealing it");
        }
        // SAFETY: `fd` is the mapped file, and frozen storage is never written.
        unsafe { self.mapping.make_private(fd) }?;
        match fs::fcntl_add_seals(fd, SealFlags::WRITE) {
            Err(Errno::BUSY) => refusal("seal the pool before lending from it, and before a fork"),
            Ok(()) if refuses_writers(fd)? => Ok(()),
            _ => refusal("nor F_SEAL_WRITE, so lend unsealed memory to peers that you trust"),
        }
    }

    pub(crate) fn is_write_sealed(&self) -> bool {
        self.is_write_sealed.load(Relaxed)
    }

    /// Has the kernel allocate the pages of `range` now, and not at their first touch.
    pub(crate) fn commit(&self, range: Range<usize>) -> Result<()> {
        let (fd, start, len) = (self.fd.get()?, range.start as u64, range.len() as u64);
        retry_on_intr(|| fs::fallocate(&fd, FallocateFlags::empty(), start, len))
            .map_err(|cause| Error::os("committing memory (is vm.overcommit_memory=2?)", cause))
    }

    pub(crate) fn resident_bytes(&self, range: Range<usize>) -> usize {
        self.mapping.resident_bytes(range)
    }

    /// Frees `pages`, which nobody holds, and returns false if another try may free more. Only those
    /// at either end can stay, as part of a huge page that the kernel failed to split.
    pub(crate) fn punch_and_check(&self, pages: Range<usize>) -> bool {
        if !kernel::frees_pages() {
            return true;
        }
        self.mapping.punch(pages.clone());
        let is_gone = |start| self.resident_bytes(start..start + page_size()) == 0;
        is_gone(pages.start) && is_gone(pages.end - page_size())
    }

    /// Keeps `khugepaged` from filling `holes` again, which it does to make a huge page of a few
    /// small ones where `shmem_enabled` lets it.
    pub(crate) fn keep_holes_open(&self, holes: &[Range<usize>]) {
        let is_inside_a_huge_page = |edge: usize| !edge.is_multiple_of(huge_page_size());
        if holes.iter().any(|hole| is_inside_a_huge_page(hole.start | hole.end)) {
            self.mapping.avoid_huge_pages();
        }
    }

    /// Maps the same pages again. The new mapping gets its own copy of each page that it writes.
    pub(super) fn map_privately(&self) -> Result<Mapping> {
        Mapping::new(self.fd.get()?.as_fd(), self.size(), COPY_ON_WRITE)
    }

    /// Maps the first `len` bytes of a DMA-BUF, or of a memfd sealed against shrinking. A
    /// write-sealed memfd is mapped copy-on-write. Storage in a DMA-BUF brackets the CPU's access
    /// with `DMA_BUF_IOCTL_SYNC`, in every process.
    pub fn from_fd(fd: OwnedFd, len: usize) -> Result<Self> {
        let sync_call = dma_buf::sync_call_for(fd.as_fd())?;
        let seals = if sync_call.is_some() {
            memfd::check_size(fd.as_fd(), len as u64, "segment")?;
            SealFlags::empty()
        } else {
            memfd::check(fd.as_fd(), len as u64, "segment")?
        };
        let is_write_sealed = seals.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE);
        Ok(Self { sync_call, ..Self::map(fd, len, is_write_sealed)? })
    }

    pub(crate) fn is_dma_buf(&self) -> bool {
        self.sync_call.is_some()
    }

    /// Starts or ends the CPU's access, if this is a DMA-BUF.
    pub(super) fn sync(&self, flags: u8) -> Result<()> {
        self.sync_call.map_or(Ok(()), |sync| sync(self.fd.get()?.as_fd(), flags))
    }

    /// Attaches the value whose drop gives the memory back, such as a camera's buffer. Once the
    /// memory is adopted, `owner` is dropped after the last holder in any process has let go.
    pub fn with_owner(mut self, owner: impl Send + Sync + 'static) -> Self {
        self.owner = Some(Box::new(owner));
        self
    }

    /// A new descriptor of the memory.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.fd.get()?.try_clone().map_err(|cause| Error::os("dup", cause))
    }
}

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
        if self.fd.is_open() && overcommit::is_strict() {
            self.commit(range.clone())?;
        }
        if in_bulk {
            for start in huge_pages_within(range, huge_page_size()) {
                let refusal = self.mapping.collapse(start).err();
                let code = refusal.and_then(|cause| cause.raw_os_error());
                // Huge pages are optional, and these errors say that the kernel has none to give.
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
        // Write-sealed segments are few, and a copy-on-write view needs their descriptor. A
        // DMA-BUF needs its own for every access.
        if !self.is_write_sealed() && !self.is_dma_buf() {
            self.fd.close();
        }
    }
}

/// gVisor accepts `F_SEAL_FUTURE_WRITE` and ignores it. It is tried on a file of its own, since
/// receivers map a file that has the seal copy-on-write, whether or not it holds.
fn enforces_future_write() -> Result<bool> {
    let _guard = delay_fork();
    let file = memfd::create_with("tensorlend-seal", 1, SealFlags::empty())?;
    Ok(fs::fcntl_add_seals(&file, SealFlags::FUTURE_WRITE).is_ok()
        && refuses_writers(file.as_fd())?)
}

/// Whether the kernel refuses a new shared, writable mapping of `fd`.
fn refuses_writers(fd: BorrowedFd<'_>) -> Result<bool> {
    // A child that inherited the mapping would be a writer for good.
    let _guard = delay_fork();
    match MmapOptions::new().len(1).map_raw(&fd) {
        Ok(_) => Ok(false),
        Err(cause) if cause.raw_os_error() == Some(libc::EPERM) => Ok(true),
        Err(cause) => Err(Error::os("testing a write seal", cause)),
    }
}

/// The starts of the huge pages that lie wholly in `range`. One that reached beyond it would take
/// memory that nobody has asked for: up to 512 MiB.
fn huge_pages_within(range: Range<usize>, size: usize) -> impl Iterator<Item = usize> {
    (range.start.div_ceil(size)..range.end / size).map(move |page| page * size)
}

/// Whether the kernel gives huge pages to shared memory, and why not. Without them, fresh memory
/// is slower to fault in; nothing else changes.
pub fn huge_pages() -> Result<()> {
    SharedMemory::create(huge_page_size())?.mapping.collapse(0).map_err(|cause| {
        Error::unavailable("MADV_COLLAPSE", format!("{cause}; it needs Linux 6.1 or later"))
    })
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn only_huge_pages_inside_the_fresh_range_are_asked_for() {
        assert!(huge_pages_within(2..8, 2).eq([2, 4, 6]));
        assert!(huge_pages_within(2..70, 32).eq([32]));
        assert_eq!(huge_pages_within(2..4, 512).count(), 0);
    }
}
