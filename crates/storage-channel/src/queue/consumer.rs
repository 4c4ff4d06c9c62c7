//! The consumers' end of a shared queue.

use std::os::fd::BorrowedFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;
use std::{fmt, mem};

use once_cell::sync::OnceCell;
use rustix::event::PollFlags;
use storage_os::{Backoff, PerProcess, failpoint, lock};

use super::borrowing::Loans;
use super::end::End;
use super::layout::{MIN_EXTENT, OpenTasks};
use super::order::Extent;
use super::{bell, depot, tasks};
use crate::contents::Contents;
use crate::routes::Cause;
use crate::spin::Spinner;
use crate::wait::Deadline;
use crate::{Error, Message, Result};

/// A signal that lands during a spin does not end the sleep that follows, so an interruptible wait
/// that may last longer than this goes straight to sleep.
const LONGEST_DEAF_WAIT: Duration = Duration::from_millis(100);

/// The consumers' end of a [`shared_queue`](crate::shared_queue).
///
/// A consumer that is killed loses only the messages that it has taken, and disturbs no other.
pub struct Consumer {
    pub(super) end: End,
    spinner: Spinner,
    state: PerProcess<State>,
}

#[derive(Default)]
struct State {
    /// The index of the row that counts this process's open tasks.
    row: OnceCell<usize>,
    /// The last message that could not be opened, and how often a driver has refused it.
    refused: Mutex<(u64, u8)>,
}

impl Consumer {
    pub(super) fn new(end: End) -> Self {
        Self { spinner: Spinner::new(end.options.spin), end, state: PerProcess::new() }
    }

    /// Waits for a message. Fails with [`Error::Closed`] when the queue is empty and no process has
    /// its producers' end.
    pub fn recv(&self) -> Result<Message> {
        self.recv_timeout(Duration::MAX)
    }

