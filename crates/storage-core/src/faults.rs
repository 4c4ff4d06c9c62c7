//! Crash points and planted faults. Without the `fault-injection` feature, which only the chaos
//! crate turns on, they compile to nothing.

macro_rules! steps {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// A place between two steps of the protocol, named for the one that has just been taken.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Step { $($(#[$doc])* $name,)* }

        impl Step {
            /// Every step.
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

steps! {
    /// A segment has memory, but no ledger.
    MemoryAllocated,
    /// Its ledger exists, but the owner has no lease.
    LedgerCreated,
    /// A storage has been allocated.
    Allocated,
    /// A claim has the sender's lock on a column, but not the holder's.
    SenderLocked,
    /// It has both, and the column still has its last tenure's counts.
    ColumnLocked,
    /// The column is zero, and still has its last tenure.
    ColumnCleared,
    /// The column has its new tenure.
    ColumnClaimed,
    /// A handle's grant is counted, but not announced.
    OfferGranted,
    /// A handle is complete.
    HandleExported,
    /// The hold for a handle that is being opened is counted, but not announced.
    HoldMoved,
    /// All its holds are counted, and its offers still stand.
    HoldsCounted,
    /// One of its offers has been freed.
    OfferFreed,
    /// A dead listener's socket file is gone, and its successor not bound.
    SocketRemoved,
    /// A listener is bound, and not listening.
    SocketBound,
    /// An end of a pair has been seen in its envelope, and is still there.
    EndPeeked,
    /// An end has its socket, and has not sent its ring.
    EndClaimed,
    /// It has sent its ring.
    HelloSent,
    /// A connection has opened a lease for its peer, but not sent the ticket.
    GrantOpened,
    /// The ticket is in the socket.
    TicketSent,
    /// A loan is counted, but not announced.
    Granted,
    /// A record is complete, and not in the ring.
    RecordComposed,
    /// Its bytes are in the ring, without their stamp.
    RecordWritten,
    /// It is in the ring, and the peer has not been woken.
    RecordPublished,
    /// A sleeping peer's flag is cleared, and it has not been woken.
    SleeperRoused,
    /// The sender has ended the stream, and not woken the peer.
    StreamEnded,
    /// A ticket's column is mapped, and still on offer.
    SeatMapped,
    /// The column is open, and its ticket still in the socket.
    SeatOpened,
    /// A control packet has been handled, and is still in the socket.
    PacketHandled,
    /// A record has been copied out of the ring.
    RecordPeeked,
    /// One of its loans has been accepted.
    Accepted,
    /// It has left the ring, and a waiting sender has not been woken.
    RecordConsumed,
    /// The receiver has closed, and not woken the peer.
    InputClosed,
    /// A queue's packet is complete, and not sent.
    ParcelWrapped,
    /// Its surplus descriptors are in a socket of their own.
    AnnexFilled,
    /// It is in the queue, and the producer still has its descriptors.
    ParcelSent,
    /// A consumer has taken it, and not opened it.
    ParcelTaken,
    /// A hold has been given up.
    Released,
    /// A receiver has given up the loans that it had not accepted.
    LeaseSealed,
    /// A column has been marked free, and is still locked.
    LeaseFreed,
    /// A holder has been found dead, and its column not yet freed.
    DeathNoticed,
    /// A fork has a column for the child, without the holds.
    HeirClaimed,
    /// The column has the holds, and the child does not exist yet.
    HeirCounted,
    /// The child exists, and the parent still has its column mapped.
    Forked,
    /// Idle pages have gone back, and their empty segments have not.
    PagesDiscarded,
}

/// A defect to plant, which shows that a check can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A pool reuses lent storage without asking who holds it.
    ReuseEarly,
    /// Dropping a received storage keeps its hold.
    NeverRelease,
}

#[cfg(feature = "fault-injection")]
pub use armed::{on_step, plant};

#[cfg(feature = "fault-injection")]
mod armed {
    use std::sync::OnceLock;

    use super::{Fault, Step};

    pub(super) static HOOK: OnceLock<fn(Step)> = OnceLock::new();
    pub(super) static FAULT: OnceLock<Fault> = OnceLock::new();

    /// Has `hook` called at every step, on any thread. The first call counts.
    pub fn on_step(hook: fn(Step)) {
        HOOK.get_or_init(|| hook);
    }

    /// Plants `fault` in this process. The first call counts.
    pub fn plant(fault: Fault) {
        FAULT.get_or_init(|| fault);
    }
}

impl Step {
    /// Marks the place.
    #[inline(always)]
    pub fn reached(self) {
        #[cfg(feature = "fault-injection")]
        if let Some(hook) = armed::HOOK.get() {
            hook(self);
        }
    }
}

impl Fault {
    #[inline(always)]
    pub(crate) fn is_planted(self) -> bool {
        #[cfg(feature = "fault-injection")]
        if armed::FAULT.get() == Some(&self) {
            return true;
        }
        false
    }
}
