//! The two ends of a lease, and the loans that pass between them.

use std::fmt;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Weak};

use super::{Hint, Reader, Ticket, Writer};
use crate::backend::Route;
use crate::block::{Block, Home};
use crate::faults::Step;
use crate::host::{SharedMemory, memfd};
use crate::lease::{Anchor, Lease, Seat};
use crate::ledger::{ColumnMap, LedgerId, Phase, Tenure};
use crate::process::{Generation, delay_fork};
use crate::segment::Segment;
use crate::tensor::Compact;
use crate::util::push_with;
use crate::{Device, Error, Result, Sharing, Storage, Tensor};

/// Identifies a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct SegmentId(LedgerId);

impl SegmentId {
    /// The segment that `storage` lies in, or why it cannot be lent.
    #[inline]
    pub fn of(storage: &Storage) -> Result<Self> {
        Ok(Self(held_in(storage)?.0.ledger.id))
    }
}

/// Whether the memory of `storage` ends with the process that allocated it.
pub fn dies_with_exporter(storage: &Storage) -> bool {
    storage.block().is_ok_and(|block| !block.backing().memory().outlives_exporter())
}

/// The segment and slot of a storage that is to be lent.
#[inline]
pub(crate) fn held_in(storage: &Storage) -> Result<(&Segment, u32)> {
    Lendable::of(storage).map(|Lendable { segment, loan }| (segment, loan.slot))
}

/// A storage that has been found fit to lend.
#[derive(Clone, Copy)]
pub struct Lendable<'a> {
    segment: &'a Segment,
    loan: Loan,
}

impl<'a> Lendable<'a> {
    /// The storage, or why it cannot be lent.
    pub fn of(storage: &'a Storage) -> Result<Self> {
        let reason = match storage.block()?.hold() {
            None => "it is private memory, not from a pool",
            Some(_) => "it is shared-writable, but its memory is write-sealed",
        };
        Self::try_of(storage).ok_or_else(|| Error::not_lendable(reason))
    }

    /// Like [`Lendable::of`], without the reason.
    #[inline(always)]
    pub fn try_of(storage: &'a Storage) -> Option<Self> {
        let (lease, slot) = storage.block().ok()?.hold()?;
        let (segment, loan) = (&*lease.segment, Loan::of(storage, slot));
        if loan.sharing == Sharing::Writable && is_write_sealed(segment) {
            return None;
        }
        Some(Self { segment, loan })
    }

    /// The segment that it lies in.
    #[inline]
    pub fn segment(self) -> SegmentId {
        SegmentId(self.segment.ledger.id)
    }

    /// How it crosses.
    #[inline]
    pub fn loan(self) -> Loan {
        self.loan
    }
}

impl fmt::Debug for Lendable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Lendable({:?} in {:?})", self.loan, self.segment())
    }
}

fn is_write_sealed(segment: &Segment) -> bool {
    segment.backing.memory().shared_memory().is_some_and(SharedMemory::is_write_sealed)
}

/// One storage within a segment, as it crosses between processes.
#[derive(Clone, Copy, Debug)]
pub struct Loan {
    pub(crate) slot: u32,
    offset: usize,
    len: usize,
    sharing: Sharing,
}

impl Loan {
    #[inline]
    pub(crate) fn of(storage: &Storage, slot: u32) -> Self {
        let Block { offset, len, .. } = *storage.any_block();
        Self { slot, offset, len, sharing: storage.sharing() }
    }

    /// The segment of `storage` and its loan, whether or not it may still be lent.
    pub fn naming(storage: &Storage) -> Option<(SegmentId, Self)> {
        let (lease, slot) = storage.any_block().hold()?;
        Some((SegmentId(lease.ledger().id), Self::of(storage, slot)))
    }

    /// The length of the storage in bytes.
    pub fn size(&self) -> usize {
        self.len
    }

    /// The storage's row in its segment's ledger.
    pub fn slot(&self) -> u32 {
        self.slot
    }

    /// Appends the loan.
    #[inline(always)]
    pub fn write(&self, bytes: &mut impl Writer) {
        bytes.put(u64::from(self.slot) << 2 | u64::from(self.sharing == Sharing::Writable));
        bytes.put_size(self.offset / 64);
        bytes.put_size(self.len);
    }

