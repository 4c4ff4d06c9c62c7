//! Waiting in tokio for the descriptor of an end.
#![allow(unsafe_code, reason = "tokio asks that a registered descriptor stay open")]

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::time::Duration;

use rustix::event::PollFlags;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::{coop, yield_now};

use crate::wait::Deadline;
use crate::{Connection, Error, Listener, Result, Subscriber};

/// An end that can be waited for.
///
/// # Safety
///
/// `descriptor` must always give the same one, which stays open until the end is dropped.
pub(super) unsafe trait Pollable {
    fn descriptor(&self) -> Result<BorrowedFd<'_>>;
}

macro_rules! pollable {
    ($($end:ty),*) => {$(
        // SAFETY: the end makes its descriptor once, and its `close` leaves it open.
        unsafe impl Pollable for $end {
            fn descriptor(&self) -> Result<BorrowedFd<'_>> {
                self.poll_fd()
            }
        }
    )*};
}

pollable!(Connection, Listener, Subscriber);

/// An end, whose descriptor is registered with a runtime.
#[derive(Debug)]
pub(super) struct Registered<T> {
    /// It is declared first, so that it is dropped before the end closes the descriptor.
    registration: AsyncFd<RawFd>,
    end: T,
}

impl<T: Pollable> Registered<T> {
    pub fn new(end: T) -> Result<Self> {
        let fd = end.descriptor()?.as_raw_fd();
        // SAFETY: `end` keeps `fd` open, and outlives the registration.
        let registration = unsafe { AsyncFd::register_with_interest(fd, Interest::READABLE) };
        let registration = registration.map_err(|cause| Error::os("epoll_ctl", cause))?;
        Ok(Self { registration, end })
    }

    pub fn end(&self) -> &T {
        &self.end
    }

    /// Repeats `attempt`, which does not block, until it gives something.
    pub async fn next<V>(&self, attempt: impl Fn(&T) -> Result<Option<V>>) -> Result<V> {
        // A peer that always has a message must not starve the other tasks.
        coop::consume_budget().await;
        loop {
            if let Some(value) = attempt(&self.end)? {
                return Ok(value);
            }
            let ready = self.registration.readable().await;
            let mut ready = ready.map_err(|cause| Error::os("waiting in tokio", cause))?;
            // tokio hears only of changes, and a descriptor that stays readable may have no more.
            let mut now = Deadline::new(Duration::ZERO, false);
            match attempt(&self.end)? {
                Some(value) => return Ok(value),
                None if now.poll(self.end.descriptor()?, PollFlags::IN)? => yield_now().await,
                None => ready.clear_ready(),
            }
        }
    }
}
