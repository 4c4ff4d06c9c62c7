//! Paces, stops and kills the workers, and judges what they leave on the board.
//!
//! Work comes in *ticks*: every worker gets a few steps, and one or two die in the middle of
//! theirs. The rest must finish, so each tick checks everyone's progress, and the work per kill is
//! the same on a busy machine as on an idle one.

mod delivery;
mod memfd_watch;
mod queue_delivery;
mod queue_set;
mod resident;
mod user;
mod workers;

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::process::{Pid, Signal};

use crate::board::{Activity, Board, Count};
use crate::plant::Fault;
use crate::queues::{PACKETS, QUEUES, SHARED};
use crate::{Settings, WORKERS, target};
use memfd_watch::MemfdWatch;
use queue_set::QueueSet;
use resident::{Segments, Usage};
use workers::{State, Workers};

const KILLS_PER_ROUND: u64 = 250;
const MOST_STEPS_PER_TICK: u64 = 20;
/// The victims are weighted, so that some workers live long and others hardly start.
const VICTIMS: [usize; 20] = [1, 2, 2, 2, 3, 3, 3, 3, 3, 3, 3, 4, 4, 4, 4, 4, 4, 4, 4, 4];

struct Supervisor<'a> {
    settings: &'a Settings,
    board: &'a Board,
    queues: &'a QueueSet,
    workers: Workers<'a>,
    rng: Rng,
    memfds: MemfdWatch,
    /// The rank whose worker is stopped, or is to stop in this tick.
    stopped: Option<usize>,
    dead: Vec<delivery::Death>,
    kills: u64,
    kills_by_activity: [u64; Activity::NAMES.len()],
    stops: u64,
    connections: usize,
    /// Queue messages that died with the consumer that was receiving them.
    lost_with_consumers: usize,
    /// The most that the host's segments took when a round's work ended.
    peak_resident: u64,
    /// The most that they took once they had settled: those of living owners, then of killed ones.
    settled: [Usage; 2],
}

pub fn run(settings: &Settings) -> Result<()> {
    let directory = tempfile::tempdir()?;
    target::choose_driver(settings, directory.path())?;
    if !settings.privileged {
        user::become_ordinary(directory.path())?;
    }
    let target = target::describe(settings)?;
    settings.plant.map_or(Ok(()), |fault| fault.plant_in_library())?;
    let (Settings { kills, seed, .. }, user) = (settings, user::describe());
    println!("{kills} kills with seed {seed} on {target}, {user}");
    let board = &Board::open(directory.path())?;
    let queues = &QueueSet::new(settings.plant)?;
    let mut this = Supervisor {
        settings,
        board,
        queues,
        workers: Workers::start(settings, board, queues)?,
        rng: Rng::with_seed(settings.seed),
        memfds: MemfdWatch::new(settings.plant)?,
        stopped: None,
        dead: Vec::new(),
        kills: 0,
        kills_by_activity: Default::default(),
        stops: 0,
        connections: 0,
        lost_with_consumers: 0,
        peak_resident: 0,
        settled: Default::default(),
    };
    let began = Instant::now();
    loop {
        let goal = settings.kills.min(this.kills + KILLS_PER_ROUND);
        while this.kills < goal {
            this.tick(goal - this.kills)?;
        }
        this.end_round()?;
        let dequeued: u64 = board.totals.dequeued.iter().map(Count::get).sum();
        let messages = board.totals.received.get() + dequeued;
        let (heap, time) = (board.totals.heap_growth.get() >> 10, began.elapsed());
        println!("{goal} kills, {messages} messages, oldest worker's heap +{heap} KiB, {time:.0?}");
        if goal == settings.kills {
            this.summarize();
            println!("no wrong byte, lost message, leak or hang on {target}");
            return Ok(());
        }
    }
}

