//! The sending half, and how it waits for room.

use std::fmt;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Weak};
use std::time::Duration;

use storage_core::backend::backend;
use storage_core::internal::LongWait;
use storage_core::{Device, Stream};
use storage_os::{Backoff, failpoint, lock};

use super::endpoint::Endpoint;
use super::maintenance::Thread;
use super::outbound::PendingSend;
use super::packet::Packet;
use super::record::Signal;
use super::unclaimed::UnclaimedEnd;
use crate::ring::Waiters;
use crate::spin::Spinner;
use crate::wait::Deadline;
use crate::{Error, Limit, Message, Peer, Receipt, Result, RouteReport};

/// The sending half of a [`Connection`](crate::Connection). Dropping it ends the stream.
pub struct Sender {
    pub(super) endpoint: Arc<Endpoint>,
    spinner: Spinner,
    /// The other end of a pair, while it is in this process.
    sibling: Weak<UnclaimedEnd>,
}

impl Sender {
    pub(super) fn new(endpoint: Arc<Endpoint>, sibling: Weak<UnclaimedEnd>) -> Self {
        Self { spinner: Spinner::new(endpoint.options.spin), endpoint, sibling }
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
    #[inline]
    pub fn send_timeout(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        match self.send_fast(message) {
            true => Ok(Receipt::default()),
            false => self.send_slow(message, timeout),
        }
    }

    fn send_fast(&self, message: &Message) -> bool {
        let endpoint = &*self.endpoint;
        let is_sent = endpoint.check_owner().is_ok()
            && message.descriptors.is_empty()
            && lock(&endpoint.outbound).try_send_fast(endpoint, message);
        if is_sent {
            failpoint("record published");
            endpoint.wake_reader();
        }
        is_sent
    }

    #[inline(never)]
    fn send_slow(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        let endpoint = &self.endpoint;
        endpoint.check_owner()?;
        message.check_size()?;
        if !message.descriptors.is_empty() {
            let reason = "only a queue carries descriptors";
            return Err(storage_core::Error::invalid("message", reason).into());
        }
        let mut unordered = streams_of(message)?;
        let mut pending = PendingSend::new(message, &[]);
        let (mut deadline, mut pauses) = (endpoint.deadline(timeout), Backoff::default());
        let mut wait = LongWait::default();
        loop {
            let wakeups = endpoint.wakeups.load(Acquire);
            let limit = match self.attempt(&mut pending, &mut unordered, &mut deadline) {
                Ok(()) => break,
                Err(Error::Full(limit)) if limit != Limit::Staging => limit,
                Err(error) => return Err(self.explain(error)),
            };
            if limit == Limit::Handshake {
                pending.copies.has_negotiated = true;
                self.sibling.upgrade().map_or(Ok(()), |sibling| sibling.start_if_private())?;
            }
            let left = deadline.left().ok_or(Error::Full(limit))?;
            let longest =
                wait.note(format_args!("a send to {} is held: {limit}", endpoint.identity));
            match limit {
                Limit::Messages(_) => self.wait_for_room(left, longest, &mut deadline)?,
                Limit::Handshake => deadline.sleep(&endpoint.wakeups, wakeups, longest)?,
                // The kernel wakes nobody when the other limits pass, so they are polled.
                _ => deadline.sleep(&endpoint.wakeups, wakeups, pauses.step())?,
            }
        }
        failpoint("record published");
        endpoint.wake_reader();
        Ok(pending.copies.into_receipt())
    }

    #[inline]
    fn attempt<'a>(
        &'a self,
        pending: &mut PendingSend<'a>,
        unordered: &mut Vec<(Device, Stream)>,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let endpoint = &self.endpoint;
        while let Some(&(device, stream)) = unordered.last() {
            pending.signals.extend(self.order_after(device, stream)?);
            unordered.pop();
        }
        while !lock(&endpoint.outbound).try_send(endpoint, pending)? {
            pending.copies.make(endpoint, pending.message, deadline)?;
        }
        Ok(())
    }

    /// Makes the peer's work come after that on `stream`: by a signal, or else by waiting here.
    fn order_after(&self, device: Device, stream: Stream) -> Result<Option<Signal>> {
        let endpoint = &self.endpoint;
        if endpoint.is_output_over() {
            return Err(Error::Closed);
        }
        let signal = match endpoint.options.device_events {
            true => endpoint.record_signal(device, stream)?,
            false => None,
        };
        if signal.is_none() {
            backend(device.backend())?.synchronize(device, stream)?;
        }
        Ok(signal)
    }

    /// Replaces `Closed` by the reason that the peer sent before it hung up, if any.
    #[cold]
    fn explain(&self, error: Error) -> Error {
        if !matches!(error, Error::Closed) {
            return error;
        }
        let _ = lock(&self.endpoint.inbound).read_and_follow_up(&self.endpoint, Thread::Own);
        self.endpoint.last_error()
    }

    fn wait_for_room(
        &self,
        left: Duration,
        longest: Duration,
        deadline: &mut Deadline,
    ) -> Result<()> {
        let ring = self.endpoint.out_ring.get();
        let Some(seen) = lock(&self.endpoint.outbound).progress_if_full(&self.endpoint) else {
            return Ok(());
        };
        let has_changed = || ring.consumed() != seen || self.endpoint.is_output_over();
        if self.spinner.spin(left, has_changed) {
            return Ok(());
        }
        let word = ring.writer_event().prepare_wait(Waiters::THREADS);
        if has_changed() {
            Ok(())
        } else {
            deadline.sleep(ring.writer_event().futex(), word, longest)
        }
    }

    /// The route of the host, and of each device that this end has sent from.
    pub fn routes(&self) -> Result<Vec<RouteReport>> {
        self.endpoint.check_owner()?;
        Ok(self.endpoint.route_reports())
    }

    /// See [`Connection::peer`](crate::Connection::peer).
    pub fn peer(&self) -> Result<Option<Peer>> {
        self.endpoint.peer()
    }

    /// Ends the stream, as dropping does, and wakes the threads that are blocked in `send`.
    pub fn close(&self) {
        let endpoint = &*self.endpoint;
        if endpoint.check_owner().is_err() || endpoint.out_ring.get().reader_event().is_closed() {
            return;
        }
        endpoint.drain_signals();
        // The lock keeps any record from following the end of the stream.
        let mut outbound = lock(&endpoint.outbound);
        endpoint.out_ring.get().reader_event().close();
        failpoint("stream ended");
        outbound.maintain(endpoint);
        drop(outbound);
        endpoint.wake_reader();
        endpoint.post(&Packet::Wake, Vec::new());
        endpoint.wake_local();
    }
}

/// The distinct streams that have work on the message's tensors.
#[inline]
fn streams_of(message: &Message) -> Result<Vec<(Device, Stream)>> {
    let mut all = Vec::new();
    for tensor in message.tensors.iter().filter(|tensor| !tensor.device().is_host()) {
        for stream in tensor.storage().streams()? {
            if !all.contains(&(tensor.device(), stream)) {
                all.push((tensor.device(), stream));
            }
        }
    }
    Ok(all)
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
