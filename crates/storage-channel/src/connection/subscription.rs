//! A subscriber's end of its connection to one publisher.

use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use storage_core::Error as CoreError;
use storage_os::{failpoint, lock};

use super::endpoint::Endpoint;
use super::inbound::Inbound;
use super::{Connection, Receiver, Sender};
use crate::ring::{Progress, Rewound, Ring, Role};
use crate::{Error, Result};

/// How often a receive goes on to the next record after losing one, before it looks at its deadline.
const MOST_RACES: usize = 64;

pub(crate) struct Subscription {
    pub receiver: Receiver,
    _sender: Sender,
}

impl Subscription {
    /// `connection` was made with a subscriber's options.
    pub fn new(connection: Connection) -> Result<Self> {
        connection.split().map(|(_sender, receiver)| Self { receiver, _sender })
    }

    #[inline]
    fn endpoint(&self) -> &Endpoint {
        &self.receiver.endpoint
    }

    fn ring(&self) -> Option<Ring<'_>> {
        self.endpoint().in_ring.get().map(|ring| ring.get())
    }

    pub fn has_joined(&self) -> bool {
        self.ring().is_some_and(|ring| ring.claims().has_joined())
    }

    /// Whether the publisher has turned this subscriber away. The only message then says why.
    pub fn is_refused(&self) -> bool {
        self.ring().is_some_and(|ring| ring.claims().is_refused())
    }

    /// The publisher's `keep`, once it is known.
    pub fn keep(&self) -> Option<usize> {
        match self.ring()?.claims().role()? {
            Role::Publisher { keep } => Some(keep as usize),
            Role::Subscriber => None,
        }
    }

    /// Whether no more messages can come, though some may be unread.
    #[inline]
    pub fn is_over(&self) -> bool {
        self.endpoint().is_input_over()
    }

    /// Why the connection has failed, if it has.
    pub fn fault(&self) -> Option<Error> {
        self.endpoint().has_fault().then(|| self.endpoint().last_error())
    }

    /// Whether a receive would give nothing but the end of the stream.
    pub fn is_drained(&self) -> bool {
        let (endpoint, is_over) = (self.endpoint(), self.is_over());
        let mut inbound = lock(&endpoint.inbound);
        // A refusal, or the ring itself, may still lie in the socket of a publisher that has gone.
        is_over
            && inbound.maintain(endpoint, super::maintenance::Thread::Own)
            && !(inbound.has_record(endpoint) || endpoint.has_fault())
    }

    /// How many messages are unread, and how many have been missed.
    pub fn unread_and_missed(&self) -> (usize, u64) {
        let Some(ring) = self.ring() else { return (0, 0) };
        let has_ended = self.endpoint().is_peer_gone() || ring.reader_event().is_closed();
        let (claims, mut inbound) = (ring.claims(), lock(&self.endpoint().inbound));
        inbound.skip_taken_back(self.endpoint(), ring);
        // The publisher may have died between publishing its last record and counting it.
        let Progress { records, cells } = claims.written();
        let written = records.wrapping_add(ring.record_len(cells).is_some().into());
        let unread = written.wrapping_sub(inbound.read.records).cast_signed().try_into();
        let was_served = written > 0 || claims.has_joined();
        let unwritten = if has_ended && was_served { claims.unwritten(written) } else { 0 };
        let missed = inbound.taken_back.saturating_add(claims.skipped()).saturating_add(unwritten);
        (if claims.is_refused() { 0 } else { unread.unwrap_or(0) }, missed)
    }

    /// Waits up to `timeout` until a receive would not block, and fails where that would.
    pub fn poll(&self, timeout: Duration) -> Result<()> {
        let (endpoint, mut deadline) = (self.endpoint(), self.endpoint().deadline(timeout));
        while self.receiver.wait(&mut deadline)? {
            if self.is_drained() {
                return Err(Error::Closed);
            }
            let mut inbound = lock(&endpoint.inbound);
            self.ring().inspect(|&ring| inbound.skip_taken_back(endpoint, ring));
            if inbound.is_ready(endpoint) {
                return Ok(());
            }
            inbound.update_doorbell(endpoint);
            deadline.left().ok_or(Error::Timeout)?;
        }
        Err(Error::Timeout)
    }

    /// Waits up to `timeout` until the stream is over, or `is_enough`.
    pub fn wait_until(&self, timeout: Duration, is_enough: impl Fn() -> bool) {
        let (endpoint, mut deadline) = (self.endpoint(), self.endpoint().deadline(timeout));
        loop {
            let wakeups = endpoint.wakeups.load(Acquire);
            if is_enough() || self.is_over() || deadline.left().is_none() {
                return;
            }
            let _ = deadline.sleep(&endpoint.wakeups, wakeups, Duration::MAX);
        }
    }
}

impl Inbound {
    /// Copies the next record to the buffer and claims it, and returns its length. It stays claimed
    /// until it has been decoded, so a shortage loses nothing.
    #[inline]
    pub fn claim_record(&mut self, endpoint: &Endpoint, ring: Ring<'_>) -> Option<usize> {
        if self.claimed.is_some() {
            return self.claimed;
        }
        // A newer record follows one that was taken back, so even a call that may not wait goes on.
        for _ in 0..MOST_RACES {
            self.skip_taken_back(endpoint, ring);
            // The publisher may write over a record that it has taken back, and the claim then fails.
            let len = match ring.peek(self.read, &mut self.record) {
                Ok(Some(record)) => record.len(),
                Ok(None) if ring.claims().is_claimed(self.read) => continue,
                Ok(None) => break,
                Err(overlong) => {
                    super::inbound::refuse_overlong(endpoint, overlong.0);
                    break;
                }
            };
            failpoint("topic's record copied");
            if ring.claims().claim(self.read, self.read.after(len)) {
                self.claimed = Some(len);
                break;
            }
        }
        self.claimed
    }

    /// Moves the read position past the records that the publisher has taken back.
    #[inline]
    pub fn skip_taken_back(&mut self, endpoint: &Endpoint, ring: Ring<'_>) {
        if self.claimed.is_some() {
            return;
        }
        match ring.claims().skip_claimed(self.read) {
            Ok(next) if next == self.read => {}
            Ok(next) => {
                self.taken_back += next.ahead_of(self.read).0 as u64;
                self.move_to(endpoint, next);
            }
            Err(Rewound) => {
                endpoint.fail(CoreError::malformed("ring", "its claims go backward").into());
            }
        }
    }

    #[inline]
    pub fn move_to(&mut self, endpoint: &Endpoint, next: Progress) {
        self.read = next;
        endpoint.read_position.store(next.to_word(), Relaxed);
    }
}
