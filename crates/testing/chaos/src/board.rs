//! The board: records in a mapped file, which outlive their writers and use none of the code under
//! test.
#![allow(unsafe_code, reason = "views a shared mapping as atomics")]

use std::fs::{self, File};
use std::io::Write;
use std::ops::Deref;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use memmap2::MmapRaw;
use rustix::thread::futex;
use tensorlend::Token;

use crate::WORKERS;
use crate::queues::QUEUES;

#[repr(transparent)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, SeqCst);
    }

    /// Returns the count before.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, SeqCst)
    }

    pub fn subtract(&self, amount: u64) {
        self.0.fetch_sub(amount, SeqCst);
    }

    pub fn take(&self) -> u64 {
        self.0.swap(0, SeqCst)
    }
}

#[repr(transparent)]
pub struct Flag(Count);

impl Flag {
    pub fn get(&self) -> bool {
        self.0.get() != 0
    }

    /// Returns the value before.
    pub fn set(&self, value: bool) -> bool {
        self.0.0.swap(value.into(), SeqCst) != 0
    }
}

/// What a worker's main thread is in the middle of.
#[derive(Clone, Copy)]
pub enum Activity {
    Other,
    Allocate,
    Connect,
    Send,
    Enqueue,
    Dequeue,
    Join,
    Export,
    Redeem,
    Revoke,
    Publish,
    Subscribe,
    Release,
    Fork,
}

impl Activity {
    pub const NAMES: [&str; 14] = [
        "other",
        "allocate",
        "connect",
        "send",
        "enqueue",
        "dequeue",
        "join",
        "export",
        "redeem",
        "revoke",
        "publish",
        "subscribe",
        "release",
        "fork",
    ];
}

/// A round has four stages, which the board numbers from the start of the run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Work,
    /// The workers empty the queues and topics, end their tokens, and keep the tensors that they have.
    Hold,
    /// Every worker drops every tensor, and the connections stay open.
    Release,
    Close,
}

impl Stage {
    pub fn of(number: u64) -> Self {
        [Self::Work, Self::Hold, Self::Release, Self::Close][(number % 4) as usize]
    }
}

#[repr(C)]
pub struct WorkerState {
    /// The number of the worker that listens here, or 0.
    pub occupant: Count,
    pub steps: Count,
    /// The worker sleeps when it has taken this many steps.
    pub allowance: Count,
    /// Before this step, counted from 1, the worker sets a timer that sends it `timer_signal`.
    pub timer_step: Count,
    pub timer_signal: Count,
    /// The worker may stay stopped for the whole tick, so nobody may wait for it without a timeout.
    pub is_stalled: Flag,
    pub activity: Count,
    /// For each queue, the time at which the receive that is under way began, or 0.
    pub receiving_since: [Count; QUEUES],
    pub finished_stage: Count,
    /// Connections that ended here without a message.
    pub empty_ends: Count,
}

/// One connection, as its two ends saw it.
#[repr(C)]
pub struct Stream {
    pub sender: Count,
    pub receiver: Count,
    pub is_connected: Flag,
    /// Sends that have returned.
    pub sent: Count,
    pub is_closed_by_sender: Flag,
    /// The sender was told that the receiver is gone.
    pub was_refused: Flag,
    /// After the first message, the receiver reads nothing until the sender is gone.
    pub is_read_late: Flag,
    pub received: Count,
    pub has_ended: Flag,
    /// The receiver hung up on purpose.
    pub is_abandoned: Flag,
}

/// The times of one call, from [`Board::now`]. Each is 0 until it has come.
#[repr(C)]
pub struct Call {
    pub began: Count,
    pub ended: Count,
}

impl Call {
    /// Whether the call has succeeded.
    pub fn has_ended(&self) -> bool {
        self.ended.get() != 0
    }
}

/// One message of a queue.
#[repr(C)]
pub struct QueuedMessage {
    pub queue: Count,
    pub send: Call,
    /// The message's send failed, so it must not arrive.
    pub is_refused: Flag,
    pub receive: Call,
}

/// A token's bytes. The board is the carrier that takes them to other workers.
#[repr(C)]
pub struct TokenBytes {
    words: [Count; Token::MAX_LEN / 8],
    /// This is written last, so a worker that is killed meanwhile leaves no part of a token.
    len: Count,
}

