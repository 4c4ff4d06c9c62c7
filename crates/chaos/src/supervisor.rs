//! Starts, stops and kills the workers, and judges what they leave on the board.

use std::os::fd::AsFd;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Result, bail, ensure};
use fastrand::Rng;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tensorlend::channel::{QueueReceiver, QueueSender, queue};

use crate::board::{Board, Counter};
use crate::{SEATS, Settings};

const KILLS_PER_ROUND: u64 = 500;
/// Longer than the wait after which a worker reports a leak, which is the better message.
const HANG: Duration = Duration::from_secs(60);

struct Worker {
    number: u64,
    process: Child,
}

impl Worker {
    fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.process), signal)?)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

struct Supervisor {
    seats: Vec<Worker>,
    started: u64,
    board: Board,
    queue: (QueueSender, QueueReceiver),
    directory: TempDir,
}

pub fn run(settings: &Settings) -> Result<()> {
    let directory = tempfile::tempdir()?;
    let board = Board::open(directory.path())?;
    let mut this = Supervisor { seats: Vec::new(), started: 0, board, queue: queue()?, directory };
    for seat in 0..SEATS {
        let worker = this.start(seat)?;
        this.seats.push(worker);
    }
    let (mut rng, began) = (Rng::with_seed(settings.seed), Instant::now());
    let mut kills = 0;
    loop {
        for _ in 0..KILLS_PER_ROUND.min(settings.kills - kills) {
            this.disturb(&mut rng)?;
            kills += 1;
        }
        this.settle(kills)?;
        println!(
            "{kills} kills, {} messages over connections, {} through the queue, {} forks, {:.0?}",
            this.total(Counter::Received)?,
            this.total(Counter::Dequeued)?,
            this.total(Counter::Forks)?,
            began.elapsed(),
        );
        if kills == settings.kills {
            println!("no wrong byte, lost message, leak or hang on {}", settings.device);
            return Ok(());
        }
    }
}

impl Supervisor {
    fn start(&mut self, seat: u64) -> Result<Worker> {
        self.started += 1;
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1)).arg("--directory").arg(self.directory.path());
        command.arg(format!("--worker={}", self.started)).arg(format!("--seat={seat}"));
        command.stdin(self.queue.1.as_fd().try_clone_to_owned()?);
        command.stdout(self.queue.0.as_fd().try_clone_to_owned()?);
        Ok(Worker { number: self.started, process: command.spawn()? })
    }

    fn total(&self, counter: Counter) -> Result<u64> {
        (1..=self.started).map(|worker| self.board.get(worker, counter)).sum()
    }

    /// Waits until the worker in `seat` has `counter` at `least` or more.
    fn wait_for(&mut self, seat: usize, counter: Counter, least: u64, what: &str) -> Result<()> {
        let (since, worker) = (Instant::now(), &mut self.seats[seat]);
        while self.board.get(worker.number, counter)? < least {
            let exit = worker.process.try_wait()?;
            self.board.check()?;
            if let Some(status) = exit {
                bail!("worker {} ended by itself: {status}", worker.number);
            }
            ensure!(since.elapsed() < HANG, "a hang: worker {} does not {what}", worker.number);
            thread::sleep(Duration::from_micros(300));
        }
        self.board.check()
    }

    /// Kills one worker, after another has shown progress, perhaps while a third is stopped.
    fn disturb(&mut self, rng: &mut Rng) -> Result<()> {
        let seats = self.seats.len();
        let witness = rng.usize(..seats);
        let stopped = (rng.u8(..4) == 0).then(|| (witness + rng.usize(1..seats)) % seats);
        stopped.map_or(Ok(()), |seat| self.seats[seat].signal(Signal::STOP))?;
        let steps = self.board.get(self.seats[witness].number, Counter::Steps)? + rng.u64(1..60);
        self.wait_for(witness, Counter::Steps, steps, "make progress")?;

        let victim = rng.usize(1..seats);
        let Worker { number, process } = &mut self.seats[victim];
        if let Some(status) = process.try_wait()? {
            self.board.check()?;
            bail!("worker {number} ended by itself: {status}");
        }
        process.kill()?;
        process.wait()?;
        self.seats[victim] = self.start(victim as u64)?;
        stopped.map_or(Ok(()), |seat| self.seats[seat].signal(Signal::CONT))
    }

    /// Has everyone stop sending, then let go of everything and check that nothing is left.
    fn settle(&mut self, kills: u64) -> Result<()> {
        let phase = self.board.get(0, Counter::Phase)? + 1;
        self.board.set(0, Counter::Phase, phase)?;
        for seat in 0..self.seats.len() {
            self.wait_for(seat, Counter::Quiet, phase, "stop sending")?;
        }
        self.board.set(0, Counter::Quiet, phase)?;
        for seat in 0..self.seats.len() {
            self.wait_for(seat, Counter::Settled, phase, "see the end of its streams")?;
        }
        // A producer killed between `send` and the board has sent one more than it says.
        let (queued, dequeued) = (self.total(Counter::Queued)?, self.total(Counter::Dequeued)?);
        let excused = self.total(Counter::InQueue)?;
        ensure!(
            dequeued + excused >= queued,
            "lost messages: {dequeued} of {queued} were dequeued"
        );
        ensure!(dequeued <= queued + kills, "{dequeued} messages were dequeued, of {queued}");
        self.board.set(0, Counter::Phase, phase + 1)
    }
}
