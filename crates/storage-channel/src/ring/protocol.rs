//! The ring's atomic protocol. A peer can write any of these words, so no value may cause a panic.
//!
//! A record fills whole cells of one cache line: a stamp, then seven words of bytes. The reader
//! watches the stamp of the next cell, so a small record costs one cache miss.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
pub(super) use std::sync::atomic::{AtomicU32, AtomicU64, fence};

#[cfg(all(test, loom))]
pub(super) use loom::sync::atomic::{AtomicU32, AtomicU64, fence};
use storage_core::internal::{prefetch_to_read, prefetch_to_write};
use storage_os::failpoint;

use super::claims::{Claims, Counters, Words};

/// loom tries every mix of old and new words in a cell, which would not end with seven of them.
const CELL_BYTES: usize = if cfg!(all(test, loom)) { 16 } else { 56 };

/// The cells that a record of `len` bytes takes.
#[inline]
pub(crate) fn cells_for(len: usize) -> usize {
    // `div_ceil` takes three times the instructions.
    len.wrapping_add(CELL_BYTES - 1) / CELL_BYTES
}

#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Cell {
    /// In a record's first cell, its length above its position. Zero in the others.
    stamp: AtomicU64,
    words: [AtomicU64; CELL_BYTES / 8],
}

/// The kinds of waiter on an [`EventCount`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Waiters(u32);

impl Waiters {
    /// Threads that sleep on the futex.
    pub const THREADS: Self = Self(1);
    /// An event loop that polls a descriptor.
    pub const POLLER: Self = Self(2);
    const ALL: u32 = 3;

    #[inline]
    pub fn include(self, these: Self) -> bool {
        self.0 & these.0 != 0
    }
}

/// Where one side waits for the other.
///
/// The waiter announces itself and then checks its condition again. The waker publishes and then
/// checks for waiters. The two `SeqCst` fences make at least one of them see the other.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct EventCount {
    /// A count of wake-ups above two bits of [`Waiters`].
    pub(super) word: AtomicU32,
    /// Set by the other side when it will do no more.
    closed: AtomicU32,
    /// See [`Ring::announces_room`]. Only the reader's event uses it.
    announces_room: AtomicU32,
}

impl EventCount {
    /// The word to sleep on.
    #[cfg(not(all(test, loom)))]
    pub fn futex(&self) -> &AtomicU32 {
        &self.word
    }

    /// Announces a waiter, which must check its condition again before it sleeps on the result.
    pub fn prepare_wait(&self, who: Waiters) -> u32 {
        let word = self.word.fetch_or(who.0, Relaxed) | who.0;
        fence(SeqCst);
        word
    }

    /// Call after publishing. The caller must wake whoever is returned.
    #[inline]
    pub fn notify(&self) -> Waiters {
        fence(SeqCst);
        if self.word.load(Relaxed) & Waiters::ALL == 0 {
            return Waiters(0);
        }
        // The count keeps a slow waiter from mistaking another waiter's bit for its own.
        let count_one = |word: u32| Some((word | Waiters::ALL).wrapping_add(1));
        let before = self.word.fetch_update(Relaxed, Relaxed, count_one);
        Waiters(before.unwrap_or_default() & Waiters::ALL)
    }

    /// The store releases, so whoever sees the end also sees every record before it.
    pub fn close(&self) {
        self.closed.store(1, Release);
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.closed.load(Acquire) != 0
    }
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Header {
    reader: EventCount,
    writer: EventCount,
    /// The reader's [`Progress`].
    consumed: AtomicU64,
    /// The serial number up to which the writer's device work has finished.
    finished_signals: AtomicU64,
    /// A topic uses these, and leaves `consumed` alone.
    counters: Counters,
    claims: Words,
}

/// How far a side has come. Both counts wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Progress {
    pub records: u32,
    pub cells: u32,
}

impl Progress {
    #[inline]
    pub fn from_word(word: u64) -> Self {
        Self { records: (word >> 32) as u32, cells: word as u32 }
    }

    #[inline]
    pub fn to_word(self) -> u64 {
        u64::from(self.records) << 32 | u64::from(self.cells)
    }

    #[inline]
    pub fn after(self, len: usize) -> Self {
        let cells = self.cells.wrapping_add(cells_for(len) as u32);
        Self { records: self.records.wrapping_add(1), cells }
    }

    /// The records and cells by which `self` is ahead of `other`.
    #[inline]
    pub fn ahead_of(self, other: Self) -> (usize, usize) {
        let records = self.records.wrapping_sub(other.records);
        (records as usize, self.cells.wrapping_sub(other.cells) as usize)
    }
}

