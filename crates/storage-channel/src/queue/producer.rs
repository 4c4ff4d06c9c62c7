//! The producers' end of a shared queue.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use storage_os::{PerProcess, lock};

use super::end::End;
use super::extents::Appender;
use super::lending::Parcel;
use super::order::record_words;
use super::{bell, tasks};
use crate::contents::Packer;
use crate::spin::Spinner;
use crate::wait::Deadline;
use crate::{Error, Limit, Message, Receipt, Result};

/// The producers' end of a [`shared_queue`](crate::shared_queue).
pub struct Producer {
    pub(super) end: End,
    spinner: Spinner,
    packer: PerProcess<Packer>,
}

impl Producer {
    pub(super) fn new(end: End) -> Self {
        Self { spinner: Spinner::new(end.options.spin), end, packer: PerProcess::new() }
    }

    /// Sends `message`, waiting while the queue is full. Once this has returned, the message
    /// arrives even if this process is killed. Fails with [`Error::Closed`] if no consumer is left.
    ///
    /// A queue keeps at most half of `RLIMIT_NOFILE` descriptors in flight, two for each host
    /// segment that has unread tensors. Beyond that a tensor is copied, which the receipt reports,
    /// and a message with [`Message::descriptors`] fails at once with [`Limit::DescriptorsInFlight`].
    pub fn send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::MAX)
    }

    /// Like [`Producer::send`], but fails with [`Error::Full`] rather than wait.
    pub fn try_send(&self, message: &Message) -> Result<Receipt> {
        self.send_timeout(message, Duration::ZERO)
    }

    /// Like [`Producer::send`], but fails with [`Error::Full`] after `timeout`.
    pub fn send_timeout(&self, message: &Message, timeout: Duration) -> Result<Receipt> {
        self.send_within(message, usize::MAX, timeout)
    }

    /// Like [`Producer::send_timeout`], and also waits while `limit` messages are unread.
    #[doc(hidden)]
    pub fn send_within(
        &self,
        message: &Message,
        limit: usize,
        timeout: Duration,
    ) -> Result<Receipt> {
        message.check_size()?;
        let (lane, local) = (self.end.lane(), self.end.local());
        let capacity = lane.capacity.load(Relaxed).min(limit as u64);
        let mut deadline = Deadline::new(timeout, self.end.options.interruptible);
        self.wait_for_room(capacity, &mut deadline)?;
        let mut parcel = Parcel::new(lane, &local.lent);
        let packer = self.packer.get_or_init(|| Packer::new(&self.end.options));
        let outcome = packer.pack(message, &mut parcel).and_then(|receipt| {
            let words = record_words(parcel.head.len() as u64, message.payload.len() as u64);
            let mut appender = self.appender(words)?;
            let mut outcome = appender.write(lane, &parcel.head, &message.payload);
            while outcome.is_ok() && !appender.publish(lane, capacity, |it| parcel.keep_for(it)) {
                outcome = self.wait_for_room(capacity, &mut deadline);
            }
            if outcome.is_ok() {
                parcel.delivered();
                bell::announce(lane, self.end.bell());
            }
            if appender.extent.is_large() {
                self.end.sweep_later();
            }
            lock(&local.appenders).push(appender);
            outcome.map(|()| receipt)
        });
        if parcel.uses_depot() || outcome.is_err() && !message.tensors.is_empty() {
            self.end.sweep_later();
        }
        outcome
    }

    /// An extent with room for a record of `words`, which no other thread uses until it is put back.
    #[inline]
    fn appender(&self, words: usize) -> Result<Appender> {
        let (lane, last) = (self.end.lane(), lock(&self.end.local().appenders).pop());
        if let Some(mut appender) = last {
            if appender.make_room(lane, words) {
                return Ok(appender);
            }
            appender.release(lane);
            self.end.sweep_later();
        }
        Appender::take(lane, words)
    }

    #[inline]
    fn wait_for_room(&self, capacity: u64, deadline: &mut Deadline) -> Result<()> {
        let lane = self.end.lane();
        let has_room = || lane.order.total().saturating_sub(lane.order.head()) < capacity;
        self.check_consumers()?;
        if has_room() || deadline.left().is_some_and(|left| self.spinner.spin(left, has_room)) {
            return Ok(());
        }
        let has_room = lane.room.wait(deadline, || self.check_on_others().map(|()| has_room()))?;
        has_room.then_some(()).ok_or(Error::Full(Limit::Messages(capacity as usize)))
    }

    #[inline]
    fn check_consumers(&self) -> Result<()> {
        if self.end.is_alone() {
            self.end.sweep_all();
            return Err(Error::Closed);
        }
        Ok(())
    }

    /// Checks that a wait can end. The producer of the last message may have died before it rang.
    fn check_on_others(&self) -> Result<()> {
        bell::ring(self.end.lane(), self.end.bell());
        self.check_consumers()
    }

    /// Waits until [`Consumer::task_done`](crate::Consumer::task_done) has been called for every
    /// message, other than those that a killed consumer had taken. Fails with [`Error::Timeout`]
    /// after `timeout`, which may be `Duration::MAX`, and with [`Error::Closed`] if no consumer is
    /// left to finish the work.
    pub fn join(&self, timeout: Duration) -> Result<()> {
        let (lane, interruptible) = (self.end.lane(), self.end.options.interruptible);
        let member = lane.file.member()?;
        let is_finished = || {
            // The last consumer may finish its tasks and then go, so the tasks are looked at last.
            let others = self.check_on_others();
            if tasks::are_finished(lane, member) { Ok(true) } else { others.map(|()| false) }
        };
        let has_ended =
            lane.task_ended.wait(&mut Deadline::new(timeout, interruptible), is_finished)?;
        has_ended.then_some(()).ok_or(Error::Timeout)
    }

    /// How many messages are unread.
    pub fn unread(&self) -> usize {
        self.end.lane().order.unread()
    }

    /// The descriptors to pass to another process, for
    /// [`Options::open_producer`](crate::Options::open_producer).
    pub fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.end.descriptors().into()
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Producer").field(&self.end).finish()
    }
}
