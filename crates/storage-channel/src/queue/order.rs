//! The queue's atomic protocol. A peer can write any of these words, so no value may cause a panic.
//!
//! Messages have consecutive numbers. A producer writes a *record* into an *extent* that it owns,
//! and publishes it by one compare-and-swap of the tail. A consumer copies the record at the head,
//! and takes it by one compare-and-swap of the head. So no kill can leave either half done.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
#[cfg(not(all(test, loom)))]
pub(crate) use std::sync::atomic::{AtomicU64 as Word, fence};

#[cfg(all(test, loom))]
pub(crate) use loom::sync::atomic::{AtomicU64 as Word, fence};
use storage_os::failpoint;

const EXTENT_BITS: u32 = 14;
pub(super) const MAX_EXTENTS: usize = 1 << EXTENT_BITS;

/// A record starts with its number, then the lengths in bytes of its head and its payload. Those
/// two follow, each padded to whole words.
pub(super) const RECORD_START: usize = 3;

pub(super) fn record_words(head_len: u64, payload_len: u64) -> usize {
    (head_len.div_ceil(8) + payload_len.div_ceil(8)) as usize + RECORD_START
}

/// A range of the queue's file that holds records in rising order, with one writer at a time.
#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Extent {
    /// The member that may write it, or zero.
    pub owner: Word,
    /// Its place in the file, which is set once.
    pub offset: Word,
    pub len: Word,
    /// No record in it has a lower number. This changes whenever it starts again at its first word.
    pub first: Word,
    /// One more than the number of its last record, once [`Order::tail`] has been called.
    pub end: Word,
    /// About how many words its records take. It is zero once its pages have been given back.
    pub used: Word,
}

#[derive(Default)]
#[repr(C, align(64))]
struct CacheLine(Word);

#[derive(Default)]
#[repr(C)]
pub(super) struct Order {
    /// The number of the next message to be put, above the index of the extent that has the last.
    tail: CacheLine,
    /// The number of the next message to be taken.
    head: CacheLine,
    /// One more than the number of the message for which the bell must ring, or zero.
    armed: CacheLine,
}

impl Order {
    /// Acquire: consumers have finished reading the records before the head.
    #[inline]
    pub fn head(&self) -> u64 {
        self.head.0.load(Acquire)
    }

    /// How many messages have been put.
    #[inline]
    pub fn total(&self) -> u64 {
        self.tail.0.load(Relaxed) >> EXTENT_BITS
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.head() >= self.total()
    }

    /// How many messages were unread at some moment during the call.
    pub fn unread(&self) -> usize {
        loop {
            let (head, total) = (self.head(), self.total());
            if self.is_head(head) {
                return total.saturating_sub(head) as usize;
            }
        }
    }

    /// Like `total`, and brings every extent's `end` up to date, which a publisher that was killed
    /// or stopped has not done.
    #[inline]
    pub fn tail(&self, extents: &[Extent]) -> u64 {
        self.commit(extents) >> EXTENT_BITS
    }

    #[inline]
    fn commit(&self, extents: &[Extent]) -> u64 {
        // Acquire: pairs with `publish`.
        let tail = self.tail.0.load(Acquire);
        let (total, last) = (tail >> EXTENT_BITS, extents.get(tail as usize % MAX_EXTENTS));
        if let Some(last) = last.filter(|last| last.end.load(Relaxed) < total) {
            // Release: whoever sees the new end also sees the record.
            last.end.fetch_max(total, Release);
        }
        tail
    }

    /// Whether every record of `extent` has been taken, so that its owner may overwrite them.
    #[inline]
    pub fn is_drained(&self, extents: &[Extent], extent: &Extent) -> bool {
        self.commit(extents);
        extent.end.load(Relaxed) <= self.head()
    }

    /// Prepares a drained extent for a record at its first word.
    #[inline]
    pub fn restart(&self, extent: &Extent) {
        // Release: a consumer that reads anything written from here on sees that the head has moved.
        fence(Release);
        extent.first.store(self.total(), Relaxed);
    }

