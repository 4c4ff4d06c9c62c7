//! One background thread for delayed work. It sleeps without a timeout while there is none.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use super::{PerProcess, lock};
use crate::{Error, Result};

type Task = Box<dyn FnMut() -> Option<Duration> + Send>;

#[derive(Default)]
struct Timer {
    agenda: Mutex<Agenda>,
    changed: Condvar,
}

#[derive(Default)]
struct Agenda {
    /// By due time; the serial number keeps equal times apart.
    tasks: BTreeMap<(Instant, u64), Task>,
    serial: u64,
    started: bool,
}

impl Agenda {
    fn add(&mut self, delay: Duration, task: Task) {
        const LONGEST: Duration = Duration::from_secs(1 << 30);
        self.serial += 1;
        self.tasks.insert((Instant::now() + delay.min(LONGEST), self.serial), task);
    }
}

/// Runs `task` in the background after `delay`, and again after each delay that it returns. Tasks
/// share one thread, so they must not block.
///
/// If that thread cannot start, this is an error, and the task waits for a later call to start it.
pub fn schedule(
    delay: Duration,
    task: impl FnMut() -> Option<Duration> + Send + 'static,
) -> Result<()> {
    static TIMER: PerProcess<Timer> = PerProcess::new();
    TIMER.get_or_init(Timer::default).add("tensorlend-idle", delay, Box::new(task))
}

/// Like [`schedule`] with no delay, on a second thread whose tasks may block each other.
pub(crate) fn schedule_blocking(
    task: impl FnMut() -> Option<Duration> + Send + 'static,
) -> Result<()> {
    static TIMER: PerProcess<Timer> = PerProcess::new();
    TIMER.get_or_init(Timer::default).add("tensorlend-wait", Duration::ZERO, Box::new(task))
}

impl Timer {
    fn add(&'static self, thread_name: &str, delay: Duration, task: Task) -> Result<()> {
        let mut agenda = lock(&self.agenda);
        agenda.add(delay, task);
        if !agenda.started {
            let thread = thread::Builder::new().name(thread_name.into());
            thread.spawn(|| self.run()).map_err(|cause| Error::os("starting a thread", cause))?;
            agenda.started = true;
        }
        self.changed.notify_one();
        Ok(())
    }

    fn run(&self) {
        loop {
            let mut task = self.next_due();
            if let Ok(Some(delay)) = catch_unwind(AssertUnwindSafe(&mut task)) {
                lock(&self.agenda).add(delay, task);
            }
        }
    }

    fn next_due(&self) -> Task {
        let mut agenda = lock(&self.agenda);
        loop {
            let Some(first) = agenda.tasks.first_entry() else {
                agenda = self.changed.wait(agenda).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            let Some(left) = first.key().0.checked_duration_since(Instant::now()) else {
                return first.remove();
            };
            let woken = self.changed.wait_timeout(agenda, left);
            agenda = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// Growing pauses, for conditions that the kernel cannot wake us on, such as a lease's end.
#[derive(Clone, Debug)]
pub struct Backoff(Duration);

impl Backoff {
    const FIRST: Duration = Duration::from_micros(20);
    const LONGEST: Duration = Duration::from_millis(20);

    /// The next pause.
    pub fn step(&mut self) -> Duration {
        let pause = self.0;
        self.0 = (pause * 3 / 2).min(Self::LONGEST);
        pause
    }

    /// Sleeps for the next pause. Returns false at once if `deadline` has passed.
    pub fn sleep(&mut self, deadline: Option<Instant>) -> bool {
        let left =
            deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
        if !left.is_zero() {
            thread::sleep(self.step().min(left));
        }
        !left.is_zero()
    }
}

impl Default for Backoff {
    fn default() -> Self {
        Self(Self::FIRST)
    }
}
