//! Building blocks for a transport whose hand-offs make no system call.
//!
//! For each segment that it lends from, a sender opens one [`Grant`] and sends the ticket that
//! comes with it, which the receiver turns into an [`Intake`]. From then on a storage crosses as a
//! [`Loan`], a few plain bytes. [`Handle`](crate::Handle) is the simpler way, where a few system
//! calls per hand-off do not matter.

mod grant;
mod hint;
mod intake;
mod loan;
mod ticket;
mod wire;

pub use crate::tensor::Compact;
pub use crate::version::WIRE_VERSION;
pub use grant::Grant;
pub use hint::{Hint, prefetch_to_read, prefetch_to_write};
pub use intake::Intake;
pub use loan::{Lendable, Loan, SegmentId, dies_with_exporter};
pub use wire::{Reader, Window, Writer};

pub(crate) use loan::held_in;
pub(crate) use ticket::Ticket;