    /// Publishes a record of the extent at `index`, unless `capacity` messages are unread. `stamp`
    /// is given the number before each try, and must write it into the record.
    #[inline]
    pub fn publish(
        &self,
        extents: &[Extent],
        index: usize,
        capacity: u64,
        stamp: impl Fn(u64),
    ) -> bool {
        loop {
            let tail = self.commit(extents);
            let number = tail >> EXTENT_BITS;
            if number.saturating_sub(self.head()) >= capacity {
                return false;
            }
            stamp(number);
            failpoint("record numbered");
            let next = (number + 1) << EXTENT_BITS | index as u64;
            // Release: whoever sees the new tail also sees the record, and every extent's end.
            if self.tail.0.compare_exchange(tail, next, Release, Relaxed).is_ok() {
                failpoint("record published");
                return true;
            }
        }
    }

    /// Whether message `number` is still at the head, and so whatever was read of it is valid.
    #[inline]
    pub fn is_head(&self, number: u64) -> bool {
        // Acquire: pairs with `restart`.
        fence(Acquire);
        self.head.0.load(Relaxed) == number
    }

    /// Takes message `number`, unless another consumer has.
    #[inline]
    pub fn take(&self, number: u64) -> bool {
        // Release: pairs with `head`.
        self.head.0.compare_exchange(number, number + 1, Release, Relaxed).is_ok()
    }

    /// Drops every unread message. No consumer may be left.
    pub fn take_all(&self) {
        // Release: a `join` that sees this `head` also sees the task that was left open.
        self.head.0.fetch_max(self.total(), Release);
    }

    /// Asks for the bell to ring at the next message, and says whether the queue is still empty.
    pub fn arm(&self) -> bool {
        let head = self.head();
        // A producer's late `disarm` fails against the higher number.
        self.armed.0.fetch_max(head.saturating_add(1), Relaxed);
        // SeqCst: either this sees a producer's message, or its `due` sees the request.
        fence(SeqCst);
        head >= self.total()
    }

    /// Asks for the bell to ring at the next message, however many are unread.
    pub fn arm_at_tail(&self) {
        let _ = self.armed.0.compare_exchange(0, self.total() + 1, Relaxed, Relaxed);
    }

    /// The request that the bell must answer now, if any.
    #[inline]
    pub fn due(&self) -> Option<u64> {
        // SeqCst: pairs with `arm`.
        fence(SeqCst);
        Some(self.armed.0.load(Relaxed)).filter(|&armed| armed != 0 && armed <= self.total())
    }

    /// Marks `request` as answered. Ring first, so that a kill in between loses nothing.
    pub fn disarm(&self, request: u64) {
        let _ = self.armed.0.compare_exchange(request, 0, Relaxed, Relaxed);
    }
}

/// One consumer's position in one extent.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    first: u64,
    at: usize,
}

impl Cursor {
    /// The position of record `number` in `words`, the contents of `extent`. The number is the
    /// head's, and below a result of [`Order::tail`]. Check `is_head` after reading the record.
    #[inline]
    pub fn seek(
        &mut self,
        order: &Order,
        extent: &Extent,
        words: &[Word],
        number: u64,
    ) -> Option<usize> {
        // Acquire: pairs with `commit`. An extent with an unread record cannot restart.
        if extent.end.load(Acquire) <= number {
            return None;
        }
        let first = extent.first.load(Relaxed);
        let from = if first == self.first { self.at } else { 0 };
        let (at, found) = skip_to(words, from, number)?;
        if order.is_head(number) {
            *self = Self { first, at };
        }
        (found == number).then_some(at)
    }
}

/// The position and number of the first record, from position `at`, that is not before `number`.
#[inline]
pub(super) fn skip_to(words: &[Word], mut at: usize, number: u64) -> Option<(usize, u64)> {
    let mut last = None;
    loop {
        let [found, head_len, payload_len] = words.get(at..)?.first_chunk()?;
        match found.load(Relaxed) {
            found if found >= number => return Some((at, found)),
            // A trimmed extent reads as zeros, and a walk through it would bring its pages back.
            found if last.replace(found) >= Some(found) => return None,
            _ => at += record_words(head_len.load(Relaxed), payload_len.load(Relaxed)),
        }
    }
}
