//! A worker's sends to the queues and receives from them. The board gets the time of each, from
//! which the supervisor judges order and loss.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use tensorlend::channel::Error;
use tensorlend::{Consumer, Message};

use super::queue_ends::QueueEnds;
use super::sending::BRIEFLY;
use super::{Shared, Worker};
use crate::board::Activity;
use crate::messages::{Label, unpack};
use crate::plant::Fault;
use crate::queues::{self, PACKETS, QUEUES, Reading, SHARED};

/// The queues that the main thread receives from.
pub(super) fn read_in_steps() -> Vec<usize> {
    (0..QUEUES).filter(|&queue| !queues::is_awaited(queue)).collect()
}

impl Worker {
    pub(super) fn ends(&self) -> &QueueEnds {
        self.queue_ends.as_ref().expect("the ends are closed only while the footprint is taken")
    }

    /// Sends a burst of messages to one queue.
    pub(super) fn enqueue_some(&mut self) -> Result<()> {
        let (shared, queue) = (self.shared.clone(), self.rng.usize(..QUEUES));
        (0..self.rng.u8(1..5)).try_for_each(|_| self.enqueue(queue))?;
        // A join rightly waits for a stopped consumer's task.
        let is_any_stalled = shared.board.workers.iter().any(|it| it.is_stalled.get());
        let must_join = shared.settings.plant == Some(Fault::ForgetTask);
        if queues::is_awaited(queue) && !is_any_stalled && (must_join || self.rng.u8(..8) == 0) {
            shared.during(Activity::Join, || self.ends().join(queue))?;
        }
        Ok(())
    }

    fn enqueue(&mut self, queue: usize) -> Result<()> {
        let shared = self.shared.clone();
        let (board, (row, record)) = (&shared.board, shared.board.queued.add()?);
        record.queue.set(queue as u64);
        let (mut message, forwarded) =
            self.compose(Label { worker: shared.number, row, position: 0 })?;
        let is_limited = SHARED.get(queue).is_none_or(|it| it.capacity.is_some());
        let timeout = if queues::is_awaited(queue) { Duration::MAX } else { BRIEFLY };
        record.send.began.set(board.now());
        match shared.settings.plant.filter(|_| queue != PACKETS && !is_limited && row % 8 == 0) {
            Some(Fault::GarbleShared) => message.payload.push(0),
            Some(Fault::RepeatShared) => drop(self.ends().send(queue, &message, timeout)),
            Some(Fault::ReorderShared) => {
                record.send.ended.set(board.now());
                self.enqueue(queue)?;
                return Ok(self.ends().send(queue, &message, timeout).map(drop)?);
            }
            _ => {}
        }
        match shared.during(Activity::Enqueue, || self.ends().send(queue, &message, timeout)) {
            Ok(_) => {
                record.send.ended.set(board.now());
                board.totals.forwarded.add(forwarded);
            }
            Err(Error::Full(_)) if is_limited && timeout == BRIEFLY => {
                record.is_refused.set(true);
            }
            Err(error) => return Err(error).context(format!("sending to {}", queues::name(queue))),
        }
        Ok(())
    }

    /// Receives a burst of messages from one queue.
    pub(super) fn dequeue_some(&mut self) -> Result<()> {
        let queue = self.rng.choice(read_in_steps()).context("no queue is read in steps")?;
        let timeout = if self.rng.bool() { BRIEFLY } else { Duration::ZERO };
        for _ in 0..self.rng.u8(1..5) {
            if !self.dequeue(queue, timeout)? {
                break;
            }
        }
        Ok(())
    }

    /// Returns false if the queue was empty.
    pub(super) fn dequeue(&self, queue: usize, timeout: Duration) -> Result<bool> {
        let (shared, ends) = (&self.shared, self.ends());
        let receive = || shared.receive(queue, || ends.recv(queue, timeout));
        let Some(message) = shared.during(Activity::Dequeue, receive)? else { return Ok(false) };
        shared.deal_with(queue, message)?;
        ends.consumer(queue).map_or(Ok(()), Consumer::task_done)?;
        Ok(true)
    }
}

impl Shared {
    /// Receives until an empty message comes. It waits with no timeout, so a missed wake-up hangs.
    pub(super) fn await_messages(&self, queue: usize, consumer: &Consumer) -> Result<()> {
        let is_polling = SHARED[queue].reading == Reading::Polling;
        loop {
            // The wait is apart from the receive, because a kill in it excuses no loss.
            if is_polling {
                let fd = consumer.poll_fd()?;
                retry_on_intr(|| poll(&mut [PollFd::new(&fd, PollFlags::IN)], None))?;
            } else {
                consumer.poll(Duration::MAX)?;
            }
            while is_polling && self.settings.plant == Some(Fault::MissWake) {
                thread::park();
            }
            match self.receive(queue, || consumer.try_recv())? {
                Some(message) if message.payload.is_empty() => return Ok(consumer.task_done()?),
                Some(message) => {
                    self.deal_with(queue, message)?;
                    if self.settings.plant != Some(Fault::ForgetTask) {
                        consumer.task_done()?;
                    }
                }
                // A stopped consumer can keep the descriptor of an empty queue readable.
                None if is_polling => thread::sleep(BRIEFLY),
                None => {}
            }
        }
    }

    /// A kill in here excuses the loss of one message, so the arrival is all that it records.
    fn receive(
        &self,
        queue: usize,
        recv: impl FnOnce() -> Result<Option<Message>, Error>,
    ) -> Result<Option<Message>> {
        let (board, began) = (&self.board, self.board.now());
        self.state().receiving_since[queue].set(began);
        let message = recv().with_context(|| format!("receiving from {}", queues::name(queue)))?;
        if let Some(message) = message.as_ref().filter(|it| !it.payload.is_empty()) {
            let row = Label::of(message)?.row;
            let record = board.queued.rows().get(row).context("wrong bytes in a label")?;
            ensure!(record.queue.get() == queue as u64, "message {row} is in the wrong queue");
            let is_dropped = match self.settings.plant {
                Some(Fault::LoseQueued) => queue == PACKETS,
                Some(Fault::LoseShared) => queue != PACKETS && !queues::is_awaited(queue),
                _ => false,
            };
            if !is_dropped || row % 4 != 0 {
                let is_first = record.receive.began.add(began) == 0;
                ensure!(is_first, "a duplicate: {} gave message {row} twice", queues::name(queue));
                record.receive.ended.set(board.now());
            }
        }
        self.state().receiving_since[queue].set(0);
        Ok(message)
    }

    fn deal_with(&self, queue: usize, message: Message) -> Result<()> {
        let (_, items) = unpack(message, &self.board.totals)?;
        self.board.totals.dequeued[queue].add(1);
        self.keep(items);
        Ok(())
    }
}
