//! The publishing end of a topic.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use storage_core::internal::Lendable;
use storage_core::{Device, Error as CoreError, Pool, Tensor};
use storage_os::{Backoff, ForkHook, Generation, Registration, lock, on_fork, try_lock};

use super::NOTICE;
use super::audience::{Audience, Writer};
use super::delivery::{THREAD, admit_all};
use crate::ring::Role;
use crate::routes::copy_private;
use crate::{Error, Listener, Message, Options, Peer, Receipt, Result};

/// How long closing waits for messages that are still on their way to a subscriber.
const LINGER: Duration = Duration::from_secs(1);

/// Gives its newest messages to every [`Subscriber`](crate::Subscriber) at a path, and never waits
/// for one. Any number of threads may use it, in the process that made it.
///
/// ```
/// use storage_channel::{Message, Publisher, Subscriber};
///
/// let path = std::env::temp_dir().join(format!("camera-{}.sock", std::process::id()));
/// let publisher = Publisher::new(&path, 1)?;
/// let subscriber = Subscriber::new(&path)?; // In any program.
///
/// for frame in ["first", "second", "third"] {
///     publisher.publish(&Message::new(frame, []))?;
/// }
/// assert_eq!(subscriber.recv()?.payload, b"third");
/// assert_eq!(subscriber.missed(), 2);
/// # Ok::<(), storage_channel::Error>(())
/// ```
pub struct Publisher {
    shared: Arc<Shared>,
    options: Options,
    path: PathBuf,
    running: Mutex<Option<(Arc<Listener>, JoinHandle<()>)>>,
    /// The pools for copies of private tensors. A subscriber can read all of a segment, so they are
    /// not the default pools.
    pools: Mutex<BTreeMap<Device, Pool>>,
    generation: Generation,
}

struct Shared {
    audience: Mutex<Audience>,
    _registration: Registration,
}

/// One subscriber, as its publisher sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriberReport {
    /// Its process, where the kernel tells.
    pub peer: Option<Peer>,
    /// How many messages have been published since the last that it received.
    pub behind: u64,
    /// How many of this publisher's messages were superseded before it received them.
    pub missed: u64,
}

impl Options {
    /// A publisher at `path`, which keeps its last `keep` messages for each subscriber that has not
    /// read them. A dead publisher's path is taken over. The options govern what it sends and whom
    /// it admits, except that `capacity` and `device_events` have no effect.
    pub fn publisher(&self, path: impl AsRef<Path>, keep: usize) -> Result<Publisher> {
        if !(1..=Publisher::MAX_KEEP).contains(&keep) {
            let reason = format!("{keep} is not from 1 to {}", Publisher::MAX_KEEP);
            return Err(CoreError::invalid("keep", reason).into());
        }
        // A record is written before the oldest is taken back, so the ring needs one place more.
        let mut options = self.clone().capacity(keep + 1).interruptible(false);
        options.role = Some(Role::Publisher { keep: keep as u32 });
        let listener = Arc::new(options.listen(path)?);
        let mut audience = Audience::default();
        audience.history.keep = keep as u64;
        let shared = Arc::new_cyclic(|this: &Weak<Shared>| Shared {
            audience: Mutex::new(audience),
            _registration: on_fork(this.clone()),
        });
        let theirs = (listener.clone(), shared.clone());
        let thread = thread::Builder::new().name(THREAD.into());
        let thread = thread.spawn(move || admit_all(&theirs.0, &theirs.1.audience));
        let thread = thread.map_err(|cause| Error::os("starting a thread", cause))?;
        Ok(Publisher {
            shared,
            path: listener.path().into(),
            running: Mutex::new(Some((listener, thread))),
            pools: Mutex::new(options.pool.iter().map(|it| (Device::CPU, it.clone())).collect()),
            options,
            generation: Generation::current(),
        })
    }
}

impl Publisher {
    /// The most messages that a topic can keep.
    pub const MAX_KEEP: usize = 1 << 16;

    /// [`Options::publisher`] with the default options.
    pub fn new(path: impl AsRef<Path>, keep: usize) -> Result<Self> {
        Options::new().publisher(path, keep)
    }

