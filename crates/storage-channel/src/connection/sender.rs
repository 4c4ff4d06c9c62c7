//! The sending half, and how it waits for room.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use storage_core::process::{Backoff, lock};

use super::end::End;
use super::outbound::Substitutes;
use super::packet::Packet;
use crate::ring::{Progress, Sleepers};
use crate::wait::{Patience, Spinner};
use crate::{Error, Limit, Message, Receipt, Result, RouteReport};

/// The sending half of a [`Connection`](crate::Connection). Dropping it ends the stream.
pub struct Sender {
    end: Arc<End>,
    spinner: Spinner,
}

impl Sender {
    pub(super) fn new(end: Arc<End>) -> Self {
        Self { spinner: Spinner::new(end.options.spin), end }
    }

    /// Sends `message`, waiting while the connection is at its capacity. Once this has returned,
    /// the message arrives even if this process is killed.
    ///
    /// Tensors from a pool are lent. Others are copied once, which the receipt reports. Work on a
    /// tensor's recorded streams comes before the peer's.
    #[inline]
    pub fn send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Like [`Sender::send`], but fails with [`Error::Full`] rather than wait for the peer.
    pub fn try_send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::ZERO)
    }

    /// Like [`Sender::send`], but fails with [`Error::Full`] after `timeout`.
    pub fn send_timeout(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        let end = &*self.end;
        end.check_owner()?;
        message.check_size()?;
        for tensor in message.tensors.iter().filter(|tensor| !tensor.device().is_host()) {
            tensor.storage().synchronize()?;
        }
        let (mut copies, mut pauses) = (Substitutes::default(), Backoff::default());
        let mut patience = end.patience(timeout);
        loop {
            let events = end.events.load(Acquire);
            let mut outbound = lock(&end.outbound);
            let (outcome, consumed) =
                (outbound.try_send(end, message, &mut copies), outbound.consumed);
            drop(outbound);
            let limit = match outcome {
                Ok(()) => break,
                Err(Error::Full(limit)) => limit,
                Err(error) => return Err(self.explain(error)),
            };
            let left = patience.left().ok_or(Error::Full(limit))?;
            match limit {
                Limit::Messages(_) => self.wait_for_room(consumed, left, &mut patience)?,
                Limit::Handshake => patience.sleep(&end.events, events, Duration::MAX)?,
                // The kernel gives no notice of these.
                _ => patience.sleep(&end.events, events, pauses.step())?,
            }
        }
        end.wake_reader();
        Ok(Receipt { copies: copies.reports })
    }

    /// A peer that hung up may have said why.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::Closed) {
            return error;
        }
        let _ = lock(&self.end.inbound).pump(&self.end);
        self.end.last_error()
    }

    fn wait_for_room(&self, seen: Progress, left: Duration, patience: &mut Patience) -> Result<()> {
        let ring = self.end.out_ring.get();
        let has_changed = || ring.consumed() != seen || self.end.is_output_over();
        if self.spinner.spin(left, has_changed) {
            return Ok(());
        }
        let word = ring.writer_bed().lie_down(Sleepers::THREADS);
        if has_changed() {
            Ok(())
        } else {
            patience.sleep(&ring.writer_bed().word, word, Duration::MAX)
        }
    }

    /// The route of the host, and of each device that this end has sent from.
    pub fn routes(&self) -> Result<Vec<RouteReport>> {
        self.end.check_owner()?;
        Ok(self.end.routing.reports())
    }

    /// Ends the stream, as dropping does, and wakes the threads that are blocked in `send`.
    pub fn close(&self) {
        let end = &*self.end;
        if end.check_owner().is_err() || end.out_ring.get().reader_bed().is_closed() {
            return;
        }
        // Under the lock, so that no record follows the end.
        let mut outbound = lock(&end.outbound);
        end.out_ring.get().reader_bed().close();
        outbound.tend(end);
        drop(outbound);
        end.wake_reader();
        end.post(&Packet::Nudge, Vec::new());
        end.wake_local();
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Sender")
    }
}
