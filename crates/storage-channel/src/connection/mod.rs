//! A two-way connection: a socket for rare control packets, and a shared ring each way.

mod devices;
mod endpoint;
mod fallback_copies;
mod feed;
mod held_bytes;
mod identity;
mod inbound;
mod io_thread;
mod maintenance;
mod outbound;
mod outbox;
mod packet;
mod receiver;
mod record;
mod record_decoder;
#[cfg(feature = "tokio")]
mod room;
mod sender;
mod subscription;
mod unclaimed;
mod unread;
mod waking;

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};
use std::time::Duration;

use once_cell::sync::OnceCell;
use storage_core::{Device, Stream};
use storage_os::{CloseOnFork, delay_fork};

pub use devices::stream_order::{finish_sends, has_unfinished_sends};
pub(crate) use feed::{Feed, Turn};
pub(crate) use packet::refuse;
pub use receiver::Receiver;
#[cfg(feature = "tokio")]
pub(crate) use room::{Room, Wait};
pub use sender::Sender;
pub(crate) use subscription::Subscription;
use unclaimed::{Halves, UnclaimedEnd, start};

use crate::peer::Introduction;
use crate::{Error, Message, Options, Peer, Receipt, Result, RouteReport, envelope, socket};

/// Two connected ends with the default [`Options`].
pub fn pair() -> Result<(Connection, Connection)> {
    Options::new().pair()
}

/// One end of a two-way connection. Any number of threads may use it at once.
///
/// An end belongs to one process. An end of a [`pair`] belongs to the first process that uses it,
/// so it can go through `fork` or [`Connection::unused_fd`] until then. In any other process it
/// gives [`Error::NotOwner`], and dropping it there changes nothing.
///
/// The first send from a device needs an answer from the other end. It waits until that end has
/// been used; if it has never left this process, the send counts as its first use.
pub struct Connection {
    /// Set only under `delay_fork`.
    halves: OnceCell<Halves>,
    /// Set for an end of a pair, whose first use claims it for this process.
    unclaimed: Option<Arc<UnclaimedEnd>>,
}

impl Options {
    /// Two connected ends. While a process has a copy of an unused end, the other end cannot see
    /// it closed, so drop the ends that you have passed on.
    pub fn pair(&self) -> Result<(Connection, Connection)> {
        self.check()?;
        let _guard = delay_fork();
        let (one, other) = socket::pair()?;
        let one = UnclaimedEnd::new(envelope::wrap(one)?, self);
        let other = UnclaimedEnd::new(envelope::wrap(other)?, self);
        UnclaimedEnd::link(&one, &other);
        Ok((Connection::unclaimed(one), Connection::unclaimed(other)))
    }

    /// The end of a pair that [`Connection::unused_fd`] gave, perhaps in another process.
    pub fn open_connection(&self, fd: OwnedFd) -> Result<Connection> {
        self.check()?;
        socket::check(fd.as_fd(), "descriptor")?;
        Ok(Connection::unclaimed(UnclaimedEnd::new(fd, self)))
    }
}

impl Connection {
    /// A connection over the socket that `socket` gives. See `Endpoint::start`.
    pub(crate) fn over(
        options: &Options,
        socket: impl FnOnce() -> Result<(CloseOnFork, Introduction)>,
    ) -> Result<Self> {
        let halves = start(options, Weak::new(), socket)?;
        Ok(Self { halves: OnceCell::with_value(halves), unclaimed: None })
    }

    fn unclaimed(end: Arc<UnclaimedEnd>) -> Self {
        Self { halves: OnceCell::new(), unclaimed: Some(end) }
    }

    #[inline]
    fn halves(&self) -> Result<&Halves> {
        self.halves.get().map_or_else(|| self.claim(), Ok)
    }

    #[cold]
    fn claim(&self) -> Result<&Halves> {
        let _guard = delay_fork();
        self.halves.get_or_try_init(|| self.unclaimed.as_ref().ok_or(Error::NotOwner)?.claim())
    }

    /// A descriptor that stands for this end of a pair, to pass to another process, which calls
    /// [`Options::open_connection`]. It is close-on-exec. An end that has been used has none.
    pub fn unused_fd(&self) -> Result<OwnedFd> {
        let reason = "only an end of a pair that has not been used yet can be passed on";
        let fd = self.unclaimed.as_ref().and_then(|end| end.expose());
        fd.ok_or_else(|| storage_core::Error::invalid("end", reason))?
    }

    /// The halves, which can be dropped apart: the peer sees the end of the stream when the
    /// sender is dropped, and can still reply.
    pub fn split(self) -> Result<(Sender, Receiver)> {
        self.halves()?;
        self.halves.into_inner().ok_or(Error::NotOwner)
    }

    /// See [`Sender::send`].
    #[inline]
    pub fn send(&self, message: &Message) -> Result<Receipt> {
        self.halves()?.0.send(message)
    }

    /// See [`Sender::send_timeout`].
    pub fn send_timeout(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        self.halves()?.0.send_timeout(message, timeout)
    }

    /// See [`Sender::try_send`].
    pub fn try_send(&self, message: &Message) -> Result<Receipt> {
        self.halves()?.0.try_send(message)
    }

    /// See [`Sender::routes`].
    pub fn routes(&self) -> Result<Vec<RouteReport>> {
        self.halves()?.0.routes()
    }

    /// See [`Receiver::recv`].
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.halves()?.1.recv()
    }

    /// See [`Receiver::recv_timeout`].
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.halves()?.1.recv_timeout(timeout)
    }

    /// See [`Receiver::recv_on`].
    pub fn recv_on(&self, streams: &[(Device, Stream)], timeout: Duration) -> Result<Message> {
        self.halves()?.1.recv_on(streams, timeout)
    }

    /// See [`Receiver::recv_into`].
    #[inline]
    pub fn recv_into(&self, message: &mut Message, timeout: Duration) -> Result<()> {
        self.halves()?.1.recv_into(message, timeout)
    }

    /// See [`Receiver::try_recv`].
    pub fn try_recv(&self) -> Result<Option<Message>> {
        self.halves()?.1.try_recv()
    }

    /// See [`Receiver::recv_latest`].
    pub fn recv_latest(&self, timeout: Duration) -> Result<Message> {
        self.halves()?.1.recv_latest(timeout)
    }

    /// See [`Receiver::poll`].
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        self.halves()?.1.poll(timeout)
    }

    /// See [`Receiver::poll_fd`].
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.halves()?.1.poll_fd()
    }

    /// See [`Receiver::wait_for_peer`].
    pub fn wait_for_peer(&self, timeout: Duration) -> Result<()> {
        self.halves()?.1.wait_for_peer(timeout)
    }

    /// The process at the other end. Through a listener it is known at once.
    ///
    /// In a pair it is the process that used the other end, however that got there. Until then this
    /// gives `None`: [`Connection::wait_for_peer`] waits for it. It stays `None` if that process
    /// runs release 0.1.0 and used its end first.
    pub fn peer(&self) -> Result<Option<Peer>> {
        self.halves()?.1.peer()
    }

    /// Closes both ways, as dropping does, and wakes the threads that are blocked on this end.
    /// What was sent still arrives.
    pub fn close(&self) {
        if let Some(end) = &self.unclaimed {
            end.close();
        }
        // Unlike `get`, this waits for a first use that another thread is in the middle of.
        let halves = {
            let _guard = delay_fork();
            self.halves.get_or_try_init(|| Err(()))
        };
        if let Ok((sender, receiver)) = halves {
            sender.close();
            receiver.close();
        }
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection").field("used", &self.halves.get().is_some()).finish()
    }
}
