//! A fixed set of adopted buffers, which go round between their owner and the holders of frames.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use storage_os::{Backoff, lock};

use super::PoolState;
use crate::backend::Memory;
use crate::block::Block;
use crate::long_wait::LongWait;
use crate::segment::Backing;
use crate::{Device, Error, Result, StorageMut};

/// Buffers that a camera or a decoder fills again and again. They are adopted once, so after its
/// first frame a buffer costs no mapping and no page fault, here or in a receiver.
///
/// At first every buffer is the owner's, to queue with its driver. [`BufferSet::take`] turns a
/// filled one into storage, and [`BufferSet::reclaim`] says when it may be queued again. Any
/// number of threads may use the set, in the process that made it. Frames outlive their set.
///
/// ```
/// use std::time::Duration;
///
/// use storage_core::host::SharedMemory;
/// use storage_core::{BufferSet, Device};
///
/// // For a driver's DMA-BUFs, use `SharedMemory::from_fd`.
/// let buffers = [SharedMemory::create(4096)?, SharedMemory::create(4096)?];
/// let set = BufferSet::adopt(buffers, Device::CPU)?;
///
/// let frame = set.take(1)?.freeze(); // The driver has filled buffer 1.
/// assert_eq!(set.reclaim(Duration::ZERO)?, None);
/// drop(frame); // Here, and in each process that it was sent to.
/// assert_eq!(set.reclaim(Duration::ZERO)?, Some(1));
/// # Ok::<(), storage_core::Error>(())
/// ```
pub struct BufferSet {
    /// Buffer `n` is the pool's segment `n`.
    pool: Arc<PoolState>,
    len: usize,
    /// The buffers that have been taken and not reclaimed, oldest first.
    taken: Mutex<Vec<u32>>,
}

impl BufferSet {
    /// Takes over `buffers`, which are numbered from zero. Each is checked as
    /// [`StorageMut::adopt`] checks it, and is dropped once the set and its last holder are gone.
    pub fn adopt<M: Memory>(buffers: impl IntoIterator<Item = M>, device: Device) -> Result<Self> {
        let backing = |(index, memory): (usize, M)| {
            let backing = Backing::adopt(Box::new(memory), device)?;
            if !backing.memory().is_exportable() {
                let reason = format!("buffer {index} is private memory, which cannot be lent");
                return Err(Error::invalid("buffer set", reason));
            }
            backing.is_reused.store(true, Relaxed);
            Ok(backing)
        };
        let backings: Vec<_> =
            buffers.into_iter().enumerate().map(backing).collect::<Result<_>>()?;
        let len = backings.len();
        if len == 0 {
            return Err(Error::invalid("buffer set", "it has no buffer"));
        }
        let pool = PoolState::over("buffers", device, backings)?;
        Ok(Self { pool, len, taken: Mutex::new(Vec::with_capacity(len)) })
    }

    /// The number of buffers.
    #[allow(clippy::len_without_is_empty, reason = "a set is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }

    /// The whole of buffer `index`, which its driver has finished filling. Nothing else may write
    /// the buffer until [`BufferSet::reclaim`] has returned `index`, and until then this fails.
    pub fn take(&self, index: usize) -> Result<StorageMut> {
        self.check_owner()?;
        if index >= self.len {
            return Err(Error::invalid("buffer", format!("{index} is not below {}", self.len)));
        }
        let (mut taken, segment) = (lock(&self.taken), index as u32);
        if taken.contains(&segment) {
            let reason = format!("{index} is out; use it again once `reclaim` has returned it");
            return Err(Error::invalid("buffer", reason));
        }
        taken.push(segment);
        let allocation = self.pool.hold_segment(segment);
        // The checks for aliasing must not take this storage for the buffer's last, shared frame.
        allocation.lease.segment.records.forget_sharing(allocation.span.slot);
        let len = allocation.span.size;
        Ok(StorageMut(Block::pooled(allocation, len)))
    }

    /// Waits up to `timeout` for a taken buffer that no living process holds and no message
    /// carries, and returns its index, once for each `take`. A zero timeout only looks.
    ///
    /// A holder lets go without a system call, so a wait looks again at growing intervals, which
    /// end at 20 ms.
    pub fn reclaim(&self, timeout: Duration) -> Result<Option<usize>> {
        self.check_owner()?;
        let (deadline, mut pauses) = (Instant::now().checked_add(timeout), Backoff::default());
        let mut wait = LongWait::default();
        loop {
            let found = self.try_reclaim();
            if found.is_some() || !pauses.sleep(deadline) {
                return Ok(found);
            }
            wait.note(format_args!("no buffer of a set of {} has come back", self.len));
        }
    }

    fn try_reclaim(&self) -> Option<usize> {
        let mut taken = lock(&self.taken);
        let position = self.pool.with_lock(|inner| {
            inner.allocator.sweep_with_dead_columns();
            taken.iter().position(|&segment| inner.allocator.segment(segment).is_empty())
        })?;
        Some(taken.remove(position) as usize)
    }

    /// Call this before taking a lock, which in a forked child may be held for ever.
    fn check_owner(&self) -> Result<()> {
        self.pool.generation.is_current().then_some(()).ok_or(Error::inherited("buffer set"))
    }
}

impl Drop for BufferSet {
    fn drop(&mut self) {
        if self.check_owner().is_ok() {
            self.pool.with_lock(|inner| {
                let backings = inner.allocator.segments().map(|(_, segment)| segment.backing());
                backings.for_each(|backing| backing.is_reused.store(false, Relaxed));
            });
            self.pool.abandon();
        }
    }
}

impl fmt::Debug for BufferSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "BufferSet({} buffers)", self.len)
    }
}
