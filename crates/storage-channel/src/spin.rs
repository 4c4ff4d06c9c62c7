//! Spinning before a sleep, for as long as that has been paying off.
//!
//! A spin fails when the peer is slow, or needs this very core. Each failure doubles the number of
//! waits that go straight to sleep.
//!
//! A peer that was asleep cannot answer before it has woken, which can take longer than the spin,
//! above all under a hypervisor. Two ends that had once slept would then fail every spin, and go on
//! sleeping. So a wait that follows a wake has its own back-off, and goes on into overtime, in which
//! it yields to any other thread. Overtime counts as a failure, but it leaves both ends awake.

use std::cell::Cell;
use std::hint::spin_loop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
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
        Self { usual: Duration::from_micros(50), after_wake: Duration::from_millis(1) };

    pub fn at_most(longest: Duration) -> Self {
        Self { usual: longest, after_wake: longest }
    }
}

/// The recent failures of one kind of wait.
#[derive(Default)]
struct Record {
    failures: AtomicU32,
    skips: AtomicU32,
    /// When the last spin was skipped, in microseconds since the spinner was made.
    skipped_at: AtomicU64,
}

impl Record {
    const MOST_DOUBLINGS: u32 = 9;
    /// Waits that come closer together than this may be slow only because they sleep. Each then
    /// counts for one skip in `MICROS_PER_SKIP`, so that such a state ends within 16 ms. A spin
    /// that is longer than the default needs a longer rest, or it would take most of a shared core.
    const RAPID_MICROS: u64 = 250;
    const MICROS_PER_SKIP: u64 = 16;

    #[inline]
    fn is_backing_off(&self) -> bool {
        self.skips.load(Relaxed) > 0
    }

    fn note_skip(&self, now: Duration, spin: Duration) {
        let now = now.as_micros() as u64;
        let gap = now.wrapping_sub(self.skipped_at.swap(now, Relaxed));
        let length = (spin.as_micros() / SpinLimits::DEFAULT.usual.as_micros()).max(1);
        let per_skip = Self::MICROS_PER_SKIP.saturating_mul(length.try_into().unwrap_or(u64::MAX));
        let count = if gap < Self::RAPID_MICROS { gap / per_skip } else { 1 };
        self.skips.store(self.skips.load(Relaxed).saturating_sub(count.max(1) as u32), Relaxed);
    }

    /// A success undoes only one failure, because a preempted spin succeeds too.
    #[inline]
    fn note_success(&self) {
        self.failures.store(self.failures.load(Relaxed).saturating_sub(1), Relaxed);
        self.skips.store(self.skips.load(Relaxed) / 2, Relaxed);
    }

    fn note_failure(&self) {
        let failures = self.failures.load(Relaxed);
        self.skips.store((1 << failures) - 1, Relaxed);
        self.failures.store(Self::MOST_DOUBLINGS.min(failures + 1), Relaxed);
    }
}

