//! Counters in a plain file, which outlive their writers and owe nothing to the code under test.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

/// The most connections that one worker makes.
pub const STREAMS: u64 = 1 << 20;

/// A worker's counter. Worker 0 is the supervisor.
#[derive(Clone, Copy)]
pub enum Counter {
    /// The supervisor's: odd while the workers are to settle.
    Phase,
    Steps,
    /// How far into a settling phase the worker is.
    Quiet,
    Settled,
    Queued,
    Dequeued,
    /// 1 from before a receive on the queue until its message is counted.
    InQueue,
    Received,
    Forks,
    /// Messages whose `send` on this connection has returned.
    Sent(u64),
}

pub struct Board {
    file: File,
    directory: PathBuf,
}

impl Board {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(directory.join("board"))?;
        Ok(Self { file, directory: directory.to_owned() })
    }

    fn offset(worker: u64, counter: Counter) -> u64 {
        let index = match counter {
            Counter::Phase => 0,
            Counter::Steps => 1,
            Counter::Quiet => 2,
            Counter::Settled => 3,
            Counter::Queued => 4,
            Counter::Dequeued => 5,
            Counter::InQueue => 6,
            Counter::Received => 7,
            Counter::Forks => 8,
            Counter::Sent(stream) => 16 + stream,
        };
        (worker * (STREAMS + 512) + index) * 8
    }

    pub fn get(&self, worker: u64, counter: Counter) -> Result<u64> {
        let mut bytes = [0; 8];
        // Past the end of the file a counter is zero.
        self.file.read_at(&mut bytes, Self::offset(worker, counter))?;
        Ok(u64::from_le_bytes(bytes))
    }

    pub fn set(&self, worker: u64, counter: Counter, value: u64) -> Result<()> {
        Ok(self.file.write_all_at(&value.to_le_bytes(), Self::offset(worker, counter))?)
    }

    /// For a counter with a single writer.
    pub fn bump(&self, worker: u64, counter: Counter) -> Result<()> {
        self.set(worker, counter, self.get(worker, counter)? + 1)
    }

    pub fn socket(&self, seat: u64) -> PathBuf {
        self.directory.join(format!("seat-{seat}"))
    }

    /// Records a failure where the supervisor finds it, even if the process is killed next.
    pub fn report(&self, worker: u64, error: &anyhow::Error) {
        let _ = fs::write(self.directory.join("failure"), format!("worker {worker}: {error:#}"));
    }

    pub fn check(&self) -> Result<()> {
        match fs::read_to_string(self.directory.join("failure")) {
            Ok(failure) => bail!("{failure}"),
            Err(_) => Ok(()),
        }
    }
}
