//! The state of one end, shared by its halves and the background threads.

use std::collections::VecDeque;
use std::mem;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use rustix::event::PollFlags;
use rustix::net::{SendFlags, Shutdown};
use storage_core::faults::Step;
use storage_core::process::{Backoff, ForkHook, Generation, LocalFd, Registration};
use storage_core::process::{lock, on_fork, schedule, try_lock};
use storage_core::transport::Hint;

use super::devices::routing::Routing;
use super::devices::signals::Signals;
use super::devices::staging::Stager;
use super::inbound::Inbound;
use super::outbound::Outbound;
use super::packet::Packet;
use super::watcher::{Watched, Watcher};
use crate::ring::{Bed, MappedRing, Sleepers};
use crate::wait::{Patience, wake};
use crate::{Error, Options, Result, socket};

/// Why an end has stopped working for good.
#[derive(Debug)]
pub(super) enum Fault {
    Version {
        ours: u32,
        theirs: u32,
    },
    Refused {
        user: u32,
    },
    Malformed {
        what: &'static str,
        reason: String,
    },
    /// What the peer sent cannot be opened here.
    Unusable(String),
}

/// A local socket pair that makes the inbound ring pollable.
pub(super) struct Bell {
    pub heard: OwnedFd,
    pub rung: OwnedFd,
}

pub(crate) struct End {
    pub options: Options,
    pub socket: LocalFd,
    generation: Generation,
    pub out_ring: MappedRing,
    /// From the peer's `Hello`.
    pub in_ring: OnceLock<MappedRing>,
    pub outbound: CachePadded<Mutex<Outbound>>,
    pub inbound: CachePadded<Mutex<Inbound>>,
    /// The next inbound record's cell, for waiting without the lock.
    pub read_position: CachePadded<AtomicU32>,
    /// The counts of the last loan each way. When a message comes, the one is about to be scanned
    /// and the other counted up again.
    pub last_lent: Hint,
    pub last_accepted: Hint,
    pub routing: Routing,
    pub stager: Stager,
    pub signals: Signals,
    /// Control packets that the socket has had no room for.
    outbox: Mutex<VecDeque<(Vec<u8>, Vec<OwnedFd>)>>,
    /// A futex that counts what the socket brings.
    pub events: AtomicU32,
    pub bell: OnceLock<Bell>,
    pub peer_bell: OnceLock<OwnedFd>,
    peer_gone: AtomicBool,
    fault: OnceLock<Fault>,
    pub receiver_closed: AtomicBool,
    /// Nothing announces when such a message is ready, so waiters have to poll.
    pub has_early_message: AtomicBool,
    /// Asks for upkeep on the timer thread. Grants call it when their segment is done with.
    pub request_upkeep: Arc<dyn Fn() + Send + Sync>,
    watch: OnceLock<(&'static Watcher, u64)>,
    _registration: Registration,
}

impl End {
    /// `socket` is called last, so that running out of descriptors cannot lose an end.
    pub fn start(options: &Options, socket: impl FnOnce() -> Result<LocalFd>) -> Result<Arc<Self>> {
        let watcher = Watcher::get()?;
        let (out_ring, ring_fd) = MappedRing::create(options.capacity)?;
        let device_map = &Routing::write_map(options);
        let hello = Packet::Hello { cells: out_ring.get().cell_count(), device_map };
        let socket = socket()?;
        let end = Arc::new_cyclic(|this: &Weak<Self>| Self {
            options: options.clone(),
            socket,
            generation: Generation::current(),
            out_ring,
            in_ring: OnceLock::new(),
            outbound: CachePadded::default(),
            inbound: CachePadded::default(),
            read_position: CachePadded::default(),
            last_lent: Hint::default(),
            last_accepted: Hint::default(),
            routing: Routing::default(),
            stager: Stager::default(),
            signals: Signals::default(),
            outbox: Mutex::default(),
            events: AtomicU32::new(0),
            bell: OnceLock::new(),
            peer_bell: OnceLock::new(),
            peer_gone: AtomicBool::new(false),
            fault: OnceLock::new(),
            receiver_closed: AtomicBool::new(false),
            has_early_message: AtomicBool::new(false),
            request_upkeep: Arc::new({
                let (this, is_due) = (this.clone(), Arc::new(AtomicBool::new(false)));
                move || tend_later(this.clone(), &is_due)
            }),
            watch: OnceLock::new(),
            _registration: on_fork(this.clone()),
        });
        end.post(&hello, vec![ring_fd]);
        let token = watcher.watch(end.socket.get()?, Arc::downgrade(&end) as _)?;
        end.watch.get_or_init(|| (watcher, token));
        Ok(end)
    }

    /// Call before touching any lock: in a forked child they may be held for ever.
    #[inline]
    pub fn check_owner(&self) -> Result<()> {
        if self.generation.is_current() { Ok(()) } else { Err(Error::NotOwner) }
    }

    #[inline]
    pub fn patience(&self, timeout: Duration) -> Patience {
        Patience::new(timeout, self.options.interruptible)
    }

    /// Acquire: whatever the peer published before it went is visible.
    #[inline]
    pub fn is_peer_gone(&self) -> bool {
        self.peer_gone.load(Acquire)
    }

    /// Like `is_peer_gone`, without the watcher's delay.
    pub fn ask_if_peer_is_gone(&self) -> bool {
        let has_hung_up =
            |socket| Patience::new(Duration::ZERO, false).poll(socket, PollFlags::RDHUP);
        self.is_peer_gone() || self.socket.get().is_ok_and(|it| has_hung_up(it).unwrap_or(false))
    }

    pub fn mark_peer_gone(&self) {
        self.peer_gone.store(true, Release);
    }

    pub fn has_fault(&self) -> bool {
        self.fault.get().is_some()
    }