pub(crate) struct Spinner {
    limits: SpinLimits,
    usual: Record,
    after_wake: Record,
    made: Instant,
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
            limits,
            usual: Record::default(),
            after_wake: Record::default(),
            made: Instant::now(),
            looks_per_clock_reading: 1,
            // The peer may be on this core's other hardware thread.
            pauses_per_look: 64,
        }
    }

    /// Spins for `left` at most, and returns whether `is_ready` came true.
    #[inline]
    pub fn spin(&self, left: Duration, is_ready: impl Fn() -> bool) -> bool {
        let (SpinLimits { usual, after_wake }, has_woken) = (self.limits, HAS_WOKEN.take());
        let (record, longest) =
            if has_woken { (&self.after_wake, after_wake) } else { (&self.usual, usual) };
        if longest.is_zero() {
            return false;
        } else if record.is_backing_off() {
            record.note_skip(self.made.elapsed(), usual);
            return false;
        }
        let (mut since, mut spun) = (None, Duration::ZERO);
        let has_come = loop {
            if self.look(&is_ready) {
                break true;
            }
            spun = since.get_or_insert_with(Instant::now).elapsed();
            if spun >= longest.min(left) {
                break false;
            } else if spun >= usual {
                thread::yield_now();
            }
        };
        // A long spin on a busy core is often preempted, and the answer then comes meanwhile.
        if let Some(since) = since.filter(|_| usual > SpinLimits::DEFAULT.usual) {
            spun = since.elapsed();
        }
        if spun >= usual {
            record.note_failure();
        } else if has_come {
            record.note_success();
            if !has_woken {
                // The ends are running side by side, so any overtime has paid off.
                self.after_wake.note_success();
            }
        }
        has_come
    }

    #[inline(always)]
    fn look(&self, is_ready: &impl Fn() -> bool) -> bool {
        for _ in 0..self.looks_per_clock_reading {
            if is_ready() {
                return true;
            }
            (0..self.pauses_per_look).for_each(|_| spin_loop());
        }
        false
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::wait::{Deadline, wake};

    const BRIEF: Duration = Duration::from_nanos(1);

    fn with_endless_overtime() -> Spinner {
        Spinner::new(SpinLimits { usual: BRIEF, after_wake: Duration::MAX })
    }

    /// Fails spins of `left` until the next one would be skipped.
    fn back_off(spinner: &Spinner, record: &Record, left: Duration, before_each: impl Fn()) {
        let has_backed_off = || {
            before_each();
            assert!(!spinner.spin(left, || false));
            record.skips.load(Relaxed) > 100
        };
        assert!(std::iter::repeat_with(has_backed_off).take(1000).any(|has| has));
    }

    fn gets_late_answer(spinner: &Spinner) -> bool {
        let looks = Cell::new(0);
        spinner.spin(Duration::MAX, || looks.replace(looks.get() + 1) == 1000)
    }

    #[test]
    fn a_thread_that_woke_a_sleeper_outspins_the_usual_limit_and_its_back_off() {
        let spinner = with_endless_overtime();
        back_off(&spinner, &spinner.usual, Duration::MAX, || ());
        let word = AtomicU32::new(0);
        thread::scope(|scope| {
            let sleep = || Deadline::new(Duration::MAX, false).sleep(&word, 0, Duration::MAX);
            let sleeper = scope.spawn(sleep);
            while !sleeper.is_finished() {
                wake(&word);
                thread::yield_now();
            }
        });
        assert!(gets_late_answer(&spinner));
        assert!(!gets_late_answer(&spinner), "a wake counts for one wait");
    }

    #[test]
    fn overtime_that_gets_the_answer_backs_off_too() {
        let spinner = with_endless_overtime();
        for _ in 0..2 {
            note_wake();
            assert!(gets_late_answer(&spinner));
        }
        note_wake();
        assert!(!gets_late_answer(&spinner));
    }

    #[test]
    fn a_long_spin_that_is_answered_while_it_is_off_its_core_has_failed() {
        let limit = Duration::from_millis(2);
        let (spinner, looks) =
            (Spinner::for_system_calls(SpinLimits::at_most(limit)), Cell::new(0));
        spinner.spin(Duration::MAX, || {
            let is_late = looks.replace(looks.get() + 1) > 0;
            is_late.then(|| thread::sleep(limit)).is_some()
        });
        assert_eq!(spinner.usual.failures.load(Relaxed), 1);
    }

    #[test]
    fn timeouts_in_overtime_back_off_until_usual_spins_succeed() {
        let spinner = with_endless_overtime();
        back_off(&spinner, &spinner.after_wake, BRIEF, note_wake);
        assert!((0..10).all(|_| spinner.spin(Duration::MAX, || true)));
        note_wake();
        assert!(gets_late_answer(&spinner));
    }

    #[test]
    fn a_back_off_ends_by_time_in_a_rapid_exchange_and_by_count_in_a_slow_one() {
        let skipped_waits = |micros_apart: u64, spin| {
            let record = Record::default();
            (0..20).for_each(|_| record.note_failure());
            let waits = (1..).take_while(|_| record.is_backing_off());
            waits
                .map(|wait| record.note_skip(Duration::from_micros(wait * micros_apart), spin))
                .count()
        };
        let (usual, long) = (SpinLimits::DEFAULT.usual, Duration::from_millis(2));
        assert_eq!([10, 100, 1000].map(|apart| skipped_waits(apart, usual)), [511, 86, 511]);
        assert_eq!([10, 100, 1000].map(|apart| skipped_waits(apart, long)), [511; 3]);
    }
}
