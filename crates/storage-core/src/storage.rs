//! Storage: reference-counted bytes on a device, first unique and then shared.
#![allow(unsafe_code, reason = "makes slices of mapped memory")]

use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{fmt, slice};

use storage_os::{Backoff, Generation};

use crate::backend::Memory;
use crate::block::{Block, BlockOwner};
use crate::block_ref::BlockRef;
use crate::ledger::{Lease, Scanner};
use crate::pool::PoolState;
use crate::segment::Backing;
use crate::{Device, Error, Result, Stream};

/// How a storage is shared. It holds in every process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharing {
    /// Nobody writes the storage.
    Frozen,
    /// Every holder may write the storage, and sees the others' writes.
    Writable,
}

/// An identity that is equal for live storages of one process that cover the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StorageId {
    backing: usize,
    offset: usize,
    len: usize,
}

/// Storage that nobody else can see yet, and so may be written freely.
///
/// A `StorageMut` inherited through `fork` refuses access, since the parent may be writing it.
pub struct StorageMut(pub(crate) BlockRef);

/// Shared storage. Clones are cheap; the bytes stay valid until the last holder in any process
/// has dropped them or died.
#[derive(Clone)]
pub struct Storage {
    pub(crate) block: BlockRef,
}

/// The methods that do not depend on who else has the storage.
macro_rules! common_methods {
    ($block:tt) => {
        /// The length in bytes.
        #[inline]
        pub fn len(&self) -> usize {
            self.$block.len
        }

        /// Whether the length is zero.
        pub fn is_empty(&self) -> bool {
            self.len() == 0
        }

        /// The device that has the bytes.
        #[inline]
        pub fn device(&self) -> Device {
            if self.$block.is_host { Device::CPU } else { self.$block.backing().device }
        }

        /// Copies bytes to the host, after the work on the recorded streams.
        pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
            self.block()?.read(offset, into)
        }

        /// The address of the first byte, for memory that the host can address. It is valid while
        /// this storage lives, and not to be written once frozen.
        #[inline]
        pub fn host_ptr(&self) -> Result<NonNull<u8>> {
            host_ptr(self.block()?)
        }

        /// The allocation that the bytes are part of and their offset in it, for back ends.
        /// Access through it is not ordered after the recorded streams.
        ///
        /// # Safety
        ///
        /// Touch only this storage's range, and write only where the storage itself allows it.
        pub unsafe fn memory(&self) -> Result<(&dyn Memory, usize)> {
            self.block().map(|block| (block.backing().memory(), block.offset))
        }

        /// The device's address of the first byte, if its back end has addresses.
        pub fn device_address(&self) -> Result<Option<u64>> {
            let block = self.block()?;
            let start = block.backing().memory().device_address();
            Ok(start.map(|start| start.wrapping_add(block.offset as u64)))
        }

        /// Notes that `stream` has work on the bytes, now or later. Lending, copies and reuse after
        /// a drop then come after that work. This does nothing for host memory.
        pub fn record_stream(&self, stream: Stream) {
            self.$block.record_stream(stream);
        }

        /// The streams that have been recorded.
        pub fn streams(&self) -> Result<Vec<Stream>> {
            Ok(self.block()?.streams().into_vec())
        }

        /// Waits for the work on the recorded streams. In a DMA-BUF that may be written, it also
        /// makes the CPU and devices see each other's writes so far.
        pub fn synchronize(&self) -> Result<()> {
            self.block()?.synchronize().and_then(|()| self.$block.flush_cpu_writes())
        }
    };
}

impl StorageMut {
    /// Takes over memory from elsewhere, such as [`SharedMemory`](crate::host::SharedMemory) or
    /// [`PrivateMemory`](crate::host::PrivateMemory), and drops it after the last holder in any
    /// process has let go. A memfd or DMA-BUF that a pool or a live storage of this process already
    /// covers is refused with [`Error::Invalid`]. For buffers that are filled again and again, a
    /// [`BufferSet`](crate::BufferSet) costs far less.
    ///
    /// ```
    /// use storage_core::host::SharedMemory;
    /// use storage_core::{Device, StorageMut};
    ///
    /// // Dropping a camera's guard would queue its buffer for the next frame.
    /// let guard = Box::new("buffer 3");
    /// let memory = SharedMemory::create(4096)?.with_owner(guard);
    /// let frame = StorageMut::adopt(memory, Device::CPU)?.freeze();
    /// assert_eq!(frame.len(), 4096);
    /// # Ok::<(), storage_core::Error>(())
    /// ```
    pub fn adopt(memory: impl Memory, device: Device) -> Result<Self> {
        Self::adopt_boxed(Box::new(memory), device)
    }

