//! What a topic adds to a ring: its subscriber and its publisher race to *claim* each record.
//!
//! The subscriber claims a record to receive it, and the publisher to take it back. Records are
//! claimed in order, each by one compare-and-swap, so exactly one side wins and neither waits.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};

use storage_core::internal::prefetch_to_write;

use super::protocol::{AtomicU64, Progress};

/// The version of the words in this file.
const VERSION: u64 = 1;
const JOINED: u64 = 1;
const REFUSED: u64 = 2;

/// Which end of a topic writes a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Subscriber,
    Publisher { keep: u32 },
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Counters {
    /// `keep << 32 | version << 8 | role`, or zero in a plain connection's ring.
    role: AtomicU64,
    /// `JOINED` once the publisher counts the subscriber, or `REFUSED` if it never will.
    admission: AtomicU64,
    /// The [`Progress`] of the writing. A record is counted just after it is published.
    written: AtomicU64,
    /// The messages that were superseded before they could be written.
    skipped: AtomicU64,
    /// The numbered packets that the subscriber has handled.
    packets_read: AtomicU64,
    /// Zero, or while messages wait to be written, `1 << 32` above the wrapping count of all that
    /// were published for this subscriber.
    due: AtomicU64,
}

#[derive(Default)]
#[repr(C, align(64))]
struct Line(AtomicU64);

/// The progress after the last claimed record with an even number, and after the last odd one.
///
/// A publisher looks at the last record's word just as the subscriber claims the next. With a word
/// for each, 128 bytes apart, neither takes the other's cache line.
#[derive(Default)]
#[repr(C)]
pub(super) struct Words([Line; 3]);

/// A claim word moved backward, which neither side of a working topic does.
#[derive(Debug)]
pub(crate) struct Rewound;

#[derive(Clone, Copy)]
pub(crate) struct Claims<'a> {
    pub(super) counters: &'a Counters,
    pub(super) words: &'a Words,
}

impl<'a> Claims<'a> {
    #[inline]
    fn word(self, record: Progress) -> &'a AtomicU64 {
        &self.words.0[record.records as usize % 2 * 2].0
    }

    /// The word of the record at `at`: as `Ok` while the record is unclaimed.
    #[inline]
    fn look(self, at: Progress) -> Result<Progress, Progress> {
        // Acquire: a subscriber that has claimed the record is done with its cells.
        let word = Progress::from_word(self.word(at).load(Acquire));
        // The word has the count after the record before last, or zero in a new ring.
        if at.records.wrapping_sub(word.records) <= 1 { Ok(word) } else { Err(word) }
    }

    #[inline]
    pub fn is_claimed(self, at: Progress) -> bool {
        self.look(at).is_err()
    }

    /// Claims the record from `at` to `end`, unless the other side has. All before it are claimed.
    #[inline]
    pub fn claim(self, at: Progress, end: Progress) -> bool {
        self.look(at).is_ok_and(|word| {
            let (old, new) = (word.to_word(), end.to_word());
            // The orderings pair with `look`, whichever side wins.
            self.word(at).compare_exchange(old, new, AcqRel, Acquire).is_ok()
        })
    }

    /// Moves `at` past the records that the publisher has taken back. One that goes on taking them
    /// back may stay ahead of the result.
    #[inline]
    pub fn skip_claimed(self, mut at: Progress) -> Result<Progress, Rewound> {
        for step in 0..4 {
            let Err(later) = self.look(at) else { break };
            // The counts wrap, so after a long stop the first step may seem to go backward.
            if step > 0 && later.records.wrapping_sub(at.records).cast_signed() < 0 {
                return Err(Rewound);
            }
            at = later;
        }
        Ok(at)
    }

    /// Fetches the word of the record at `at`, ahead of its claim.
    #[inline]
    pub fn prefetch(self, at: Progress) {
        prefetch_to_write(std::ptr::from_ref(self.word(at)).addr());
    }

    /// Call this before the ring is sent to the peer.
    pub fn set_role(self, role: Role) {
        let word = match role {
            Role::Subscriber => 1,
            Role::Publisher { keep } => u64::from(keep) << 32 | 2,
        };
        self.counters.role.store(word | VERSION << 8, Relaxed);
    }

    /// `None` for a plain connection, and for another version of topics.
    pub fn role(self) -> Option<Role> {
        let word = self.counters.role.load(Relaxed);
        match (word >> 8 & 0xff, word & 0xff) {
            (VERSION, 1) => Some(Role::Subscriber),
            (VERSION, 2) => Some(Role::Publisher { keep: (word >> 32) as u32 }),
            _ => None,
        }
    }

    /// Release: a subscriber that sees this also sees the kept messages.
    pub fn set_joined(self) {
        self.counters.admission.store(JOINED, Release);
    }

    pub fn has_joined(self) -> bool {
        self.counters.admission.load(Acquire) == JOINED
    }

    /// Call this before writing the record that says why, which publishes it.
    pub fn set_refused(self) {
        self.counters.admission.store(REFUSED, Relaxed);
    }

    pub fn is_refused(self) -> bool {
        self.counters.admission.load(Relaxed) == REFUSED
    }

    #[inline]
    pub fn set_written(self, written: Progress) {
        self.counters.written.store(written.to_word(), Relaxed);
    }

    /// The record that is being published may not count yet.
    pub fn written(self) -> Progress {
        Progress::from_word(self.counters.written.load(Relaxed))
    }

    /// Says how many messages were published for this subscriber, or `None` once all are dealt with.
    pub fn set_due(self, messages: Option<u64>) {
        self.counters.due.store(messages.map_or(0, |count| count | 1 << 32), Relaxed);
    }

    /// How many messages were published, but are neither skipped nor among the `written` records.
    pub fn unwritten(self, written: u32) -> u64 {
        let (due, dealt_with) = (self.counters.due.load(Relaxed), self.skipped() as u32);
        let left = (due as u32).wrapping_sub(dealt_with).wrapping_sub(written).cast_signed();
        if due == 0 { 0 } else { left.try_into().unwrap_or(0) }
    }

    pub fn add_skipped(self, messages: u64) {
        self.counters.skipped.fetch_add(messages, Relaxed);
    }

    pub fn skipped(self) -> u64 {
        self.counters.skipped.load(Relaxed)
    }

    pub fn set_packets_read(self, packets: u64) {
        self.counters.packets_read.store(packets, Relaxed);
    }

    pub fn packets_read(self) -> u64 {
        self.counters.packets_read.load(Relaxed)
    }
}