impl TokenBytes {
    pub fn set(&self, bytes: &[u8]) {
        for (word, chunk) in self.words.iter().zip(bytes.chunks(8)) {
            word.set(chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
        self.len.set(bytes.len() as u64);
    }

    pub fn get(&self) -> Option<Vec<u8>> {
        let len = self.len.get() as usize;
        let bytes = self.words.iter().flat_map(|word| word.get().to_le_bytes());
        (len > 0).then(|| bytes.take(len).collect())
    }
}

/// One token, and what has been done with it.
#[repr(C)]
pub struct TokenRecord {
    pub bytes: TokenBytes,
    /// The number of the worker that exported it.
    pub exporter: Count,
    pub rank: Count,
    /// `u64::MAX` stands for no limit.
    pub uses: Count,
    /// It expires between these two readings of the monotonic clock. `u64::MAX` stands for never.
    pub good_until: Count,
    pub expired_by: Count,
    /// Calls to redeem it that have begun and were not refused, so that each may have a use.
    pub claims: Count,
    /// The claims that timed out, whose uses must come back.
    pub given_up: Count,
    pub redeemed: Count,
    /// A call to revoke it has begun.
    pub may_be_revoked: Flag,
    /// A call to revoke it has returned.
    pub is_revoked: Flag,
    /// Its worker has dropped the `Exporter`, or is about to.
    pub is_disowned: Flag,
    /// A redeemer was told that its exporter is gone.
    pub was_orphaned: Flag,
}

/// One publisher of a rank's topic.
#[repr(C)]
pub struct PublisherRecord {
    /// The rank plus one. This is written last.
    pub topic: Count,
    pub keep: Count,
    /// Calls to publish that have returned.
    pub published: Count,
    /// It has published its last message of the round.
    pub has_finished: Flag,
}

/// A host tensor that a worker keeps in the stage `Hold`.
#[repr(C)]
pub struct Holding {
    pub rank: Count,
    pub address: Count,
    pub len: Count,
}

/// The records of one round.
#[repr(C)]
pub struct Table<T> {
    used: Count,
    rows: [T; 1 << 18],
}

impl<T> Table<T> {
    pub fn add(&self) -> Result<(usize, &T)> {
        let index = self.used.add(1) as usize;
        Ok((index, self.rows.get(index).context("the board is full")?))
    }

    pub fn rows(&self) -> &[T] {
        &self.rows[..self.rows.len().min(self.used.get() as usize)]
    }
}

#[repr(C)]
pub struct TokenTotals {
    pub exported: Count,
    /// The tokens in `exported` whose tensors came by a token of a worker that had since been killed.
    pub exported_again: Count,
    pub redeemed: Count,
    /// The uses in `redeemed` that another worker than the exporter took.
    pub redeemed_by_others: Count,
    pub spent: Count,
    pub expired: Count,
    pub revoked: Count,
    pub orphaned: Count,
    pub timed_out: Count,
}

#[repr(C)]
pub struct TopicTotals {
    pub published: Count,
    pub received: Count,
    /// The messages that went by between two that a subscriber received.
    pub missed: Count,
    /// How often a subscriber's next message came from a later publisher.
    pub restarts: Count,
}

#[repr(C)]
pub struct Totals {
    pub received: Count,
    /// The messages in `received` whose sender had been killed.
    pub from_dead_senders: Count,
    pub dequeued: [Count; QUEUES],
    pub tokens: TokenTotals,
    pub topics: TopicTotals,
    pub tensors: Count,
    pub copied: Count,
    pub forwarded: Count,
    pub checked_bytes: Count,
    pub forks: Count,
    /// Heap bytes that the worker of rank 0 had over its baseline after the last round.
    pub heap_growth: Count,
}

#[repr(C)]
pub struct Records {
    /// A futex that counts the supervisor's announcements.
    tick: AtomicU32,
    has_failed: Flag,
    clock: Count,
    pub stage: Count,
    pub workers: [WorkerState; WORKERS],
    pub totals: Totals,
    pub streams: Table<Stream>,
    pub queued: Table<QueuedMessage>,
    pub tokens: Table<TokenRecord>,
    pub publishers: Table<PublisherRecord>,
    pub holdings: Table<Holding>,
}

pub struct Board {
    map: MmapRaw,
    directory: PathBuf,
}

impl Deref for Board {
    type Target = Records;

    fn deref(&self) -> &Records {
        // SAFETY: the mapping is as long as `Records` and page-aligned, and that has only atomics.
        unsafe { &*self.map.as_ptr().cast() }
    }
}

/// Zeroes records that nobody else is using.
fn wipe<T>(records: &[T]) {
    // SAFETY: the callers' types are nothing but `AtomicU64`s, without padding.
    let counts: &[Count] =
        unsafe { std::slice::from_raw_parts(records.as_ptr().cast(), size_of_val(records) / 8) };
    counts.iter().for_each(|count| count.set(0));
}

impl Board {
    pub fn open(directory: &Path) -> Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).open(directory.join("board"))?;
        if file.metadata()?.len() < size_of::<Records>() as u64 {
            file.set_len(size_of::<Records>() as u64)?;
        }
        Ok(Self { map: MmapRaw::map_raw(&file)?, directory: directory.to_owned() })
    }

