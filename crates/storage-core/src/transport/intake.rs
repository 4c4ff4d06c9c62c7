//! A receiver's end of a lease.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{Hint, Loan, Reader, SegmentId, Ticket};
use crate::faults::Step;
use crate::lease::{Lease, Seat};
use crate::ledger::Phase;
use crate::process::{Generation, delay_fork};
use crate::tensor::Compact;
use crate::util::push_with;
use crate::{Device, Error, Result, Storage, Tensor};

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
        let strides = view.fit(loan.size()).filter(|_| is_sound)?;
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

impl fmt::Debug for Intake {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Intake({:?})", SegmentId(self.lease.ledger().id))
    }
}
