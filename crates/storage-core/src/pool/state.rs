//! A pool's state in one process. Storages keep it alive after the `Pool` itself is dropped.

use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use std::time::Duration;

use storage_os::{Backoff, ForkHook, Generation, Registration};
use storage_os::{failpoint, lock, on_fork, schedule, try_lock};

use super::allocator::{Allocator, Placement, Request};
use super::fresh_pages::FreshPages;
use super::segment_state::{CHUNK, SegmentState, Span};
use super::settings::{Settings, Source};
use super::{events, neighbours};
use crate::backend::backend;
use crate::ledger::Lease;
use crate::segment::Backing;
use crate::{Device, Error, Result, Uuid, orphans};

/// The idle timeout of a pool that had none and has been dropped, so that nobody can trim it.
const DROPPED_POOL_TIMEOUT: Duration = Duration::from_millis(500);

pub(crate) struct PoolState {
    settings: Settings,
    inner: Mutex<Inner>,
    /// Held while growing on a device. That can wait for running kernels, so it unlocks `inner`, and
    /// this keeps a second growth from passing the budget.
    device_growth: Mutex<()>,
    pub generation: Generation,
    _registration: Registration,
}

#[derive(Default)]
pub(super) struct Inner {
    pub allocator: Allocator,
    is_ticking: bool,
    /// No allocation can follow, so each segment is freed as soon as possible.
    is_closed: bool,
    is_draining: bool,
    is_sealed: bool,
}

/// A span on which this process has just counted its hold.
#[derive(Clone)]
pub(crate) struct Allocation {
    pub lease: Arc<Lease>,
    pub span: Span,
    pub pool: Arc<PoolState>,
}

impl Allocation {
    /// Gives up the hold. Call this once, however often the allocation was cloned.
    #[inline(always)]
    pub fn release(&self) {
        self.lease.release(self.span.slot);
        self.pool.release(self.span);
    }
}

impl PoolState {
    pub(super) fn new(settings: Settings) -> Arc<Self> {
        let pool = Arc::new_cyclic(|this: &Weak<Self>| Self {
            settings,
            inner: Mutex::default(),
            device_growth: Mutex::default(),
            generation: Generation::current(),
            _registration: on_fork(this.clone()),
        });
        if !pool.settings.device.is_host() && pool.settings.idle_timeout.is_some() {
            neighbours::add(pool.settings.device, &pool);
        }
        pool
    }

    /// Wraps adopted memory in a closed pool of one segment and one block.
    pub fn adopt(backing: Backing) -> Result<Allocation> {
        let pool = Self::over("adopted", backing.device, vec![backing])?;
        lock(&pool.inner).is_closed = true;
        Ok(pool.hold_segment(0))
    }

    /// A pool that never grows, whose segments are adopted memory with one slot each.
    pub(super) fn over(name: &str, device: Device, backings: Vec<Backing>) -> Result<Arc<Self>> {
        let pool = Self::new(Settings {
            name: Some(name.into()),
            backend: backend(device.backend())?,
            device,
            uuid: if device.is_host() { Uuid::default() } else { device.info()?.uuid },
            granularity: 1,
            budget: backings.iter().map(|backing| backing.size).sum(),
            alignment: 1,
            idle_timeout: None,
            source: Source::Backend(None),
        });
        for backing in backings {
            let segment = SegmentState::new(backing, 1, &pool.settings)?;
            lock(&pool.inner).allocator.add_segment(segment);
        }
        Ok(pool)
    }

    /// Allocates the whole of `segment`, which must be empty.
    pub(super) fn hold_segment(self: &Arc<Self>, segment: u32) -> Allocation {
        let allocator = &mut lock(&self.inner).allocator;
        let size = allocator.segment(segment).backing().size;
        let span = allocator.carve(segment, 0, size);
        self.hold(allocator, span)
    }

    #[inline(always)]
    fn hold(self: &Arc<Self>, allocator: &mut Allocator, span: Span) -> Allocation {
        let lease = allocator.mark_live(span).lease.clone();
        lease.hold_new(span.slot);
        if matches!(self.settings.source, Source::Sealable) {
            // A seal must not take this storage for the frozen one that had the slot before.
            lease.segment.records.forget_sharing(span.slot);
        }
        failpoint("block allocated");
        Allocation { lease, span, pool: self.clone() }
    }

