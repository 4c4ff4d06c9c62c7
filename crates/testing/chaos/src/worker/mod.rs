//! One worker. It takes the random steps that it is allowed, and cleans up when it is told to.

mod cleanup;
mod exporting;
mod footprint;
mod forking;
mod missed_count;
mod publishing;
mod queue_ends;
mod queueing;
mod receiving;
mod redeeming;
mod sending;
mod signal_timer;
mod subscribing;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{fs, panic, thread};

use anyhow::{Result, anyhow};
use fastrand::Rng;
use rustix::process::{Signal, set_parent_process_death_signal};
use tensorlend::channel::Error;
use tensorlend::{Device, Pool};

use crate::board::{Activity, Board, Stage, WorkerState};
use crate::messages::Item;
use crate::plant::Fault;
use crate::{POOL_NAME, Settings, WORKERS, target};
use exporting::Exports;
use publishing::Publishing;
use queue_ends::QueueEnds;
use redeeming::Redemptions;
use sending::Outgoing;
use signal_timer::SignalTimer;
use subscribing::Subscribing;

const MOST_HELD: usize = 24;

/// What a worker's threads share.
struct Shared {
    number: u64,
    settings: Settings,
    board: Board,
    held: Mutex<Vec<Item>>,
    /// Accepted connections that have not ended.
    readers: AtomicUsize,
}

impl Shared {
    fn state(&self) -> &WorkerState {
        &self.board.workers[self.settings.rank]
    }

    fn held(&self) -> MutexGuard<'_, Vec<Item>> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs `work`, and says so on the board in case this process dies in it.
    fn during<T>(&self, activity: Activity, work: impl FnOnce() -> T) -> T {
        self.state().activity.set(activity as u64);
        let outcome = work();
        self.state().activity.set(Activity::Other as u64);
        outcome
    }

    fn report(&self, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.board.report(self.number, &error);
        }
    }
}

struct Worker {
    shared: Arc<Shared>,
    rng: Rng,
    timer: Option<SignalTimer>,
    /// This pool lasts as long as the worker, so that a block which never comes back shows in it.
    pool: Pool,
    /// This pool is dropped and replaced now and then, while its blocks are lent.
    short_lived_pool: Pool,
    /// This pool is for large payloads, and for host tensors among a device's.
    host_pool: Pool,
    /// The connections to other workers, by rank.
    outgoing: BTreeMap<usize, Outgoing>,
    queue_ends: Option<QueueEnds>,
    exports: Exports,
    redemptions: Redemptions,
    publishing: Option<Publishing>,
    subscribers: Vec<Subscribing>,
}

pub fn run(settings: &Settings, number: u32, directory: &Path) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let shared = Arc::new(Shared {
        number: number.into(),
        settings: settings.clone(),
        board: Board::open(directory)?,
        held: Mutex::default(),
        readers: AtomicUsize::new(0),
    });
    // The library's threads survive a panic, which must not go unnoticed here.
    let witness = shared.clone();
    panic::set_hook(Box::new(move |panic| witness.report(Err(anyhow!("{panic}")))));
    // An error is reported while the worker still has its connections, so that the cause comes
    // first.
    match Worker::new(shared.clone()) {
        Ok(mut worker) => shared.report(worker.work()),
        Err(error) => shared.report(Err(error)),
    }
    Ok(())
}

fn new_pool(device: Device) -> Result<Pool> {
    Ok(Pool::builder(device)
        .name(POOL_NAME)
        .idle_timeout(Some(Duration::from_millis(50)))
        .build()?)
}

/// Takes over the socket of the rank's last worker. A child that was forked just before that one
/// died has the socket until it first runs.
fn take_over<T>(bind: impl Fn() -> Result<T, Error>) -> Result<T> {
    for _ in 0..30_000 {
        match bind() {
            Err(Error::CannotListen { .. }) => thread::sleep(Duration::from_millis(1)),
            outcome => return Ok(outcome?),
        }
    }
    Ok(bind()?)
}

