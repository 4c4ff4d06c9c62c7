//! loom models of the ring, on a ring of two cells so that it wraps.
#![allow(unsafe_code, reason = "loom's cell hands out raw pointers")]

mod take_back;

use std::sync::atomic::Ordering::Relaxed;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;

use super::protocol::{Cell, EventCount, Header, Progress, Ring, Waiters};

#[derive(Default)]
struct Memory {
    header: Header,
    cells: [Cell; 2],
    /// Stands for whatever an ordering protects: a tensor's bytes, or a cell being read.
    bytes: UnsafeCell<u8>,
}

impl Memory {
    fn ring(&self) -> Ring<'_> {
        Ring { header: &self.header, cells: &self.cells }
    }

    /// loom fails the model if two threads do this without an order between them.
    fn touch_bytes(&self) {
        // SAFETY: loom checks that no other access races with this one.
        self.bytes.with_mut(|bytes| unsafe { *bytes += 1 });
    }

    fn peek(&self, at: Progress) -> Option<Vec<u8>> {
        self.ring().peek(at, &mut Vec::new()).unwrap().map(<[u8]>::to_vec)
    }
}

impl EventCount {
    pub fn futex(&self) -> &std::sync::atomic::AtomicU32 {
        unreachable!("the models stand in for the kernel's futex")
    }
}

const START: Progress = Progress { records: 0, cells: 0 };

/// Runs the two sides at once, and then `check` on what they return.
fn race<A: 'static, B: 'static>(one: fn(&Memory) -> A, other: fn(&Memory) -> B, check: fn(A, B)) {
    loom::model(move || {
        let memory = Arc::new(Memory::default());
        let theirs = memory.clone();
        let thread = thread::spawn(move || one(&theirs));
        let second = other(&memory);
        check(thread.join().unwrap(), second);
    });
}

/// Whether a waiter goes to sleep: it finds nothing after `prepare_wait`, and the futex word unchanged.
fn sleeps(event_count: &EventCount, is_ready: impl Fn() -> bool) -> bool {
    let word = event_count.prepare_wait(Waiters::THREADS);
    !is_ready() && event_count.word.load(Relaxed) == word
}

fn no_waiter_is_missed(wakes: bool, sleeps: bool) {
    assert!(wakes || !sleeps, "a waiter sleeps and nobody wakes it");
}

#[test]
fn a_record_arrives_whole_and_after_its_tensors_bytes() {
    let writer = |memory: &Memory| {
        memory.touch_bytes();
        memory.ring().write(START, &mut vec![7; 20]);
    };
    let reader = |memory: &Memory| memory.peek(START).inspect(|_| memory.touch_bytes());
    race(writer, reader, |(), record| assert!(record.is_none_or(|record| record == [7; 20])));
}

#[test]
fn a_cell_is_written_again_only_after_it_was_read() {
    loom::model(|| {
        let memory = Arc::new(Memory::default());
        let full = memory.ring().write(START, &mut vec![1; 20]);
        let theirs = memory.clone();
        let reader = thread::spawn(move || {
            assert_eq!(theirs.peek(START).unwrap(), [1; 20]);
            theirs.touch_bytes();
            let next = theirs.ring().consume(START, 20);
            assert!(theirs.peek(next).is_none_or(|record| record == [2]), "a stale record");
        });
        if memory.ring().consumed() == full {
            memory.touch_bytes();
            memory.ring().write(full, &mut vec![2]);
        }
        reader.join().unwrap();
    });
}

#[test]
fn a_reader_that_falls_asleep_is_woken_by_the_next_record() {
    let writer = |memory: &Memory| {
        memory.ring().write(START, &mut vec![1]);
        memory.ring().reader_event().notify().include(Waiters::THREADS)
    };
    let reader = |memory: &Memory| {
        sleeps(memory.ring().reader_event(), || memory.ring().record_len(0).is_some())
    };
    race(writer, reader, no_waiter_is_missed);
}

#[test]
fn a_writer_that_falls_asleep_is_woken_by_room() {
    let reader = |memory: &Memory| {
        memory.ring().consume(START, 1);
        memory.ring().writer_event().notify().include(Waiters::THREADS)
    };
    let writer = |memory: &Memory| {
        sleeps(memory.ring().writer_event(), || memory.ring().consumed() != START)
    };
    race(reader, writer, no_waiter_is_missed);
}

#[test]
fn the_end_of_the_stream_comes_after_the_last_record() {
    let writer = |memory: &Memory| {
        memory.ring().write(START, &mut vec![1]);
        memory.ring().reader_event().close();
    };
    let reader = |memory: &Memory| (memory.ring().reader_event().is_closed(), memory.peek(START));
    race(writer, reader, |(), (is_over, record)| assert!(!is_over || record.is_some()));
}

#[test]
fn finished_device_work_is_visible() {
    let sender = |memory: &Memory| {
        memory.touch_bytes();
        memory.ring().finish_signals(1);
    };
    let receiver = |memory: &Memory| {
        let finished = memory.ring().finished_signals();
        (finished == 1).then(|| memory.touch_bytes());
        finished
    };
    race(sender, receiver, |(), finished| assert!(finished <= 1));
}
