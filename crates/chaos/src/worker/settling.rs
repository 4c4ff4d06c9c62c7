//! Letting go of everything, and checking that the process is back where it began.

use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};
use tensorlend::storage::{ProcessStats, process_stats};
use tensorlend::{Message, Pool};

use super::{Worker, open_producer};
use crate::board::Counter;
use crate::cargo::Item;

/// Well over the time for which a queue keeps idle segments mapped.
const LEAK: Duration = Duration::from_secs(15);

impl Worker {
    /// Starts what starts once, such as threads and drivers. Returns the descriptors then open.
    pub(super) fn warm_up(&mut self) -> Result<usize> {
        let (here, there) = tensorlend::pair()?;
        here.send(&Message::from(Item::new(&self.pool, &mut self.rng)?.tensor))?;
        there.recv()?;
        drop((here, there));
        // Background threads let go of the connection a moment later.
        self.wait_until_clean(usize::MAX)?;
        open_descriptors()
    }

    pub(super) fn settle(&mut self, phase: u64, baseline: usize) -> Result<()> {
        let shared = self.shared.clone();
        self.outgoing.clear();
        // A producer keeps its probes and its pool for copies.
        self.queue.0 = open_producer()?;
        shared.board.set(shared.number, Counter::Quiet, phase)?;
        self.pause_while(|| Ok(shared.board.get(0, Counter::Quiet)? < phase))?;
        self.accept()?;
        while self.dequeue()? {}
        for reader in self.readers.drain(..) {
            ensure!(reader.join().is_ok(), "a reader panicked");
        }
        self.let_go(0)?;
        self.wait_until_clean(baseline)?;
        shared.board.set(shared.number, Counter::Settled, phase)?;
        self.pause_while(|| Ok(shared.board.get(0, Counter::Phase)? == phase))
    }

    fn pause_while(&self, condition: impl Fn() -> Result<bool>) -> Result<()> {
        while condition()? {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    fn wait_until_clean(&self, baseline: usize) -> Result<()> {
        let since = Instant::now();
        self.pause_while(|| {
            self.pool.trim();
            Pool::shared(self.device)?.trim();
            let (segments, descriptors) = (process_stats(), open_descriptors()?);
            let mappings = fs::read_to_string("/proc/self/maps")?.matches("memfd:tensorlend").count();
            let is_clean = segments == ProcessStats::default() && mappings == 0 && descriptors <= baseline;
            ensure!(
                is_clean || since.elapsed() < LEAK,
                "a leak: {segments:?}, {mappings} mappings, {descriptors} descriptors (from {baseline})"
            );
            Ok(!is_clean)
        })
    }
}

fn open_descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}