impl Worker {
    fn new(shared: Arc<Shared>) -> Result<Self> {
        let device = target::device(&shared.settings)?;
        Ok(Self {
            rng: Rng::with_seed(shared.settings.seed.rotate_left(32) ^ shared.number),
            timer: None,
            pool: new_pool(device)?,
            short_lived_pool: new_pool(device)?,
            host_pool: new_pool(Device::CPU)?,
            outgoing: BTreeMap::new(),
            queue_ends: None,
            exports: Exports::new(&shared)?,
            redemptions: Redemptions::new(&shared)?,
            publishing: None,
            subscribers: Vec::new(),
            shared,
        })
    }

    fn work(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let (board, state) = (&shared.board, shared.state());
        let listener = take_over(|| tensorlend::listen(board.rank_path(shared.settings.rank)))?;
        fs::hard_link(listener.path(), board.worker_path(shared.number))?;
        let acceptor = shared.clone();
        thread::spawn(move || acceptor.report(acceptor.accept_all(&listener)));
        let baseline = self.warm_up()?;
        shared.settings.plant.map_or(Ok(()), |fault| fault.plant_in_library())?;
        self.queue_ends = Some(QueueEnds::open(&shared)?);

        let mut stage = board.stage.get();
        state.occupant.set(shared.number);
        loop {
            let may_step = || state.steps.get() < state.allowance.get();
            board.wait_until(|| may_step() || board.stage.get() != stage);
            if may_step() {
                self.step()?;
                continue;
            }
            stage = board.stage.get();
            match Stage::of(stage) {
                Stage::Work => {}
                Stage::Hold => self.hold()?,
                Stage::Release => self.release_everything()?,
                Stage::Close => self.close_everything(&baseline)?,
            }
            state.finished_stage.set(stage);
        }
    }

    fn step(&mut self) -> Result<()> {
        let shared = self.shared.clone();
        let state = shared.state();
        if state.steps.get() + 1 == state.timer_step.get() {
            self.timer = Some(SignalTimer::start(state.timer_signal.get() as i32, &mut self.rng)?);
        }
        match self.rng.u16(..300) {
            0..78 => self.send_some()?,
            78..138 => self.enqueue_some()?,
            138..180 => self.dequeue_some()?,
            180..188 => self.let_go(MOST_HELD / 2)?,
            188..192 => {
                let outgoing = self.outgoing.remove(&self.rng.usize(..WORKERS));
                outgoing.into_iter().for_each(|outgoing| outgoing.close(&shared));
            }
            192..195 => shared.during(Activity::Release, || self.pool.trim()),
            195..198 => {
                let new = new_pool(self.pool.device())?;
                shared.during(Activity::Release, || self.short_lived_pool = new);
            }
            198..218 => self.export()?,
            218..244 => self.redeem_some()?,
            244..247 => self.revoke_one()?,
            247 => self.replace_exporter()?,
            248..268 => self.publish_some()?,
            268 => self.close_publisher(),
            269..279 => self.resubscribe()?,
            279..297 => self.read_topics()?,
            _ => self.fork()?,
        }
        self.let_go(MOST_HELD)?;
        state.steps.add(1);
        Ok(())
    }

    /// Drops held tensors at random down to `keep`, checking each a last time.
    fn let_go(&mut self, keep: usize) -> Result<()> {
        let mut held = self.shared.held();
        let surplus: Vec<_> = (keep..held.len())
            .rev()
            .map(|last| held.swap_remove(self.rng.usize(..=last)))
            .collect();
        drop(held);
        surplus.iter().try_for_each(|item| item.verify(&self.shared.board.totals))?;
        if self.shared.settings.plant == Some(Fault::KeepPages) {
            std::mem::forget(surplus.clone());
        }
        self.shared.during(Activity::Release, || drop(surplus));
        Ok(())
    }
}