    pub fn clear_worker(&self, rank: usize) {
        wipe(&self.workers[rank..=rank]);
    }

    pub fn clear_tables(&self) {
        wipe(self.streams.rows());
        wipe(self.queued.rows());
        wipe(self.tokens.rows());
        wipe(self.publishers.rows());
        self.publishers.used.set(0);
        self.tokens.used.set(0);
        self.holdings.used.set(0);
        self.streams.used.set(0);
        self.queued.used.set(0);
    }

    /// A time that is later than every one that any process got before, and is never 0.
    pub fn now(&self) -> u64 {
        self.clock.add(1) + 1
    }

    /// Returns false only once the worker is dead. The worker must have been listening before.
    pub fn is_alive(&self, worker: u64) -> bool {
        self.workers.iter().any(|state| state.occupant.get() == worker)
    }

    /// Has every waiter look at the board again.
    pub fn announce(&self) {
        self.tick.fetch_add(1, SeqCst);
        let _ = futex::wake(&self.tick, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Sleeps until `condition` holds, which it checks at each announcement.
    pub fn wait_until(&self, condition: impl Fn() -> bool) {
        loop {
            let tick = self.tick.load(SeqCst);
            if condition() {
                return;
            }
            let _ = futex::wait(&self.tick, futex::Flags::empty(), tick, None);
        }
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// The path at which a rank's workers listen, each taking over from the last.
    pub fn rank_path(&self, rank: usize) -> PathBuf {
        self.directory.join(format!("rank-{rank}"))
    }

    /// The path of the topic at which a rank's workers publish.
    pub fn topic_path(&self, rank: usize) -> PathBuf {
        self.directory.join(format!("topic-{rank}"))
    }

    /// The latest publisher of a rank's topic, and its row.
    pub fn publisher_of(&self, rank: usize) -> Option<(usize, &PublisherRecord)> {
        self.publishers.rows().iter().enumerate().rfind(|it| it.1.topic.get() == rank as u64 + 1)
    }

    /// A hard link to one worker's socket, so that a sender knows whom it has reached.
    pub fn worker_path(&self, worker: u64) -> PathBuf {
        self.directory.join(format!("worker-{worker}"))
    }

    /// Records a failure where the supervisor finds it, even if the process is killed next.
    pub fn report(&self, worker: u64, error: &anyhow::Error) {
        self.has_failed.set(true);
        let file = File::options().append(true).create(true).open(self.directory.join("failure"));
        let line = format!("worker {worker}: {error:#}\n");
        let _ = file.and_then(|mut file| file.write_all(line.as_bytes()));
    }

    pub fn check(&self) -> Result<()> {
        if !self.has_failed.get() {
            return Ok(());
        }
        // A worker sets the flag before it writes the message.
        for _ in 0..1000 {
            match fs::read_to_string(self.directory.join("failure")) {
                Ok(failure) if failure.ends_with('\n') => bail!("{}", failure.trim_end()),
                _ => thread::sleep(Duration::from_millis(10)),
            }
        }
        bail!("a worker found a failure, and was killed before it could say which")
    }
}
