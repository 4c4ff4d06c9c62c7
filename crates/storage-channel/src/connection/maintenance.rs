//! The work of an end that nobody may be calling: reading packets, and dropping unneeded segments.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use storage_os::{Backoff, schedule, spawn, try_lock};

use super::endpoint::Endpoint;

/// The thread that reads an end's packets.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Thread {
    /// The I/O thread or the timer thread, which must not call a driver.
    Shared,
    /// A caller's thread, or one that serves only this end.
    Own,
}

pub(super) struct Maintenance {
    endpoint: Weak<Endpoint>,
    /// Counts the requests that are not served yet. A task or a thread runs while it is not zero.
    requests: AtomicU64,
    uses_devices: AtomicBool,
}

impl Maintenance {
    pub fn new(endpoint: Weak<Endpoint>) -> Arc<Self> {
        Arc::new(Self { endpoint, requests: 0.into(), uses_devices: false.into() })
    }

    pub fn uses_devices(&self) -> bool {
        self.uses_devices.load(Acquire)
    }

    /// Called when either end starts a negotiation, which comes before any device segment.
    pub fn note_device_use(&self) {
        self.uses_devices.store(true, Release);
    }

    /// Has the end maintained in the background. The caller may hold any lock.
    pub fn request(self: &Arc<Self>) {
        if self.requests.fetch_add(1, AcqRel) > 0 || (self.uses_devices() && self.start_thread()) {
            return;
        }
        let (this, mut pauses) = (self.clone(), Backoff::default());
        // If the timer thread cannot start, the task stays queued and maintenance is only late.
        let _ = schedule(Duration::ZERO, move || match this.uses_devices() {
            true => (!this.start_thread()).then(|| pauses.step()),
            false => this.serve(Thread::Shared, &mut pauses),
        });
    }

    fn start_thread(self: &Arc<Self>) -> bool {
        let (this, mut pauses) = (self.clone(), Backoff::default());
        let serve_all = move || {
            while let Some(pause) = this.serve(Thread::Own, &mut pauses) {
                thread::sleep(pause);
            }
        };
        spawn("tensorlend-conn", serve_all).is_ok()
    }

    /// Serves the requests made so far. If work is left, returns the pause before the next round.
    fn serve(&self, thread: Thread, pauses: &mut Backoff) -> Option<Duration> {
        let requests = self.requests.load(Acquire);
        if !self.endpoint.upgrade()?.maintain(thread) {
            return Some(pauses.step());
        }
        *pauses = Backoff::default();
        self.requests.compare_exchange(requests, 0, AcqRel, Acquire).err().map(|_| Duration::ZERO)
    }
}

impl Endpoint {
    /// Called by the I/O thread when packets have arrived, or the peer has `hung_up`.
    pub(super) fn on_socket_event(&self, hung_up: bool) {
        if hung_up {
            self.mark_peer_gone();
            self.wake_local();
            self.press_doorbell();
        }
        // A task that waits for room must not wait for maintenance too, which may be in a driver.
        self.wake_tasks();
        if self.maintenance.uses_devices() || !self.maintain(Thread::Shared) {
            self.maintenance.request();
        }
    }

    /// Returns false if some of the work has to wait, for a lock or for a resource.
    fn maintain(&self, thread: Thread) -> bool {
        let work = || {
            let inbound = try_lock(&self.inbound).map(|mut inbound| inbound.maintain(self, thread));
            let outbound = try_lock(&self.outbound).map(|mut outbound| outbound.maintain(self));
            self.wake_local();
            self.flush().is_ok() && inbound == Some(true) && outbound.is_some()
        };
        // A back end that panics while it frees memory must not end the maintenance of any end.
        catch_unwind(AssertUnwindSafe(work)).unwrap_or(true)
    }
}