    /// Allocates a released block of the same size, if there is one.
    #[inline(always)]
    pub(super) fn reuse(self: &Arc<Self>, len: usize) -> Option<Allocation> {
        let mut inner = lock(&self.inner);
        if inner.is_sealed {
            return None;
        }
        let span = inner.allocator.reuse(self.settings.size_for(len))?;
        Some(self.hold(&mut inner.allocator, span))
    }

    /// Carves one block for each of `lens`, which is not empty, from one range.
    #[cold]
    pub(super) fn carve(
        self: &Arc<Self>,
        lens: &[usize],
        is_part: bool,
    ) -> Result<Vec<Allocation>> {
        let mut was_trimmed = false;
        match self.try_carve(lens, is_part, &mut was_trimmed) {
            // The cgroup may have room once this pool's idle pages and the orphans' have gone.
            Err(Error::Budget { .. }) if was_trimmed => {
                orphans::visit_all();
                self.try_carve(lens, is_part, &mut was_trimmed)
            }
            Err(error) if error.is_out_of_memory() && neighbours::trim(self.settings.device) => {
                self.try_carve(lens, is_part, &mut was_trimmed)
            }
            result => result,
        }
    }

    fn try_carve(
        self: &Arc<Self>,
        lens: &[usize],
        is_part: bool,
        was_trimmed: &mut bool,
    ) -> Result<Vec<Allocation>> {
        let total = self.settings.total_size(lens);
        let inner = lock(&self.inner);
        if inner.is_sealed {
            return Err(Error::invalid("pool", "it is sealed"));
        }
        if total > self.settings.budget {
            return Err(inner.allocator.over_budget(total, &self.settings));
        }
        let room = self.settings.budget.saturating_sub(inner.allocator.reserved());
        let class = self.settings.size_class(total, room);
        let request = Request { size: total, spans: lens.len(), is_part, class };
        let (mut inner, Placement { segment, mut offset, cold }) = self.place(inner, request)?;
        let allocator = &mut inner.allocator;
        let carve_next = |&len: &usize| {
            let span = allocator.carve(segment, offset, self.settings.size_for(len));
            offset += span.size;
            self.hold(allocator, span)
        };
        let blocks: Vec<_> = lens.iter().map(carve_next).collect();
        let Some(cold) = cold else { return Ok(blocks) };

        // A pool that has only ever held a few small tensors is not worth a huge page.
        let in_bulk = total >= CHUNK / 4 || allocator.warm_bytes() >= 2 * CHUNK;
        allocator.segment(segment).set_warm(&cold, true);
        if total > CHUNK && self.settings.frees_single_pages() {
            allocator.make_up_for(cold.len());
        }
        let reserved = allocator.reserved();
        drop(inner);
        let pages = FreshPages {
            memory: blocks[0].lease.segment.backing.memory(),
            in_bulk,
            is_charged: self.settings.makes_memfds(),
            refusal: &|headroom| self.settings.over_limit(total, reserved, headroom),
        };
        if let Err(error) = pages.prepare(cold.clone()) {
            self.with_lock(|inner| {
                inner.allocator.segment(segment).set_warm(&cold, false);
                inner.allocator.undo(blocks.iter().map(|block| block.span));
            });
            *was_trimmed = true;
            return Err(error);
        }
        Ok(blocks)
    }