    /// The error for a call on an end that can do no more.
    #[cold]
    pub fn last_error(&self) -> Error {
        use storage_core::Error::{Malformed, Version};
        match self.fault.get() {
            None => Error::Closed,
            Some(Fault::Unusable(reason)) => {
                storage_core::Error::unavailable("the peer's storage", reason).into()
            }
            Some(&Fault::Version { ours, theirs }) => Version { ours, theirs }.into(),
            Some(&Fault::Refused { user }) => Error::Refused { user, by: "listener" },
            Some(Fault::Malformed { what, reason }) => {
                Malformed { what, reason: reason.clone() }.into()
            }
        }
    }

    /// Ends the connection because of what the peer sent.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        use storage_core::Error::{Malformed, Version};
        self.fault.get_or_init(|| match error {
            Error::Storage(Version { ours, theirs }) => Fault::Version { ours, theirs },
            Error::Refused { user, .. } => Fault::Refused { user },
            Error::Storage(Malformed { what, reason }) => Fault::Malformed { what, reason },
            other => Fault::Unusable(other.to_string()),
        });
        self.mark_peer_gone();
        if let Ok(socket) = self.socket.get() {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
        self.wake_local();
        self.last_error()
    }

    /// Sends a control packet, now or as soon as the socket has room.
    pub fn post(&self, packet: &Packet<'_>, descriptors: Vec<OwnedFd>) {
        lock(&self.outbox).push_back((packet.to_bytes(), descriptors));
        if self.flush().is_err() {
            (self.request_upkeep)();
        }
    }

    /// Sends the control packets that are waiting.
    pub fn flush(&self) -> Result<()> {
        let mut outbox = lock(&self.outbox);
        while let Some((bytes, descriptors)) = outbox.front() {
            match socket::send(self.socket.get()?, bytes, descriptors) {
                Ok(()) => drop(outbox.pop_front()),
                Err(Error::Closed) => outbox.clear(),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Wakes the peer if it waits for records.
    #[inline]
    pub fn wake_reader(&self) {
        let bed = self.out_ring.get().reader_bed();
        if wake_threads(bed).include(Sleepers::POLLER) {
            match self.peer_bell.get() {
                Some(bell) => ring(bell),
                None => self.post(&Packet::Nudge, Vec::new()),
            }
        }
    }

    /// Wakes this process's own waiters, to look at what has changed.
    pub fn wake_local(&self) {
        self.events.fetch_add(1, Release);
        wake(&self.events);
        // A peer can die between clearing a bed and waking it, so do not ask the bed who sleeps.
        let writers = self.is_output_over().then(|| self.out_ring.get().writer_bed());
        let readers = self.in_ring.get().filter(|_| self.is_input_over());
        for bed in writers.into_iter().chain(readers.map(|ring| ring.get().reader_bed())) {
            bed.rouse();
            wake(bed.futex());
        }
    }

    /// Whether no further record can be published to this end, or be wanted by it.
    #[inline]
    pub fn is_input_over(&self) -> bool {
        self.is_peer_gone()
            || self.receiver_closed.load(Acquire)
            || self.in_ring.get().is_some_and(|ring| ring.get().reader_bed().is_closed())
    }

    /// Whether no further record may be published from this end.
    #[inline]
    pub fn is_output_over(&self) -> bool {
        let ring = self.out_ring.get();
        self.is_peer_gone() || ring.writer_bed().is_closed() || ring.reader_bed().is_closed()
    }

    /// Does the upkeep that needs no caller. False if some of it has to wait.
    fn tend(self: &Arc<Self>) -> bool {
        let inbound = try_lock(&self.inbound).map(|mut inbound| inbound.tend(self));
        let outbound = try_lock(&self.outbound).map(|mut outbound| outbound.tend(self));
        self.wake_local();
        self.flush().is_ok() && inbound == Some(true) && outbound.is_some()
    }
}

/// Has the timer thread tend the end until that is done. Safe under any lock.
fn tend_later(end: Weak<End>, is_due: &Arc<AtomicBool>) {
    if is_due.swap(true, AcqRel) {
        return;
    }
    let (is_due, mut pauses) = (is_due.clone(), Backoff::default());
    // On an error the task stays queued; only upkeep is late.
    let _ = schedule(Duration::ZERO, move || {
        is_due.swap(false, AcqRel);
        let must_repeat = !end.upgrade()?.tend() && !is_due.swap(true, AcqRel);
        must_repeat.then(|| pauses.step())
    });
}

/// Wakes the threads in `bed`, and returns all who were in it.
#[inline]
pub(super) fn wake_threads(bed: &Bed) -> Sleepers {
    let sleepers = bed.rouse();
    if sleepers.include(Sleepers::THREADS) {
        Step::SleeperRoused.reached();
        wake(bed.futex());
    }
    sleepers
}

/// A full bell has been rung already, and a closed one has no listener.
pub(super) fn ring(bell: &impl AsFd) {
    let _ = rustix::net::send(bell, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}

impl Watched for End {
    fn on_socket(self: Arc<Self>, hung_up: bool) {
        if hung_up {
            self.mark_peer_gone();
        }
        if !self.tend() {
            (self.request_upkeep)();
        }
    }
}

impl ForkHook for End {
    fn in_child(&self) {
        // Cached segments would otherwise stay mapped for as long as the child lives.
        if let Some(mut inbound) = try_lock(&self.inbound) {
            inbound.disown();
        }
        self.routing.disown();
        self.signals.disown();
        drop(try_lock(&self.outbound).map(|mut outbound| mem::take(&mut *outbound)));
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if let (Ok(socket), Some((watcher, token))) = (self.socket.get(), self.watch.get()) {
            watcher.forget(socket, *token);
        }
    }
}
