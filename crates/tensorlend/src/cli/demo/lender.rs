//! The process that loads the model.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use storage_channel::{Connection, Message, Options};
use storage_checkpoint::Loader;
use storage_core::{Device, Pool, Storage};

/// The number of buffers that each consumer gets for itself. They show what a consumer's death
/// frees, which the weights cannot, since every consumer holds those.
pub(super) const INPUTS: usize = 8;
const INPUT_BYTES: usize = 4096;
const RETURN_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Lender {
    pub load_time: Duration,
    pool: Pool,
    /// The weights, with a payload that lists their names.
    model: Message,
    /// Each consumer's connection and inputs.
    borrowers: Vec<(Connection, Vec<Storage>)>,
}

/// How the model reached one consumer.
#[derive(Serialize, Deserialize)]
pub(crate) struct HandOff {
    /// The time from `send` until the consumer said that it had the tensors.
    pub took: Duration,
    pub route: Option<String>,
    pub caveat: Option<String>,
    pub passed_over: Vec<(String, String)>,
    pub copies: usize,
    pub copy_reason: Option<String>,
}

impl Lender {
    pub fn load(file: &Path, device: Device) -> Result<Self> {
        let pool = Pool::builder(device).build()?;
        let start = Instant::now();
        let checkpoint = Loader::new().pool(pool.clone()).load(file)?;
        let load_time = start.elapsed();
        let (names, tensors): (Vec<_>, Vec<_>) = checkpoint.tensors.into_iter().unzip();
        let model = Message::new(serde_json::to_vec(&names)?, tensors);
        Ok(Self { load_time, pool, model, borrowers: Vec::new() })
    }

    pub fn lend(&mut self, end: OwnedFd, is_strict: bool) -> Result<HandOff> {
        let device = self.pool.device();
        let connection =
            Options::new().strict(is_strict || device.is_host()).open_connection(end)?;
        connection.wait_for_peer(Duration::MAX)?;
        let start = Instant::now();
        let copies = connection.send(&self.model)?.copies;
        let acknowledgement = connection.recv()?;
        let took = start.elapsed();

        // The consumer names the route, because it need not be the best one that was negotiated.
        let route: Option<String> = serde_json::from_slice(&acknowledgement.payload)?;
        let taken = device.routes()?.into_iter().find(|r| Some(r.name()) == route.as_deref());
        let report = connection.routes()?.into_iter().find(|report| report.device == device);

        // A copied input would never count as lent, so such a device's inputs come from the host.
        let pool = if copies.is_empty() { self.pool.clone() } else { Pool::host() };
        let inputs = pool.allocate_many(&[INPUT_BYTES; INPUTS])?;
        let inputs: Vec<_> = inputs.into_iter().map(|input| input.freeze()).collect();
        let tensors: Vec<_> = inputs.iter().cloned().map(Into::into).collect();
        connection.send(&Message::new([], tensors))?;
        self.borrowers.push((connection, inputs));
        Ok(HandOff {
            took,
            route,
            caveat: taken.and_then(|route| route.caveat().map(Into::into)),
            passed_over: report.map(|report| report.passed_over).unwrap_or_default(),
            copies: copies.len(),
            copy_reason: copies.into_iter().next().map(|copy| copy.reason),
        })
    }

    /// Times the model's first `bytes` through a plain socket.
    pub fn send_copy(&self, mut socket: UnixStream, mut bytes: usize) -> Result<Duration> {
        const STAGING: usize = 4 << 20;
        let mut staging = vec![0; STAGING];
        socket.read_exact(&mut [0])?;
        let start = Instant::now();
        for storage in self.model.tensors.iter().map(|tensor| tensor.storage()) {
            let len = storage.len().min(bytes);
            bytes -= len;
            if storage.device().is_host() {
                socket.write_all(&storage.as_slice()?[..len])?;
                continue;
            }
            for at in (0..len).step_by(STAGING) {
                let part = &mut staging[..STAGING.min(len - at)];
                storage.read(at, part)?;
                socket.write_all(part)?;
            }
        }
        socket.read_exact(&mut [0])?;
        Ok(start.elapsed())
    }

    /// Waits until a dead consumer's inputs are released, and checks that no others are. It then
    /// drops the model and trims the pool, which must spare the weights that consumers hold.
    pub fn reclaim(&mut self, consumer: usize) -> Result<()> {
        let (_, inputs) = self.borrowers.get(consumer).context("there is no such consumer")?;
        for input in inputs {
            ensure!(input.wait_until_released(RETURN_TIMEOUT)?, "an input was not released");
        }
        let living = self.borrowers.iter().enumerate().filter(|&(index, _)| index != consumer);
        for input in living.flat_map(|(_, (_, inputs))| inputs) {
            let is_back = input.wait_until_released(Duration::ZERO)?;
            ensure!(!is_back, "the input of a consumer that was not killed was released");
        }
        self.borrowers.clear();
        self.model = Message::default();
        self.pool.trim();
        Ok(())
    }
}