    /// Reads a loan. Its range is checked when it is accepted.
    pub fn read(reader: &mut Reader<'_>) -> Result<Self> {
        let loan = Self::from_numbers(reader.get()?, reader.get()?, reader.get()?);
        loan.ok_or_else(|| reader.malformed("an unknown kind of sharing"))
    }

    /// Like [`Loan::read`], without the reason.
    #[inline(always)]
    pub fn try_read(reader: &mut Reader<'_>) -> Option<Self> {
        Self::from_numbers(reader.try_get()?, reader.try_get()?, reader.try_get()?)
    }

    #[inline(always)]
    fn from_numbers(tagged: u32, lines: usize, len: usize) -> Option<Self> {
        let sharing = match tagged & 3 {
            0 => Sharing::Frozen,
            1 => Sharing::Writable,
            _ => return None,
        };
        Some(Self { slot: tagged >> 2, offset: lines.saturating_mul(64), len, sharing })
    }

    #[inline(always)]
    fn lies_in(&self, segment: &Segment) -> bool {
        self.slot < segment.ledger.slots()
            && self.offset.saturating_add(self.len) <= segment.backing.size
    }

    pub(crate) fn check(&self, segment: &Segment) -> Result<()> {
        if self.lies_in(segment) {
            return Ok(());
        }
        let size = segment.backing.size;
        Err(Error::malformed("loan", format!("{self:?} is outside its segment of {size} bytes")))
    }

    /// The storage of a checked loan whose hold `lease` has just counted.
    #[inline(always)]
    pub(crate) fn into_storage(self, lease: Arc<Lease>, now: Generation) -> Storage {
        let home = Home::Received { lease, slot: self.slot };
        Storage::new(Block::new(home, self.offset, self.len, now), self.sharing)
    }
}

/// A sender's end of one receiver's lease on one segment. It keeps neither of them alive.
pub struct Grant {
    segment: SegmentId,
    column: u32,
    tenure: Tenure,
    slots: u32,
    /// Keeps the sender's lock on the column.
    map: ColumnMap,
    anchor: Weak<Anchor>,
    generation: Generation,
}

impl Grant {
    /// Opens a lease on the segment of `storage`, and appends its ticket to `ticket`.
    ///
    /// Send the ticket and close its descriptors under one [`delay_fork`]. `on_stale` is called,
    /// on any thread, when [`Grant::is_stale`] turns true.
    pub fn open(
        storage: &Storage,
        route: &dyn Route,
        importer: Option<&[u8]>,
        on_stale: Weak<dyn Fn() + Send + Sync>,
        ticket: (&mut Vec<u8>, &mut Vec<OwnedFd>),
    ) -> Result<Self> {
        let (segment, _) = held_in(storage)?;
        let ledger = &segment.ledger;
        let _delay = delay_fork();
        let exported = Ticket::export(segment, route, importer)?;
        let sender = memfd::reopen(ledger.fd()?)?;
        let claim = ledger.claim(sender.as_fd(), Some(sender.as_fd()), Phase::Offered)?;
        let grant = Self {
            segment: SegmentId(ledger.id),
            column: claim.column,
            tenure: claim.tenure,
            slots: ledger.slots(),
            map: ledger.map_column(sender.as_fd(), claim.column)?,
            anchor: Anchor::watch(ledger.id, on_stale),
            generation: Generation::current(),
        };
        Ticket::write(segment, claim, (route, exported), ticket);
        Ok(grant)
    }

    /// Frees the lease at once, when its ticket was never sent. `storage` is the one it was opened for.
    pub fn withdraw(&self, storage: &Storage) {
        if let Some((lease, _)) =
            storage.any_block().hold().filter(|(lease, _)| lease.ledger().id == self.segment.0)
        {
            lease.ledger().state(self.column).advance(self.tenure, Phase::Free);
        }
    }

    /// Whether this process is done with the segment, so that the receiver should forget it.
    #[inline]
    pub fn is_stale(&self) -> bool {
        self.anchor.strong_count() == 0
    }

    /// Counts a hold for the receiver. Deliver the loan once, or [`Grant::revoke`] it.
    pub fn lend(&mut self, storage: &Storage) -> Result<Loan> {
        self.try_lend(Lendable::of(storage)?)
            .ok_or_else(|| Error::invalid("grant", "it belongs to another segment or process"))
    }

