//! A lease: this process's column in a segment's ledger, and what becomes of it at a `fork`.
#![allow(unsafe_code, reason = "a forked child swaps its column without a lock")]

use std::cell::UnsafeCell;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

use storage_os::{ForkHook, Registration, failpoint, lock, on_fork, try_lock, wait_out_fork};

use super::{ColumnCounts, Epoch, KeepAlive, Ledger, Phase, spare_fd};
use crate::segment::Segment;
use crate::{Result, aliasing, orphans};

/// A mapped column. The mapping keeps the lease's lock, so no descriptor is needed.
pub(crate) struct MappedColumn {
    counts: ColumnCounts,
    column: u32,
    epoch: Epoch,
    /// This is false in a forked child that only keeps its parent's column alive.
    is_ours: bool,
}

impl MappedColumn {
    pub fn new(ledger: &Ledger, lease: BorrowedFd<'_>, column: u32, epoch: Epoch) -> Result<Self> {
        Ok(Self { counts: ledger.map_own_column(lease, column)?, column, epoch, is_ours: true })
    }

    /// Claims and maps a column that takes no grants.
    pub fn claim(ledger: &Ledger, source: impl AsFd) -> Result<Self> {
        let claim = ledger.claim(source, None, Phase::Closed, |_, _| false)?;
        Self::new(ledger, claim.fd.as_fd(), claim.column, claim.epoch)
    }
}

/// What a forked child gets in place of its parent's column.
#[derive(Default)]
enum ChildColumn {
    #[default]
    Nothing,
    Own(MappedColumn),
    Shared,
}

pub(crate) struct Lease {
    /// The column is `None` in a forked child that inherited no hold.
    mapped: UnsafeCell<Option<MappedColumn>>,
    /// One more than the highest slot that this lease has ever held.
    slots_used: AtomicU32,
    child_column: Mutex<ChildColumn>,
    /// A child relies on this column, so only the kernel may end it.
    shared_with_child: AtomicBool,
    pub segment: Arc<Segment>,
    _keep_alive: Option<Arc<KeepAlive>>,
    _registration: Registration,
}

// SAFETY: `mapped` is written only by `take_over`, when the process has a single thread.
unsafe impl Sync for Lease {}

impl Lease {
    /// Call this under the same `delay_fork` under which the column was mapped.
    pub fn new(segment: Arc<Segment>, mapped: MappedColumn, from_owner: bool) -> Arc<Self> {
        spare_fd::keep();
        orphans::add_column(&segment, mapped.column);
        if mapped.epoch.phase() == Phase::Closed {
            orphans::watch(&segment);
        }
        Arc::new_cyclic(|this: &Weak<Self>| Self {
            mapped: UnsafeCell::new(Some(mapped)),
            slots_used: AtomicU32::new(0),
            child_column: Mutex::default(),
            shared_with_child: AtomicBool::new(false),
            _keep_alive: KeepAlive::join(&segment, from_owner),
            segment,
            _registration: on_fork(this.clone()),
        })
    }

    #[inline]
    pub fn ledger(&self) -> &Ledger {
        &self.segment.ledger
    }

    #[inline]
    fn mapped(&self) -> Option<&MappedColumn> {
        // SAFETY: the only writer is `take_over`, which runs while no borrow exists.
        unsafe { &*self.mapped.get() }.as_ref()
    }

    #[inline]
    fn own_mapped(&self) -> Option<&MappedColumn> {
        self.mapped().filter(|mapped| mapped.is_ours)
    }

    pub fn column(&self) -> Option<u32> {
        self.own_mapped().map(|mapped| mapped.column)
    }

    /// The slots that this process holds in `mapped`, each with its number of holds.
    fn holds(&self, mapped: &MappedColumn) -> impl Iterator<Item = (u32, u32)> {
        let slots = 0..self.slots_used.load(Relaxed);
        slots.map(|slot| (slot, mapped.counts.cell(slot).holds())).filter(|&(_, holds)| holds > 0)
    }

    /// Whether a forked child has holds that only this column counts.
    pub fn is_shared_with_child(&self) -> bool {
        self.shared_with_child.load(Relaxed)
    }

    /// How many holds this lease has on `slot`.
    pub fn holds_on(&self, slot: u32) -> u32 {
        self.own_mapped().map_or(0, |mapped| mapped.counts.cell(slot).holds())
    }

    /// Whether a storage of this process may be counted here. A child that shares its parent's
    /// column counts nothing, so it cannot tell.
    pub fn has_holds(&self) -> bool {
        self.mapped().is_some_and(|mapped| !mapped.is_ours || self.holds(mapped).next().is_some())
    }

