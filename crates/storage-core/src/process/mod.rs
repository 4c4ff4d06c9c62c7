//! Process-wide services for transports and back ends: surviving `fork`, and background work.

mod fork;
mod local;
mod open_once;
mod start_once;
mod timer;

pub use fork::{ForkDelay, ForkHook, Generation, Registration, delay_fork, on_fork};
pub use local::{LocalFd, PerProcess};
pub use open_once::{Open, OpenOnce};
pub use start_once::StartOnce;
pub use timer::{Backoff, schedule};

pub(crate) use fork::wait_out_fork;
pub(crate) use timer::schedule_blocking;

use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

/// Locks `mutex`. A panic elsewhere, such as in a back end's hook, does not spread.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Locks `mutex` unless it is held: in a forked child, by a thread that no longer exists.
pub fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}
