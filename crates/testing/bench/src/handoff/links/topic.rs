//! tensorlend's topics: one to the consumers, and one from each for its acknowledgements.

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use storage_channel::{Message, Publisher, Subscriber};
use storage_core::{Pool, Tensor};

use super::{Job, Link, Role, Seen, eventually};

pub struct Topic {
    publisher: Publisher,
    /// A producer subscribes to each consumer, and a consumer to the producer.
    subscribers: Vec<Subscriber>,
    pool: Pool,
    ack: Message,
    stopped: Vec<Pid>,
}

impl Link for Topic {
    fn open(job: &Job) -> Result<Self> {
        let options = super::tensorlend::waiting(job.work.wait).strict(true);
        let (data, acks) = (job.directory.join("data"), |n| job.directory.join(format!("acks{n}")));
        let (outward, inward, readers) = match job.role {
            Role::Producer => {
                let readers = job.work.consumers + job.work.idle_peers;
                (data, (0..job.work.consumers).map(acks).collect(), readers)
            }
            _ => (acks(job.index), vec![data], 1),
        };
        let publisher = options.publisher(outward, 1)?;
        let subscribers = inward.iter().map(|path| options.subscriber(path));
        let subscribers = subscribers.collect::<Result<Vec<_>, _>>()?;
        let working: Vec<_> = eventually(|| subscribers.iter().map(|it| it.publisher()).collect())?;
        let all = eventually(|| publisher.subscribers().ok().filter(|all| all.len() == readers))?;
        let mut stopped = Vec::new();
        for peer in all.iter().filter_map(|it| it.peer).filter(|peer| !working.contains(peer)) {
            let pid = peer.pid.and_then(|pid| Pid::from_raw(pid as i32)).context("no pid")?;
            kill_process(pid, Signal::STOP)?;
            stopped.push(pid);
        }
        Ok(Self { publisher, subscribers, pool: Pool::host(), ack: Message::default(), stopped })
    }

    #[inline]
    fn send(&mut self, len: usize, fill: Option<u8>) -> Result<()> {
        let mut storage = self.pool.allocate(len)?;
        if let Some(byte) = fill {
            storage.as_mut_slice()?.fill(byte);
        }
        self.publisher.publish(&Tensor::from(storage.freeze()).into())?;
        Ok(())
    }

    #[inline]
    fn receive(&mut self, mut look: impl FnMut(Seen<'_>)) -> Result<()> {
        for tensor in &self.subscribers[0].recv()?.tensors {
            look(tensor.storage().as_slice()?.into());
        }
        Ok(())
    }

    #[inline]
    fn ack(&mut self) -> Result<()> {
        self.publisher.publish(&self.ack)?;
        Ok(())
    }

    #[inline]
    fn await_ack(&mut self) -> Result<()> {
        for subscriber in &self.subscribers {
            subscriber.recv()?;
        }
        Ok(())
    }
}

impl Drop for Topic {
    fn drop(&mut self) {
        for &pid in &self.stopped {
            let _ = kill_process(pid, Signal::CONT);
        }
    }
}

/// A subscriber that the producer stops. It exits once it has been resumed and has a message.
pub fn to_be_stopped(job: &Job) -> Result<()> {
    Subscriber::new(job.directory.join("data"))?.recv_timeout(crate::worker::TIMEOUT)?;
    Ok(())
}
