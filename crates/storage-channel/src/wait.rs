//! Deadlines and sleeping.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, fence};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::thread::futex;

use crate::spin::note_wake;
use crate::{Error, Result};

/// How long a call may still wait. The clock is first read when it has to wait.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    timeout: Duration,
    since: Option<Instant>,
    interruptible: bool,
}

impl Deadline {
    /// A `timeout` of `Duration::MAX` never passes.
    #[inline]
    pub fn new(timeout: Duration, interruptible: bool) -> Self {
        Self { timeout, since: None, interruptible }
    }

    /// The time that is left, if any.
    #[inline]
    pub fn left(&mut self) -> Option<Duration> {
        if self.timeout == Duration::MAX || self.timeout.is_zero() {
            return Some(self.timeout).filter(|timeout| !timeout.is_zero());
        }
        let waited = self.since.get_or_insert_with(Instant::now).elapsed();
        self.timeout.checked_sub(waited).filter(|left| !left.is_zero())
    }

    /// Sleeps while `word` is `expected`, for `longest` at most. It may return early.
    pub fn sleep(&mut self, word: &AtomicU32, expected: u32, longest: Duration) -> Result<()> {
        let timeout = self.timespec(longest);
        self.check(futex::wait(word, futex::Flags::empty(), expected, timeout.as_ref()))
    }

    /// Sleeps for `longest` at most.
    pub fn pause(&mut self, longest: Duration) -> Result<()> {
        self.sleep(&AtomicU32::new(0), 0, longest)
    }

    /// Sleeps until `fd` has `events` or has hung up, and says whether so. It may return early.
    pub fn poll(&mut self, fd: BorrowedFd<'_>, events: PollFlags) -> Result<bool> {
        let timeout = self.timespec(Duration::MAX);
        let ready = poll(&mut [PollFd::new(&fd, events)], timeout.as_ref());
        self.check(ready.map(drop)).map(|()| ready == Ok(1))
    }

    fn timespec(&mut self, longest: Duration) -> Option<Timespec> {
        self.left().unwrap_or_default().min(longest).try_into().ok()
    }

    fn check(&self, outcome: Result<(), Errno>) -> Result<()> {
        match outcome {
            Err(Errno::INTR) if self.interruptible => Err(Error::Interrupted),
            Ok(()) | Err(Errno::INTR | Errno::AGAIN | Errno::TIMEDOUT) => Ok(()),
            Err(cause) => Err(Error::os("waiting", cause)),
        }
    }
}

/// Wakes every thread, in any process, that sleeps on `word`.
pub(crate) fn wake(word: &AtomicU32) {
    if let Ok(1..) = futex::wake(word, futex::Flags::empty(), i32::MAX.unsigned_abs()) {
        note_wake();
    }
}

/// A futex in shared memory, on which processes wait for a condition that others make true.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Signal(AtomicU32);

impl Signal {
    const HAS_WAITERS: u32 = 1;
    /// A process can be killed between making the condition true and saying so.
    const RECHECK: Duration = Duration::from_millis(250);

    /// Waits until `is_true` says so or fails. Returns false if the deadline comes first.
    pub fn wait(
        &self,
        deadline: &mut Deadline,
        mut is_true: impl FnMut() -> Result<bool>,
    ) -> Result<bool> {
        while deadline.left().is_some() {
            let expected = self.0.fetch_or(Self::HAS_WAITERS, Relaxed) | Self::HAS_WAITERS;
            fence(SeqCst);
            if is_true()? {
                return Ok(true);
            }
            deadline.sleep(&self.0, expected, Self::RECHECK)?;
        }
        is_true()
    }

    /// Makes every waiter test its condition again. Without waiters this is no system call.
    #[inline]
    pub fn notify(&self) {
        fence(SeqCst);
        let clear = |word: u32| (word & Self::HAS_WAITERS != 0).then(|| word.wrapping_add(1));
        if self.0.fetch_update(Relaxed, Relaxed, clear).is_ok() {
            wake(&self.0);
        }
    }
}
