//! Refuses a storage whose bytes another storage of this process covers in a conflicting way.
//!
//! The checks run when a segment is made and when a handle is opened, so the hot paths pay only for
//! one store, in [`SlotRecords::set_sharing`]. The crate's documentation says what they miss.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};

use storage_os::{delay_fork, lock};

use crate::host::SharedMemory;
use crate::ledger::{Lease, OWNER_COLUMN};
use crate::{Error, Result, Sharing, Storage};

/// A mapped file's device and inode numbers, and the address of a lease on its segment.
type Key = ((u64, u64), usize);

/// Every lease of this process on shared host memory. It is locked only under `delay_fork`.
static LEASES: Mutex<BTreeMap<Key, Weak<Lease>>> = Mutex::new(BTreeMap::new());

/// What the owner last put in each slot of a segment. Unlike the ledger, no peer can write it.
pub(crate) struct SlotRecords {
    ranges: Mutex<Vec<Range<usize>>>,
    /// One more than the slot's last [`Sharing`], or zero if it has never been shared.
    sharing: Box<[AtomicU8]>,
}

impl SlotRecords {
    pub fn new(slots: u32) -> Self {
        Self { ranges: Mutex::default(), sharing: (0..slots).map(|_| AtomicU8::new(0)).collect() }
    }

    pub fn set_range(&self, slot: u32, range: Range<usize>) {
        let mut ranges = lock(&self.ranges);
        let len = ranges.len().max(slot as usize + 1);
        ranges.resize(len, 0..0);
        ranges[slot as usize] = range;
    }

    #[inline]
    pub fn set_sharing(&self, slot: u32, sharing: Sharing) {
        self.sharing[slot as usize].store(sharing as u8 + 1, Relaxed);
    }

    pub fn forget_sharing(&self, slot: u32) {
        self.sharing[slot as usize].store(0, Relaxed);
    }

    pub fn is_shared_as(&self, slot: u32, sharing: Sharing) -> bool {
        self.sharing[slot as usize].load(Relaxed) == sharing as u8 + 1
    }

    fn describes(&self, slot: u32, storage: &Storage) -> bool {
        let fits =
            |it: &Range<usize>| it.start == storage.block.offset && storage.len() <= it.len();
        lock(&self.ranges).get(slot as usize).is_some_and(fits)
            && self.is_shared_as(slot, storage.sharing())
    }
}

fn memory(lease: &Lease) -> Option<&SharedMemory> {
    lease.segment.backing.memory().shared_memory()
}

/// Lists `lease` until [`unregister`], and returns the leases on other segments of the same file.
/// One lock covers both steps, so of two threads that race, only the later sees the other.
pub(crate) fn register(lease: &Arc<Lease>) -> Vec<Arc<Lease>> {
    let Some(ours) = memory(lease) else { return Vec::new() };
    let _guard = delay_fork();
    let mut leases = lock(&LEASES);
    leases.insert((ours.file, Arc::as_ptr(lease).addr()), Arc::downgrade(lease));
    let same_file = leases.range((ours.file, 0)..=(ours.file, usize::MAX));
    let mut others: Vec<_> = same_file.filter_map(|(_, other)| other.upgrade()).collect();
    // Dropping the last reference to a lease takes the lock.
    drop(leases);
    // Neither of two copy-on-write mappings sees the other's writes.
    let sees_writes = |theirs: &SharedMemory| !(ours.is_copy_on_write && theirs.is_copy_on_write);
    others.retain(|it| it.ledger().id != lease.ledger().id && memory(it).is_some_and(sees_writes));
    others
}

pub(crate) fn unregister(lease: &Lease) {
    if let Some(memory) = memory(lease) {
        let _guard = delay_fork();
        lock(&LEASES).remove(&(memory.file, ptr::from_ref(lease).addr()));
    }
}

/// Whether a local storage covers the segment through `lease`, or one is about to: a pool or a
/// buffer set can allocate at any time, and memory that is being adopted has no hold yet.
fn is_in_use(lease: &Lease) -> bool {
    let segment = &lease.segment;
    let is_unshared =
        || !segment.backing.is_used_once() || segment.records.sharing[0].load(Relaxed) == 0;
    lease.has_holds() || (lease.column() == Some(OWNER_COLUMN) && is_unshared())
}

fn already_in_use(what: &'static str) -> Error {
    let reason = "this process already has a storage or a pool over the same memfd or DMA-BUF, \
                  or a buffer set; drop that first";
    Error::invalid(what, reason)
}

/// Registers the owner's lease on a new segment, and fails if the segment's file is in use.
pub(crate) fn check_new_segment(lease: &Arc<Lease>) -> Result<()> {
    let is_aliased = register(lease).iter().any(|other| is_in_use(other));
    if is_aliased { Err(already_in_use("memory")) } else { Ok(()) }
}

/// Checks those of a handle's `storages` that `lease` has just taken over from `column`.
pub(crate) fn check_handle(lease: &Arc<Lease>, column: u32, storages: &[Storage]) -> Result<()> {
    let blocks = storages.iter().filter_map(|storage| {
        storage
            .block
            .hold()
            .filter(|(it, _)| Arc::ptr_eq(it, lease))
            .map(|(_, slot)| (slot, storage))
    });
    // The handle may date from before this process adopted the same file again.
    for other in register(lease).iter().filter(|it| it.segment.is_own() && is_in_use(it)) {
        let agrees = |(_, it): (u32, &Storage)| other.segment.records.is_shared_as(0, it.sharing());
        if !other.segment.backing.is_used_once() || !blocks.clone().all(agrees) {
            return Err(already_in_use("handle"));
        }
    }
    if !lease.segment.is_own() {
        return Ok(());
    }
    // A slot that the handle's column holds cannot have been reused, so its record is current.
    let is_granted = lease.ledger().are_granted(column, blocks.clone().map(|(slot, _)| slot))?;
    if !is_granted || !blocks.clone().all(|(slot, it)| lease.segment.records.describes(slot, it)) {
        return Err(Error::malformed("handle", "this process did not lend a block that it names"));
    }
    Ok(())
}
