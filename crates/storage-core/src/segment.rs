//! A segment: one exportable allocation and its ledger. Each process maps a segment once.

use std::collections::BTreeMap;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use storage_os::{Generation, PerProcess, delay_fork, lock};

use crate::aliasing::SlotRecords;
use crate::backend::{Memory, Route};
use crate::host::SharedMemory;
use crate::ledger::{HandleColumns, KeepAlive, Lease, Ledger, LedgerId};
use crate::orphans::{self, OrphanState};
use crate::{Device, Error, Result, Uuid};

/// Every segment of this process. The mutex is locked only under `delay_fork`.
static SEGMENTS: Mutex<BTreeMap<LedgerId, Weak<Segment>>> = Mutex::new(BTreeMap::new());

/// The memory behind a segment or a private storage.
pub(crate) struct Backing {
    memory: Option<Box<dyn Memory>>,
    pub device: Device,
    pub size: usize,
    /// The address at which the host sees the memory, with exposed provenance, or zero.
    pub host_address: usize,
    generation: Generation,
    pub adopted: bool,
    /// Adopted memory that a buffer set can hand out again.
    pub is_reused: AtomicBool,
    pub is_dma_buf: bool,
}

impl Backing {
    pub fn new(memory: Box<dyn Memory>, device: Device, adopted: bool) -> Self {
        Self {
            size: memory.size(),
            host_address: memory.host_ptr().map_or(0, |start| start.as_ptr().expose_provenance()),
            is_dma_buf: memory.shared_memory().is_some_and(SharedMemory::is_dma_buf),
            memory: Some(memory),
            device,
            generation: Generation::current(),
            adopted,
            is_reused: AtomicBool::new(false),
        }
    }

    /// The backing of memory that came from elsewhere.
    pub fn adopt(memory: Box<dyn Memory>, device: Device) -> Result<Self> {
        if device.is_host() && memory.host_ptr().is_none() {
            return Err(Error::invalid("adopted memory", "host memory must have a host address"));
        }
        Ok(Self::new(memory, device, true))
    }

    /// Whether the owner makes only one storage of this memory, ever.
    pub fn is_used_once(&self) -> bool {
        self.adopted && !self.is_reused.load(Relaxed)
    }

    pub fn memory(&self) -> &dyn Memory {
        self.memory.as_deref().expect("the memory is taken only by drop")
    }

    /// Host mappings survive `fork`; a driver's state does not.
    #[inline]
    pub fn is_usable(&self) -> bool {
        self.device.is_host() || self.generation.is_current()
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // A forked child must not call the driver, nor give back what its parent adopted.
        if !self.generation.is_current() && (self.adopted || !self.device.is_host()) {
            mem::forget(self.memory.take());
        }
    }
}

pub(crate) struct Segment {
    pub backing: Backing,
    pub ledger: Ledger,
    /// The records of an imported segment have no slots.
    pub records: SlotRecords,
    pub handle_columns: HandleColumns,
    /// The one lease to which this process moves the holds of every handle that it opens. Keeping
    /// each handle's own lease would cost a mapping and a column per handle.
    pub handle_lease: PerProcess<Mutex<Weak<Lease>>>,
    /// This mutex is locked only under `delay_fork`.
    pub keep_alive: Mutex<Weak<KeepAlive>>,
    pub orphan: OrphanState,
    pub uuid: Uuid,
    /// The route that imported the segment, or `None` in the process that made it.
    pub route: Option<Arc<dyn Route>>,
}

impl Segment {
    /// Makes a segment and lists it, so that later imports find it and do not map it again.
    pub fn publish(
        backing: Backing,
        ledger: Ledger,
        uuid: Uuid,
        route: Option<Arc<dyn Route>>,
    ) -> Arc<Self> {
        let segment = Arc::new(Self {
            records: SlotRecords::new(if route.is_none() { ledger.slots() } else { 0 }),
            backing,
            ledger,
            handle_columns: HandleColumns::default(),
            handle_lease: PerProcess::new(),
            keep_alive: Mutex::default(),
            orphan: OrphanState::default(),
            uuid,
            route,
        });
        let _guard = delay_fork();
        lock(&SEGMENTS).insert(segment.ledger.id, Arc::downgrade(&segment));
        segment
    }

    /// Whether this process made the segment, and not a peer or the parent of a fork.
    pub fn is_own(&self) -> bool {
        self.route.is_none() && self.backing.generation.is_current()
    }

    pub fn find(id: LedgerId) -> Option<Arc<Self>> {
        let _guard = delay_fork();
        let found = lock(&SEGMENTS).get(&id).and_then(Weak::upgrade);
        found.filter(|segment| segment.backing.is_usable())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let _guard = delay_fork();
        orphans::forget(self);
        let mut segments = lock(&SEGMENTS);
        // A newer import may have taken the entry already.
        if segments.get(&self.ledger.id).is_some_and(|entry| entry.strong_count() == 0) {
            segments.remove(&self.ledger.id);
        }
    }
}

/// The segments that this process has mapped, on all devices.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ProcessStats {
    /// The number of segments that this process's pools made, or that it adopted.
    pub own_segments: usize,
    /// The size of those segments. Pages that were never touched take no memory.
    pub own_bytes: usize,
    /// The number of segments that other processes made.
    pub imported_segments: usize,
    /// The size of the imported segments.
    pub imported_bytes: usize,
}

/// Counts the segments that this process has mapped.
pub fn process_stats() -> ProcessStats {
    let segments: Vec<_> = {
        let _guard = delay_fork();
        lock(&SEGMENTS).values().filter_map(Weak::upgrade).collect()
    };
    let mut stats = ProcessStats::default();
    for segment in segments {
        if !segment.is_own() {
            stats.imported_segments += 1;
            stats.imported_bytes += segment.backing.size;
        } else {
            stats.own_segments += 1;
            stats.own_bytes += segment.backing.size;
        }
    }
    stats
}
