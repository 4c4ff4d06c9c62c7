//! Asks a worker, and gives up on one that hangs. `doctor` itself calls no driver.

use std::ffi::OsString;
use std::os::fd::OwnedFd;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde::de::DeserializeOwned;

use crate::cli::worker::{Request, Worker};

/// The limit on each wait for a worker. It leaves time for a driver to start.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The demo starts five processes, and compares its model with the file seven times.
const DEMO_TIMEOUT: Duration = Duration::from_secs(120);

/// Starts a worker and waits for its first answer. After that it will die with `doctor`, so it is
/// safe to let it hang.
pub(super) fn start(name: &str, relaunch: &[OsString]) -> Result<Worker> {
    // Drivers print warnings as they start, which would bury the report.
    let mut worker = Worker::start(name, relaunch, Stdio::null())?;
    ask::<()>(&mut worker, &Request::Ping, None)?;
    Ok(worker)
}

pub(super) fn ask<T: DeserializeOwned>(
    worker: &mut Worker,
    request: &Request,
    socket: Option<OwnedFd>,
) -> Result<T> {
    worker.request(request, socket)?;
    reply_within(
        worker,
        if matches!(request, Request::Demo { .. }) { DEMO_TIMEOUT } else { TIMEOUT },
    )
}

pub(super) fn reply<T: DeserializeOwned>(worker: &mut Worker) -> Result<T> {
    reply_within(worker, TIMEOUT)
}

fn reply_within<T: DeserializeOwned>(worker: &mut Worker, timeout: Duration) -> Result<T> {
    ensure!(worker.replies.poll(timeout)?, "{} hung for {timeout:?}", worker.name);
    worker.reply()
}

/// Has a new worker handle one request.
pub(in crate::cli) fn delegate<T: DeserializeOwned>(
    name: &str,
    request: &Request,
    relaunch: &[OsString],
) -> Result<T> {
    ask(&mut start(name, relaunch)?, request, None)
}
