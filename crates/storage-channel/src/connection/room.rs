//! Waiting for room on behalf of a task, which must not block.
//!
//! A receiver tells a poller of room by a packet, whose arrival at the I/O thread wakes the task. A
//! receiver of release 0.1.0 wakes only a futex, which an event loop cannot watch, so another thread
//! sleeps on that. The thread sends nothing, and so a send that is given up has no effect.

use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use storage_os::{Backoff, lock};
use tokio::sync::futures::Notified;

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

/// How to wait until a limit may have passed.
pub(crate) enum Wait<F> {
    /// Await what [`Room::start_attempt`] gave.
    Wakeup,
    /// Have another thread run this.
    Sleep(F),
}

impl<'a> Room<'a> {
    pub fn of(connection: &'a Connection) -> Result<Self> {
        let endpoint = &connection.halves()?.0.endpoint;
        Ok(Self { endpoint, wakeups: 0, pauses: Backoff::default(), is_asleep: false })
    }

    /// Whether a send waits for the streams of its tensors.
    pub fn waits_for_streams(&self) -> bool {
        !self.endpoint.options.device_events
    }

    /// Call this before each attempt. The result is ready once the end has been woken since.
    pub fn start_attempt(&mut self) -> Notified<'a> {
        (self.wakeups, self.is_asleep) = (self.endpoint.wakeups.load(Acquire), false);
        self.endpoint.task_wakeups.notified()
    }

    /// How to wait for `limit`, or `None` if it has passed already.
    pub fn wait_for(&mut self, limit: Limit) -> Option<Wait<impl FnOnce() + Send + use<>>> {
        let peers_ring = self.endpoint.in_ring.get();
        let (ring_word, longest) = match (limit, peers_ring.map(|it| it.get().announces_room())) {
            // The peer's `Hello` wakes this end, and so does the end of a negotiation.
            (Limit::Handshake, _) | (Limit::Messages(_), None) => return Some(Wait::Wakeup),
            (Limit::Messages(_), Some(true)) => {
                return self.prepare_wait(Waiters::POLLER).map(|_| Wait::Wakeup);
            }
            (Limit::Messages(_), Some(false)) => {
                (Some(self.prepare_wait(Waiters::THREADS)?), Duration::MAX)
            }
            // The kernel wakes nobody when the other limits pass.
            _ => (None, self.pauses.step()),
        };
        let (endpoint, wakeups) = (self.endpoint.clone(), self.wakeups);
        self.is_asleep = true;
        Some(Wait::Sleep(move || {
            let (futex, expected) = match ring_word {
                Some(word) => (endpoint.out_ring.get().writer_event().futex(), word),
                None => (&endpoint.wakeups, wakeups),
            };
            // A sleep may end early for any reason, since an attempt follows it.
            let _ = Deadline::new(longest, false).sleep(futex, expected, longest);
        }))
    }

    /// Announces a waiter in the ring, and returns the word to sleep on if the ring is still full.
    fn prepare_wait(&self, waiter: Waiters) -> Option<u32> {
        let (endpoint, ring) = (self.endpoint, self.endpoint.out_ring.get());
        let seen = lock(&endpoint.outbound).progress_if_full(endpoint)?;
        let word = ring.writer_event().prepare_wait(waiter);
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

#[cfg(all(test, not(loom)))]
mod tests {
    use std::sync::atomic::AtomicBool;
    use std::sync::atomic::Ordering::SeqCst;

    use tokio::runtime::Builder;
    use tokio::time::{sleep, timeout};

    use super::*;
    use crate::{AsyncConnection, Message, Options};

    #[test]
    fn a_thread_waits_for_a_peer_that_wakes_only_threads_and_ends_with_its_send() {
        static HAS_THREAD: AtomicBool = AtomicBool::new(false);
        let (here, there) = Options::new().capacity(1).pair().unwrap();
        there.halves().unwrap().0.endpoint.out_ring.get().set_announces_room(false);
        let (short, long) = (Duration::from_millis(20), Duration::from_secs(60));
        here.wait_for_peer(long).unwrap();
        let note_thread = || HAS_THREAD.store(true, SeqCst);
        let runtime =
            Builder::new_current_thread().enable_all().on_thread_start(note_thread).build();
        // The runtime's drop waits for its threads, and the connection is still open then.
        let _open = runtime.unwrap().block_on(async {
            let (here, message) = (AsyncConnection::new(here).unwrap(), Message::default());
            here.send(&message).await.unwrap();
            let receive = async {
                sleep(short).await;
                there.recv().unwrap();
            };
            tokio::join!(timeout(long, here.send(&message)), receive).0.unwrap().unwrap();
            assert!(timeout(short, here.send(&message)).await.is_err());
            here
        });
        assert!(HAS_THREAD.load(SeqCst));
    }
}
