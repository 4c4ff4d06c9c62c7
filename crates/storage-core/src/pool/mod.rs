//! Pools carve storages from segments, and reclaim them once nobody holds them.
//!
//! | Module | Job |
//! |---|---|
//! | `state` | A pool in one process: locking, the idle timer, `fork` |
//! | `allocator` | Which block to hand out next; the budget |
//! | `free_lists` | Released blocks, by size |
//! | `segment_state` | One segment's free space, slots and idle pages |
//! | `events` | What a pool tells `tracing` |
//! | `extents` | Free ranges that merge |
//! | `sizing` | How large a new segment is |
//! | `fresh_pages` | Preparing new memory, within the cgroup's limit |
//! | `neighbours` | Trimming the other pools of a full device |
//! | `refusals` | The errors of a pool that has no room |
//! | `buffer_set` | A pool of adopted buffers, in which the caller picks the segment |

mod allocator;
mod buffer_set;
mod events;
mod extents;
mod free_lists;
mod fresh_pages;
mod neighbours;
mod refusals;
mod segment_state;
mod settings;
mod sizing;
mod state;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use allocator::PoolStats;
pub use buffer_set::BufferSet;
use settings::{Settings, Source};
pub(crate) use state::{Allocation, PoolState};
use storage_os::{Backoff, PerProcess, lock};

use crate::backend::{Memory, backend};
use crate::block::Block;
use crate::ledger::MAX_SLOTS;
use crate::long_wait::LongWait;
use crate::survey::checked_pool_name;
use crate::{Device, Error, Result, StorageMut};

/// A source of storage that can be lent. Clones share the pool, across threads too.
///
/// A peer that is lent one storage can read and write the whole segment around it, so a pool is the
/// unit of trust. Storages outlive their pool. In a forked child the pool starts empty.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    settings: Settings,
    state: PerProcess<Arc<PoolState>>,
}

/// Options for a [`Pool`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    name: Option<String>,
    device: Device,
    budget: Option<usize>,
    alignment: usize,
    idle_timeout: Option<Duration>,
    source: Source,
}

impl PoolBuilder {
    /// Names the pool in `tensorlend ps` and in events. A name is text of 1 to 64 bytes without
    /// control characters. It need not be unique, and the pool's peers can read it.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// The most bytes that the pool's segments may take. By default, three quarters of the
    /// device's memory; for the host, of RAM or the cgroup's limit. Whatever its budget, a host
    /// pool takes no fresh memory that its cgroup cannot spare.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = Some(bytes);
        self
    }

    /// Aligns every storage to a power of two from 64 (the default) to 4096. A device may ask
    /// for more, as CUDA's do for 512.
    pub fn alignment(mut self, bytes: usize) -> Self {
        self.alignment = bytes;
        self
    }

    /// How long memory may lie unused before it goes back to the system: 5 s by default. On a
    /// full device it goes back at once. With `None`, only [`Pool::trim`] gives it back.
    pub fn idle_timeout(mut self, timeout: Option<Duration>) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// Allocates memory that the named route can export, in place of memory for the best route.
    pub fn route(mut self, name: impl Into<String>) -> Self {
        self.source = Source::Backend(Some(name.into()));
        self
    }

    /// Lets a host pool be closed with [`Pool::seal`].
    pub fn sealable(mut self) -> Self {
        self.source = Source::Sealable;
        self
    }

    /// Has a host pool give pages back only with their whole segment.
    pub(crate) fn resident(mut self) -> Self {
        self.source = Source::Resident;
        self
    }

    /// Takes each segment from `source`, which is given its size, in place of the back end. Memory
    /// that [`StorageMut::adopt`] would refuse as already in use fails the allocation. Among this,
    /// [`PoolBuilder::route`] and [`PoolBuilder::sealable`], the last call counts.
    pub fn source(
        mut self,
        source: impl Fn(usize) -> Result<Box<dyn Memory>> + Send + Sync + 'static,
    ) -> Self {
        self.source = Source::Custom(Arc::new(source));
        self
    }

    /// Makes the pool. It takes no memory until the first allocation.
    pub fn build(self) -> Result<Pool> {
        if !self.alignment.is_power_of_two() || !(64..=4096).contains(&self.alignment) {
            let reason = format!("{} is not a power of two from 64 to 4096", self.alignment);
            return Err(Error::invalid("alignment", reason));
        }
        if matches!(self.source, Source::Sealable) && !self.device.is_host() {
            return Err(Error::invalid("pool", format!("{} cannot be sealed", self.device)));
        }
        let (backend, info) = (backend(self.device.backend())?, self.device.info()?);
        if let Source::Backend(Some(name)) = &self.source {
            self.device.route(name)?.viable(self.device)?;
        }
        let alignment = self.alignment.max(info.alignment.min(4096).next_power_of_two());
        let granularity = info.granularity.max(alignment);
        let budget = self.budget.unwrap_or(info.memory / 4 * 3).min(isize::MAX as usize / 2);
        let settings = Settings {
            name: self.name.as_deref().map(checked_pool_name).transpose()?,
            backend,
            device: self.device,
            uuid: info.uuid,
            granularity,
            budget: budget.next_multiple_of(granularity),
            alignment,
            idle_timeout: self.idle_timeout,
            source: self.source,
        };
        Ok(Pool(Arc::new(Shared { settings, state: PerProcess::new() })))
    }
}

impl Pool {
    /// A new pool of host memory with the default options.
    pub fn host() -> Self {
        Self::builder(Device::CPU).build().expect("the host back end has no way to fail")
    }

