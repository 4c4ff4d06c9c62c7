//! Waking the waiters at either end: threads by a futex, and event loops by a doorbell.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Release;

use rustix::net::SendFlags;
use storage_os::failpoint;

use super::endpoint::Endpoint;
use super::packet::Packet;
use crate::ring::{EventCount, Ring, Waiters};
use crate::wait::wake;

/// A socket pair that makes the inbound ring pollable. The peer has a copy of `button`.
pub(super) struct Doorbell {
    pub polled: OwnedFd,
    pub button: OwnedFd,
}

impl Endpoint {
    /// Wakes the peer if it waits for records.
    #[inline]
    pub fn wake_reader(&self) {
        if wake_threads(self.out_ring.get().reader_event()).include(Waiters::POLLER) {
            match self.peer_doorbell.get() {
                Some(button) => press(button),
                None => self.post(&Packet::Wake, Vec::new()),
            }
        }
    }

    /// Wakes the peer if it waits for room in `ring`. A poller gets a packet and not its doorbell,
    /// which is readable exactly while there is something to receive.
    #[inline]
    pub(super) fn wake_writer(&self, ring: Ring<'_>) {
        if wake_threads(ring.writer_event()).include(Waiters::POLLER) {
            self.post(&Packet::Wake, Vec::new());
        }
    }

    /// Wakes this end's own waiting threads and tasks, so that they look at what has changed.
    pub fn wake_local(&self) {
        self.wakeups.fetch_add(1, Release);
        wake(&self.wakeups);
        self.wake_tasks();
        let writers = self.is_output_over().then(|| self.out_ring.get().writer_event());
        let readers = self.in_ring.get().filter(|_| self.is_input_over());
        for event in writers.into_iter().chain(readers.map(|ring| ring.get().reader_event())) {
            // The peer may have died between clearing the waiters' bits and waking them, so the
            // futex is woken even if the bits show no waiter.
            event.notify();
            wake(event.futex());
        }
    }

    /// Wakes this end's tasks that wait for room.
    pub(super) fn wake_tasks(&self) {
        #[cfg(feature = "tokio")]
        self.task_wakeups.notify_waiters();
    }

    /// Makes this end's doorbell readable, if it has one.
    pub fn press_doorbell(&self) {
        if let Some(doorbell) = self.doorbell.get() {
            press(&doorbell.button);
        }
    }
}

/// Wakes the threads that wait on `event`, and returns every kind of waiter that it had.
#[inline]
pub(super) fn wake_threads(event: &EventCount) -> Waiters {
    let waiters = event.notify();
    if waiters.include(Waiters::THREADS) {
        failpoint("waiter's flag cleared");
        wake(event.futex());
    }
    waiters
}

/// Errors do not matter: a full doorbell is readable already, and nobody polls a closed one.
fn press(button: &impl AsFd) {
    let _ = rustix::net::send(button, &[1], SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
}
