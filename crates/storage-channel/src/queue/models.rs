//! loom models of the queue's order, on two extents that have room for two records each.
#![allow(unsafe_code, reason = "loom's cell hands out raw pointers")]

use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use super::order::{Cursor, Extent, Order, RECORD_START, Word};

/// Each record has a head of one word, which is its *value*, and no payload.
const RECORD: usize = RECORD_START + 1;
const UNBOUNDED: u64 = u64::MAX;

#[derive(Default)]
struct Queue {
    order: Order,
    extents: [Extent; 2],
    words: [[Word; 2 * RECORD]; 2],
    /// Stands for a record that the kernel copies, which it does not do atomically.
    bytes: UnsafeCell<u8>,
}

impl Queue {
    /// Publishes `value` in the extent at `index`, after the `written` records that it may have.
    fn put(&self, index: usize, written: usize, value: u64, capacity: u64) -> bool {
        let mut record = &self.words[index][written * RECORD..];
        if self.order.is_drained(&self.extents, &self.extents[index]) {
            self.order.restart(&self.extents[index]);
            record = &self.words[index];
        }
        record[1].store(8, Relaxed);
        record[RECORD_START].store(value, Relaxed);
        let stamp = |number| record[0].store(number, Relaxed);
        self.order.publish(&self.extents, index, capacity, stamp)
    }

    /// The number and value of the message at the head, unless there is none or the head moves.
    fn peek(&self, cursors: &mut [Cursor; 2]) -> Option<(u64, u64)> {
        let number = self.order.head();
        if number >= self.order.tail(&self.extents) {
            return None;
        }
        let value = [1, 0].into_iter().find_map(|index| {
            let (extent, words) = (&self.extents[index], &self.words[index]);
            let at = cursors[index].seek(&self.order, extent, words, number)?;
            Some(words[at + RECORD_START].load(Relaxed))
        });
        self.order.is_head(number).then(|| (number, value.expect("a message is missing")))
    }

    fn get(&self, cursors: &mut [Cursor; 2]) -> Option<(u64, u64)> {
        self.peek(cursors).filter(|&(number, _)| self.order.take(number))
    }

    /// loom fails the model if two threads do this without an order between them.
    fn touch_bytes(&self) {
        // SAFETY: loom checks that no other access races with this one.
        self.bytes.with_mut(|bytes| unsafe { *bytes += 1 });
    }
}

/// Runs `before`, then the two sides at once, and then `check` on what they return.
fn race<A: 'static, B: 'static>(
    before: fn(&Queue),
    one: fn(&Queue) -> A,
    other: fn(&Queue) -> B,
    check: fn(&Queue, A, B),
) {
    loom::model(move || {
        let queue = Arc::new(Queue::default());
        before(&queue);
        let theirs = queue.clone();
        let thread = thread::spawn(move || one(&theirs));
        let second = other(&queue);
        check(&queue, thread.join().unwrap(), second);
    });
}

fn is_empty(_: &Queue) {}

fn has_one_message(queue: &Queue) {
    queue.put(0, 0, 10, UNBOUNDED);
}

fn get(queue: &Queue) -> Option<(u64, u64)> {
    queue.get(&mut Default::default())
}

/// The messages that were `taken` and those that are left, in the order of their numbers.
fn all_values(queue: &Queue, taken: &[Option<(u64, u64)>], mut cursors: [Cursor; 2]) -> Vec<u64> {
    let left = std::iter::from_fn(|| queue.get(&mut cursors));
    let mut all: Vec<_> = taken.iter().flatten().copied().chain(left).collect();
    all.sort_unstable();
    assert!(all.iter().map(|it| it.0).eq(0..all.len() as u64), "{all:?}");
    all.into_iter().map(|it| it.1).collect()
}

#[test]
fn a_record_arrives_whole_though_its_producer_does_nothing_after_publishing() {
    race(is_empty, has_one_message, get, |queue, (), taken| {
        assert_eq!(all_values(queue, &[taken], Default::default()), [10]);
    });
}

#[test]
fn a_record_is_never_read_under_a_number_that_it_lost_to_another_producer() {
    let one = |queue: &Queue| {
        queue.put(1, 0, 20, UNBOUNDED);
        queue.order.tail(&queue.extents);
    };
    let other = |queue: &Queue| {
        has_one_message(queue);
        get(queue)
    };
    race(is_empty, one, other, |queue, (), taken| {
        let values = all_values(queue, &[taken], Default::default());
        assert!(values == [10, 20] || values == [20, 10], "{values:?}");
    });
}

#[test]
fn two_consumers_get_each_message_once_while_its_extent_starts_again() {
    let one = |queue: &Queue| {
        let taken = get(queue);
        queue.put(0, 1, 20, UNBOUNDED);
        taken
    };
    let other = |queue: &Queue| {
        let mut cursors = Default::default();
        let seen = queue.peek(&mut cursors);
        assert!(matches!(seen, None | Some((0, 10) | (1, 20))), "{seen:?}");
        (seen.filter(|&(number, _)| queue.order.take(number)), cursors)
    };
    race(has_one_message, one, other, |queue, first, (second, cursors)| {
        assert_eq!(all_values(queue, &[first, second], cursors), [10, 20]);
    });
}

#[test]
fn an_extent_is_written_again_only_after_it_was_read() {
    let consumer = |queue: &Queue| {
        queue.touch_bytes();
        queue.order.take(0)
    };
    let producer = |queue: &Queue| {
        if queue.order.is_drained(&queue.extents, &queue.extents[0]) {
            queue.touch_bytes();
        }
    };
    race(has_one_message, consumer, producer, |_, is_taken, ()| assert!(is_taken));
}

#[test]
fn whoever_finds_a_queue_emptied_also_finds_the_task_that_was_left_open() {
    let sweep = |queue: &Queue| {
        queue.touch_bytes();
        queue.order.take_all();
    };
    let join = |queue: &Queue| {
        if queue.order.is_empty() {
            queue.touch_bytes();
        }
    };
    race(has_one_message, sweep, join, |queue, (), ()| assert!(queue.order.is_empty()));
}

#[test]
fn the_last_place_goes_to_exactly_one_producer() {
    let (one, other) = (|it: &Queue| it.put(0, 1, 20, 2), |it: &Queue| it.put(1, 0, 30, 2));
    race(has_one_message, one, other, |queue, first, second| {
        assert_ne!(first, second);
        let winner = if first { 20 } else { 30 };
        assert_eq!(all_values(queue, &[], Default::default()), [10, winner]);
    });
}

#[test]
fn a_consumer_that_falls_asleep_is_woken_by_the_next_message() {
    let producer = |queue: &Queue| {
        has_one_message(queue);
        queue.order.due().is_some()
    };
    let consumer = |queue: &Queue| queue.order.arm();
    race(is_empty, producer, consumer, |_, rings, sleeps| {
        assert!(rings || !sleeps, "a consumer sleeps and nobody wakes it");
    });
}

#[test]
fn a_late_answer_to_one_request_does_not_cancel_the_next() {
    let before = |queue: &Queue| {
        queue.order.arm();
        has_one_message(queue);
    };
    let producer = |queue: &Queue| queue.order.due().map(|request| queue.order.disarm(request));
    let consumer = |queue: &Queue| queue.order.take(0) && queue.order.arm();
    race(before, producer, consumer, |queue, _, sleeps| {
        queue.put(0, 1, 20, UNBOUNDED);
        assert!(sleeps && queue.order.due().is_some(), "a consumer sleeps and nobody wakes it");
    });
}
