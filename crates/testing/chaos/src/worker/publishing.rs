//! A worker's publisher. Each rank has one topic, which its publishers take over in turn.

use anyhow::{Context, Result, ensure};
use tensorlend::{Options, Publisher};

use super::{Worker, take_over};
use crate::board::{Activity, PublisherRecord};
use crate::messages::{Label, pack};
use crate::plant::Fault;

/// A burst this much longer than `keep` makes a publisher take messages back.
const SURPLUS: u64 = 3;

pub(super) struct Publishing {
    publisher: Publisher,
    row: usize,
}

impl Worker {
    /// The row of this worker's publisher, which is started if there is none.
    fn publisher_row(&mut self) -> Result<usize> {
        if let Some(known) = &self.publishing {
            return Ok(known.row);
        }
        let (shared, keep) = (&self.shared, self.rng.u64(1..=4));
        let (row, record) = shared.board.publishers.add()?;
        record.keep.set(keep);
        record.topic.set(shared.settings.rank as u64 + 1);
        let options = match self.rng.bool() {
            true => Options::new().pool(self.host_pool.clone()),
            false => Options::new(),
        };
        let extra = if shared.settings.plant == Some(Fault::KeepMore) { SURPLUS } else { 0 };
        let path = shared.board.topic_path(shared.settings.rank);
        let start = || take_over(|| options.publisher(&path, (keep + extra) as usize));
        let publisher = shared.during(Activity::Publish, start)?;
        self.publishing = Some(Publishing { publisher, row });
        Ok(row)
    }

    fn publish(&mut self, count: u64, has_tensors: bool) -> Result<()> {
        let (shared, row) = (self.shared.clone(), self.publisher_row()?);
        let record = &shared.board.publishers.rows()[row];
        for _ in 0..count {
            let label = Label { worker: shared.number, row, position: record.published.get() };
            let message = if has_tensors { self.compose(label)?.0 } else { pack(label, &[], 0) };
            let publisher = &self.publishing.as_ref().context("no publisher")?.publisher;
            shared.during(Activity::Publish, || publisher.publish(&message))?;
            record.published.add(1);
            shared.board.totals.topics.published.add(1);
        }
        Ok(())
    }

    pub(super) fn publish_some(&mut self) -> Result<()> {
        let count = self.rng.u64(1..6);
        self.publish(count, true).context("publishing")
    }

    /// Closes the publisher, unless that would linger for a stopped subscriber.
    pub(super) fn close_publisher(&mut self) {
        if !self.shared.board.workers.iter().any(|state| state.is_stalled.get()) {
            self.shared.during(Activity::Release, || self.publishing = None);
        }
    }

    /// Waits until every subscriber has the newest message, and then pushes the kept tensors out
    /// with empty messages. The ends stay, since closing them would also void an unrevoked grant.
    pub(super) fn settle_topics(&mut self) -> Result<()> {
        let (shared, row) = (self.shared.clone(), self.publisher_row()?);
        let record: &PublisherRecord = &shared.board.publishers.rows()[row];
        for is_blocked in [false, true] {
            self.subscribe(shared.settings.rank, is_blocked)?;
        }
        for _ in 0..3 {
            self.publish(record.keep.get() + SURPLUS, true)?;
            self.read_topics()?;
        }
        // Other workers wait for this one to read, and a wrong message must not be retried away.
        let read = |this: &Self| shared.report(this.read_topics());
        self.retry(|| {
            read(self);
            let all = self.publishing.as_ref().context("no publisher")?.publisher.subscribers()?;
            ensure!(all.iter().all(|it| it.behind == 0), "a hang: a subscriber is behind: {all:?}");
            Ok(())
        })?;
        self.publish(record.keep.get(), false)?;
        record.has_finished.set(true);
        self.retry(|| {
            read(self);
            self.subscribers.iter().try_for_each(|it| it.check_has_newest(&shared.board))
        })
    }
}
