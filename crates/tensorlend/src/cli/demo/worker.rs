//! A child process that obeys orders until the director hangs up or dies.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, to_value};

use super::consumer::Consumer;
use super::control::Control;
use super::lender::Lender;
use super::memory::Memory;

/// The hidden subcommand that makes a process a worker.
pub(in crate::cli) const WORKER_COMMAND: &str = "demo-worker";

/// Each calls the method of that name in [`Lender`], [`Consumer`] or [`Memory`].
#[derive(Serialize, Deserialize)]
pub(super) enum Order {
    Load { file: OsString, device: String },
    Lend,
    SendCopy { bytes: usize },
    Reclaim { consumer: usize },
    Borrow,
    ReceiveCopy { bytes: usize },
    Verify { file: OsString },
    Measure,
}

/// The director's side. Dropping it kills and reaps the process.
pub(super) struct Worker {
    pub name: String,
    child: Child,
    control: Control,
}

impl Worker {
    pub fn start(name: String, relaunch: &[OsString]) -> Result<Self> {
        let (program, leading) = relaunch.split_first().context("no command to relaunch with")?;
        let (control, theirs) = Control::pair()?;
        let mut command = Command::new(program);
        command.args(leading).arg(WORKER_COMMAND).stdin(theirs.0).stdout(Stdio::null());
        let child =
            command.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self { name, child, control })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn tell(&self, order: &Order, descriptor: Option<OwnedFd>) -> Result<()> {
        self.control.send(order, descriptor)
    }

    /// Waits for the outcome of the last order.
    pub fn hear<T: DeserializeOwned>(&mut self) -> Result<T> {
        match self.control.receive::<Result<T, String>>()? {
            Some((outcome, _)) => outcome.map_err(|cause| anyhow!("{}: {cause}", self.name)),
            None => {
                let status = self.kill()?;
                bail!("{} ended early ({status})", self.name)
            }
        }
    }

    pub fn ask<T: DeserializeOwned>(&mut self, order: &Order) -> Result<T> {
        self.tell(order, None)?;
        self.hear()
    }

    /// Sends SIGKILL, and waits.
    pub fn kill(&mut self) -> Result<ExitStatus> {
        self.child.kill()?;
        Ok(self.child.wait()?)
    }

    /// Hangs up, and waits for a clean exit.
    pub fn dismiss(mut self) -> Result<()> {
        rustix::net::shutdown(&self.control.0, rustix::net::Shutdown::Write)?;
        match self.child.wait()? {
            status if status.success() => Ok(()),
            status => bail!("{} did not exit cleanly ({status})", self.name),
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.kill();
    }
}

/// The worker's side.
pub(in crate::cli) fn work() -> Result<()> {
    let control = Control(io::stdin().as_fd().try_clone_to_owned()?);
    let mut role = Role::default();
    while let Some((order, descriptor)) = control.receive()? {
        let outcome = role.obey(order, descriptor).map_err(|error| format!("{error:#}"));
        if outcome.is_err() {
            // Closing our connections wakes a partner that is waiting on one.
            role = Role::default();
        }
        control.send(&outcome, None)?;
    }
    Ok(())
}

#[derive(Default)]
struct Role {
    lender: Option<Lender>,
    consumer: Option<Consumer>,
}

impl Role {
    fn obey(&mut self, order: Order, descriptor: Option<OwnedFd>) -> Result<Value> {
        let socket = || descriptor.context("the order came without its socket");
        let lender = self.lender.as_mut().context("nothing is loaded");
        let consumer = self.consumer.as_ref().context("nothing is borrowed");
        Ok(match order {
            Order::Load { file, device } => {
                let (lender, took) = Lender::load(file.as_ref(), device.parse()?)?;
                self.lender = Some(lender);
                to_value(took)?
            }
            Order::Lend => to_value(lender?.lend(socket()?)?)?,
            Order::SendCopy { bytes } => to_value(lender?.send_copy(socket()?.into(), bytes)?)?,
            Order::Reclaim { consumer } => to_value(lender?.reclaim(consumer)?)?,
            Order::Borrow => {
                self.consumer = Some(Consumer::borrow(socket()?)?);
                Value::Null
            }
            Order::ReceiveCopy { bytes } => {
                to_value(Consumer::receive_copy(socket()?.into(), bytes)?)?
            }
            Order::Verify { file } => to_value(consumer?.verify(file.as_ref())?)?,
            Order::Measure => to_value(Memory::measure()?)?,
        })
    }
}
