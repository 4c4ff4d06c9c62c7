//! A subscriber's connections: to its publisher, and to earlier ones that left unread messages.

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;
use std::sync::{Arc, Mutex, MutexGuard};

use once_cell::sync::OnceCell;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use storage_os::{CloseOnFork, delay_fork, lock};

use crate::connection::Subscription;
use crate::wait::wake;
use crate::{Error, Result};

/// The most connections that are kept, since a publisher that keeps crashing leaves one each time.
const MOST_KEPT: usize = 8;

pub(super) struct Subscriptions {
    state: Mutex<State>,
    /// A futex that counts the changes of `state`.
    pub changes: AtomicU32,
    /// An eventfd that is readable after `close`, and while a failure has not been reported.
    alarm: CloseOnFork,
    /// Watches the alarm and each connection's doorbell, so that one descriptor outlasts them all.
    epoll: OnceCell<CloseOnFork>,
}

#[derive(Default)]
struct State {
    /// Oldest first. All but the last are over.
    all: VecDeque<Arc<Subscription>>,
    /// Missed messages that no connection in `all` counts.
    missed: u64,
    /// Why the last attempt to connect failed, until a receive reports it.
    failure: Option<Error>,
    is_closed: bool,
}

impl Subscriptions {
    pub fn new() -> Result<Self> {
        let _guard = delay_fork();
        let alarm = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let alarm = CloseOnFork::new(alarm.map_err(|cause| Error::os("eventfd", cause))?);
        Ok(Self { state: Mutex::default(), changes: 0.into(), alarm, epoll: OnceCell::new() })
    }

    pub fn alarm(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.alarm.fd()?)
    }

    #[inline]
    fn open_state(&self) -> Result<MutexGuard<'_, State>> {
        let state = lock(&self.state);
        if state.is_closed { Err(Error::Closed) } else { Ok(state) }
    }

    fn announce(&self) {
        self.changes.fetch_add(1, Release);
        wake(&self.changes);
    }

    /// The connection that has the next message, or else the failure that is due.
    #[inline]
    pub fn next(&self) -> Result<Option<Arc<Subscription>>> {
        let mut state = self.open_state()?;
        if state.all.front().is_some_and(|first| first.is_over()) {
            self.trim(&mut state);
        }
        if state.all.is_empty()
            && let Some(failure) = state.failure.take()
        {
            let _ = rustix::io::read(self.alarm()?, &mut [0; 8]);
            self.announce();
            return Err(failure);
        }
        Ok(state.all.front().cloned())
    }

    pub fn newest(&self) -> Option<Arc<Subscription>> {
        lock(&self.state).all.back().cloned()
    }

    pub fn add(&self, subscription: Subscription) -> Result<Arc<Subscription>> {
        let (mut state, subscription) = (self.open_state()?, Arc::new(subscription));
        if let Some(epoll) = self.epoll.get() {
            watch(epoll, subscription.receiver.poll_fd()?)?;
        }
        state.all.push_back(subscription.clone());
        self.trim(&mut state);
        self.announce();
        Ok(subscription)
    }

    pub fn fail(&self, failure: Error) -> Result<()> {
        let mut state = self.open_state()?;
        state.failure = Some(failure);
        let _ = rustix::io::write(self.alarm()?, &1u64.to_ne_bytes());
        self.announce();
        Ok(())
    }

    /// Drops what is over, and says whether an error is waiting for a receive to report it.
    pub fn has_unreported_error(&self) -> Result<bool> {
        let mut state = self.open_state()?;
        self.trim(&mut state);
        let has_failed = |it: &Arc<Subscription>| it.fault().is_some() || it.is_refused();
        Ok(state.failure.is_some() || state.all.iter().any(has_failed))
    }

    pub fn drop_ended(&self) {
        self.trim(&mut lock(&self.state));
    }

    /// Drops the connections that have ended, and their messages beyond the newest `keep` of all.
    #[cold]
    fn trim(&self, state: &mut State) {
        // Publishers that came and went without a message must not push out one that left some.
        let later = state.all.iter().skip(1).filter(|it| it.is_over() && it.is_drained());
        for empty in later.cloned().collect::<Vec<_>>() {
            self.remove_from(state, &empty);
        }
        while let Some(first) = state.all.front().filter(|first| first.is_over()).cloned() {
            let keep = state.all.iter().rev().find_map(|it| it.keep()).unwrap_or(usize::MAX);
            let unread = || state.all.iter().map(|it| it.unread_and_missed().0).sum::<usize>();
            if first.is_drained() || state.all.len() > MOST_KEPT {
                self.remove_from(state, &first);
            } else if unread() > keep && matches!(first.receiver.try_recv(), Ok(Some(_))) {
                state.missed = state.missed.saturating_add(1);
            } else {
                break;
            }
        }
    }

    pub fn remove(&self, subscription: &Arc<Subscription>) {
        self.remove_from(&mut lock(&self.state), subscription);
    }

    fn remove_from(&self, state: &mut State, subscription: &Arc<Subscription>) {
        let Some(at) = state.all.iter().position(|it| Arc::ptr_eq(it, subscription)) else {
            return;
        };
        state.all.remove(at);
        subscription.receiver.close();
        // A forked child's copy of the doorbell would keep it in the set.
        if let Some(epoll) = self.epoll.get().and_then(CloseOnFork::get)
            && let Ok(doorbell) = subscription.receiver.poll_fd()
        {
            let _ = epoll::delete(epoll, doorbell);
        }
        let (unread, missed) = subscription.unread_and_missed();
        let unread = if state.is_closed { 0 } else { unread as u64 };
        state.missed = state.missed.saturating_add(missed).saturating_add(unread);
        self.announce();
    }

    pub fn missed(&self) -> u64 {
        let mut state = lock(&self.state);
        self.trim(&mut state);
        state.all.iter().map(|it| it.unread_and_missed().1).fold(state.missed, u64::saturating_add)
    }

    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        let state = self.open_state()?;
        let epoll = self.epoll.get_or_try_init(|| {
            let guard = delay_fork();
            let epoll = epoll::create(CreateFlags::CLOEXEC).map_err(|e| Error::os("epoll", e))?;
            let epoll = CloseOnFork::new(epoll);
            drop(guard);
            watch(&epoll, self.alarm()?)?;
            state.all.iter().try_for_each(|it| watch(&epoll, it.receiver.poll_fd()?))?;
            Ok::<_, Error>(epoll)
        })?;
        Ok(epoll.fd()?)
    }

    pub fn close(&self) {
        let mut state = lock(&self.state);
        state.is_closed = true;
        while let Some(first) = state.all.front().cloned() {
            self.remove_from(&mut state, &first);
        }
        let _ = self.alarm().map(|alarm| rustix::io::write(alarm, &1u64.to_ne_bytes()));
        self.announce();
    }
}

fn watch(epoll: &CloseOnFork, fd: BorrowedFd<'_>) -> Result<()> {
    epoll::add(epoll.fd()?, fd, EventData::new_u64(0), EventFlags::IN)
        .map_err(|cause| Error::os("epoll_ctl", cause))
}
