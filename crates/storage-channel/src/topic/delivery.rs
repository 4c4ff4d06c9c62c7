//! A publisher's threads: one admits subscribers, and one for each does whatever may have to wait.

use std::sync::{Arc, Mutex};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use storage_os::{Backoff, failpoint, lock};
use tracing::{debug, warn};

use super::audience::{Audience, History, Member, Writer};
use super::notice;
use crate::connection::Feed;
use crate::listener::connection_limit;
use crate::routes::Cause;
use crate::wait::Deadline;
use crate::{Error, Limit, Listener, Result};

pub(super) const THREAD: &str = "tensorlend-topic";
const TARGET: &str = "tensorlend::topic";
/// A staged copy that took this long has probably waited for a stopped subscriber.
const LONG_COPY: Duration = Duration::from_secs(1);

/// Admits subscribers until the audience is closed, and returns once their threads have ended.
pub(super) fn admit_all(listener: &Listener, audience: &Mutex<Audience>) {
    thread::scope(|scope| {
        let mut pauses = Backoff::default();
        while let Ok(socket) = listener.poll_fd() {
            let _ = Deadline::new(Duration::MAX, false).poll(socket, PollFlags::IN);
            if lock(audience).is_closed {
                break;
            }
            match admit(listener, audience, scope) {
                Ok(()) | Err(Error::Timeout) => pauses = Backoff::default(),
                Err(error) => {
                    debug!(target: TARGET, "a subscriber waits: {error}");
                    pauses.sleep(None);
                }
            }
        }
    });
}

fn admit<'a>(
    listener: &Listener,
    audience: &'a Mutex<Audience>,
    scope: &'a Scope<'a, '_>,
) -> Result<()> {
    let feed = Arc::new(Feed::new(listener.accept_timeout(Duration::ZERO)?)?);
    let (mut state, limit) = (lock(audience), connection_limit(4));
    if state.is_closed {
        return Ok(());
    }
    if state.members.len() + state.arriving.len() >= limit {
        drop(state);
        feed.refuse(&notice(format!("it has {limit} subscribers, the most for its `ulimit -n`")));
        return Ok(());
    }
    state.arriving.push(feed.clone());
    drop(state);
    let delivery = Delivery { audience, feed, has_dropped_last: false };
    let thread = thread::Builder::new().name(THREAD.into());
    let started = thread.spawn_scoped(scope, move || delivery.run());
    started.map(drop).map_err(|cause| Error::os("starting a thread", cause))
}

/// The work of one subscriber's thread. Dropping it removes the subscriber.
struct Delivery<'a> {
    audience: &'a Mutex<Audience>,
    feed: Arc<Feed>,
    /// The last message was dropped as outdated. The next is not, or a slow copy would drop them all.
    has_dropped_last: bool,
}

impl Delivery<'_> {
    fn run(mut self) {
        match self.feed.is_to_subscriber() {
            Ok(true) => self.join(),
            Ok(false) => {
                return self.feed.refuse(&notice("it takes only subscribers of its own version"));
            }
            Err(error) => return debug!(target: TARGET, "a subscriber did not join: {error}"),
        }
        failpoint("topic's kept messages written");
        self.feed.welcome();
        let mut pauses = Backoff::default();
        loop {
            let wakeups = self.feed.wakeups();
            if self.feed.is_over() {
                return;
            }
            let longest = match self.deliver_next() {
                Ok(true) => {
                    pauses = Backoff::default();
                    continue;
                }
                // The subscriber's next packet, or the end of the negotiation, ends these waits.
                Ok(false) | Err(Error::Full(Limit::Socket | Limit::Handshake)) => Duration::MAX,
                Err(_) => pauses.step(),
            };
            self.feed.sleep(wakeups, longest);
        }
    }

    /// Adds the subscriber to the audience, and writes the kept messages that need no waiting.
    fn join(&self) {
        let mut audience = lock(self.audience);
        audience.arriving.retain(|feed| !Arc::ptr_eq(feed, &self.feed));
        let (feed, first) = (self.feed.clone(), audience.history.oldest());
        feed.set_due(Some(audience.history.published - first));
        let mut member = Member { feed, writer: Writer::WaitingThread, next: first, first };
        member.catch_up(&audience.history);
        audience.members.push(member);
    }

    fn with_member<T>(&self, work: impl FnOnce(&mut Member, &History) -> Option<T>) -> Option<T> {
        let Audience { members, history, .. } = &mut *lock(self.audience);
        work(members.iter_mut().find(|it| Arc::ptr_eq(&it.feed, &self.feed))?, history)
    }

    /// Deals with the next message that `publish` could not write, and says whether there was one.
    /// After an error, the message is tried again unless it has been superseded.
    fn deliver_next(&mut self) -> Result<bool> {
        let job = self.with_member(|member, history| {
            member.skip_to(history.oldest());
            let job = history.get(member.next).filter(|_| member.writer != Writer::Publisher)?;
            member.writer = Writer::BusyThread;
            Some((job.0.clone(), job.1))
        });
        let Some((message, turn)) = job else { return Ok(false) };
        let started = Instant::now();
        let is_outdated = || {
            !self.has_dropped_last
                && started.elapsed() > LONG_COPY
                && turn.number < lock(self.audience).history.oldest()
        };
        let outcome = match self.feed.deliver(&message, turn, is_outdated) {
            Err(error) if !may_pass(&error) => {
                let who = self.feed.peer().map_or("a subscriber".into(), |peer| peer.to_string());
                warn!(target: TARGET, "a message cannot reach {who}: {error}");
                let reason = format!("it could not send a message here: {error}");
                self.feed.deliver(&notice(reason), turn, || false)
            }
            outcome => outcome,
        };
        self.has_dropped_last = matches!(outcome, Ok(false));
        self.with_member(|member, history| {
            match outcome {
                Ok(true) => {
                    member.next += 1;
                    member.catch_up(history);
                }
                _ => member.writer = Writer::WaitingThread,
            }
            Some(())
        });
        outcome.map(|_| true)
    }
}

fn may_pass(error: &Error) -> bool {
    matches!(error, Error::Full(_) | Error::Closed) || Cause::of(error) == Cause::Shortage
}

impl Drop for Delivery<'_> {
    fn drop(&mut self) {
        let mut audience = lock(self.audience);
        audience.arriving.retain(|feed| !Arc::ptr_eq(feed, &self.feed));
        audience.members.retain(|member| !Arc::ptr_eq(&member.feed, &self.feed));
    }
}
