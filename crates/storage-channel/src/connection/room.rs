//! Waiting for room on behalf of a caller that must not block.
//!
//! A receiver announces room by a futex, which an event loop cannot watch. So another thread sleeps
//! on it. That thread sends nothing, and so a send that is given up has no effect.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use storage_os::{Backoff, lock};

use super::Connection;
use super::endpoint::Endpoint;
use crate::ring::Waiters;
use crate::wait::{Deadline, wake};
use crate::{Limit, Result};

/// The waits of one send. Dropping it ends the sleep that is in progress.
pub(crate) struct Room<'a> {
    endpoint: &'a Arc<Endpoint>,
    /// `Endpoint::wakeups` before the latest attempt.
    wakeups: u32,
    pauses: Backoff,
    is_asleep: bool,
}

impl<'a> Room<'a> {
    /// Call this before the first attempt to send.
    pub fn of(connection: &'a Connection) -> Result<Self> {
        let endpoint = &connection.halves()?.0.endpoint;
        let wakeups = endpoint.wakeups.load(Acquire);
        Ok(Self { endpoint, wakeups, pauses: Backoff::default(), is_asleep: false })
    }

    /// Whether a send waits for the streams of its tensors.
    pub fn waits_for_streams(&self) -> bool {
        !self.endpoint.options.device_events
    }

    /// A sleep that lasts until `limit` may have passed, for another thread to run. `None` if it has
    /// passed already.
    pub fn sleep(&mut self, limit: Limit) -> Option<impl FnOnce() + Send + use<>> {
        let (endpoint, wakeups) = (self.endpoint.clone(), self.wakeups);
        let (ring_word, longest) = match limit {
            Limit::Messages(_) => (Some(self.prepare_wait()?), Duration::MAX),
            Limit::Handshake => (None, Duration::MAX),
            // The kernel wakes nobody when the other limits pass.
            _ => (None, self.pauses.step()),
        };
        self.is_asleep = true;
        Some(move || {
            let (futex, expected) = match ring_word {
                Some(word) => (endpoint.out_ring.get().writer_event().futex(), word),
                None => (&endpoint.wakeups, wakeups),
            };
            // A sleep may end early for any reason, since an attempt follows it.
            let _ = Deadline::new(longest, false).sleep(futex, expected, longest);
        })
    }

    /// Call this after a wait, and before the next attempt.
    pub fn start_again(&mut self) {
        (self.wakeups, self.is_asleep) = (self.endpoint.wakeups.load(Acquire), false);
    }

    /// Announces a waiter in the ring, and returns the word to sleep on if the ring is still full.
    fn prepare_wait(&self) -> Option<u32> {
        let (endpoint, ring) = (self.endpoint, self.endpoint.out_ring.get());
        let seen = lock(&endpoint.outbound).progress_if_full(endpoint)?;
        let word = ring.writer_event().prepare_wait(Waiters::THREADS);
        (ring.consumed() == seen && !endpoint.is_output_over()).then_some(word)
    }
}

impl Drop for Room<'_> {
    fn drop(&mut self) {
        if self.is_asleep && self.endpoint.check_owner().is_ok() {
            // Both words change, so a sleep that has not begun yet ends at once too.
            let event = self.endpoint.out_ring.get().writer_event();
            event.notify();
            wake(event.futex());
            self.endpoint.wake_local();
        }
    }
}
