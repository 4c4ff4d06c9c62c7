//! The packet queue of wire format 1, which processes of every release can share.
//!
//! Each message is one packet that brings its own leases. The kernel hands a packet to exactly one
//! consumer, and there is no lock to die holding.

mod encoding;
mod packet;

use std::collections::VecDeque;
use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;
use std::time::Duration;

use rustix::event::PollFlags;
use storage_core::ImportCache;
use storage_os::{Backoff, PerProcess, failpoint, lock};

use crate::contents::Packer;
use crate::spin::Spinner;
use crate::wait::Deadline;
use crate::{Error, Limit, Message, Options, Receipt, Result, socket};
use encoding::Encoder;
use packet::Packet;

/// The two ends of a packet queue with the default [`Options`].
///
/// Prefer [`shared_queue`](crate::shared_queue). Here each unread tensor counts against the user's
/// limit on descriptors in flight. In return an end is one descriptor, which any release can open.
///
/// ```
/// use storage_channel::Message;
///
/// let (producer, consumer) = storage_channel::queue()?;
/// producer.send(&Message::new("job", []))?;
/// assert_eq!(consumer.recv()?.payload, b"job");
/// # Ok::<(), storage_channel::Error>(())
/// ```
pub fn queue() -> Result<(QueueSender, QueueReceiver)> {
    Options::new().queue()
}

impl Options {
    /// The two ends of a packet queue. Each works in any number of threads and processes: let it go
    /// through `fork`, or pass its descriptor.
    ///
    /// Its capacity is its socket's buffer, from 500 to 2,500 small messages. Of these options,
    /// `strict`, `route`, `spin`, `interruptible` and `pool` apply.
    pub fn queue(&self) -> Result<(QueueSender, QueueReceiver)> {
        let (sending, receiving) = socket::pair()?;
        // The kernel cuts this down to `net.core.wmem_max`.
        let _ = rustix::net::sockopt::set_socket_send_buffer_size(&sending, 1 << 20);
        Ok((self.open_queue_sender(sending)?, self.open_queue_receiver(receiving)?))
    }

    /// The sending end whose descriptor is `fd`.
    pub fn open_queue_sender(&self, fd: OwnedFd) -> Result<QueueSender> {
        self.check()?;
        socket::check(fd.as_fd(), "descriptor")?;
        Ok(QueueSender { socket: fd, options: self.clone(), packer: PerProcess::new() })
    }

    /// The receiving end whose descriptor is `fd`.
    pub fn open_queue_receiver(&self, fd: OwnedFd) -> Result<QueueReceiver> {
        socket::check(fd.as_fd(), "descriptor")?;
        let (imports, unopened) = (ImportCache::default(), PerProcess::new());
        Ok(QueueReceiver {
            socket: fd,
            options: self.clone(),
            spinner: Spinner::for_system_calls(self.spin),
            imports,
            unopened,
        })
    }
}

/// The producers' end of a [`queue`].
pub struct QueueSender {
    socket: OwnedFd,
    options: Options,
    packer: PerProcess<Packer>,
}

impl QueueSender {
    /// Sends `message`, waiting while the queue is full. Once this has returned, the message
    /// arrives even if this process is killed. Fails with [`Error::Closed`] if no consumer is left.
    pub fn send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Like [`QueueSender::send`], but fails with [`Error::Full`] rather than wait.
    pub fn try_send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::ZERO)
    }

    /// Like [`QueueSender::send`], but fails with [`Error::Full`] after `timeout`.
    pub fn send_timeout(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        message.check_size()?;
        let mut head = Encoder::default();
        let packer = self.packer.get_or_init(|| Packer::new(&self.options));
        let receipt = packer.pack(message, &mut head)?;
        let packet = Packet::new(head, &message.payload)?;
        failpoint("queue packet encoded");
        let mut deadline = Deadline::new(timeout, self.options.interruptible);
        let mut pauses = Backoff::default();
        loop {
            match packet.send(self.socket.as_fd()) {
                Ok(()) => {
                    failpoint("queue packet sent");
                    return Ok(receipt);
                }
                Err(Error::Full(limit)) if deadline.left().is_some() => match limit {
                    Limit::Socket => {
                        deadline.poll(self.socket.as_fd(), PollFlags::OUT).map(drop)?
                    }
                    _ => deadline.pause(pauses.step())?,
                },
                Err(error) => return Err(error),
            }
        }
    }
}

/// The consumers' end of a [`queue`]. Its descriptor is readable while a message is waiting.
///
/// A consumer that is killed inside a receive loses that one message, and disturbs no other.
pub struct QueueReceiver {
    socket: OwnedFd,
    options: Options,
    spinner: Spinner,
    imports: ImportCache,
    /// Packets that were taken from the socket, and not opened for want of descriptors or memory.
    unopened: PerProcess<Mutex<VecDeque<Packet>>>,
}

impl QueueReceiver {
    /// Waits for a message. Fails with [`Error::Closed`] when the queue is empty and no process has
    /// its sending end.
    pub fn recv(&self) -> Result<Message> {
        self.recv_timeout(Duration::MAX)
    }

    /// Like [`QueueReceiver::recv`], but fails with [`Error::Timeout`] after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        let mut deadline = Deadline::new(timeout, self.options.interruptible);
        while self.wait(&mut deadline)? {
            if let Some(message) = self.try_recv()? {
                return Ok(message);
            }
        }
        Err(Error::Timeout)
    }

    /// The next message, if there is one. After an error about a limit of this process, the next
    /// call tries the same message again. One that a driver refuses three times is given up.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        let left_over = self.unopened.get().and_then(|packets| lock(packets).pop_front());
        let receive = || Packet::receive(self.socket.as_fd()).transpose();
        let Some(mut packet) = left_over.map(Ok).or_else(receive).transpose()? else {
            return Ok(None);
        };
        failpoint("queue packet received");
        let message = packet.unpack(&self.imports);
        if message.as_ref().is_err_and(|error| packet.deserves_another_try(error)) {
            lock(self.unopened.get_or_init(Mutex::default)).push_front(packet);
        }
        message.map(Some)
    }

    /// Waits up to `timeout` for a message or the end, and says whether there is one. Another
    /// consumer may take it first.
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        self.wait(&mut Deadline::new(timeout, self.options.interruptible))
    }

    fn wait(&self, deadline: &mut Deadline) -> Result<bool> {
        let mut is_ready = self.unopened.get().is_some_and(|packets| !lock(packets).is_empty());
        let look = || Deadline::new(Duration::ZERO, false).poll(self.socket.as_fd(), PollFlags::IN);
        let has_arrived = || look().unwrap_or(false);
        is_ready =
            is_ready || deadline.left().is_some_and(|left| self.spinner.spin(left, has_arrived));
        while !is_ready {
            is_ready = deadline.poll(self.socket.as_fd(), PollFlags::IN)?;
            if deadline.left().is_none() {
                break;
            }
        }
        Ok(is_ready)
    }
}

impl AsFd for QueueSender {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl AsFd for QueueReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl fmt::Debug for QueueSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueSender").field(&self.socket).finish()
    }
}

impl fmt::Debug for QueueReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("QueueReceiver").field(&self.socket).finish()
    }
}
