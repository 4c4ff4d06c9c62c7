//! The receiving half, and how it waits for messages.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use storage_core::internal::LongWait;
use storage_core::{Device, Stream};
use storage_os::{lock, try_lock};

use super::devices::held_back::POLL_PERIOD;
use super::endpoint::Endpoint;
use super::maintenance::Thread;
use super::packet::Packet;
use super::waking::Doorbell;
use crate::ring::{Progress, Waiters};
use crate::spin::Spinner;
use crate::wait::Deadline;
use crate::{Error, Message, Peer, Result, socket};

/// The receiving half of a [`Connection`](crate::Connection). Dropping it releases the unread
/// messages; tensors already received stay valid.
pub struct Receiver {
    pub(super) endpoint: Arc<Endpoint>,
    spinner: Spinner,
}

impl Receiver {
    pub(super) fn new(endpoint: Arc<Endpoint>) -> Self {
        Self { spinner: Spinner::new(endpoint.options.spin), endpoint }
    }

    /// Waits for the next message. After the last one it fails with [`Error::Closed`].
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.recv_timeout(Duration::MAX)
    }

    /// Like [`Receiver::recv`], but fails with [`Error::Timeout`] after `timeout`.
    #[inline]
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.recv_on(&[], timeout)
    }

    /// Like [`Receiver::recv_timeout`], for tensors that will be used on `streams`, one per device.
    /// Their work comes after the sender's, and reuse comes after theirs. After any other receive,
    /// use the default stream or wait for it, and note your stream with `record_stream`.
    #[inline]
    pub fn recv_on(&self, streams: &[(Device, Stream)], timeout: Duration) -> Result<Message> {
        let mut message = Message::default();
        self.fill(&mut message, streams, timeout)?;
        Ok(message)
    }

    /// Like [`Receiver::recv_timeout`], but drops what `message` has and reuses its buffers.
    #[inline]
    pub fn recv_into(&self, message: &mut Message, timeout: Duration) -> Result<()> {
        message.clear();
        self.fill(message, &[], timeout).inspect_err(|_| message.clear())
    }

    pub(crate) fn fill(
        &self,
        message: &mut Message,
        streams: &[(Device, Stream)],
        timeout: Duration,
    ) -> Result<()> {
        let mut deadline = self.endpoint.deadline(timeout);
        while self.wait(&mut deadline)? {
            self.endpoint.last_accepted.fetch_to_write();
            self.endpoint.last_lent.fetch_to_read();
            if self.try_fill(message, streams)? {
                return Ok(());
            }
            if self.endpoint.held_back.is_due().is_some() {
                // The wait may not sleep, as when the sender has closed with its work unfinished.
                deadline.left().ok_or(Error::Timeout)?;
                deadline.pause(POLL_PERIOD)?;
            } else if self.endpoint.is_subscriber() && !self.endpoint.is_input_over() {
                // A publisher can take records back for as long as it likes.
                deadline.left().ok_or(Error::Timeout)?;
            }
        }
        if self.endpoint.doorbell.get().is_some() {
            // A press can come after its message was taken, and would keep an event loop awake.
            try_lock(&self.endpoint.inbound).inspect(|it| it.update_doorbell(&self.endpoint));
        }
        Err(Error::Timeout)
    }

    /// The next message, if it has arrived.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.endpoint.check_owner()?;
        let mut message = Message::default();
        Ok(self.try_fill(&mut message, &[])?.then_some(message))
    }

    #[inline]
    fn try_fill(&self, message: &mut Message, streams: &[(Device, Stream)]) -> Result<bool> {
        lock(&self.endpoint.inbound).try_recv(&self.endpoint, streams, message)
    }

    /// Waits up to `timeout` for a message, then skips to the newest and releases those before it.
    /// `Duration::MAX` waits for ever.
    pub fn recv_latest(&self, timeout: Duration) -> Result<Message> {
        let mut latest = self.recv_timeout(timeout)?;
        // One lap of the ring at most, or a fast sender could keep this loop going.
        let lap = self.endpoint.in_ring.get().map_or(0, |ring| ring.get().cell_count());
        for _ in 0..lap {
            // An error will come again at the next call.
            let Ok(Some(newer)) = self.try_recv() else { break };
            latest = newer;
        }
        Ok(latest)
    }

    /// Waits up to `timeout` until `recv` would not block, and says whether that is so.
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        let (endpoint, mut deadline) = (&*self.endpoint, self.endpoint.deadline(timeout));
        while self.wait(&mut deadline)? {
            // Another thread can hold the lock across a slow import.
            let Some(mut inbound) = try_lock(&endpoint.inbound) else {
                if deadline.left().is_none() {
                    return Ok(true);
                }
                deadline.pause(POLL_PERIOD)?;
                continue;
            };
            // An error comes again at the receive, which then does not block.
            if inbound.look_ahead(endpoint).is_err()
                || endpoint.held_back.is_due() != Some(false)
                || endpoint.is_input_over()
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Waits up to `timeout` for the peer's side of the handshake. Nothing requires this; it shows
    /// a refusal or a wrong wire version before the first message.
    pub fn wait_for_peer(&self, timeout: Duration) -> Result<()> {
        self.endpoint.check_owner()?;
        match self.wait_for_hello(&mut self.endpoint.deadline(timeout))? {
            false => Err(Error::Timeout),
            true if self.endpoint.in_ring.get().is_some() && !self.endpoint.has_fault() => Ok(()),
            true => Err(self.endpoint.last_error()),
        }
    }

    /// See [`Connection::peer`](crate::Connection::peer).
    pub fn peer(&self) -> Result<Option<Peer>> {
        self.endpoint.peer()
    }

    /// Waits until the peer's ring is known, or never will be. Returns false at the deadline.
    #[cold]
    fn wait_for_hello(&self, deadline: &mut Deadline) -> Result<bool> {
        let (endpoint, mut wait) = (&self.endpoint, LongWait::default());
        loop {
            let (wakeups, is_over) = (endpoint.wakeups.load(Acquire), endpoint.is_input_over());
            lock(&endpoint.inbound).read_and_follow_up(endpoint, Thread::Own)?;
            if is_over || endpoint.in_ring.get().is_some() {
                return Ok(true);
            }
            if deadline.left().is_none() {
                return Ok(endpoint.is_input_over());
            }
            let longest = wait.note(format_args!("{} has not used its end", endpoint.identity));
            deadline.sleep(&endpoint.wakeups, wakeups, longest)?;
        }
    }

    /// Spins, then sleeps, until there is a record or the input is over. False at the deadline.
    #[inline]
    pub(super) fn wait(&self, deadline: &mut Deadline) -> Result<bool> {
        let endpoint = &*self.endpoint;
        endpoint.check_owner()?;
        if endpoint.in_ring.get().is_none() && !self.wait_for_hello(deadline)? {
            return Ok(false);
        }
        let Some(ring) = endpoint.in_ring.get().map(|ring| ring.get()) else { return Ok(true) };
        let is_ready = || {
            let has_record = || {
                let at = Progress::from_word(endpoint.read_position.load(Relaxed));
                endpoint.has_record_at(ring, at)
            };
            endpoint.held_back.is_due().unwrap_or_else(has_record) || endpoint.is_input_over()
        };
        if is_ready() || deadline.left().is_some_and(|left| self.spinner.spin(left, is_ready)) {
            return Ok(true);
        }
        let mut wait = LongWait::default();
        while deadline.left().is_some() {
            let longest = wait.note(format_args!("{} has sent nothing", endpoint.identity));
            let word = ring.reader_event().prepare_wait(Waiters::THREADS);
            if !is_ready() {
                deadline.sleep(ring.reader_event().futex(), word, longest)?;
            }
            if is_ready() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// A descriptor for an event loop. It is readable while a message or the end of the stream is
    /// waiting, and rarely when neither is, so follow it with [`Receiver::try_recv`]. Never read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        let endpoint = &self.endpoint;
        endpoint.check_owner()?;
        let mut inbound = lock(&endpoint.inbound);
        if let Some(doorbell) = endpoint.doorbell.get() {
            return Ok(doorbell.polled.as_fd());
        }
        let (polled, button) = socket::pair()?;
        let for_peer = button.try_clone().map_err(|cause| Error::os("dup", cause))?;
        let doorbell = endpoint.doorbell.get_or_init(|| Doorbell { polled, button });
        endpoint.post(&Packet::Doorbell, vec![for_peer]);
        inbound.maintain(endpoint, Thread::Own);
        Ok(doorbell.polled.as_fd())
    }

    /// Stops receiving, as dropping does, and wakes the threads that are blocked in `recv`.
    pub fn close(&self) {
        let endpoint = &self.endpoint;
        if endpoint.check_owner().is_ok() && !endpoint.receiver_closed.swap(true, Release) {
            lock(&endpoint.inbound).maintain(endpoint, Thread::Own);
            endpoint.wake_local();
        }
    }
}

impl Drop for Receiver {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Receiver")
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use rustix::event::PollFlags;

    use super::*;

    #[test]
    fn a_receive_that_times_out_clears_a_late_press_of_the_doorbell() {
        let (here, there) = crate::pair().unwrap();
        let (_sender, receiver) = there.split().unwrap();
        let fd = receiver.poll_fd().unwrap();
        here.send(&Message::default()).unwrap();
        receiver.recv().unwrap();
        // The I/O thread may still be handling packets, which also clears the doorbell or holds it.
        for _ in 0..3 {
            receiver.endpoint.press_doorbell();
            let is_cleared = || {
                assert!(matches!(
                    receiver.recv_timeout(Duration::from_millis(10)),
                    Err(Error::Timeout)
                ));
                !Deadline::new(Duration::ZERO, false).poll(fd, PollFlags::IN).unwrap()
            };
            assert!(std::iter::repeat_with(is_cleared).take(1000).any(|is_cleared| is_cleared));
        }
    }
}