    #[inline]
    pub fn address_of(&self, slot: u32) -> usize {
        self.own_mapped().map_or(0, |mapped| mapped.counts.cell(slot).address())
    }

    /// Turns the sender's grant into a hold.
    #[inline]
    pub fn accept(&self, slot: u32) {
        self.count(slot, |mapped| mapped.counts.cell(slot).accept());
    }

    /// Counts the owner's hold on a block that it has just allocated.
    #[inline]
    pub fn hold_new(&self, slot: u32) {
        self.count(slot, |mapped| mapped.counts.cell(slot).hold(1));
    }

    /// Counts a hold on a slot that another column is about to give up.
    pub fn hold_moved(&self, slot: u32) {
        self.count(slot, |mapped| {
            mapped.counts.cell(slot).hold(1);
            failpoint("moved hold counted");
            self.ledger().row(slot).announce(mapped.column);
        });
    }

    #[inline]
    fn count(&self, slot: u32, add: impl FnOnce(&MappedColumn)) {
        if slot >= self.slots_used.load(Relaxed) {
            self.slots_used.fetch_max(slot + 1, Relaxed);
        }
        if let Some(mapped) = self.own_mapped() {
            add(mapped);
        }
        wait_out_fork();
    }

    #[inline]
    pub fn release(&self, slot: u32) {
        if let Some(mapped) = self.own_mapped() {
            mapped.counts.cell(slot).release();
            failpoint("hold released");
            orphans::note_release(&self.segment);
        }
    }

    /// Gives up the grants that were never accepted, and any that come later.
    pub fn close(&self) {
        if let Some(mapped) = self.own_mapped() {
            self.ledger().state(mapped.column).advance(mapped.epoch, Phase::Closed);
            failpoint("lease closed");
        }
    }

    /// Copies the holds to a new column for the child, or else pins them in the parent's column.
    fn copy_holds_for_child(&self, mapped: &MappedColumn) -> ChildColumn {
        let ledger = self.ledger();
        let mut held = self.holds(mapped).peekable();
        if held.peek().is_none() {
            return ChildColumn::Nothing;
        }
        if let Ok(child) =
            ledger.fd().and_then(|fd| spare_fd::with_room(|| MappedColumn::claim(ledger, &fd)))
        {
            failpoint("child's column claimed");
            for (slot, holds) in held {
                child.counts.cell(slot).hold(holds);
                ledger.row(slot).announce(child.column);
            }
            failpoint("child's holds counted");
            return ChildColumn::Own(child);
        }
        for (slot, _) in held {
            mapped.counts.cell(slot).pin();
            ledger.row(slot).announce(mapped.column);
        }
        self.shared_with_child.store(true, Relaxed);
        ChildColumn::Shared
    }
}

impl ForkHook for Lease {
    fn prepare(&self) {
        *lock(&self.child_column) = match self.mapped() {
            Some(mapped) if self.segment.backing.device.is_host() && mapped.is_ours => {
                self.copy_holds_for_child(mapped)
            }
            Some(mapped) if !mapped.is_ours => ChildColumn::Shared,
            _ => ChildColumn::Nothing,
        };
    }

    fn in_parent(&self) {
        failpoint("forked");
        *lock(&self.child_column) = ChildColumn::Nothing;
    }

    fn take_over(&self) {
        let child_column = try_lock(&self.child_column).map(|mut left| std::mem::take(&mut *left));
        // SAFETY: the child's only thread is inside `fork`, which no code calls while it borrows
        // the column, so there is no other reference.
        let mapped = unsafe { &mut *self.mapped.get() };
        let parents = mapped.as_ref().filter(|it| it.is_ours).map(|it| it.column);
        *mapped = match child_column.unwrap_or_default() {
            ChildColumn::Nothing => None,
            ChildColumn::Own(child) => Some(child),
            ChildColumn::Shared => {
                mapped.take().map(|mapped| MappedColumn { is_ours: false, ..mapped })
            }
        };
        self.shared_with_child.store(false, Relaxed);
        parents.inspect(|&parents| orphans::swap_column(&self.segment, parents, self.column()));
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        aliasing::unregister(self);
        self.column().inspect(|&column| orphans::remove_column(&self.segment, column));
        // Losing the lock also ends the column, but marking it free saves others a system call.
        if let Some(mapped) = self.own_mapped().filter(|_| !self.shared_with_child.load(Relaxed)) {
            let state = self.ledger().state(mapped.column);
            let _ = state.advance(mapped.epoch.with(Phase::Closed), Phase::Free);
            failpoint("lease freed");
        }
    }
}