    /// Finds room for `request`, in a new segment if need be.
    fn place<'a>(
        &'a self,
        mut inner: MutexGuard<'a, Inner>,
        request: Request,
    ) -> Result<(MutexGuard<'a, Inner>, Placement)> {
        let mut turn = None;
        loop {
            if let Some(placement) = inner.allocator.find_placement(request) {
                return Ok((inner, placement));
            } else if self.settings.device.is_host() || turn.is_some() {
                break;
            }
            // The growth that this waits for may make room.
            drop(inner);
            turn = Some(lock(&self.device_growth));
            inner = lock(&self.inner);
        }
        let sizes = inner.allocator.plan_growth(request, &self.settings)?;
        let kept = turn.is_none().then_some(inner);
        let memory = self.settings.allocate(sizes)?;
        let mut inner = kept.unwrap_or_else(|| lock(&self.inner));
        let placement = inner.allocator.grow(memory, request, &self.settings)?;
        Ok((inner, placement))
    }

    #[inline(always)]
    fn release(self: &Arc<Self>, span: Span) {
        if !self.generation.is_current() {
            return;
        }
        let mut inner = lock(&self.inner);
        let was_last = inner.allocator.release(span);
        if was_last && inner.is_closed {
            drop(inner);
            self.close();
        } else if !inner.is_ticking {
            inner.is_ticking = true;
            drop(inner);
            self.start_ticking();
        }
    }

    #[cold]
    fn start_ticking(self: &Arc<Self>) {
        let once_dropped = || lock(&self.inner).is_closed.then_some(DROPPED_POOL_TIMEOUT);
        let Some(timeout) = self.settings.idle_timeout.or_else(once_dropped) else { return };
        let period = (timeout / 2).max(Duration::from_millis(1));
        let pool = Arc::downgrade(self);
        // If the timer cannot start, idle memory stays until `trim`, which is harmless.
        let _ = schedule(period, move || {
            pool.upgrade()?.with_lock(|inner| {
                inner.is_ticking = inner.allocator.tick();
                inner.is_ticking.then_some(period)
            })
        });
    }

    /// Runs `work` under the lock, and drops the segments that it retired after unlocking.
    pub(super) fn with_lock<R>(&self, work: impl FnOnce(&mut Inner) -> R) -> R {
        let mut inner = lock(&self.inner);
        let before = events::Size::if_wanted(&inner.allocator);
        let result = work(&mut inner);
        events::report_trimming(&self.settings, before, &inner.allocator);
        let retired = mem::take(&mut inner.allocator.retired);
        drop(inner);
        drop(retired);
        result
    }

    pub(super) fn seal(&self) -> Result<()> {
        self.with_lock(|inner| {
            inner.is_sealed = true;
            // Trim first, since sealed pages cannot be given back one by one.
            inner.allocator.trim();
            inner.allocator.segments().try_for_each(|(_, segment)| segment.seal())
        })
    }

    /// Closes the pool as its last `Pool` is dropped. Its storages keep some segments here, so the
    /// timer must go on freeing what other processes release in those.
    pub(super) fn abandon(self: &Arc<Self>) {
        self.close();
        let needs_timer = |inner: &mut Inner| {
            inner.is_ticking = inner.allocator.has_lent_spans();
            inner.is_ticking
        };
        if self.settings.idle_timeout.is_none() && self.with_lock(needs_timer) {
            self.start_ticking();
        }
    }

    /// Drops each segment that no local storage covers: at once if its memory outlives the
    /// exporter, and otherwise when the other processes have released it.
    #[cold]
    fn close(self: &Arc<Self>) {
        if self.with_lock(|inner| !mem::replace(&mut inner.is_draining, true) & inner.drain()) {
            let (pool, mut backoff) = (self.clone(), Backoff::default());
            // If the timer cannot start, the task stays queued, and so the memory stays valid.
            let _ = schedule(backoff.step(), move || {
                pool.with_lock(Inner::drain).then(|| backoff.step())
            });
        }
    }
}

impl Inner {
    /// Retires every segment that can go. Returns true while some wait for other processes.
    fn drain(&mut self) -> bool {
        self.is_closed = true;
        self.allocator.trim();
        self.allocator.retire(|it| it.live == 0 && it.backing().memory().outlives_exporter());
        self.is_draining = self.allocator.segments().any(|(_, segment)| segment.live == 0);
        self.is_draining
    }
}

impl ForkHook for PoolState {
    fn in_child(&self) {
        // Inherited storages keep their own segments. The others must not stay mapped in the child.
        let allocator = try_lock(&self.inner).map(|mut inner| mem::take(&mut inner.allocator));
        drop(allocator);
    }
}
