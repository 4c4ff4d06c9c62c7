//! One worker: it acts at random until it is killed, and settles when it is told to.

mod receiving;
mod settling;

use std::collections::BTreeMap;
use std::io::{stdin, stdout};
use std::os::fd::AsFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, ensure};
use fastrand::Rng;
use rustix::process::{Signal, WaitOptions, set_parent_process_death_signal, wait};
use tensorlend::channel::{Error, QueueReceiver, QueueSender};
use tensorlend::storage::process::lock;
use tensorlend::{Connection, Device, Listener, Message, Options, Pool};

use crate::board::{Board, Counter, STREAMS};
use crate::cargo::{Item, Label, pack};
use crate::{Fault, SEATS, Settings};

const MOST_HELD: usize = 48;
const BRIEFLY: Duration = Duration::from_micros(200);

/// What a worker's threads share.
struct Shared {
    number: u64,
    board: Board,
    held: Mutex<Vec<Item>>,
    /// Orders the readers' updates of the board.
    counting: Mutex<()>,
    plant: Option<Fault>,
}

struct Worker {
    shared: Arc<Shared>,
    rng: Rng,
    device: Device,
    pool: Pool,
    listener: Listener,
    /// By seat, with the label of the next message.
    outgoing: BTreeMap<u64, (Connection, Label)>,
    streams: u64,
    readers: Vec<JoinHandle<()>>,
    queue: (QueueSender, QueueReceiver),
    /// By producer.
    last_dequeued: BTreeMap<u64, u64>,
}

pub fn run(settings: &Settings, number: u64, directory: &Path) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let (board, plant) = (Board::open(directory)?, settings.plant);
    let (held, counting) = Default::default();
    let shared = Arc::new(Shared { number, board, held, counting, plant });
    work(settings, shared.clone()).inspect_err(|error| shared.board.report(number, error))
}

fn work(settings: &Settings, shared: Arc<Shared>) -> Result<()> {
    tensorlend::register_backends()?;
    let (device, options) = (settings.device.parse()?, Options::new());
    let mut worker = Worker {
        rng: Rng::with_seed(settings.seed << 32 ^ shared.number),
        device,
        pool: new_pool(device)?,
        listener: listen(&shared.board.socket(settings.seat))?,
        outgoing: BTreeMap::new(),
        streams: 0,
        readers: Vec::new(),
        queue: (
            open_producer()?,
            options.open_queue_receiver(stdin().as_fd().try_clone_to_owned()?)?,
        ),
        last_dequeued: BTreeMap::new(),
        shared,
    };
    let baseline = worker.warm_up()?;
    loop {
        match worker.shared.board.get(0, Counter::Phase)? {
            phase if phase % 2 == 1 => worker.settle(phase, baseline)?,
            _ => worker.step()?,
        }
    }
}

fn open_producer() -> Result<QueueSender> {
    Ok(Options::new().open_queue_sender(stdout().as_fd().try_clone_to_owned()?)?)
}

fn new_pool(device: Device) -> Result<Pool> {
    Ok(Pool::builder(device).idle_timeout(Some(Duration::from_millis(20))).build()?)
}

/// A child that the last worker forked just before it died has the socket until it first runs.
fn listen(path: &Path) -> Result<Listener> {
    for _ in 0..10_000 {
        match tensorlend::listen(path) {
            Err(Error::CannotListen { .. }) => thread::sleep(Duration::from_millis(1)),
            outcome => return Ok(outcome?),
        }
    }
    Ok(tensorlend::listen(path)?)
}

impl Worker {
    fn step(&mut self) -> Result<()> {
        self.accept()?;
        match self.rng.u8(..200) {
            0..110 => self.send()?,
            110..135 => self.enqueue()?,
            135..180 => drop(self.dequeue()?),
            180..190 => self.let_go(MOST_HELD / 2)?,
            190..193 => drop(self.outgoing.remove(&self.rng.u64(..SEATS))),
            193..196 => self.pool.trim(),
            196..198 => self.pool = new_pool(self.device)?,
            _ => self.fork()?,
        }
        self.let_go(MOST_HELD)?;
        self.shared.board.bump(self.shared.number, Counter::Steps)
    }

