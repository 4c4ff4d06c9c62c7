//! tensorlend, through the public API as a user would write it.

use std::time::Duration;

use anyhow::{Result, ensure};
use storage_channel::{Connection, Error, Message, Options, STAGED_ROUTE};
use storage_core::{Device, Pool, Tensor};

use super::{Job, Link, Role, Seen};
use crate::handoff::{Memory, Wait};
use crate::worker::TIMEOUT;

pub struct Tensorlend {
    /// A producer has a connection to each consumer, and a consumer has one.
    connections: Vec<Connection>,
    pool: Pool,
    tensors: usize,
    resends: bool,
    /// The message that is sent again each time, with the length of its tensors.
    kept: Option<(usize, Message)>,
    ack: Message,
    _idle_peers: Vec<Connection>,
}

impl Link for Tensorlend {
    fn open(job: &Job) -> Result<Self> {
        let options = waiting(job.work.wait);
        let device = if job.work.memory == Memory::Host { Device::CPU } else { vulkan_device()? };
        let options = match job.work.memory {
            Memory::VulkanStaged => options.route(STAGED_ROUTE),
            _ => options.strict(true),
        };
        let (pool, path) = (Pool::builder(device).build()?, job.directory.join("socket"));
        let (_idle_peers, connections) = match job.role {
            Role::Producer => {
                let (idle_peers, listener) =
                    (lend_to_idle_peers(job, &pool)?, options.listen(path)?);
                let consumers = (0..job.work.consumers).map(|_| listener.accept());
                (idle_peers, consumers.collect::<Result<_, _>>()?)
            }
            _ => (Vec::new(), vec![options.connect_timeout(path, TIMEOUT)?]),
        };
        let (tensors, ack) = (job.work.tensors, Message::default());
        Ok(Self {
            connections,
            pool,
            tensors,
            resends: job.work.resends,
            kept: None,
            ack,
            _idle_peers,
        })
    }

    #[inline]
    fn send(&mut self, len: usize, fill: Option<u8>) -> Result<()> {
        if let Some((_, message)) = self.kept.as_ref().filter(|(kept, _)| *kept == len) {
            return self.send_to_all(message);
        }
        let mut tensors = Vec::with_capacity(self.tensors);
        for _ in 0..self.tensors {
            let mut storage = self.pool.allocate(len)?;
            if let Some(byte) = fill {
                storage.as_mut_slice()?.fill(byte);
            }
            tensors.push(Tensor::from(storage.freeze()));
        }
        let message = Message::new(Vec::new(), tensors);
        self.send_to_all(&message)?;
        if self.resends {
            self.kept = Some((len, message));
        }
        Ok(())
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        for tensor in &self.connections[0].recv()?.tensors {
            let storage = tensor.storage();
            match storage.device().is_host() {
                true => look(storage.as_slice()?.into()),
                false => look(Seen { len: storage.len(), bytes: &[] }),
            }
        }
        Ok(())
    }

    #[inline]
    fn ack(&mut self) -> Result<()> {
        self.send_to_all(&self.ack)
    }

    #[inline]
    fn await_ack(&mut self) -> Result<()> {
        for connection in &self.connections {
            connection.recv()?;
        }
        Ok(())
    }
}

impl Tensorlend {
    #[inline]
    fn send_to_all(&self, message: &Message) -> Result<()> {
        for connection in &self.connections {
            connection.send(message)?;
        }
        Ok(())
    }
}

pub fn waiting(wait: Wait) -> Options {
    match wait {
        Wait::Spin => Options::new().spin(TIMEOUT),
        Wait::Park => Options::new().spin(Duration::ZERO),
        Wait::Default => Options::new(),
    }
}

pub fn vulkan_device() -> Result<Device> {
    storage_vulkan::register()?;
    let device: Device = "vulkan:0".parse()?;
    Ok(device.info().map(|_| device)?)
}

/// Lends each idle peer a tensor from the pool that is measured, and waits until it has it.
fn lend_to_idle_peers(job: &Job, pool: &Pool) -> Result<Vec<Connection>> {
    let listener = storage_channel::listen(job.directory.join("idle"))?;
    let lend = |_| {
        let peer = listener.accept()?;
        peer.send(&pool.allocate(job.work.bytes)?.freeze().into())?;
        peer.recv()?;
        Ok(peer)
    };
    (0..job.work.idle_peers).map(lend).collect()
}

/// An idle peer: takes one tensor, then sleeps in `recv` until the producer exits.
pub fn idle(job: &Job) -> Result<()> {
    let connection = Options::new().connect_timeout(job.directory.join("idle"), TIMEOUT)?;
    let _held = job.work.idle_peers_hold.then_some(connection.recv()?);
    connection.send(&Message::default())?;
    ensure!(matches!(connection.recv(), Err(Error::Closed)), "expected the end of the stream");
    Ok(())
}
