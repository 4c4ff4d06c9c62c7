//! A worker's subscribers. Some are read in its steps, and others by a thread that blocks.

use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use storage_os::lock;
use tensorlend::Subscriber;
use tensorlend::channel::Error;

use super::missed_count::{MissedCount, Reading};
use super::{Shared, Worker};
use crate::WORKERS;
use crate::board::{Activity, Board};
use crate::messages::{Label, unpack};
use crate::plant::Fault;

const MOST_SUBSCRIBERS: usize = 2;

/// A message that was received, and how many were missed before it.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    label: Label,
    missed: MissedCount,
}

struct Reader {
    subscriber: Subscriber,
    rank: usize,
    last: Mutex<Option<Arrival>>,
}

pub(super) struct Subscribing {
    reader: Arc<Reader>,
    blocked: Option<JoinHandle<()>>,
}

impl Worker {
    /// Replaces a subscriber. A stopped publisher is left out, since joining it waits for a second.
    pub(super) fn resubscribe(&mut self) -> Result<()> {
        let (rank, is_blocked) = (self.rng.usize(..WORKERS), self.rng.bool());
        if self.subscribers.len() >= MOST_SUBSCRIBERS {
            let old = self.subscribers.swap_remove(self.rng.usize(..MOST_SUBSCRIBERS));
            self.shared.during(Activity::Release, || drop(old));
        }
        match self.shared.board.workers[rank].is_stalled.get() {
            true => Ok(()),
            false => self.subscribe(rank, is_blocked),
        }
    }

    pub(super) fn subscribe(&mut self, rank: usize, is_blocked: bool) -> Result<()> {
        let shared = self.shared.clone();
        let join = || Subscriber::new(shared.board.topic_path(rank));
        let subscriber = shared.during(Activity::Subscribe, join).context("subscribing")?;
        if self.rng.bool() {
            subscriber.poll_fd()?;
        }
        let reader = Arc::new(Reader { subscriber, rank, last: Mutex::default() });
        let theirs = reader.clone();
        let read_all = move || {
            let wakes = shared.settings.plant != Some(Fault::MissTopicWake);
            let receive =
                || theirs.receive(&shared, Duration::MAX).map_err(|it| shared.report(Err(it)));
            while wakes && matches!(receive(), Ok(Some(_))) {}
        };
        let blocked = is_blocked.then(|| thread::spawn(read_all));
        self.subscribers.push(Subscribing { reader, blocked });
        Ok(())
    }

    /// Takes every unread message of the subscribers that have no thread.
    pub(super) fn read_topics(&self) -> Result<()> {
        let mut readers = self.subscribers.iter().filter(|it| it.blocked.is_none());
        let drain = || readers.try_for_each(|it| it.reader.drain(&self.shared));
        self.shared.during(Activity::Subscribe, drain)
    }
}

impl Reader {
    fn drain(&self, shared: &Shared) -> Result<()> {
        let Some((row, record)) = shared.board.publisher_of(self.rank) else { return Ok(()) };
        let (published, keep, mut unread) = (record.published.get(), record.keep.get(), 0);
        while let Some(label) = self.receive(shared, Duration::ZERO)? {
            unread += u64::from(label.row == row && label.position < published);
        }
        // One more may have been on its way, in the publisher's thread for this subscriber.
        ensure!(unread <= keep + 1, "too many unread messages: {unread}, with a keep of {keep}");
        Ok(())
    }

    /// Receives and checks one message. Returns `None` if there is none, or the end is closed.
    fn receive(&self, shared: &Shared, timeout: Duration) -> Result<Option<Label>> {
        let (board, plant) = (&shared.board, shared.settings.plant);
        let mut message = match self.subscriber.recv_timeout(timeout) {
            Err(Error::Timeout | Error::Closed) => return Ok(None),
            outcome => outcome.context("receiving from a topic")?,
        };
        if plant == Some(Fault::GarbleTopic) {
            message.payload.push(0);
        }
        let (label, items) = unpack(message, &board.totals).context("from a topic")?;
        shared.held().extend(items);
        let (reading, mut last) = (self.reading(shared, label), lock(&self.last));
        let first = Arrival { label, missed: MissedCount::UNKNOWN };
        let missed = match if plant == Some(Fault::RepeatTopic) { Some(first) } else { *last } {
            Some(last) => check_gap(board, last, label, reading)?,
            None => first.missed.after_restart(0, reading)?,
        };
        *last = Some(Arrival { label, missed });
        board.totals.topics.received.add(1);
        Ok(Some(label))
    }

    /// The board is read after the count, so that it shows every message that the count includes.
    fn reading(&self, shared: &Shared, received: Label) -> Reading {
        let missed = match shared.settings.plant {
            Some(Fault::ForgetMissed) => 0,
            Some(Fault::InventMissed) => self.subscriber.missed() + 100 * shared.board.now(),
            _ => self.subscriber.missed(),
        };
        // A publisher that was killed inside `publish` has one message more than its record says.
        let unrecorded = u64::from(self.subscriber.publisher().is_none());
        let current = shared.board.publisher_of(self.rank).filter(|it| it.0 == received.row);
        let end = current.map(|(_, record)| record.published.get() + unrecorded);
        Reading { missed, later: end.map(|end| end.saturating_sub(received.position + 1)) }
    }
}

/// Checks that the messages between `last` and `to`, and no others, were counted as missed.
fn check_gap(board: &Board, last: Arrival, to: Label, reading: Reading) -> Result<MissedCount> {
    let (from, is_restart) = (last.label, last.label.row != to.row);
    let is_in_order = (from.row, from.position) < (to.row, to.position);
    ensure!(is_in_order, "a wrong order in a topic: {to:?} came after {from:?}");
    let end =
        if is_restart { board.publishers.rows()[from.row].published.get() } else { to.position };
    let gap = end.saturating_sub(from.position + 1);
    board.totals.topics.missed.add(gap);
    board.totals.topics.restarts.add(is_restart.into());
    let check = if is_restart { MissedCount::after_restart } else { MissedCount::after_gap };
    check(last.missed, gap, reading).with_context(|| format!("between {from:?} and {to:?}"))
}

impl Subscribing {
    /// Checks that its topic's publisher has finished, and that the last message has arrived.
    pub fn check_has_newest(&self, board: &Board) -> Result<()> {
        let rank = self.reader.rank;
        let finished = board.publisher_of(rank).filter(|(_, record)| record.has_finished.get());
        let (row, record) = finished.context("a hang: a subscriber's publisher does not finish")?;
        let last = lock(&self.reader.last).map(|it| (it.label.row, it.label.position + 1));
        let has_newest = last == Some((row, record.published.get()));
        ensure!(has_newest, "a hang: a subscriber of rank {rank} stays at {last:?}");
        Ok(())
    }
}

impl Drop for Subscribing {
    fn drop(&mut self) {
        self.reader.subscriber.close();
        self.blocked.take().map(JoinHandle::join);
    }
}