    /// New tensors, some of which it also keeps, and held ones to forward.
    fn compose(&mut self, label: Label) -> Result<(Message, Vec<Item>)> {
        let new = (0..self.rng.u8(..4)).map(|_| Item::new(&self.pool, &mut self.rng));
        let new: Vec<_> = new.collect::<Result<_>>()?;
        let (mut items, mut held) = (new.clone(), lock(&self.shared.held));
        for _ in 0..self.rng.usize(..3).min(held.len()) {
            let index = self.rng.usize(..held.len());
            items.push(if self.rng.bool() { held.swap_remove(index) } else { held[index].clone() });
        }
        held.extend(new.first().filter(|_| self.rng.bool()).cloned());
        let padding = if self.rng.u8(..50) == 0 { 200_000 } else { self.rng.usize(..100) };
        Ok((pack(label, &items, padding), new))
    }

    fn send(&mut self) -> Result<()> {
        let seat = self.rng.u64(..SEATS);
        let Some((connection, mut label)) = self.connection_to(seat)? else { return Ok(()) };
        let (message, new) = self.compose(label)?;
        match connection.send_timeout(&message, BRIEFLY) {
            Ok(_) => label.position += 1,
            Err(Error::Full(_)) => {}
            Err(Error::Closed) => return Ok(()),
            Err(error) => return Err(error.into()),
        }
        self.shared.board.set(label.worker, Counter::Sent(label.stream), label.position)?;
        self.outgoing.insert(seat, (connection, label));
        if self.shared.plant == Some(Fault::EarlyReuse) {
            // It fails on frozen storage, which leaves enough.
            new.iter().for_each(|item| drop(item.tensor.storage().write(0, &[0; 8])));
        }
        Ok(())
    }

    fn connection_to(&mut self, seat: u64) -> Result<Option<(Connection, Label)>> {
        if let Some(known) = self.outgoing.remove(&seat) {
            return Ok(Some(known));
        }
        ensure!(self.streams < STREAMS, "the board has no room for more connections");
        let options = Options::new().capacity(self.rng.usize(1..32));
        let options = if self.rng.bool() { options.byte_capacity(8 << 20) } else { options };
        let label = Label { worker: self.shared.number, stream: self.streams, position: 0 };
        self.streams += 1;
        match options.connect_timeout(self.shared.board.socket(seat), Duration::ZERO) {
            Err(Error::NoListener { .. } | Error::Timeout) => Ok(None),
            outcome => Ok(Some((outcome?, label))),
        }
    }

    fn enqueue(&mut self) -> Result<()> {
        let worker = self.shared.number;
        let position = self.shared.board.get(worker, Counter::Queued)?;
        let (message, _) = self.compose(Label { worker, stream: 0, position })?;
        match self.queue.0.send_timeout(&message, BRIEFLY) {
            Ok(_) => self.shared.board.bump(worker, Counter::Queued),
            Err(Error::Full(_)) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Drops held tensors at random down to `keep`, checking each a last time.
    fn let_go(&mut self, keep: usize) -> Result<()> {
        let mut held = lock(&self.shared.held);
        let surplus: Vec<_> = (keep..held.len())
            .rev()
            .map(|last| held.swap_remove(self.rng.usize(..=last)))
            .collect();
        drop(held);
        surplus.iter().try_for_each(Item::verify)
    }

    /// The child checks what it has inherited a little later, when its parent has moved on or died.
    #[allow(unsafe_code, reason = "forks")]
    fn fork(&mut self) -> Result<()> {
        while let Ok(Some((_, status))) = wait(WaitOptions::NOHANG) {
            ensure!(status.exit_status() == Some(0), "a forked child ended with {status:?}");
        }
        if !self.device.is_host() {
            return Ok(());
        }
        let (inherited, pause) = (lock(&self.shared.held).clone(), self.rng.u64(..10_000));
        // SAFETY: the child takes no lock of ours, allocates only through glibc, which supports
        // that after a fork, and leaves by `_exit`.
        match unsafe { libc::fork() } {
            -1 => Err(std::io::Error::last_os_error().into()),
            0 => {
                thread::sleep(Duration::from_micros(pause));
                if let Err(error) = inherited.iter().try_for_each(Item::verify) {
                    self.shared.board.report(self.shared.number, &error.context("in a child"));
                }
                drop(inherited);
                // SAFETY: it ends the process at once, and runs none of the parent's clean-up.
                unsafe { libc::_exit(0) }
            }
            _ => self.shared.board.bump(self.shared.number, Counter::Forks),
        }
    }
}