impl Supervisor<'_> {
    fn tick(&mut self, most_kills: u64) -> Result<()> {
        let (first_row, first_death) = (self.board.queued.rows().len(), self.dead.len());
        let mut victims = vec![VICTIMS[self.rng.usize(..VICTIMS.len())]];
        let second = VICTIMS[self.rng.usize(..VICTIMS.len())];
        if most_kills > 1 && second != victims[0] && self.rng.u8(..4) == 0 {
            victims.push(second);
        }
        for &rank in &victims {
            self.memfds.watch(self.workers.pid(rank))?;
        }

        // No worker stops in the tick in which another resumes: the resumed one may be in a send
        // with no timeout, to the very worker that would stop.
        let (mut killed_asleep, mut stopping) = (None, None);
        match self.stopped {
            Some(rank) if victims.contains(&rank) => {
                self.board.workers[rank].is_stalled.set(false);
                killed_asleep = self.stopped.take();
            }
            Some(_) if self.rng.bool() => self.resume()?,
            Some(_) => {}
            None if self.rng.u8(..3) == 0 => {
                stopping = Some(self.rng.usize(..WORKERS)).filter(|rank| !victims.contains(rank));
            }
            None => {}
        }
        if let Some(rank) = stopping {
            self.board.workers[rank].is_stalled.set(true);
        }
        for rank in 0..WORKERS {
            match rank {
                _ if [self.stopped, killed_asleep].contains(&Some(rank)) => {}
                _ if victims.contains(&rank) => self.allow_steps(rank, Some(Signal::KILL)),
                _ => self.allow_steps(rank, (stopping == Some(rank)).then_some(Signal::STOP)),
            }
        }
        self.board.announce();

        if let Some(rank) = killed_asleep {
            // The pause gives the other workers time to block on the stopped one.
            thread::sleep(Duration::from_micros(self.rng.u64(..5000)));
            self.workers.signal(rank, Signal::KILL)?;
        }
        for rank in victims {
            self.workers.wait_for(rank, "get its signal", |state, _| state == State::Killed)?;
            self.record_death(rank)?;
        }
        if let Some(rank) = stopping {
            self.workers.wait_for(rank, "get its signal", |state, _| state == State::Stopped)?;
            self.stopped = stopping;
            self.stops += 1;
        }
        self.wait_for_steps()?;
        delivery::check_orphans(self.board)?;
        let (rows, dead) = (&self.board.queued.rows()[first_row..], &self.dead[first_death..]);
        let stopped = self.stopped.map(|rank| &self.board.workers[rank]);
        let check = || queue_delivery::check_woken(rows, dead, stopped);
        self.workers.retry(self.settings.lost_after, check)
    }

    fn allow_steps(&mut self, rank: usize, signal: Option<Signal>) {
        let (record, steps) = (&self.board.workers[rank], self.rng.u64(1..=MOST_STEPS_PER_TICK));
        let before = record.allowance.get();
        if let Some(signal) = signal {
            record.timer_signal.set(signal.as_raw() as u64);
            record.timer_step.set(before + self.rng.u64(1..=steps));
        }
        if signal == Some(Signal::KILL) {
            self.workers.expect_kill(rank);
            record.allowance.set(u64::MAX);
        } else {
            record.allowance.set(before + steps);
        }
    }

    fn wait_for_steps(&mut self) -> Result<()> {
        for rank in (0..WORKERS).filter(|&rank| self.stopped != Some(rank)) {
            self.workers.wait_for(rank, "make progress", |_, record| {
                record.steps.get() >= record.allowance.get()
            })?;
        }
        Ok(())
    }

    fn resume(&mut self) -> Result<()> {
        let Some(rank) = self.stopped.take() else { return Ok(()) };
        self.board.workers[rank].is_stalled.set(false);
        self.workers.signal(rank, Signal::CONT)
    }

    fn record_death(&mut self, rank: usize) -> Result<()> {
        let record = &self.board.workers[rank];
        self.kills += 1;
        self.kills_by_activity[record.activity.get() as usize] += 1;
        self.dead.push(delivery::Death::of(record, self.board.now()));
        self.workers.replace(rank)
    }

    /// Has every worker drop everything, and checks that all has arrived and nothing has leaked.
    fn end_round(&mut self) -> Result<()> {
        let (board, timeout) = (self.board, self.settings.lost_after);
        self.resume()?;
        self.wait_for_steps()?;
        for rank in 0..WORKERS {
            self.workers.wait_for(rank, "start", |_, record| record.occupant.get() != 0)?;
        }

        let (mut unread, then) = (self.queues.unread(), board.now());
        unread[0] += usize::from(self.settings.plant == Some(Fault::MiscountUnread));
        let segments = Segments::measure(board, &self.pids())?;
        let resident = segments.usage(false).resident + segments.usage(true).resident;
        self.peak_resident = self.peak_resident.max(resident);

        let stage = self.next_stage();
        self.workers.retry(timeout, || delivery::check_arrivals(board))?;
        self.wait_for_stage(stage, "empty the queues and topics, and end its tokens")?;
        for queue in 0..QUEUES {
            self.lost_with_consumers += queue_delivery::check(board, queue, &self.dead)?;
        }
        queue_delivery::check_unread(board, &unread, then)?;
        // Those faults would fail here too, and they are there to test the next stage.
        if !matches!(self.settings.plant, Some(Fault::NeverRelease | Fault::NeverRevoke)) {
            self.check_resident()?;
        }

        let stage = self.next_stage();
        self.wait_for_stage(stage, "let go")?;

        let stage = self.next_stage();
        self.wait_for_stage(stage, "see the end of its streams")?;
        delivery::check_connections(board, &self.dead)?;
        self.workers.retry(timeout, || {
            let left = self.memfds.left()?;
            ensure!(left == 0, "a leak: the kernel keeps {left} memory files of killed workers");
            Ok(())
        })?;

        self.connections += board.streams.rows().iter().filter(|it| it.is_connected.get()).count();
        self.dead.clear();
        board.clear_tables();
        self.next_stage();
        Ok(())
    }

    /// Waits until memory follows what is held. The workers make no call meanwhile.
    fn check_resident(&mut self) -> Result<()> {
        let pids = self.pids();
        self.workers.retry(self.settings.lost_after, || {
            self.queues.check_idle()?;
            let segments = Segments::measure(self.board, &pids)?;
            segments.check()?;
            for (most, is_owner_dead) in self.settled.iter_mut().zip([false, true]) {
                *most = segments.usage(is_owner_dead).max(*most);
            }
            Ok(())
        })
    }

    fn pids(&self) -> Vec<Pid> {
        (0..WORKERS).map(|rank| self.workers.pid(rank)).collect()
    }

    fn next_stage(&self) -> u64 {
        let stage = self.board.stage.add(1) + 1;
        self.board.announce();
        stage
    }

    fn wait_for_stage(&mut self, stage: u64, what: &str) -> Result<()> {
        (0..WORKERS).try_for_each(|rank| {
            self.workers.wait_for(rank, what, |_, record| record.finished_stage.get() == stage)
        })
    }

    fn summarize(&self) {
        let totals = &self.board.totals;
        let places = Activity::NAMES.iter().zip(self.kills_by_activity).rev();
        let places: Vec<_> = places.map(|(name, kills)| format!("{name} {kills}")).collect();
        let line = |count: u64, words: &str| println!("{count:>12} {words}");
        line(self.kills, &format!("kills, with the main thread in: {}", places.join(", ")));
        line(self.stops, "stops");
        line(totals.forks.get(), "forks");
        line(self.connections as u64, "connections");
        line(totals.received.get(), "messages over connections");
        line(totals.from_dead_senders.get(), "of them read after their sender was killed");
        line(totals.dequeued[PACKETS].get(), "messages through the packet queue");
        for (is_bounded, kind) in [(true, "bounded"), (false, "unbounded")] {
            let queues = SHARED.iter().zip(&totals.dequeued);
            let queues = queues.filter(|(queue, _)| queue.capacity.is_some() == is_bounded);
            let words = format!("messages through {kind} shared queues");
            line(queues.map(|(_, count)| count.get()).sum(), &words);
        }
        line(
            self.lost_with_consumers as u64,
            "more ended with a consumer killed inside its receive",
        );
        let tokens = &totals.tokens;
        line(tokens.exported.get(), "tokens exported");
        line(tokens.exported_again.get(), "of them for what a killed worker's token had brought");
        line(tokens.redeemed.get(), "tokens redeemed, counting each use");
        line(tokens.redeemed_by_others.get(), "of them by another worker");
        line(tokens.spent.get(), "refused as spent");
        line(tokens.expired.get(), "refused as expired");
        line(tokens.revoked.get(), "refused as revoked");
        line(tokens.orphaned.get(), "refused as orphaned");
        line(tokens.timed_out.get(), "given up after a short timeout");
        line(totals.topics.published.get(), "messages published");
        line(totals.topics.received.get(), "received by subscribers");
        line(totals.topics.missed.get(), "missed between those");
        line(totals.topics.restarts.get(), "restarts of a publisher followed");
        line(totals.tensors.get(), "tensors received");
        line(totals.copied.get(), "of them as copies");
        line(totals.forwarded.get(), "forwards");
        line(totals.checked_bytes.get(), "bytes checked");
        line(self.memfds.freed(), "memory files of killed workers seen freed by the kernel");
        line(self.peak_resident >> 10, "KiB in host segments at most, when a round's work ended");
        for (Usage { resident, held }, owner) in self.settled.iter().zip(["living", "killed"]) {
            let words = format!("KiB of {owner} owners at most once idle, for {} held", held >> 10);
            line(resident >> 10, &words);
        }
    }
}
