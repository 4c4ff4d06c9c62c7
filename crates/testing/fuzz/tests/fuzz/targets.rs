//! Each fuzz target, on its seeds and on mutations of them.

use std::cell::Cell;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use tensorlend_fuzz::targets::ALL;
use test_support::census::this_process;
use test_support::{eventually, tests};

use crate::cases::check;

tests![handle, connection, topic, queue, shared_queue, object, checkpoint, serving, token];

fn handle() {
    try_out("handle");
}

fn connection() {
    try_out("connection");
}

fn topic() {
    try_out("topic");
}

fn queue() {
    try_out("queue");
}

fn shared_queue() {
    try_out("shared_queue");
}

fn object() {
    try_out("object");
}

fn checkpoint() {
    try_out("checkpoint");
}

fn serving() {
    try_out("serving");
}

fn token() {
    try_out("token");
}

fn try_out(name: &str) {
    assert_eq!(ALL.len(), TESTS.len(), "a target has no test");
    let target = ALL.iter().find(|target| target.name == name).unwrap();
    let seeds = (target.seeds)();
    for (number, seed) in seeds.iter().enumerate() {
        // A target waits only briefly for the library's threads, so a busy machine needs retries.
        let mut tries = 0;
        eventually("a seed gets as deep as it should", || {
            let outcome = (target.run)(&seed.input);
            tries += 1;
            if tries == 100 {
                println!("seed {number} should have {} accepted: {outcome:?}", seed.accepted);
            }
            outcome.accepted == seed.accepted
        });
    }

    let (descriptors, refusals) = (this_process().descriptors(), Cell::new(0));
    let edits = vec((any::<Index>(), 0..4, prop_oneof![0..4u8, any::<u8>(), Just(0xff)]), 1..4);
    check(400, (0..seeds.len(), edits), |(number, edits)| {
        let mut input = seeds[number].input.clone();
        for (place, edit, byte) in edits {
            let at = place.index(input.len() + 1);
            match edit {
                1 if at < input.len() => drop(input.remove(at)),
                2.. if at < input.len() => input[at] = byte,
                _ => input.insert(at, byte),
            }
        }
        refusals.set(refusals.get() + (target.run)(&input).refusals.len());
    });
    assert!(refusals.get() > 0, "no mutation was refused");
    // The mock device's shared pool and the host's may each have gained a segment.
    eventually("the descriptors are closed", || this_process().descriptors() <= descriptors + 4);
}
