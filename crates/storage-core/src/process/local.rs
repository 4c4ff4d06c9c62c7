//! Values that a forked child does not inherit.
#![allow(unsafe_code, reason = "closes descriptors and replaces values behind a child's back")]

use std::fmt;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Weak};

use super::{ForkHook, Generation, Registration, delay_fork, on_fork};
use crate::{Error, Result};

/// A descriptor that is closed in forked children, where a copy would hide this process's death
/// or keep its memory alive. Open and wrap it under one [`delay_fork`].
pub struct LocalFd(Arc<OpenFd>);

struct OpenFd {
    raw: RawFd,
    generation: Generation,
    _registration: Registration,
}

impl LocalFd {
    /// Takes over `fd`.
    pub fn new(fd: OwnedFd) -> Self {
        let _delay = delay_fork();
        Self(Arc::new_cyclic(|this: &Weak<OpenFd>| OpenFd {
            raw: fd.into_raw_fd(),
            generation: Generation::current(),
            _registration: on_fork(this.clone()),
        }))
    }

    /// The descriptor, or an error in a forked child.
    pub fn get(&self) -> Result<BorrowedFd<'_>> {
        if !self.0.generation.is_current() {
            return Err(Error::Inherited { what: "descriptor" });
        }
        // SAFETY: in the process that made it, the descriptor is open until `self` is dropped.
        Ok(unsafe { BorrowedFd::borrow_raw(self.0.raw) })
    }
}

impl ForkHook for OpenFd {
    fn take_over(&self) {
        if self.generation.is_parent() {
            // SAFETY: this is the first child, so the number is still ours. From now on the
            // generation check keeps `get` and `drop` from using it.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}

impl Drop for OpenFd {
    fn drop(&mut self) {
        if self.generation.is_current() {
            // SAFETY: we own the descriptor, and no borrow outlives `self`.
            unsafe { rustix::io::close(self.raw) };
        }
    }
}

impl fmt::Debug for LocalFd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LocalFd").field(&self.get().ok().map(|fd| fd.as_raw_fd())).finish()
    }
}

/// A lazily made value that starts afresh in each forked child. The parent's is leaked there,
/// since its locks may be held by threads that the child lacks.
pub struct PerProcess<T: Send + Sync>(AtomicPtr<(Generation, T)>);

impl<T: Send + Sync> PerProcess<T> {
    /// An empty cell.
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value, if it has been made.
    #[inline]
    pub fn get(&self) -> Option<&T> {
        // SAFETY: a published box is freed only by `drop`, which excludes this borrow.
        let (generation, value) = unsafe { self.0.load(Acquire).as_ref() }?;
        generation.is_current().then_some(value)
    }

    /// This process's value. Racing threads may each call `make`; one result is kept.
    #[inline]
    pub fn get_or_init(&self, make: impl FnMut() -> T) -> &T {
        self.get().unwrap_or_else(|| self.init(make))
    }

    #[cold]
    fn init(&self, mut make: impl FnMut() -> T) -> &T {
        loop {
            let stale = self.0.load(Acquire);
            if let Some(value) = self.get() {
                return value;
            }
            let new = Box::into_raw(Box::new((Generation::current(), make())));
            if self.0.compare_exchange(stale, new, AcqRel, Acquire).is_err() {
                // SAFETY: the box was never published.
                drop(unsafe { Box::from_raw(new) });
            }
        }
    }
}

impl<T: Send + Sync> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T: Send + Sync> Drop for PerProcess<T> {
    fn drop(&mut self) {
        if self.get().is_some() {
            // SAFETY: the pointer came from `Box::into_raw`, and no borrow of it is left.
            drop(unsafe { Box::from_raw(*self.0.get_mut()) });
        }
    }
}
