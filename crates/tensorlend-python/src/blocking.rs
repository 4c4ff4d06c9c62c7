//! Waiting without the GIL, in a way that Ctrl-C can end.

use std::time::{Duration, Instant};

use pyo3::prelude::*;
use storage_channel::Error;

use crate::error::{IntoException, InvalidError};

/// A signal that lands before a call goes to sleep does not wake it, so the first sleep is short.
const TURN: Duration = Duration::from_millis(50);

/// How a wait learns of a signal.
#[derive(Clone, Copy)]
pub enum Wakes {
    /// The call returns `Interrupted`, so it may sleep for as long as it likes.
    OnSignal,
    /// The same, but it may sleep in steps, and then misses a signal that lands between two.
    Mostly,
    /// It must be looked in on.
    Never,
}

impl Wakes {
    /// How long one attempt may wait.
    pub fn longest_turn(self) -> Duration {
        match self {
            Self::OnSignal => Duration::MAX,
            Self::Mostly => Duration::from_secs(1),
            Self::Never => TURN,
        }
    }
}

/// Seconds as a `Duration`. `None` is for ever, and a negative time is none, as in `select`.
pub fn duration(seconds: Option<f64>) -> PyResult<Duration> {
    match seconds {
        Some(seconds) if seconds.is_nan() => Err(InvalidError::new_err("the timeout is NaN")),
        Some(seconds) => Ok(Duration::try_from_secs_f64(seconds.max(0.0)).unwrap_or(Duration::MAX)),
        None => Ok(Duration::MAX),
    }
}

/// Calls `attempt` with how long it may wait, until its outcome is final or `timeout` has passed.
/// `Interrupted` is never returned: signal handlers run, and may raise.
pub fn retry<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wakes: Wakes,
    attempt: impl Fn(Duration) -> Result<T, Error> + Sync,
    may_wait_more: impl Fn(&Result<T, Error>) -> bool,
) -> PyResult<Result<T, Error>> {
    let timeout = duration(timeout)?;
    let (start, mut turn) = (Instant::now(), timeout.min(TURN));
    loop {
        let outcome = py.detach(|| attempt(turn));
        let was_interrupted = matches!(outcome, Err(Error::Interrupted));
        if !was_interrupted && !may_wait_more(&outcome) {
            return Ok(outcome);
        }
        py.check_signals()?;
        let left = timeout.saturating_sub(start.elapsed());
        if !was_interrupted && left.is_zero() {
            return Ok(outcome);
        }
        turn = left.min(if was_interrupted { TURN } else { wakes.longest_turn() });
    }
}

/// Waits for a call that fails with `Timeout` or `Full` when its time is up.
pub fn wait<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    attempt: impl Fn(Duration) -> Result<T, Error> + Sync,
) -> PyResult<T> {
    wait_waking(py, timeout, Wakes::OnSignal, attempt)
}

/// Like [`wait`], for a call that a signal may not wake.
pub fn wait_waking<T: Send>(
    py: Python<'_>,
    timeout: Option<f64>,
    wakes: Wakes,
    attempt: impl Fn(Duration) -> Result<T, Error> + Sync,
) -> PyResult<T> {
    let is_late = |outcome: &_| matches!(outcome, Err(Error::Timeout | Error::Full(_)));
    retry(py, timeout, wakes, attempt, is_late)?.map_err(Error::into_exception)
}

/// Waits for a call that returns false when its time is up.
pub fn wait_until(
    py: Python<'_>,
    timeout: Option<f64>,
    wakes: Wakes,
    attempt: impl Fn(Duration) -> Result<bool, Error> + Sync,
) -> PyResult<bool> {
    let is_late = |outcome: &_| matches!(outcome, Ok(false));
    retry(py, timeout, wakes, attempt, is_late)?.map_err(Error::into_exception)
}
