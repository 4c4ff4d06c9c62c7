//! The receiving end of a topic.

use std::os::fd::BorrowedFd;
use std::path::{self, Path, PathBuf};
use std::sync::atomic::Ordering::Acquire;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{fmt, mem};

use storage_core::internal::LongWait;
use storage_core::{Device, Error as CoreError, Stream};
use storage_os::{Generation, lock, try_lock};

use super::NOTICE;
use super::delivery::THREAD;
use super::follower::Follower;
use super::subscriptions::Subscriptions;
use crate::connection::Subscription;
use crate::ring::Role;
use crate::wait::Deadline;
use crate::{Error, Message, Options, Peer, Result};

/// How long a new subscriber waits for a publisher that is there, but may be stopped.
const LONGEST_JOIN: Duration = Duration::from_secs(1);

/// Receives the newest messages of the [`Publisher`](crate::Publisher) at a path. It may come before
/// the publisher, and follows it through restarts. Any number of threads may use it, in the process
/// that made it.
pub struct Subscriber {
    subscriptions: Arc<Subscriptions>,
    follower: Mutex<Option<JoinHandle<()>>>,
    path: PathBuf,
    interruptible: bool,
    generation: Generation,
}

impl Options {
    /// A subscriber to the topic at `path`, which need not exist yet. If a running publisher is
    /// there, the subscriber has joined it on return: it gets the kept messages, and gets or misses
    /// each later one. The publisher must be of this user, of root, or of an allowed user.
    pub fn subscriber(&self, path: impl AsRef<Path>) -> Result<Subscriber> {
        self.check()?;
        let path = path::absolute(path).map_err(|cause| CoreError::invalid("path", cause))?;
        let mut options = self.clone().capacity(1);
        options.role = Some(Role::Subscriber);
        let subscriptions = Arc::new(Subscriptions::new()?);
        let follower =
            Follower { path: path.clone(), options, subscriptions: subscriptions.clone() };
        let first = follower.connect()?;
        if let Some(first) = &first {
            first.wait_until(LONGEST_JOIN, || first.has_joined());
            // A publisher that died before its welcome may have left messages, which must stay.
            let is_left = !first.has_joined() && first.is_over() && !first.is_drained();
            if is_left && (first.is_refused() || first.fault().is_some()) {
                first.receiver.try_recv()?.as_ref().map(refuse_notice).transpose()?;
            }
        }
        let thread = thread::Builder::new().name(THREAD.into());
        let thread = thread.spawn(move || drop(follower.run(first)));
        let thread = thread.map_err(|cause| Error::os("starting a thread", cause))?;
        Ok(Subscriber {
            subscriptions,
            follower: Mutex::new(Some(thread)),
            path,
            interruptible: self.interruptible,
            generation: Generation::current(),
        })
    }
}

impl Subscriber {
    /// [`Options::subscriber`] with the default options.
    pub fn new(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().subscriber(path)
    }

    /// Waits for the oldest unread message, through any restarts of the publisher.
    ///
    /// It fails with [`Error::Closed`] only after [`Subscriber::close`]. After any other error, such
    /// as a message from a device that this process lacks, the subscriber goes on.
    #[inline]
    pub fn recv(&self) -> Result<Message> {
        self.recv_timeout(Duration::MAX)
    }

    /// Like [`Subscriber::recv`], but fails with [`Error::Timeout`] after `timeout`.
    #[inline]
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        self.recv_on(&[], timeout)
    }

    /// Like [`Subscriber::recv_timeout`], for tensors that will be used on `streams`. See
    /// [`Receiver::recv_on`](crate::Receiver::recv_on).
    #[inline]
    pub fn recv_on(&self, streams: &[(Device, Stream)], timeout: Duration) -> Result<Message> {
        // Filling one message in place spares three moves of it, which show in a round trip.
        let mut message = Message::default();
        self.wait(timeout, |it, left| {
            it.receiver.fill(&mut message, streams, left).inspect_err(|_| message.clear())
        })?;
        // The follower tries again once a refusal has been reported.
        refuse_notice(&message).inspect_err(|_| self.subscriptions.drop_ended())?;
        Ok(message)
    }

    /// The oldest unread message, if there is one.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        match self.recv_timeout(Duration::ZERO) {
            Err(Error::Timeout) => Ok(None),
            outcome => outcome.map(Some),
        }
    }

    /// Waits up to `timeout` until a message is unread, and says whether that is so.
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        match self.wait(timeout, Subscription::poll) {
            Err(Error::Timeout) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// A descriptor for an event loop, which stays the same through restarts. It is readable while a
    /// message or an error is waiting, and rarely when neither is, so follow it with
    /// [`Subscriber::try_recv`]. Never read it.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.check_owner()?;
        self.subscriptions.poll_fd()
    }

    /// How many messages were superseded before this subscriber received them, or were still on their
    /// way when their publisher ended. Those that went by before it had joined do not count.
    pub fn missed(&self) -> u64 {
        self.check_owner().map_or(0, |()| self.subscriptions.missed())
    }

    /// The publisher's process, while this subscriber has joined one and the kernel names it.
    pub fn publisher(&self) -> Option<Peer> {
        self.check_owner().ok()?;
        let current = self.subscriptions.newest().filter(|it| it.has_joined() && !it.is_over())?;
        current.receiver.peer().ok()?
    }

    /// The absolute path of the topic.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Leaves the topic, as dropping does, and wakes the threads that wait. Unread messages are
    /// released, and tensors that were received stay valid.
    pub fn close(&self) {
        if self.check_owner().is_ok() {
            self.subscriptions.close();
            lock(&self.follower).take().map(JoinHandle::join);
        }
    }

    /// Calls `attempt` on each connection in turn, with the time that is left.
    #[inline]
    fn wait<T>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(&Subscription, Duration) -> Result<T>,
    ) -> Result<T> {
        self.check_owner()?;
        let (mut deadline, mut wait) = (Deadline::new(timeout, self.interruptible), None);
        loop {
            let changes = self.subscriptions.changes.load(Acquire);
            let Some(subscription) = self.subscriptions.next()? else {
                deadline.left().ok_or(Error::Timeout)?;
                let wait = wait.get_or_insert_with(LongWait::default);
                let longest = wait.note(format_args!("no publisher is at {}", self.path.display()));
                deadline.sleep(&self.subscriptions.changes, changes, longest)?;
                continue;
            };
            match attempt(&subscription, deadline.left().unwrap_or_default()) {
                Err(Error::Closed) => self.subscriptions.remove(&subscription),
                Err(error) if subscription.fault().is_some() => {
                    self.subscriptions.remove(&subscription);
                    return Err(error);
                }
                outcome => return outcome,
            }
        }
    }

    #[inline]
    fn check_owner(&self) -> Result<()> {
        match self.generation.is_current() {
            true => Ok(()),
            false => Err(CoreError::inherited("subscriber").into()),
        }
    }
}

#[inline]
fn refuse_notice(message: &Message) -> Result<()> {
    if message.kind != NOTICE {
        return Ok(());
    }
    Err(CoreError::unavailable("the publisher", String::from_utf8_lossy(&message.payload)).into())
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has the handle, and the thread is not the child's to detach.
        mem::forget(try_lock(&self.follower).map(|mut follower| follower.take()));
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Subscriber").field("path", &self.path).finish()
    }
}
