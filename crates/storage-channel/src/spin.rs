//! Spinning before a sleep, for as long as that has been paying off.
//!
//! A spin fails when the peer is slow, or needs this very core. Each failure doubles the number of
//! waits that go straight to sleep.
//!
//! A peer that was asleep cannot answer before it has woken, which can take longer than the usual
//! spin. If such waits were judged with the others, two ends that had once slept would fail every
//! spin, and go on sleeping. So a wait that follows a wake has its own limit and its own back-off.

use std::cell::Cell;
use std::hint::spin_loop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

thread_local! {
    /// This belongs to the thread and not to an end, since the answer may come by another end.
    static HAS_WOKEN: Cell<bool> = const { Cell::new(false) };
}

/// Notes that this thread has woken a sleeper, whose answer it may wait for next.
pub(crate) fn note_wake() {
    HAS_WOKEN.set(true);
}

/// The longest that a wait spins.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SpinLimits {
    pub usual: Duration,
    after_wake: Duration,
}

impl SpinLimits {
    pub const DEFAULT: Self =
        Self { usual: Duration::from_micros(50), after_wake: Duration::from_micros(250) };

    pub fn at_most(longest: Duration) -> Self {
        Self { usual: longest, after_wake: longest }
    }
}

/// The limit and the recent failures of one kind of wait.
struct Record {
    longest: Duration,
    failures: AtomicU32,
    skips: AtomicU32,
}

impl Record {
    const MOST_DOUBLINGS: u32 = 9;

    fn new(longest: Duration) -> Self {
        Self { longest, failures: AtomicU32::new(0), skips: AtomicU32::new(0) }
    }

    #[inline]
    fn take_turn(&self) -> bool {
        let skips = self.skips.load(Relaxed);
        self.skips.store(skips.saturating_sub(1), Relaxed);
        skips == 0 && !self.longest.is_zero()
    }

    /// A success undoes only one failure, because a preempted spin succeeds too.
    #[inline]
    fn note_success(&self) {
        self.failures.store(self.failures.load(Relaxed).saturating_sub(1), Relaxed);
    }

    fn note_failure(&self) {
        let failures = self.failures.load(Relaxed);
        self.skips.store((1 << failures) - 1, Relaxed);
        self.failures.store(Self::MOST_DOUBLINGS.min(failures + 1), Relaxed);
    }
}

pub(crate) struct Spinner {
    usual: Record,
    after_wake: Record,
    looks_per_clock_reading: u32,
    pauses_per_look: u32,
}

impl Spinner {
    /// A spinner for a condition that is a load from memory.
    pub fn new(limits: SpinLimits) -> Self {
        Self { looks_per_clock_reading: 128, pauses_per_look: 1, ..Self::for_system_calls(limits) }
    }

    pub fn for_system_calls(limits: SpinLimits) -> Self {
        Self {
            usual: Record::new(limits.usual),
            after_wake: Record::new(limits.after_wake),
            looks_per_clock_reading: 1,
            // The peer may be on this core's other hardware thread.
            pauses_per_look: 64,
        }
    }

    /// Spins for `left` at most, and returns whether `is_ready` came true.
    #[inline]
    pub fn spin(&self, left: Duration, is_ready: impl Fn() -> bool) -> bool {
        let record = if HAS_WOKEN.take() { &self.after_wake } else { &self.usual };
        if !record.take_turn() {
            return false;
        }
        let mut since = None;
        loop {
            for _ in 0..self.looks_per_clock_reading {
                if is_ready() {
                    record.note_success();
                    return true;
                }
                (0..self.pauses_per_look).for_each(|_| spin_loop());
            }
            let spun = since.get_or_insert_with(Instant::now).elapsed();
            if spun >= record.longest.min(left) {
                // A very short timeout says nothing about the peer.
                if spun >= self.usual.longest {
                    record.note_failure();
                }
                return false;
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::thread;

    use super::*;
    use crate::wait::{Deadline, wake};

    const BRIEF: Duration = Duration::from_nanos(1);

    fn back_off(spinner: &Spinner, before_each: impl Fn()) {
        for _ in 0..100 {
            before_each();
            assert!(!spinner.spin(Duration::MAX, || false));
        }
        before_each();
        assert!(!spinner.spin(Duration::MAX, || true));
    }

    #[test]
    fn a_thread_that_woke_a_sleeper_outspins_the_usual_limit_and_its_back_off() {
        let spinner = Spinner::new(SpinLimits { usual: BRIEF, after_wake: Duration::MAX });
        back_off(&spinner, || ());
        let word = AtomicU32::new(0);
        thread::scope(|scope| {
            let sleep = || Deadline::new(Duration::MAX, false).sleep(&word, 0, Duration::MAX);
            let sleeper = scope.spawn(sleep);
            while !sleeper.is_finished() {
                wake(&word);
                thread::yield_now();
            }
        });
        let start = Instant::now();
        assert!(spinner.spin(Duration::MAX, || start.elapsed() > Duration::from_millis(1)));
        assert!(!spinner.spin(Duration::MAX, || true), "a wake counts for one wait");
    }

    #[test]
    fn a_timeout_between_the_two_limits_counts_as_a_failure() {
        let spinner = Spinner::new(SpinLimits { usual: BRIEF, after_wake: Duration::MAX });
        for _ in 0..100 {
            note_wake();
            spinner.spin(BRIEF, || false);
        }
        note_wake();
        assert!(!spinner.spin(BRIEF, || true));
    }

    #[test]
    fn failures_after_wakes_back_off_without_stopping_the_usual_spin() {
        let spinner = Spinner::new(SpinLimits::at_most(BRIEF));
        back_off(&spinner, note_wake);
        assert!(spinner.spin(Duration::MAX, || true));
    }
}
