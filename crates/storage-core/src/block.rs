//! A block: one hold on a range of a segment, released when its last local storage is dropped.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use smallvec::SmallVec;
use storage_os::{Backoff, Generation, Timer, failpoints::is_planted, lock, schedule};

use crate::backend::backend;
use crate::block_ref::BlockRef;
use crate::host::CpuAccess;
use crate::ledger::Lease;
use crate::pool::Allocation;
use crate::segment::Backing;
use crate::{Error, Result, Stream};

/// What keeps a block's bytes valid, and is told when the block is dropped.
#[derive(Clone)]
pub(crate) enum BlockOwner {
    /// Memory that cannot leave this process.
    Private(Arc<Backing>),
    /// A block that arrived from a lease sender or a handle.
    Received { lease: Arc<Lease>, slot: u32 },
    /// A block that this process allocated or adopted.
    Pooled(Allocation),
}

impl BlockOwner {
    #[inline]
    fn backing(&self) -> &Backing {
        match self {
            Self::Private(backing) => backing,
            Self::Received { lease, .. } | Self::Pooled(Allocation { lease, .. }) => {
                &lease.segment.backing
            }
        }
    }

    #[inline(always)]
    fn release(&self) {
        match self {
            Self::Private(_) => {}
            Self::Received { .. } if is_planted("never-release") => {}
            Self::Received { lease, slot } => lease.release(*slot),
            Self::Pooled(allocation) => allocation.release(),
        }
    }
}

/// How a block may be used. Only its sole holder changes that.
#[derive(Default)]
pub(crate) struct Access {
    pub is_frozen: AtomicBool,
    /// A forked child shared a `StorageMut` that its parent may still be writing.
    pub is_inherited_unshared: AtomicBool,
}

pub(crate) struct Block {
    owner: BlockOwner,
    /// The range from `offset` to `offset + len` lies within the backing.
    pub offset: usize,
    pub len: usize,
    pub generation: Generation,
    /// `is_host` and `host_address` are copied from the backing, which is three pointers away.
    pub is_host: bool,
    pub host_address: usize,
    /// The access flags live in the block, so that a storage is a single pointer.
    pub access: Access,
    cpu: CpuAccess,
    /// The streams that have work on the block. Host memory never locks this mutex.
    streams: Mutex<SmallVec<[Stream; 2]>>,
}

impl Block {
    #[inline(always)]
    pub fn create(
        owner: BlockOwner,
        offset: usize,
        len: usize,
        generation: Generation,
    ) -> BlockRef {
        BlockRef::new(
            #[inline(always)]
            || {
                let (is_host, host_address) =
                    (owner.backing().device.is_host(), owner.backing().host_address);
                let (access, streams) = (Access::default(), Mutex::default());
                let cpu = CpuAccess::new(owner.backing().is_dma_buf);
                Self { owner, offset, len, generation, is_host, host_address, access, cpu, streams }
            },
        )
    }

    #[inline(always)]
    pub fn pooled(allocation: Allocation, len: usize) -> BlockRef {
        let (offset, generation) = (allocation.span.offset, allocation.pool.generation);
        Self::create(BlockOwner::Pooled(allocation), offset, len, generation)
    }

    /// The lease and slot that count this block.
    #[inline]
    pub fn hold(&self) -> Option<(&Arc<Lease>, u32)> {
        match &self.owner {
            BlockOwner::Private(_) => None,
            BlockOwner::Received { lease, slot } => Some((lease, *slot)),
            BlockOwner::Pooled(Allocation { lease, span, .. }) => Some((lease, span.slot)),
        }
    }

    #[inline]
    pub fn backing(&self) -> &Backing {
        self.owner.backing()
    }

    /// A pointer that, once upgraded, keeps the backing mapped without holding the block.
    pub fn mapping(&self) -> Weak<dyn Send + Sync> {
        match &self.owner {
            BlockOwner::Private(backing) => Arc::downgrade(backing) as _,
            BlockOwner::Received { lease, .. } | BlockOwner::Pooled(Allocation { lease, .. }) => {
                Arc::downgrade(&lease.segment) as _
            }
        }
    }

    #[inline]
    fn has_streams(&self) -> bool {
        !self.is_host && self.generation.is_current()
    }

