//! Drops everything, and checks that the process is back at its baseline.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::WaitOptions;
use tensorlend::storage::{ProcessStats, process_stats};
use tensorlend::{Message, Options, Pool};

use super::footprint::Footprint;
use super::queue_ends::QueueEnds;
use super::redeeming::Redemptions;
use super::{Worker, forking, queueing};
use crate::messages::{Item, pack};

impl Worker {
    /// Starts the threads and drivers that last for the whole process, and returns the baseline.
    pub(super) fn warm_up(&mut self) -> Result<Footprint> {
        let (here, there) = tensorlend::pair()?;
        here.send(&Message::from(Item::new(&self.pool, &mut self.rng)?.tensor))?;
        there.recv()?.tensors[0].to_vec::<u8>()?;
        drop((here, there));
        if self.shared.settings.rank == 0 {
            self.fill_the_timers_cache()?;
        }
        self.retry(|| {
            let footprint = self.trimmed_footprint()?;
            footprint.check_unconnected()?;
            Ok(footprint)
        })
    }

    /// A thread keeps the headers of up to 2,048 storages that it has dropped, and the library's timer
    /// drops those of expired tokens. In the worker that is never killed, that would look like a leak.
    fn fill_the_timers_cache(&self) -> Result<()> {
        let storages = (0..2048).map(|_| self.host_pool.allocate(64));
        let mut storages = storages.collect::<Result<Vec<_>, _>>()?;
        Ok(storage_os::schedule(Duration::ZERO, move || {
            storages.clear();
            None
        })?)
    }

    /// Empties the queues and topics, ends its tokens, and says on the board what this worker keeps.
    pub(super) fn hold(&mut self) -> Result<()> {
        self.queue_ends.iter_mut().try_for_each(QueueEnds::stop_waiters)?;
        for queue in queueing::read_in_steps() {
            while self.dequeue(queue, Duration::ZERO)? {}
        }
        self.settle_topics()?;
        self.end_tokens()?;
        forking::reap_children(WaitOptions::empty())?;
        for item in self.shared.held().iter().filter(|it| it.tensor.device().is_host()) {
            let (storage, (_, holding)) =
                (item.tensor.storage(), self.shared.board.holdings.add()?);
            holding.rank.set(self.shared.settings.rank as u64);
            holding.address.set(storage.host_ptr()?.addr().get() as u64);
            holding.len.set(storage.len() as u64);
        }
        Ok(())
    }

    /// Every lent block must come back while the connections are open, because closing them would
    /// also free a hold that was never released.
    pub(super) fn release_everything(&mut self) -> Result<()> {
        if self.shared.settings.rank == 0 {
            self.ends().check_places()?;
        }
        self.let_go(0)?;
        self.retry(|| {
            for pool in [&self.pool, &self.short_lived_pool, &self.host_pool] {
                let stats = pool.stats();
                let is_free = stats.live_storages == 0 && stats.lent_storages == 0;
                ensure!(is_free, "a leak: nobody holds anything, and {pool:?} has {stats:?}");
            }
            Ok(())
        })
    }

    pub(super) fn close_everything(&mut self, baseline: &Footprint) -> Result<()> {
        let shared = self.shared.clone();
        std::mem::take(&mut self.outgoing).into_values().for_each(|it| it.close(&shared));
        // An end keeps its mappings, its probes and its pool for copies.
        self.queue_ends = None;
        (self.publishing, self.subscribers) = Default::default();
        self.replace_exporter()?;
        self.redemptions = Redemptions::new(&shared)?;
        self.wait_for_readers()?;
        let footprint = self.retry(|| {
            let footprint = self.trimmed_footprint()?;
            footprint.check_against(baseline)?;
            Ok(footprint)
        })?;
        if shared.settings.rank == 0 {
            shared.board.totals.heap_growth.set(footprint.heap_over(baseline) as u64);
        }
        self.queue_ends = Some(QueueEnds::open(&shared)?);
        Ok(())
    }

    /// Connections are accepted in order, so a new one from this worker comes after all the others.
    fn wait_for_readers(&self) -> Result<()> {
        let shared = &self.shared;
        let last = self.connect_with(&Options::new(), shared.settings.rank, false)?;
        let last = last.context("its own listener is gone")?;
        let stream = &shared.board.streams.rows()[last.label.row];
        last.connection.send(&pack(last.label, &[], 0))?;
        stream.sent.set(1);
        last.close(shared);
        while stream.received.get() == 0 || shared.readers.load(SeqCst) > 0 {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn trimmed_footprint(&self) -> Result<Footprint> {
        let uploads = Pool::default_for(self.pool.device())?;
        [&self.pool, &self.short_lived_pool, &self.host_pool, &uploads]
            .into_iter()
            .for_each(Pool::trim);
        let segments = process_stats();
        ensure!(segments == ProcessStats::default(), "a leak: {segments:?}");
        Footprint::measure(self.shared.settings.stand_in.is_some())
    }

    /// Repeats `check` until it passes, since other threads and processes let go in their own time.
    pub(super) fn retry<T>(&self, check: impl Fn() -> Result<T>) -> Result<T> {
        let (since, mut pause) = (Instant::now(), Duration::from_micros(200));
        loop {
            match check() {
                Err(_) if since.elapsed() < self.shared.settings.lost_after => thread::sleep(pause),
                outcome => return outcome,
            }
            pause = (2 * pause).min(Duration::from_millis(20));
        }
    }
}