    /// Like [`Grant::lend`], without the reason.
    #[inline(always)]
    pub fn try_lend(&mut self, storage: Lendable<'_>) -> Option<Loan> {
        let Lendable { segment, loan } = storage;
        let is_ours = segment.ledger.id == self.segment.0 && loan.slot < self.slots;
        if !is_ours || !self.generation.is_current() {
            return None;
        }
        self.map.cell(loan.slot).grant();
        Step::Granted.reached();
        segment.ledger.row(loan.slot).announce(self.column);
        Some(loan)
    }

    /// Points `hint` at the count that tells when `loan` has come back.
    #[inline]
    pub fn hint(&self, loan: Loan, hint: &Hint) {
        if loan.slot < self.slots {
            hint.point_at(self.map.cell(loan.slot).address());
        }
    }

    /// Takes back a loan of this grant that was never delivered.
    pub fn revoke(&mut self, loan: Loan) {
        if loan.slot < self.slots && self.generation.is_current() {
            self.map.cell(loan.slot).revoke();
        }
    }

    /// Whether the receiver holds `slot`, or has yet to accept a loan of it.
    pub fn is_held(&self, slot: u32) -> bool {
        slot < self.slots && self.map.cell(slot).is_held(Phase::Open)
    }
}

/// A receiver's end of a lease. It keeps the segment mapped. Dropping it gives up the loans that
/// were never accepted; the accepted ones stay valid.
pub struct Intake {
    lease: Arc<Lease>,
    generation: Generation,
}

impl Intake {
    /// Opens the ticket that [`Grant::open`] wrote. After an error it can be tried again.
    ///
    /// Receive and close the descriptors under one [`delay_fork`].
    pub fn open(ticket: &[u8], descriptors: &[OwnedFd]) -> Result<Self> {
        let mut reader = Reader::new(ticket, "segment");
        let read = Ticket::read(&mut reader, &mut &*descriptors)?;
        reader.finish()?;
        let _delay = delay_fork();
        let segment = read.segment()?;
        let seat =
            Seat::new(&segment.ledger, read.lease, read.column, read.tenure.with(Phase::Open))?;
        Step::SeatMapped.reached();
        if !segment.ledger.state(read.column).advance(read.tenure, Phase::Open) {
            return Err(Error::malformed("lease", "it is not on offer"));
        }
        Step::SeatOpened.reached();
        let lease = Lease::new(segment, seat, read.from_owner);
        Ok(Self { lease, generation: Generation::current() })
    }

    /// Points `hint` at the count that accepting a loan like `loan` writes.
    #[inline]
    pub fn hint(&self, loan: Loan, hint: &Hint) {
        if loan.slot < self.lease.ledger().slots() {
            hint.point_at(self.lease.address_of(loan.slot));
        }
    }

    /// Where the segment is.
    pub fn device(&self) -> Device {
        self.lease.segment.backing.device
    }

    /// Turns a loan into storage. Accept each loan once.
    pub fn accept(&self, loan: Loan) -> Result<Storage> {
        if !self.generation.is_current() {
            return Err(Error::Inherited { what: "lease" });
        }
        loan.check(&self.lease.segment)?;
        Ok(self.accept_checked(loan))
    }

    /// Adds a loan to `tensors`, unless anything is wrong with it or with `view`.
    #[inline(always)]
    pub fn try_accept(&self, loan: Loan, view: Compact, tensors: &mut Vec<Tensor>) -> Option<()> {
        let is_sound = self.generation.is_current() && loan.lies_in(&self.lease.segment);
        let strides = view.fit(loan.len).filter(|_| is_sound)?;
        push_with(
            tensors,
            #[inline(always)]
            || Tensor::fitted(self.accept_checked(loan), view, strides),
        );
        Some(())
    }

    #[inline(always)]
    fn accept_checked(&self, loan: Loan) -> Storage {
        self.lease.accept(loan.slot);
        Step::Accepted.reached();
        loan.into_storage(self.lease.clone(), self.generation)
    }
}

impl Drop for Intake {
    fn drop(&mut self) {
        self.lease.seal();
    }
}

impl fmt::Debug for Grant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Grant({:?}, column {})", self.segment, self.column)
    }
}

impl fmt::Debug for Intake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Intake({:?})", SegmentId(self.lease.ledger().id))
    }
}
