//! The demo's steps. A step prints its line only once its checks have held.

use std::ffi::OsString;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::process::Signal;
use serde::de::DeserializeOwned;
use storage_core::Device;

use super::lender::{HandOff, INPUTS};
use super::memory::Memory;
use crate::cli::units::{count, size, time};
use crate::cli::worker::{Request, Worker, connection_ends};

/// The copy is only for comparison, and must not double a large model's memory.
const LARGEST_COPY: usize = 1 << 30;

pub(super) struct Script<'a> {
    pub file: &'a Path,
    pub title: String,
    pub tensors: usize,
    pub bytes: usize,
    pub device: Device,
    pub consumers: usize,
    pub is_strict: bool,
    pub relaunch: &'a [OsString],
    pub out: &'a mut dyn Write,
}

struct Workers {
    lender: Worker,
    consumers: Vec<Worker>,
}

impl Script<'_> {
    pub fn run(mut self) -> Result<()> {
        let mut workers = Workers { lender: self.load()?, consumers: Vec::new() };
        let alone = workers.memory()?;
        for number in 1..=self.consumers {
            workers.consumers.push(self.start(&format!("consumer {number}"))?);
        }
        let idle = workers.memory()?;
        let hand_off = self.lend(&mut workers)?;
        self.verify(&mut workers.consumers)?;
        let text = format!("{} consumers each match the file, byte for byte", self.consumers);
        self.say("verify", text)?;
        self.compare_memory(alone, idle, workers.memory()?)?;
        self.compare_time(&mut workers, hand_off.took)?;
        self.kill(&mut workers)?;
        self.outlive(workers, hand_off.caveat)?;
        Ok(writeln!(self.out, "\nEvery check held.")?)
    }

    fn start(&self, name: &str) -> Result<Worker> {
        Worker::start(name, self.relaunch, Stdio::inherit())
    }

    fn say(&mut self, step: &str, text: String) -> Result<()> {
        Ok(writeln!(self.out, "{step:<9} {text}")?)
    }

    fn load(&mut self) -> Result<Worker> {
        let mut lender = self.start("the lender")?;
        let request = Request::Load { file: self.file.into(), device: self.device.to_string() };
        let took: Duration = lender.call(&request)?;
        let (tensors, bytes) = (count(self.tensors, "tensor"), size(self.bytes));
        self.say("model", format!("{}: {tensors}, {bytes}", self.title))?;
        let (device, pid) = (self.device, lender.child.id());
        self.say("load", format!("{} onto {device}, by the lender (pid {pid})", time(took)))?;
        Ok(lender)
    }

    /// Returns the hand-off that took the median time.
    fn lend(&mut self, workers: &mut Workers) -> Result<HandOff> {
        let mut hand_offs = Vec::<HandOff>::new();
        for consumer in 0..self.consumers {
            let (one, other) = connection_ends()?;
            let (lend, borrow) =
                ((Request::Lend { is_strict: self.is_strict }, one), (Request::Borrow, other));
            hand_offs.push(workers.together(lend, consumer, borrow)?);
        }
        let copies: usize = hand_offs.iter().map(|hand_off| hand_off.copies).sum();
        ensure!(copies == 0 || !self.device.is_host(), "{copies} host tensors were copied");
        let reason = hand_offs.iter().find_map(|hand_off| hand_off.copy_reason.clone());
        hand_offs.sort_by_key(|hand_off| hand_off.took);
        let median = hand_offs.swap_remove(hand_offs.len() / 2);
        let how = match (reason, &median.route) {
            (Some(reason), _) => format!("as {copies} staged copies, because {reason}"),
            (None, Some(route)) => format!("by route {route}, with no copy"),
            (None, None) => "with nothing to map".into(),
        };
        let pids: Vec<_> =
            workers.consumers.iter().map(|worker| worker.child.id().to_string()).collect();
        self.say("lend", format!("to {} consumers (pids {}) {how}", pids.len(), pids.join(" ")))?;
        for (route, reason) in &median.passed_over {
            self.say("", format!("passed over {route}: {reason}"))?;
        }
        Ok(median)
    }

    fn verify(&self, consumers: &mut [Worker]) -> Result<()> {
        let request = Request::Verify { file: self.file.into() };
        consumers.iter().try_for_each(|consumer| consumer.request(&request, None))?;
        consumers.iter_mut().try_for_each(Worker::reply)
    }

    /// `alone` is the lender by itself, `idle` adds empty consumers, and `shared` is after lending.
    fn compare_memory(&mut self, alone: Memory, idle: Memory, shared: Memory) -> Result<()> {
        let (consumers, total) = (self.consumers, size(shared.total));
        let processes = consumers + 1;
        if !self.device.is_host() {
            let text = format!("{total} of host memory (PSS) in {processes} processes");
            return self.say("memory", format!("{text}; the device's is not measured"));
        }
        let growth = shared.data.saturating_sub(idle.data);
        // Rings, buffers and a record per tensor do not shrink with the model.
        let fixed = if shared.is_coarse { 20 << 20 } else { 4 << 20 };
        let allowed = self.bytes / 20 + processes * (fixed + 1024 * self.tensors);
        ensure!(growth <= allowed, "lending took {} of memory, as if it copied", size(growth));
        let added = shared.total.saturating_sub(alone.total);
        let copy_each = size(idle.total + consumers * self.bytes);
        let text = format!("{total} (PSS) in {processes} processes; {copy_each} with a copy each");
        self.say("memory", text)?;
        let percent = 100.0 * added as f64 / alone.total.max(1) as f64;
        self.say("", format!("the consumers add {}, or {percent:.1}%, to one copy", size(added)))
    }

    fn compare_time(&mut self, workers: &mut Workers, lent: Duration) -> Result<()> {
        let (bytes, (one, other)) = (self.bytes.min(LARGEST_COPY), UnixStream::pair()?);
        let send = (Request::SendCopy { bytes }, one.into());
        let copied: Duration =
            workers.together(send, 0, (Request::ReceiveCopy { bytes }, other.into()))?;
        let what = match bytes == self.bytes {
            true => "a copy".to_owned(),
            false => format!("a copy of the first {}", size(bytes)),
        };
        let text = format!("{}; {what} through a socket takes {}", time(lent), time(copied));
        self.say("hand-off", text)
    }

    fn kill(&mut self, workers: &mut Workers) -> Result<()> {
        let (mut victim, start) = (workers.consumers.remove(0), Instant::now());
        let (status, name) = (victim.kill()?, &victim.name);
        ensure!(status.signal() == Some(Signal::KILL.as_raw()), "{name} ended early ({status})");
        workers.lender.call::<()>(&Request::Reclaim { consumer: 0 })?;
        let back = format!("its {INPUTS} private buffers were back in {}", time(start.elapsed()));
        self.say("kill", format!("SIGKILL to {name}: {back}, and no others"))
    }

    fn outlive(&mut self, workers: Workers, caveat: Option<String>) -> Result<()> {
        let Workers { lender, mut consumers } = workers;
        let (fate, lender) = match caveat {
            None => ("the lender has exited".to_owned(), lender.exit().map(|()| None)?),
            Some(why) => (format!("not tried, given the route's caveat ({why})"), Some(lender)),
        };
        self.verify(&mut consumers)?;
        let survivors = count(consumers.len(), "survivor");
        consumers.into_iter().chain(lender).try_for_each(Worker::exit)?;
        self.say("exit", format!("{fate}; the data of {survivors} still matches the file"))
    }
}

impl Workers {
    fn memory(&mut self) -> Result<Memory> {
        let workers = self.consumers.iter_mut().chain([&mut self.lender]);
        Ok(Memory::of(workers.map(|it| it.call(&Request::Measure)).collect::<Result<_>>()?))
    }

    /// Has the lender and a consumer each handle a request, with the two ends of a socket.
    fn together<T: DeserializeOwned>(
        &mut self,
        (lenders_request, lenders_end): (Request, OwnedFd),
        consumer: usize,
        (consumers_request, consumers_end): (Request, OwnedFd),
    ) -> Result<T> {
        let consumer = &mut self.consumers[consumer];
        consumer.request(&consumers_request, Some(consumers_end))?;
        self.lender.request(&lenders_request, Some(lenders_end))?;
        match (self.lender.reply(), consumer.reply::<()>()) {
            // One worker's failure makes the other fail too, and either may be the cause.
            (Err(one), Err(other)) => bail!("{one:#}; {other:#}"),
            (outcome, partners) => partners.and(outcome),
        }
    }
}