    /// Like [`Consumer::recv`], but fails with [`Error::Timeout`] after `timeout`.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Message> {
        let mut deadline = Deadline::new(timeout, self.end.options.interruptible);
        while self.wait(&mut deadline, || false)? {
            if let Some(message) = self.try_recv()? {
                return Ok(message);
            }
        }
        Err(Error::Timeout)
    }

    /// The next message, if there is one. After an error about a limit of this process, the message
    /// stays in the queue. After any other it is gone, though a driver may refuse it twice first.
    pub fn try_recv(&self) -> Result<Option<Message>> {
        let lane = self.end.lane();
        let outcome = loop {
            let number = lane.order.head();
            if number >= lane.order.tail(&lane.extents.all) {
                self.sweep_leftovers();
                match self.end.is_alone() {
                    true if !lane.order.is_empty() => continue,
                    true => return Err(Error::Closed),
                    false => break Ok(None),
                }
            }
            if let Some(outcome) = self.take(number).transpose() {
                break outcome.map(Some);
            }
        };
        self.keep_readiness_exact();
        outcome
    }

    /// Opens and takes message `number`. Returns `None` if another consumer was first.
    #[inline]
    fn take(&self, number: u64) -> Result<Option<Message>> {
        let (lane, local) = (self.end.lane(), self.end.local());
        let state = self.state.get_or_init(State::default);
        let open_tasks =
            &lane.consumers.all[*state.row.get_or_try_init(|| tasks::claim_row(lane))?];
        let mut records = lock(&local.records);
        let (record, wants_sweep) =
            (records.read(lane, number), mem::take(&mut records.wants_sweep));
        drop(records);
        if !lane.order.is_head(number) {
            return Ok(None);
        }
        failpoint("record copied");
        let mut loans = Loans::new(lane, &local.borrowed);
        let message = record.and_then(|record| {
            let pool = self.end.options.pool.as_ref();
            Contents::read(&record.head, record.payload, &mut loans)?
                .unpack(&mut |loan, _| loans.open(loan, pool))
        });
        if wants_sweep || loans.uses_depot() {
            self.end.sweep_later();
        }
        if message.as_ref().is_err_and(|error| state.leaves_in_queue(number, error)) {
            return if lane.order.is_head(number) { message.map(Some) } else { Ok(None) };
        }
        loans.prepare_to_settle();
        open_tasks.count.fetch_add(1, SeqCst);
        failpoint("record opened");
        let is_taken = lane.order.take(number);
        if is_taken {
            failpoint("record taken");
            loans.settle();
            lane.room.notify();
        }
        if !is_taken || message.is_err() {
            self.forget_task();
        }
        if is_taken && loans.has_descriptors {
            // A parked copy of a pipe's end would hide from its peer that it has been closed.
            let member = lane.file.member()?;
            depot::retire(lane, member);
            depot::drop_retired(lane.file, member, false);
        }
        if is_taken { message.map(Some) } else { Ok(None) }
    }

    /// Waits up to `timeout` for a message or the end, and says whether there is one. Another
    /// consumer may take it first.
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        self.wait(&mut Deadline::new(timeout, self.end.options.interruptible), || false)
    }

    /// Waits for a message, for the end, or until `has_other_news`, which the bell must wake it for.
    #[inline]
    pub(super) fn wait(
        &self,
        deadline: &mut Deadline,
        has_other_news: impl Fn() -> bool,
    ) -> Result<bool> {
        let lane = self.end.lane();
        let has_message = || !lane.order.is_empty();
        let may_spin = |left: &_| !self.end.options.interruptible || *left <= LONGEST_DEAF_WAIT;
        let spin = |left| self.spinner.spin(left, has_message);
        if has_message() || deadline.left().filter(may_spin).is_some_and(spin) {
            return Ok(true);
        }
        let mut pauses = Backoff::default();
        while !has_message() && !self.end.is_alone() && !has_other_news() {
            self.sweep_leftovers();
            if deadline.left().is_none() {
                self.keep_readiness_exact();
                return Ok(false);
            }
            let member = lane.file.member();
            let is_silent = member.is_ok_and(|member| bell::silence(lane, member, self.end.bell()));
            match (has_message(), is_silent) {
                (true, _) => break,
                (false, true) => deadline.poll(self.end.bell(), PollFlags::IN).map(drop)?,
                (false, false) => deadline.pause(pauses.step())?,
            }
        }
        Ok(true)
    }

    /// Has an empty queue swept if it keeps a segment or a long record. Their producer may have been
    /// killed before it published, and then no message will lead a consumer to them.
    fn sweep_leftovers(&self) {
        let lane = self.end.lane();
        let has_many_pages =
            |it: &Extent| it.len.load(Relaxed) > MIN_EXTENT as u64 && it.used.load(Relaxed) != 0;
        if lane.entries.used().iter().any(|entry| entry.owner.load(Relaxed) != 0)
            || lane.extents.used().iter().any(has_many_pages)
            || depot::has_retired(lane.file)
        {
            self.end.sweep_later();
        }
    }

    /// Makes the descriptor of an empty queue unreadable, if anybody polls it.
    #[inline]
    fn keep_readiness_exact(&self) {
        let lane = self.end.lane();
        if lane.is_polled.load(Relaxed) != 0 && lane.order.is_empty() {
            self.silence();
        }
    }

    fn silence(&self) {
        if let Ok(member) = self.end.lane().file.member() {
            bell::silence(self.end.lane(), member, self.end.bell());
        }
    }

    /// A descriptor for an event loop, which is readable while a message is waiting or no producer
    /// is left. Follow it with [`Consumer::try_recv`], and never read it. To pass this end to
    /// another process, use [`Consumer::descriptors`].
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.polled_bell())
    }

    /// The bell, which producers ring for every message from now on.
    pub(super) fn polled_bell(&self) -> BorrowedFd<'_> {
        self.end.lane().is_polled.store(1, Relaxed);
        self.silence();
        self.end.bell()
    }

    /// Says that one message has been dealt with, for [`Producer::join`](crate::Producer::join).
    /// It fails if that has been said of every message already.
    pub fn task_done(&self) -> Result<()> {
        tasks::finish(self.end.lane(), self.open_tasks())
    }

    /// Keeps `join` from waiting for a message that this process took and could not use.
    #[doc(hidden)]
    pub fn forget_task(&self) {
        tasks::count_down(self.end.lane(), self.open_tasks());
        self.end.lane().task_ended.notify();
    }

    /// Makes `join` wait for this process's open tasks even after its exit, as a drop does.
    #[doc(hidden)]
    pub fn leave_tasks(&self) {
        self.open_tasks().inspect(|row| tasks::leave(self.end.lane(), row));
    }

    fn open_tasks(&self) -> Option<&OpenTasks> {
        Some(&self.end.lane().lane.consumers.all[*self.state.get()?.row.get()?])
    }

    /// How many messages are unread.
    pub fn unread(&self) -> usize {
        self.end.lane().order.unread()
    }

    /// The descriptors to pass to another process, for
    /// [`Options::open_consumer`](crate::Options::open_consumer).
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.end.descriptors().into()
    }
}

impl State {
    #[cold]
    fn leaves_in_queue(&self, number: u64, error: &Error) -> bool {
        let mut refused = lock(&self.refused);
        if refused.0 != number {
            *refused = (number, 0);
        }
        Cause::of(error).deserves_another_try(&mut refused.1)
    }
}

impl Drop for Consumer {
    fn drop(&mut self) {
        self.leave_tasks();
        self.open_tasks().inspect(|row| row.owner.store(0, SeqCst));
    }
}

impl fmt::Debug for Consumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Consumer").field(&self.end).finish()
    }
}