    /// Offers `message` to every subscriber, and keeps it for those that come later. A subscriber
    /// that then has over `keep` unread messages loses the oldest.
    ///
    /// Tensors from a pool are lent, so every subscriber sees the same bytes. Others are copied once
    /// for all, which the receipt reports. This waits for the work on a tensor's recorded streams.
    #[inline]
    pub fn publish(&self, message: &Message) -> Result<Receipt> {
        self.check_owner()?;
        message.check_size()?;
        let is_lent =
            |it: &Tensor| it.device().is_host() && Lendable::try_of(it.storage()).is_some();
        let is_plain = message.descriptors.is_empty()
            && message.copied.is_empty()
            && message.kind != NOTICE
            && message.tensors.iter().all(is_lent);
        let (prepared, receipt) = match is_plain {
            true => (None, Receipt::default()),
            false => self.prepare(message).map(|(message, receipt)| (Some(message), receipt))?,
        };
        let mut audience = lock(&self.shared.audience);
        if audience.is_closed {
            return Err(Error::Closed);
        }
        audience.offer(prepared.as_ref().unwrap_or(message));
        let superseded = audience.history.push(prepared.unwrap_or_else(|| message.clone()));
        // Releasing a device's storage can call its driver.
        drop(audience);
        drop(superseded);
        Ok(receipt)
    }

    /// `message` as it can be kept, and lent at any time.
    #[cold]
    fn prepare(&self, message: &Message) -> Result<(Message, Receipt)> {
        let invalid = |reason| Err(CoreError::invalid("message", reason).into());
        if !message.descriptors.is_empty() {
            return invalid("only a queue carries descriptors");
        }
        if message.kind == NOTICE {
            return invalid("kind 255 is reserved; applications have those from 256 up");
        }
        let pool_for = |device| {
            let known = lock(&self.pools).get(&device).cloned();
            let pool = known.map_or_else(|| Pool::builder(device).name("topic").build(), Ok)?;
            Ok(lock(&self.pools).entry(device).or_insert(pool).clone())
        };
        let mut message = message.clone();
        let receipt = copy_private(&mut message.tensors, &self.options, pool_for)?;
        message.copied = receipt.copies.iter().map(|copy| copy.tensor).collect();
        Ok((message, receipt))
    }

    /// The subscribers that are connected now, in the order of their process ids.
    pub fn subscribers(&self) -> Result<Vec<SubscriberReport>> {
        self.check_owner()?;
        Ok(lock(&self.shared.audience).reports())
    }

    /// The absolute path of the topic.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Removes the topic's path, as dropping does. Subscribers still get their unread messages, and
    /// then wait for the next publisher. One whose message is still on its way, as on its first from
    /// a device, is given up to a second.
    pub fn close(&self) {
        if self.check_owner().is_err() {
            return;
        }
        let mut running = lock(&self.running);
        let Some((listener, thread)) = running.take() else { return };
        let audience = &self.shared.audience;
        lock(audience).is_closed = true;
        let is_woken = listener.wake_pollers();
        let (deadline, mut pauses) = (Instant::now() + LINGER, Backoff::default());
        let is_busy = || lock(audience).members.iter().any(|it| it.writer != Writer::Publisher);
        while is_busy() && pauses.sleep(Some(deadline)) {}
        let mut last = mem::replace(&mut *lock(audience), Audience::closed());
        last.arriving.extend(last.members.drain(..).map(|member| member.feed));
        last.arriving.iter().for_each(|feed| feed.close());
        drop(last);
        if is_woken {
            let _ = thread.join();
        }
        let pools = mem::take(&mut *lock(&self.pools));
        drop((pools, listener));
    }

    #[inline]
    fn check_owner(&self) -> Result<()> {
        match self.generation.is_current() {
            true => Ok(()),
            false => Err(CoreError::inherited("publisher").into()),
        }
    }
}

impl ForkHook for Shared {
    /// Releases the kept messages, which the child would otherwise hold for as long as it lives.
    fn in_child(&self) {
        drop(try_lock(&self.audience).map(|mut it| mem::take(&mut it.history.kept)));
    }
}

impl Drop for Publisher {
    fn drop(&mut self) {
        self.close();
        // Only a forked child still has the handle, and the thread is not the child's to detach.
        mem::forget(try_lock(&self.running).map(|mut running| running.take()));
    }
}

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Publisher").field("path", &self.path).finish()
    }
}
