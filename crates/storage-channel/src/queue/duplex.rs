//! What Python's classes need of a queue: a duplex pipe, which is two queues that share their
//! descriptors, and a length that outlasts `close`.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use super::end::{End, Role};
use super::file::QueueFile;
use super::layout::{HEADER_LEN, Header};
use super::{Consumer, Producer, bell, open_parts};
use crate::shared_file::Mapped;
use crate::wait::Deadline;
use crate::{Options, Result};

/// One end of a pipe. A one-way pipe's end lacks one half.
#[derive(Debug)]
pub struct DuplexEnd {
    /// The half that sends.
    pub producer: Option<Producer>,
    /// The half that receives.
    pub consumer: Option<Consumer>,
}

impl DuplexEnd {
    /// Side 0 receives from lane 0 and sends on lane 1, and side 1 does the opposite.
    fn new(options: &Options, file: &Arc<QueueFile>, bell: OwnedFd, side: usize) -> Self {
        let bell = Arc::new(bell);
        let end = |lane, role| End::new(file, bell.clone(), lane, role, options);
        Self {
            producer: Some(Producer::new(end(1 - side, Role::Producer))),
            consumer: Some(Consumer::new(end(side, Role::Consumer))),
        }
    }

    /// Like [`Consumer::poll`], and also true if the peer has written to [`DuplexEnd::socket`].
    pub fn poll(&self, timeout: Duration) -> Result<bool> {
        let Some(consumer) = &self.consumer else { return Ok(false) };
        let has_bytes = || {
            self.producer.is_some()
                && bell::has_foreign_byte(consumer.end.bell(), consumer.end.lane())
        };
        consumer.wait(&mut Deadline::new(timeout, consumer.end.options.interruptible), has_bytes)
    }

    /// Wakes the consumers for a producer that was killed before it could, as a send would.
    pub fn ring(&self) {
        if let Some(producer) = &self.producer {
            bell::ring(producer.end.lane(), producer.end.bell());
        }
    }

    /// The descriptor to poll. Its user may also send bytes of its own through it.
    pub fn socket(&self) -> Option<BorrowedFd<'_>> {
        let sending = self.producer.as_ref().map(|producer| {
            // The ring in front of such bytes is dropped, so a later message needs one behind them.
            producer.end.lane().order.arm_at_tail();
            producer.end.bell()
        });
        self.consumer.as_ref().map(Consumer::polled_bell).or(sending)
    }
}

/// A queue's length, for a process that has closed its descriptors.
pub struct Gauge(Mapped<Header>, usize);

impl Gauge {
    /// The gauge of the queue that `consumer` reads.
    pub fn new(consumer: &Consumer) -> Result<Self> {
        let lane = consumer.end.lane();
        Ok(Self(Mapped::new(lane.file.fd.as_fd(), 0, HEADER_LEN, "queue")?, lane.index))
    }

    /// How many messages are unread.
    pub fn unread(&self) -> usize {
        self.0[0].lanes[self.1].order.unread()
    }
}

impl fmt::Debug for Gauge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Gauge").field(&self.unread()).finish()
    }
}

/// Sides 0 and 1 of a new pipe.
pub fn duplex(options: &Options) -> Result<[DuplexEnd; 2]> {
    options.check()?;
    let (file, (first, second)) = (QueueFile::create(u64::MAX)?, bell::pair()?);
    Ok([DuplexEnd::new(options, &file, first, 0), DuplexEnd::new(options, &file, second, 1)])
}

/// Side 1 of a pipe if `is_second`, or else side 0, from the descriptors of either of its halves.
pub fn open_duplex(
    options: &Options,
    descriptors: Vec<OwnedFd>,
    is_second: bool,
) -> Result<DuplexEnd> {
    let (file, bell) = open_parts(options, descriptors)?;
    Ok(DuplexEnd::new(options, &file, bell, is_second.into()))
}