    /// [`StorageMut::adopt`], for memory that is already boxed.
    pub fn adopt_boxed(memory: Box<dyn Memory>, device: Device) -> Result<Self> {
        let backing = Backing::adopt(memory, device)?;
        let len = backing.size;
        if backing.memory().is_exportable() {
            return Ok(Self(Block::pooled(PoolState::adopt(backing)?, len)));
        }
        Ok(Self(Block::create(
            BlockOwner::Private(Arc::new(backing)),
            0,
            len,
            Generation::current(),
        )))
    }

    #[inline]
    pub(crate) fn block(&self) -> Result<&Block> {
        if !self.0.generation.is_current() {
            return Err(Error::Inherited { what: "unshared storage" });
        }
        Ok(&self.0)
    }

    common_methods!(0);

    /// The bytes of host storage. Nothing else may write them: see [Soundness](crate#soundness).
    #[inline]
    pub fn as_slice(&self) -> Result<&[u8]> {
        let start = host_slice_start(self.block()?)?;
        // SAFETY: the block keeps the range mapped, and `&self` excludes its only writer.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr(), self.len()) })
    }

    /// The bytes of host storage, to write. Nothing else may use them: see
    /// [Soundness](crate#soundness).
    #[inline]
    pub fn as_mut_slice(&mut self) -> Result<&mut [u8]> {
        let start = host_slice_start(self.block()?)?;
        // SAFETY: the block keeps the range mapped, and no other storage covers it.
        Ok(unsafe { slice::from_raw_parts_mut(start.as_ptr(), self.len()) })
    }

    /// Copies bytes from the host, after the work on the recorded streams.
    pub fn write(&mut self, offset: usize, from: &[u8]) -> Result<()> {
        self.block()?.write(offset, from)
    }

    /// Shares the storage read-only.
    #[inline]
    pub fn freeze(self) -> Storage {
        self.share(Sharing::Frozen)
    }

    /// Shares the storage so that every holder may write it.
    pub fn share_writable(self) -> Storage {
        self.share(Sharing::Writable)
    }

    /// Shares the storage in the given way.
    #[inline]
    pub fn share(self, sharing: Sharing) -> Storage {
        self.0.access.is_inherited_unshared.store(!self.0.generation.is_current(), Relaxed);
        self.0.end_cpu_access();
        if let Some((lease, slot)) = self.0.hold() {
            lease.segment.records.set_sharing(slot, sharing);
        }
        Storage::new(self.0, sharing)
    }
}

impl Storage {
    #[inline]
    pub(crate) fn new(block: BlockRef, sharing: Sharing) -> Self {
        block.access.is_frozen.store(sharing == Sharing::Frozen, Relaxed);
        Self { block }
    }

    #[inline]
    pub(crate) fn block(&self) -> Result<&Block> {
        if self.block.access.is_inherited_unshared.load(Relaxed) {
            return Err(Error::Inherited { what: "unshared storage" });
        }
        if !self.block.is_host && !self.block.backing().is_usable() {
            return Err(Error::Inherited { what: "device storage" });
        }
        Ok(&self.block)
    }

    common_methods!(block);

    /// Whether holders may write the storage.
    #[inline]
    pub fn sharing(&self) -> Sharing {
        if self.block.access.is_frozen.load(Relaxed) { Sharing::Frozen } else { Sharing::Writable }
    }

    /// Freezes shared-writable storage in place. It must be from a pool of this process, with no
    /// clone here, no holder elsewhere and no message that carries it. An error changes nothing.
    pub fn try_freeze(&mut self) -> Result<()> {
        // SAFETY: `&mut self` excludes any other use of this value.
        unsafe { freeze_in_place(self) }
    }

    /// An identity that tells whether two storages are the same bytes.
    #[inline]
    pub fn id(&self) -> StorageId {
        let backing = ptr::from_ref(self.block.backing()).addr();
        StorageId { backing, offset: self.block.offset, len: self.block.len }
    }

    /// The name of the route by which the memory came here; `None` in the process that made it.
    pub fn route(&self) -> Option<&str> {
        Some(self.block.hold()?.0.segment.route.as_ref()?.name())
    }

