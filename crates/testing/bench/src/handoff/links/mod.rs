//! The transports, behind one trait.

mod bare;
mod c;
mod iceoryx;
mod ipc;
mod socket;
mod tensorlend;
mod topic;

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::run::Job;
use crate::worker::TIMEOUT;
pub use bare::Bare;
pub use c::C;
pub use iceoryx::Iceoryx2;
pub use ipc::IpcChannel;
pub use socket::Socket;
pub use tensorlend::{Tensorlend, idle, vulkan_device};
pub use topic::{Topic, to_be_stopped};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Transport {
    Tensorlend,
    Topic,
    C,
    Iceoryx2,
    IpcChannel,
    Socket,
    Bare,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Role {
    Producer,
    Consumer,
    Idle,
}

/// A tensor as the consumer sees it. A floor or a device has the length and no bytes.
pub struct Seen<'a> {
    pub len: usize,
    pub bytes: &'a [u8],
}

impl<'a> From<&'a [u8]> for Seen<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self { len: bytes.len(), bytes }
    }
}

/// One end of a transport.
pub trait Link: Sized {
    /// Connects to the other end.
    fn open(job: &Job) -> Result<Self>;
    /// Allocates a message's tensors of `len` bytes, fills them if asked, and sends them.
    fn send(&mut self, len: usize, fill: Option<u8>) -> Result<()>;
    /// Waits for a message, shows `look` each tensor, and drops them.
    fn receive(&mut self, look: impl FnMut(Seen<'_>)) -> Result<()>;
    fn ack(&mut self) -> Result<()>;
    /// Waits for an acknowledgement from each consumer.
    fn await_ack(&mut self) -> Result<()>;
}

/// Tries until the other end has done its part of the set-up.
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return Ok(value);
        }
        ensure!(started.elapsed() < TIMEOUT, "the other end did not appear");
        sleep(Duration::from_millis(1));
    }
}
