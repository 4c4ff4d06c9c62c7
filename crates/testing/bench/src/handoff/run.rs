//! One run: a fresh producer and a fresh consumer, which meet in a directory.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

use super::links::{self, Role, Transport};
use super::{GROUP, Work, drive, syscalls};
use crate::suite::Reading;
use crate::worker::{self, Workers};

/// What one process of a run is to do.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub transport: Transport,
    pub role: Role,
    /// The index tells consumers apart.
    pub index: usize,
    pub work: Work,
    pub directory: PathBuf,
}

pub fn measure(transport: Transport, work: Work) -> Result<Reading> {
    let directory = Scratch::new()?;
    let job = |role| Job { transport, role, index: 0, work, directory: directory.path().into() };
    let cores = worker::cores()?;
    let placed =
        [(Role::Producer, cores[0]), (Role::Consumer, cores[usize::from(!work.on_one_core)])];
    let traces = ["producer.trace", "consumer.trace"].map(|name| directory.path().join(name));

    let mut workers = Workers::default();
    for ((role, core), trace) in placed.into_iter().zip(&traces) {
        match work.counts_syscalls {
            true => workers.start_with(syscalls::tracer(trace)?, &GROUP, Some(core), job(role))?,
            false => workers.start(&GROUP, Some(core), job(role))?,
        }
    }
    for index in 1..work.consumers {
        let core = cores[1 + index % (cores.len() - 1)];
        workers.start(&GROUP, Some(core), Job { index, ..job(Role::Consumer) })?;
    }
    for _ in 0..work.idle_peers {
        workers.start(&GROUP, None, job(Role::Idle))?;
    }
    let reading = workers.finish()?;
    if work.counts_syscalls {
        let calls: usize = traces.iter().map(|trace| syscalls::count(trace)).sum::<Result<_>>()?;
        return Ok((calls as f64).into());
    }
    Ok(reading)
}

pub fn work(job: Value) -> Result<Value> {
    let job: Job = serde_json::from_value(job)?;
    let reading = match job.transport {
        Transport::Tensorlend if job.role == Role::Idle => links::idle(&job).map(|()| None),
        Transport::Tensorlend => drive::drive::<links::Tensorlend>(&job),
        Transport::Topic if job.role == Role::Idle => links::to_be_stopped(&job).map(|()| None),
        Transport::Topic => drive::drive::<links::Topic>(&job),
        Transport::C => drive::drive::<links::C>(&job),
        Transport::Iceoryx2 => drive::drive::<links::Iceoryx2>(&job),
        Transport::IpcChannel => drive::drive::<links::IpcChannel>(&job),
        Transport::Socket => drive::drive::<links::Socket>(&job),
        Transport::Bare => drive::drive::<links::Bare>(&job),
    };
    Ok(serde_json::to_value(reading?)?)
}

/// A run's directory. Dropping it also removes the files that iceoryx2 leaves beside it.
struct Scratch(TempDir);

impl Scratch {
    const PARENT: &str = "/dev/shm";

    fn new() -> Result<Self> {
        Ok(Self(TempDir::with_prefix_in("bench", Self::PARENT)?))
    }

    fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        for entry in fs::read_dir(Self::PARENT).into_iter().flatten().flatten() {
            if entry.path().as_os_str().as_bytes().starts_with(self.path().as_os_str().as_bytes()) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}