/// A record claims to be longer than the ring.
#[derive(Debug)]
pub(crate) struct Overlong(pub usize);

#[derive(Clone, Copy)]
pub(crate) struct Ring<'a> {
    pub(super) header: &'a Header,
    /// The number of cells is a power of two.
    pub(super) cells: &'a [Cell],
}

impl<'a> Ring<'a> {
    pub fn cell_count(self) -> usize {
        self.cells.len()
    }

    /// Where the reader waits for records. The writer closes it.
    #[inline]
    pub fn reader_event(self) -> &'a EventCount {
        &self.header.reader
    }

    /// Where the writer waits for room. The reader closes it.
    #[inline]
    pub fn writer_event(self) -> &'a EventCount {
        &self.header.writer
    }

    /// Whether this ring's writer wakes a poller that waits for room in the opposite ring. Release
    /// 0.1.0 wakes only threads there.
    #[cfg(feature = "tokio")]
    pub fn announces_room(self) -> bool {
        self.header.reader.announces_room.load(Relaxed) != 0
    }

    /// Call this before the ring is sent to its reader.
    pub fn set_announces_room(self, does: bool) {
        self.header.reader.announces_room.store(does.into(), Relaxed);
    }

    #[inline]
    fn cell(self, position: u32, index: usize) -> &'a Cell {
        &self.cells[(position as usize + index) & (self.cells.len() - 1)]
    }

    /// The reader's progress. The load acquires, so the reader is done with the cells before it.
    #[inline]
    pub fn consumed(self) -> Progress {
        Progress::from_word(self.header.consumed.load(Acquire))
    }

    #[inline]
    pub fn claims(self) -> Claims<'a> {
        Claims { counters: &self.header.counters, words: &self.header.claims }
    }

    pub fn finished_signals(self) -> u64 {
        self.header.finished_signals.load(Acquire)
    }

    pub fn finish_signals(self, serial: u64) {
        self.header.finished_signals.store(serial, Release);
    }

    /// Publishes `record`, which is not empty and for which the caller has checked the room. It adds
    /// padding to `record`.
    #[inline(always)]
    pub fn write(self, at: Progress, record: &mut Vec<u8>) -> Progress {
        let len = record.len();
        record.extend_from_slice(&[0; CELL_BYTES - 1]);
        for (index, bytes) in record.as_chunks::<CELL_BYTES>().0.iter().enumerate() {
            let cell = self.cell(at.cells, index);
            for (word, bytes) in cell.words.iter().zip(bytes.as_chunks().0) {
                word.store(u64::from_le_bytes(*bytes), Relaxed);
            }
            if index > 0 {
                cell.stamp.store(0, Relaxed);
            }
        }
        failpoint("record written");
        // This store publishes the words, the holds that they name, and the tensors' bytes.
        let stamp = (len as u64) << 32 | u64::from(at.cells);
        self.cell(at.cells, 0).stamp.store(stamp, Release);
        prefetch_to_write(std::ptr::from_ref(self.cell(at.cells, cells_for(len) + 1)).addr());
        at.after(len)
    }

    /// The length of the record at cell `position`, once it is there.
    #[inline]
    pub fn record_len(self, position: u32) -> Option<usize> {
        let stamp = self.cell(position, 0).stamp.load(Acquire);
        Some((stamp >> 32) as usize).filter(|&len| len != 0 && stamp as u32 == position)
    }

    /// Copies the next record, if there is one, to `buffer`, and leaves it in the ring.
    #[inline(always)]
    pub fn peek(self, at: Progress, buffer: &mut Vec<u64>) -> Result<Option<&[u8]>, Overlong> {
        let Some(len) = self.record_len(at.cells) else { return Ok(None) };
        if cells_for(len) > self.cells.len() {
            return Err(Overlong(len));
        }
        // While the writer is ahead, the next record is there already.
        prefetch_to_read(std::ptr::from_ref(self.cell(at.cells, cells_for(len))).addr());
        buffer.clear();
        for index in 0..cells_for(len) {
            let words = &self.cell(at.cells, index).words;
            buffer.extend(words.iter().map(|word| word.load(Relaxed).to_le()));
        }
        Ok(Some(&bytemuck::cast_slice(buffer)[..len]))
    }

    /// Frees the record of `len` bytes that was peeked at.
    #[inline]
    pub fn consume(self, at: Progress, len: usize) -> Progress {
        let next = at.after(len);
        // This store pairs with the load in `consumed`.
        self.header.consumed.store(next.to_word(), Release);
        next
    }
}
