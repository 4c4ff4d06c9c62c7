//! The state of one end of a connection, which its two halves and the background threads share.

use std::mem;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use crossbeam::utils::CachePadded;
use rustix::event::PollFlags;
use rustix::net::Shutdown;
use storage_core::internal::PrefetchHint;
use storage_core::{Device, Pool};
use storage_os::{CloseOnFork, ForkHook, Generation, Registration};
use storage_os::{failpoint, lock, on_fork, try_lock};

use super::devices::device_map::{self, PeerMap};
use super::devices::held_back::HeldBackState;
use super::devices::negotiation::Negotiations;
use super::devices::staging::Stager;
use super::devices::stream_order::OwnEvents;
use super::identity::Identity;
use super::inbound::Inbound;
use super::io_thread::{IoThread, Watch};
use super::maintenance::Maintenance;
use super::outbound::Outbound;
use super::outbox::Outbox;
use super::packet::Packet;
use super::waking::Doorbell;
use crate::peer::Introduction;
use crate::ring::{MappedRing, Progress, Ring, Role};
use crate::routes::DeviceCopies;
use crate::wait::Deadline;
use crate::{Error, Options, Result};

/// Why an end has stopped working for good.
#[rustfmt::skip]
enum Fault {
    Version { theirs: u32 },
    Refused { user: u32, by: &'static str },
    Malformed { what: &'static str, reason: String },
    /// What the peer sent cannot be opened here.
    Unusable(String),
}

pub(crate) struct Endpoint {
    pub this: Weak<Self>,
    pub options: Options,
    /// Carries the control packets. It hangs up when the peer dies.
    pub socket: CloseOnFork,
    pub(super) outbox: Outbox,
    pub(super) identity: Identity,
    generation: Generation,
    peer_gone: AtomicBool,
    fault: OnceLock<Fault>,

    // Sending.
    pub(super) outbound: CachePadded<Mutex<Outbound>>,
    pub out_ring: MappedRing,
    pool: Mutex<Option<Pool>>,
    pub device_copies: DeviceCopies,

    // Receiving.
    pub(super) inbound: CachePadded<Mutex<Inbound>>,
    /// Set when the peer's `Hello` arrives.
    pub in_ring: OnceLock<MappedRing>,
    /// The progress before the next inbound record, so that a receiver can wait without the lock.
    pub read_position: CachePadded<AtomicU64>,
    pub receiver_closed: AtomicBool,
    pub held_back: HeldBackState,
    /// The ledger counts of the last block sent and of the last received. A receiver prefetches
    /// both, because the next round trip is likely to use them.
    pub last_lent: PrefetchHint,
    pub last_accepted: PrefetchHint,

    // Waking, and work in the background.
    /// A futex for waits that the rings do not cover. `wake_local` adds to it.
    pub wakeups: AtomicU32,
    /// What `wakeups` is to threads, this is to tasks.
    #[cfg(feature = "tokio")]
    pub(super) task_wakeups: tokio::sync::Notify,
    pub(super) doorbell: OnceLock<Doorbell>,
    pub peer_doorbell: OnceLock<OwnedFd>,
    pub(super) maintenance: Arc<Maintenance>,
    /// Requests maintenance. A lease sender calls it when this process is done with its segment.
    pub on_stale: Arc<dyn Fn() + Send + Sync>,
    watch: OnceLock<Watch>,
    _registration: Registration,

    // Devices.
    pub peer_map: PeerMap,
    pub negotiations: Mutex<Negotiations>,
    pub stager: Stager,
    pub own_events: Mutex<OwnEvents>,
}

impl Endpoint {
    /// `socket` is called after every step that needs a descriptor, so that running out of them
    /// cannot lose an end. It also says what is known of the peer.
    pub fn start(
        options: &Options,
        socket: impl FnOnce() -> Result<(CloseOnFork, Introduction)>,
    ) -> Result<Arc<Self>> {
        let io_thread = IoThread::get()?;
        let (out_ring, ring_fd) = MappedRing::create(options.capacity)?;
        options.role.inspect(|&role| out_ring.get().claims().set_role(role));
        out_ring.get().set_announces_room(true);
        let device_map = &device_map::write(options);
        let hello = Packet::Hello { cells: out_ring.get().cell_count(), device_map };
        let (socket, peer) = socket()?;
        let identity = Identity::new(socket.fd()?, peer);
        let endpoint = Arc::new_cyclic(|this: &Weak<Self>| {
            let maintenance = Maintenance::new(this.clone());
            Self {
                this: this.clone(),
                options: options.clone(),
                socket,
                outbox: Outbox::default(),
                identity,
                generation: Generation::current(),
                peer_gone: AtomicBool::new(false),
                fault: OnceLock::new(),
                outbound: CachePadded::default(),
                out_ring,
                pool: Mutex::default(),
                device_copies: DeviceCopies::default(),
                inbound: CachePadded::default(),
                in_ring: OnceLock::new(),
                read_position: CachePadded::default(),
                receiver_closed: AtomicBool::new(false),
                held_back: HeldBackState::default(),
                last_lent: PrefetchHint::default(),
                last_accepted: PrefetchHint::default(),
                wakeups: AtomicU32::new(0),
                #[cfg(feature = "tokio")]
                task_wakeups: tokio::sync::Notify::new(),
                doorbell: OnceLock::new(),
                peer_doorbell: OnceLock::new(),
                maintenance: maintenance.clone(),
                on_stale: Arc::new(move || maintenance.request()),
                watch: OnceLock::new(),
                _registration: on_fork(this.clone()),
                peer_map: PeerMap::default(),
                negotiations: Mutex::default(),
                stager: Stager::default(),
                own_events: Mutex::default(),
            }
        });
        failpoint("endpoint claimed");
        endpoint.post(&hello, vec![ring_fd]);
        failpoint("hello sent");
        let watch = io_thread.watch(&endpoint)?;
        endpoint.watch.get_or_init(|| watch);
        Ok(endpoint)
    }

    /// Call this before taking any lock: in a forked child a lock may be held for ever.
    #[inline]
    pub fn check_owner(&self) -> Result<()> {
        if self.generation.is_current() { Ok(()) } else { Err(Error::NotOwner) }
    }

    #[inline]
    pub fn deadline(&self, timeout: Duration) -> Deadline {
        Deadline::new(timeout, self.options.interruptible)
    }

    /// The load acquires, so whatever the peer published before it went is visible.
    #[inline]
    pub fn is_peer_gone(&self) -> bool {
        self.peer_gone.load(Acquire)
    }

    /// Like `is_peer_gone`, but asks the kernel, because the I/O thread may not have noticed yet.
    pub fn ask_if_peer_is_gone(&self) -> bool {
        let has_hung_up =
            |socket| Deadline::new(Duration::ZERO, false).poll(socket, PollFlags::RDHUP);
        self.is_peer_gone() || self.socket.fd().is_ok_and(|it| has_hung_up(it).unwrap_or(false))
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
        match self.fault.get() {
            None => Error::Closed,
            Some(Fault::Unusable(reason)) => {
                storage_core::Error::unavailable("the peer's storage", reason).into()
            }
            Some(&Fault::Version { theirs }) => storage_core::Error::version(theirs).into(),
            Some(&Fault::Refused { user, by }) => Error::Refused { user, by },
            Some(Fault::Malformed { what, reason }) => {
                storage_core::Error::malformed(what, reason).into()
            }
        }
    }

    /// Ends the connection because of what the peer sent.
    #[cold]
    pub fn fail(&self, error: Error) -> Error {
        use storage_core::Error::{Malformed, Version};
        if !self.has_fault() {
            self.report_fault(&error);
        }
        self.fault.get_or_init(|| match error {
            Error::Storage(Version { theirs, .. }) => Fault::Version { theirs },
            Error::Refused { user, by } => Fault::Refused { user, by },
            Error::Storage(Malformed { what, reason, .. }) => Fault::Malformed { what, reason },
            other => Fault::Unusable(other.to_string()),
        });
        self.mark_peer_gone();
        if let Ok(socket) = self.socket.fd() {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
        self.wake_local();
        self.last_error()
    }

    /// Whether no further record can be published to this end, or be wanted by it.
    #[inline]
    pub fn is_input_over(&self) -> bool {
        self.is_peer_gone()
            || self.receiver_closed.load(Acquire)
            || self.in_ring.get().is_some_and(|ring| ring.get().reader_event().is_closed())
    }

    /// Whether no further record may be published from this end.
    #[inline]
    pub fn is_output_over(&self) -> bool {
        let ring = self.out_ring.get();
        self.is_peer_gone() || ring.writer_event().is_closed() || ring.reader_event().is_closed()
    }

    #[inline(always)]
    pub fn is_publisher(&self) -> bool {
        matches!(self.options.role, Some(Role::Publisher { .. }))
    }

    #[inline(always)]
    pub fn is_subscriber(&self) -> bool {
        self.options.role == Some(Role::Subscriber)
    }

    /// Whether the inbound `ring` has a record `at` this position. A subscriber that has fallen
    /// behind counts as having one, until it has looked.
    #[inline]
    pub fn has_record_at(&self, ring: Ring<'_>, at: Progress) -> bool {
        ring.record_len(at.cells).is_some()
            || (self.is_subscriber() && ring.claims().is_claimed(at))
    }

    /// Whether a device map sends host storage to another device.
    #[inline(always)]
    pub fn moves_host(&self) -> bool {
        self.peer_map.moves_host(&self.options)
    }

    /// The pool for fallback copies and large payloads.
    pub fn pool(&self) -> Pool {
        let own = || Pool::builder(Device::CPU).name("connection").build();
        let make = || self.options.pool.clone().or_else(|| own().ok()).unwrap_or_else(Pool::host);
        lock(&self.pool).get_or_insert_with(make).clone()
    }

    pub fn drop_pool(&self) {
        let pool = lock(&self.pool).take();
        drop(pool);
        self.device_copies.drop_pools();
    }
}

impl ForkHook for Endpoint {
    /// Unmaps the cached segments, which would otherwise stay for as long as the child lives. What
    /// belongs to the parent's threads and drivers is forgotten, since dropping it could block.
    fn in_child(&self) {
        if let Some(mut inbound) = try_lock(&self.inbound) {
            inbound.reset_in_child();
        }
        mem::forget(try_lock(&self.negotiations).map(|mut all| mem::take(&mut *all)));
        mem::forget(try_lock(&self.own_events).map(|mut events| mem::take(&mut *events)));
        if let Some(mut outbound) = try_lock(&self.outbound) {
            *outbound = Outbound::default();
        }
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        if let (Ok(socket), Some(watch)) = (self.socket.fd(), self.watch.take()) {
            watch.stop(socket);
        }
    }
}
