//! The child processes of `demo`, `doctor` and `conformance`. A worker takes JSON requests from a
//! queue on its standard input. The first message brings a second queue, for the replies.

use std::any::Any;
use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use storage_channel::{Error, Message, Options, QueueReceiver, QueueSender};
use storage_os::Backoff;

use super::conformance::plan::Plan;
use super::demo;
use super::demo::consumer::Consumer;
use super::demo::lender::Lender;
use super::demo::memory::Measurement;
use super::doctor::backends::Backend;
use super::doctor::trials::Trial;
use super::doctor::{engines, probe};

/// The hidden subcommand that makes a process a worker.
pub(super) const SUBCOMMAND: &str = "worker";

/// How long a dropped worker gets to die. One that is stuck inside a driver may never.
const REAPING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    Ping,
    Load { file: OsString, device: String },
    Lend { is_strict: bool },
    SendCopy { bytes: usize },
    Reclaim { consumer: usize },
    Borrow,
    ReceiveCopy { bytes: usize },
    Verify { file: OsString },
    Measure,
    SendProbe { device: String, route: String },
    ReceiveProbe,
    ListDevices { backend: String },
    TryEngine { name: String, devices: Vec<String> },
    Offer(Trial),
    Take(Trial),
    Demo { relaunch: Vec<OsString> },
    Plan { device: String, route: Option<String> },
}

/// The parent's handle on a worker. Dropping it kills and reaps the process.
pub(super) struct Worker {
    pub name: String,
    pub child: Child,
    pub replies: QueueReceiver,
    requests: QueueSender,
}

impl Worker {
    pub fn start(name: &str, relaunch: &[OsString], stderr: Stdio) -> Result<Self> {
        let (program, leading) = relaunch.split_first().context("no command to relaunch with")?;
        let (requests, their_requests) = storage_channel::queue()?;
        let (their_replies, replies) = storage_channel::queue()?;
        send(&requests, &(), Some(their_replies.as_fd().try_clone_to_owned()?))?;
        let mut command = Command::new(program);
        command.args(leading).arg(SUBCOMMAND).stdout(Stdio::null()).stderr(stderr);
        let child = command.stdin(their_requests.as_fd().try_clone_to_owned()?).spawn();
        let child = child.with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self { name: name.into(), child, replies, requests })
    }

    pub fn request(&self, request: &Request, socket: Option<OwnedFd>) -> Result<()> {
        send(&self.requests, request, socket)
    }

    /// Waits for the outcome of the last request.
    pub fn reply<T: DeserializeOwned>(&mut self) -> Result<T> {
        let Some((outcome, _)) = receive::<Result<T, String>>(&self.replies)? else {
            let status = self.kill()?;
            bail!("{} ended early ({status})", self.name)
        };
        outcome.map_err(|cause| anyhow!("{}: {cause}", self.name))
    }

    pub fn call<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.request(request, None)?;
        self.reply()
    }

    pub fn kill(&mut self) -> Result<ExitStatus> {
        self.child.kill()?;
        Ok(self.child.wait()?)
    }

    pub fn exit(mut self) -> Result<()> {
        send(&self.requests, &None::<Request>, None)?;
        let status = self.child.wait()?;
        ensure!(status.success(), "{} did not exit cleanly ({status})", self.name);
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let (deadline, mut pauses) = (Instant::now() + REAPING_TIMEOUT, Backoff::default());
        while matches!(self.child.try_wait(), Ok(None)) && pauses.sleep(Some(deadline)) {}
    }
}

/// Returns the ends of a new connection, for two workers. This process must keep no copy of them,
/// which would hide one worker's death from the other.
pub(super) fn connection_ends() -> Result<(OwnedFd, OwnedFd)> {
    let (one, other) = storage_channel::pair()?;
    Ok((one.unused_fd()?, other.unused_fd()?))
}

/// Sending to a dead process succeeds: the next `receive` reports the death.
fn send(queue: &QueueSender, value: &impl Serialize, socket: Option<OwnedFd>) -> Result<()> {
    let mut message = Message::new(serde_json::to_vec(value)?, []);
    message.descriptors.extend(socket.map(Arc::new));
    match queue.send(&message) {
        Ok(_) | Err(Error::Closed) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Returns `None` once the other process is gone.
fn receive<T: DeserializeOwned>(queue: &QueueReceiver) -> Result<Option<(T, Option<OwnedFd>)>> {
    let mut message = match queue.recv() {
        Err(Error::Closed) => return Ok(None),
        outcome => outcome?,
    };
    let socket = message.descriptors.pop().and_then(Arc::into_inner);
    Ok(Some((serde_json::from_slice(&message.payload)?, socket)))
}

/// The main loop of a worker.
pub(super) fn run() -> Result<()> {
    // A worker that hangs in a driver would not notice that its queue has closed.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let requests = Options::new().open_queue_receiver(io::stdin().as_fd().try_clone_to_owned()?)?;
    let Some(((), Some(replies))) = receive(&requests)? else { return Ok(()) };
    let (replies, mut state) = (Options::new().open_queue_sender(replies)?, State::default());
    // A request of `None` asks the worker to exit.
    while let Some((Some(request), socket)) = receive(&requests)? {
        let outcome = state.handle(request, socket);
        if outcome.is_err() {
            // Closing our connections wakes a worker that is waiting on one.
            state = State::default();
        }
        send(&replies, &outcome.map_err(|error| format!("{error:#}")), None)?;
    }
    Ok(())
}

#[derive(Default)]
struct State {
    lender: Option<Lender>,
    consumer: Option<Consumer>,
    /// What a trial's lender keeps for its borrower.
    offered: Vec<Box<dyn Any>>,
}

impl State {
    fn handle(&mut self, request: Request, socket: Option<OwnedFd>) -> Result<Value> {
        let end = socket.context("the request came without its socket");
        let lender = self.lender.as_mut().context("nothing is loaded");
        let consumer = self.consumer.as_ref().context("nothing is borrowed");
        Ok(match request {
            Request::Ping => Value::Null,
            Request::Load { file, device } => {
                json!(self.lender.insert(Lender::load(file.as_ref(), device.parse()?)?).load_time)
            }
            Request::Lend { is_strict } => json!(lender?.lend(end?, is_strict)?),
            Request::SendCopy { bytes } => json!(lender?.send_copy(end?.into(), bytes)?),
            Request::Reclaim { consumer } => json!(lender?.reclaim(consumer)?),
            Request::Borrow => {
                self.consumer = Some(Consumer::borrow(end?)?);
                Value::Null
            }
            Request::ReceiveCopy { bytes } => json!(Consumer::receive_copy(end?.into(), bytes)?),
            Request::Verify { file } => json!(consumer?.verify(file.as_ref())?),
            Request::Measure => json!(Measurement::take()?),
            Request::SendProbe { device, route } => json!(probe::send(&device, &route, end?)?),
            Request::ReceiveProbe => json!(probe::receive(end?)?),
            Request::ListDevices { backend } => json!(Backend::list(&backend)),
            Request::TryEngine { name, devices } => json!(engines::try_engine(&name, &devices)?),
            Request::Offer(trial) => json!(self.offered.push(trial.offer(end?)?)),
            Request::Take(trial) => json!(trial.take(end?)?),
            Request::Demo { relaunch } => json!(demo::rehearse(&relaunch)?),
            Request::Plan { device, route } => json!(Plan::make(device.parse()?, route)?),
        })
    }
}