    /// The process's default pool on `device`, which the first call makes.
    pub fn default_for(device: Device) -> Result<Self> {
        static POOLS: PerProcess<Mutex<BTreeMap<Device, Pool>>> = PerProcess::new();
        let pools = POOLS.get_or_init(Mutex::default);
        if let Some(pool) = lock(pools).get(&device) {
            return Ok(pool.clone());
        }
        let new = Self::builder(device).name("default").build()?;
        Ok(lock(pools).entry(device).or_insert(new).clone())
    }

    /// Starts the options for a pool on `device`.
    ///
    /// ```
    /// use storage_core::{Device, Error, Pool};
    ///
    /// let pool = Pool::builder(Device::CPU).budget(8 << 20).build()?;
    /// let frame = pool.allocate(6 << 20)?;
    /// assert!(matches!(pool.allocate(6 << 20), Err(Error::Budget { .. })));
    /// drop(frame);
    /// pool.allocate(6 << 20)?;
    /// # Ok::<(), Error>(())
    /// ```
    pub fn builder(device: Device) -> PoolBuilder {
        let (idle_timeout, source) = (Some(Duration::from_secs(5)), Source::Backend(None));
        PoolBuilder { name: None, device, budget: None, alignment: 64, idle_timeout, source }
    }

    #[inline]
    fn state(&self) -> &Arc<PoolState> {
        self.0.state.get_or_init(|| PoolState::new(self.0.settings.clone()))
    }

    /// The name that [`PoolBuilder::name`] gave the pool.
    pub fn name(&self) -> Option<&str> {
        self.0.settings.name.as_deref()
    }

    /// The device that the pool allocates on.
    pub fn device(&self) -> Device {
        self.0.settings.device
    }

    /// Allocates `len` bytes. They hold whatever an earlier storage of this pool left there.
    #[inline]
    pub fn allocate(&self, len: usize) -> Result<StorageMut> {
        self.reuse(len).map_or_else(|| Ok(self.allocate_many(&[len])?.remove(0)), Ok)
    }

    fn reuse(&self, len: usize) -> Option<StorageMut> {
        Some(StorageMut(Block::pooled(self.state().reuse(len)?, len)))
    }

    /// Like [`Pool::allocate`], but at the budget waits up to `timeout` for memory to come back.
    pub fn allocate_timeout(&self, len: usize, timeout: Duration) -> Result<StorageMut> {
        let (deadline, mut backoff) = (Instant::now().checked_add(timeout), Backoff::default());
        let mut wait = LongWait::default();
        loop {
            match self.allocate(len) {
                Err(Error::Budget { budget, .. }) if len <= budget && backoff.sleep(deadline) => {
                    wait.note(format_args!("{} has no room for {len} bytes", self.0.settings));
                }
                result => return result,
            }
        }
    }

    /// Allocates storages of the given lengths side by side, which wastes less memory and faults
    /// it in faster than one call for each. Use it for a model's weights. Where pages cannot be
    /// freed singly, as on a device or in a sealable pool, they go into segments of 128 MiB.
    pub fn allocate_many(&self, lens: &[usize]) -> Result<Vec<StorageMut>> {
        let (settings, state) = (&self.0.settings, self.state());
        let total = settings.total_size(lens);
        if total > settings.budget {
            return Err(state.with_lock(|inner| inner.allocator.over_budget(total, settings)));
        }
        let mut storages = Vec::with_capacity(lens.len());
        let mut carve = |lens: &[usize], is_part| {
            let carved = state.carve(lens, is_part)?.into_iter().zip(lens);
            storages.extend(carved.map(|(block, &len)| StorageMut(Block::pooled(block, len))));
            Ok::<_, Error>(())
        };
        let Some(parts) = settings.split(lens, total) else {
            lens.chunks(MAX_SLOTS as usize).try_for_each(|batch| carve(batch, false))?;
            return Ok(storages);
        };
        let lens_of = |part: &Vec<usize>| part.iter().map(|&index| lens[index]).collect::<Vec<_>>();
        if let Err(error) = parts.iter().try_for_each(|part| carve(&lens_of(part), true)) {
            // The earlier parts may have taken nearly all that the device or the cgroup has.
            drop(storages);
            self.trim();
            return Err(error);
        }
        let mut indexed: Vec<_> = parts.into_iter().flatten().zip(storages).collect();
        indexed.sort_unstable_by_key(|&(index, _)| index);
        Ok(indexed.into_iter().map(|(_, storage)| storage).collect())
    }

    /// Seals a [`PoolBuilder::sealable`] pool's memory against writes, and ends allocation. Seal
    /// before lending: a peer that comes later cannot change the bytes for anyone else. Such a peer
    /// can still write to a view from [`host::copy_on_write`](crate::host::copy_on_write).
    ///
    /// It succeeds only if the kernel is seen to enforce the seal. Under gVisor that takes a pool
    /// whose storages are all frozen, and that no other process has mapped.
    pub fn seal(&self) -> Result<()> {
        if !matches!(self.0.settings.source, Source::Sealable) {
            return Err(Error::invalid("pool", "it was not built as sealable"));
        }
        self.state().seal()
    }

    /// Gives all memory that nobody holds back to the system, and has receivers unmap the
    /// segments that this empties. Under gVisor only those segments go back.
    pub fn trim(&self) {
        self.state().with_lock(|inner| inner.allocator.trim());
    }

    /// The pool's statistics, after reclaiming what has been released.
    pub fn stats(&self) -> PoolStats {
        self.state().with_lock(|inner| inner.allocator.stats(self.0.settings.budget))
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        if let Some(state) = self.state.get() {
            state.abandon();
        }
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name().map_or_else(String::new, |name| format!("{name:?} "));
        write!(f, "Pool({name}on {}, budget {})", self.device(), self.0.settings.budget)
    }
}