    pub fn record_stream(&self, stream: Stream) {
        if self.has_streams() {
            let mut streams = lock(&self.streams);
            if !streams.contains(&stream) {
                streams.push(stream);
            }
        }
    }

    pub fn streams(&self) -> SmallVec<[Stream; 2]> {
        if self.has_streams() { lock(&self.streams).clone() } else { SmallVec::new() }
    }

    pub fn synchronize(&self) -> Result<()> {
        let device = self.backing().device;
        let wait = |stream| backend(device.backend())?.synchronize(device, stream);
        self.streams().into_iter().try_for_each(wait)
    }

    /// Call this before the CPU touches the bytes. Only a DMA-BUF needs it, and the next two.
    #[inline(always)]
    pub fn start_cpu_access(&self) -> Result<()> {
        if !self.cpu.is_needed() {
            return Ok(());
        }
        self.cpu.start(self.backing().memory(), !self.access.is_frozen.load(Relaxed))
    }

    /// Lets devices see what the CPU has written so far.
    #[inline]
    pub fn flush_cpu_writes(&self) -> Result<()> {
        if self.cpu.is_needed() { self.cpu.flush(self.backing().memory()) } else { Ok(()) }
    }

    /// Only the block's sole user may call this.
    #[inline(always)]
    pub fn end_cpu_access(&self) {
        if self.cpu.is_needed() {
            self.cpu.end(self.backing().memory());
        }
    }

    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Error::check_bounds(offset, into.len(), self.len)?;
        self.synchronize()?;
        self.start_cpu_access()?;
        self.backing().memory().read(self.offset + offset, into)
    }

    pub fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        Error::check_bounds(offset, from.len(), self.len)?;
        self.synchronize()?;
        self.start_cpu_access()?;
        self.backing().memory().write(self.offset + offset, from)
    }

    /// Fills this block, which nobody else has, from `offset` of another on the same device. The
    /// copy runs on the stream that was recorded last on `source`, after the others.
    #[allow(unsafe_code, reason = "keeps the contract of `Backend::copy`")]
    pub fn fill_on_device(&self, source: &Self, offset: usize) -> Result<()> {
        Error::check_bounds(offset, self.len, source.len)?;
        let (device, mut streams) = (self.backing().device, source.streams());
        let (backend, last) = (backend(device.backend())?, streams.pop());
        streams.into_iter().try_for_each(|stream| backend.synchronize(device, stream))?;
        let to = (self.backing().memory(), self.offset);
        let from = (source.backing().memory(), source.offset + offset);
        // SAFETY: each range lies within its block, and a block that nobody else has overlaps none.
        unsafe { backend.copy(device, to, from, self.len, last) }
    }

    /// Releases the hold once the device's work on the block is done, without blocking.
    #[cold]
    fn release_after_streams(&mut self) {
        let device = self.backing().device;
        let streams = mem::take(&mut *lock(&self.streams));
        let Ok(backend) = backend(device.backend()) else { return self.owner.release() };
        let (mut fences, mut unfenced) = (Vec::new(), Vec::new());
        for stream in streams {
            match backend.record(device, stream) {
                Ok(Some(fence)) => fences.extend((!fence.is_done()).then_some(fence)),
                _ => unfenced.push(stream),
            }
        }
        if fences.is_empty() && unfenced.is_empty() {
            return self.owner.release();
        }
        let (owner, mut backoff) = (self.owner.clone(), Backoff::default());
        let must_block = !unfenced.is_empty();
        let task = move || {
            for stream in unfenced.drain(..) {
                // A stream that cannot be waited for has no work left that can run.
                let _ = backend.synchronize(device, stream);
            }
            fences.retain(|fence| !fence.is_done());
            if fences.is_empty() {
                owner.release();
            }
            (!fences.is_empty()).then(|| backoff.step())
        };
        // If the thread cannot start, the task stays queued: the release is late, never early.
        static BLOCKING: Timer = Timer::new("tensorlend-wait");
        let now = Duration::ZERO;
        let _ = if must_block { BLOCKING.schedule(now, task) } else { schedule(now, task) };
    }
}

impl Drop for Block {
    #[inline(always)]
    fn drop(&mut self) {
        self.end_cpu_access();
        if self.has_streams() { self.release_after_streams() } else { self.owner.release() }
    }
}