    /// The bytes of frozen host storage. No peer may write them: see [Soundness](crate#soundness).
    #[inline]
    pub fn as_slice(&self) -> Result<&[u8]> {
        let start = host_slice_start(self.block()?)?;
        if self.sharing() != Sharing::Frozen {
            return Err(Error::NotFrozen);
        }
        // SAFETY: the block keeps the range mapped and from reuse, and frozen bytes have no writer.
        Ok(unsafe { slice::from_raw_parts(start.as_ptr(), self.len()) })
    }

    /// Copies bytes into shared-writable storage. Holders order their accesses themselves.
    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        if self.sharing() != Sharing::Writable {
            return Err(Error::Frozen);
        }
        self.block()?.write(offset, from).and_then(|()| self.block.flush_cpu_writes())
    }

    /// Waits until no other process holds the storage and it is not on its way to one. Returns
    /// false if `timeout` passes first. Only the process that allocated the storage can ask, and a
    /// storage that has been lent back to that process counts as a holder.
    pub fn wait_until_released(&self, timeout: Duration) -> Result<bool> {
        let Some((lease, slot)) = self.owner_lease_and_slot()? else { return Ok(true) };
        let deadline = Instant::now().checked_add(timeout);
        let (mut scanner, mut backoff) = (Scanner::default(), Backoff::default());
        while scanner.is_held_by_live_process(lease.ledger(), slot, lease.column()) {
            if !backoff.sleep(deadline) {
                return Ok(false);
            }
            scanner.forget_liveness();
        }
        Ok(true)
    }

    /// How many leases hold the storage now: unopened handles, and other processes once for each
    /// way that it reached them. Only the process that allocated the storage can ask.
    pub fn holders(&self) -> Result<usize> {
        let Some((lease, slot)) = self.owner_lease_and_slot()? else { return Ok(0) };
        Ok(Scanner::default().count_holders(lease.ledger(), slot, lease.column()))
    }

    fn owner_lease_and_slot(&self) -> Result<Option<(&Arc<Lease>, u32)>> {
        match self.block()?.hold() {
            Some((lease, _)) if !lease.segment.is_own() => {
                Err(Error::invalid("storage", "another process allocated it"))
            }
            hold => Ok(hold),
        }
    }
}

/// [`Storage::try_freeze`], for a caller that cannot have a unique reference.
///
/// # Safety
///
/// No other thread may write, clone or lend through this very reference during the call.
pub unsafe fn freeze_in_place(storage: &Storage) -> Result<()> {
    let block = storage.block()?;
    if storage.sharing() == Sharing::Frozen {
        return Ok(());
    }
    let refusal = |why| Err(Error::invalid("storage", format!("it cannot be frozen: {why}")));
    // Adopted and private memory can have views that no count shows.
    let hold = storage.owner_lease_and_slot()?.filter(|_| !block.backing().adopted);
    let Some((lease, slot)) = hold else { return refusal("it is not from a pool") };
    if storage.block.count() != 1 {
        return refusal("a tensor, array, token or raw address of this process views it");
    }
    if lease.is_shared_with_child()
        || lease.holds_on(slot) != 1
        || Scanner::default().is_held_by_live_process(lease.ledger(), slot, lease.column())
    {
        return refusal("another process holds it, or a message carries it");
    }
    lease.segment.records.set_sharing(slot, Sharing::Frozen);
    block.end_cpu_access();
    block.access.is_frozen.store(true, Relaxed);
    Ok(())
}

#[inline]
fn host_ptr(block: &Block) -> Result<NonNull<u8>> {
    let start = NonNull::new(ptr::with_exposed_provenance_mut::<u8>(block.host_address));
    let Some(start) = start else { return Err(Error::NotHost { device: block.backing().device }) };
    block.start_cpu_access()?;
    // SAFETY: a block's offset lies within its backing.
    Ok(unsafe { start.add(block.offset) })
}

/// Device memory gives no slice even where the host can address it: streams may be writing.
#[inline]
fn host_slice_start(block: &Block) -> Result<NonNull<u8>> {
    match block.is_host {
        true => host_ptr(block),
        false => Err(Error::NotHost { device: block.backing().device }),
    }
}

impl fmt::Debug for StorageMut {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StorageMut({} bytes on {})", self.len(), self.device())
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Storage({} bytes on {}, {:?})", self.len(), self.device(), self.sharing())
    }
}
