//! A subscriber's thread, which connects to each publisher that comes to the path.

use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileTypeExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::time::{Duration, Instant};
use std::{convert::Infallible, fs};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use storage_os::{CloseOnFork, delay_fork};

use super::subscriptions::Subscriptions;
use crate::connection::Subscription;
use crate::listener::Place;
use crate::routes::Cause;
use crate::wait::Deadline;
use crate::{Error, Options, Result};

/// The pauses between attempts double from this, since a socket appears just before it listens.
const FIRST_PAUSE: Duration = Duration::from_millis(1);
/// The longest pause while the folder is watched. The watch misses a folder that is mounted over.
const WATCHED_PAUSE: Duration = Duration::from_secs(5);
/// The longest pause otherwise: the folder may not exist yet, and a user has few inotify instances.
const UNWATCHED_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct Follower {
    pub path: PathBuf,
    pub options: Options,
    pub subscriptions: Arc<Subscriptions>,
}

impl Follower {
    /// Connects to the publisher, if there is one.
    pub fn connect(&self) -> Result<Option<Arc<Subscription>>> {
        match self.options.connect_until(Place::File(&self.path), Duration::ZERO, false) {
            Ok(connection) => self.subscriptions.add(Subscription::new(connection)?).map(Some),
            Err(Error::NoListener { cause, path }) if cause.kind() == ConnectionRefused => {
                // The kernel says the same of a dead socket and of any other file.
                match fs::metadata(&path).is_ok_and(|file| !file.file_type().is_socket()) {
                    true => {
                        let cause = io::Error::new(ErrorKind::InvalidInput, "it is not a socket");
                        Err(Error::NoListener { path, cause })
                    }
                    false => Ok(None),
                }
            }
            Err(Error::NoListener { cause, .. }) if cause.kind() == NotFound => Ok(None),
            Err(Error::Timeout) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Follows the path from the `current` connection on, until the subscriber is closed.
    pub fn run(&self, mut current: Option<Arc<Subscription>>) -> Result<Infallible> {
        let (mut pause, mut watch) = (FIRST_PAUSE, None);
        loop {
            if let Some(subscription) = current.take() {
                watch = None;
                subscription.wait_until(Duration::MAX, || false);
                if subscription.has_joined() {
                    pause = FIRST_PAUSE;
                }
            }
            self.wait_until_errors_are_reported()?;
            let longest = if watch.is_some() { WATCHED_PAUSE } else { UNWATCHED_PAUSE };
            pause = match self.sleep(pause.min(longest), watch.as_ref())? {
                true => FIRST_PAUSE,
                false => WATCHED_PAUSE.min(2 * pause),
            };
            // The watch is set before the attempt, so that no publisher can come in between.
            watch = self.watch_folder(watch);
            match self.connect() {
                Ok(connected) => current = connected,
                Err(error) if Cause::of(&error) == Cause::Shortage => watch = None,
                Err(error) => self.subscriptions.fail(error)?,
            }
        }
    }

    fn wait_until_errors_are_reported(&self) -> Result<()> {
        let changes = &self.subscriptions.changes;
        loop {
            let seen = changes.load(Acquire);
            if !self.subscriptions.has_unreported_error()? {
                return Ok(());
            }
            Deadline::new(Duration::MAX, false).sleep(changes, seen, Duration::MAX).ok();
        }
    }

    /// Watches the folder that the path is in now, with `known` or a new inotify instance.
    fn watch_folder(&self, known: Option<CloseOnFork>) -> Option<CloseOnFork> {
        let folder = self.path.parent().filter(|folder| folder.is_dir())?;
        let new = || {
            let _guard = delay_fork();
            inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok().map(CloseOnFork::new)
        };
        let watch = known.or_else(new)?;
        let events = WatchFlags::CREATE | WatchFlags::MOVED_TO | WatchFlags::MOVE_SELF;
        inotify::add_watch(watch.get()?, folder, events).ok().map(|_| watch)
    }

    /// Sleeps for `pause`, or until the alarm rings. Returns true, early, if the path has changed.
    fn sleep(&self, pause: Duration, watch: Option<&CloseOnFork>) -> Result<bool> {
        let (end, watch) = (Instant::now() + pause, watch.and_then(CloseOnFork::get));
        let fds = [Some(self.subscriptions.alarm()?), watch];
        let mut fds: Vec<_> =
            fds.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        let name = self.path.file_name().unwrap_or_default().as_bytes();
        let mut space = [MaybeUninit::uninit(); 1024];
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            let _ = poll(&mut fds, left.try_into().ok().as_ref());
            if !fds[0].revents().is_empty() {
                break;
            }
            let mut events = watch.map(|watch| inotify::Reader::new(watch, &mut space));
            while let Some(Ok(event)) = events.as_mut().map(inotify::Reader::next) {
                // An event without a name is about the folder itself.
                if event.file_name().is_none_or(|changed| changed.to_bytes() == name) {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}
