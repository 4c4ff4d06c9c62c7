//! loom models of a topic's take-back race, on the ring of two cells.

use loom::sync::Arc;
use loom::thread;

use super::{Memory, Progress, START, race};

/// Claims the next record as a subscriber does, and moves `at` past it.
fn receive(memory: &Memory, at: &mut Progress) -> Option<Vec<u8>> {
    let claims = memory.ring().claims();
    *at = claims.skip_claimed(*at).expect("a working publisher's claims seem to go backward");
    let record = memory.peek(*at)?;
    let end = at.after(record.len());
    claims.claim(*at, end).then(|| {
        *at = end;
        record
    })
}

#[test]
fn each_record_is_either_received_whole_or_taken_back() {
    loom::model(|| {
        let memory = Arc::new(Memory::default());
        let second = memory.ring().write(START, &mut vec![0; 9]);
        let theirs = memory.clone();
        let subscriber = thread::spawn(move || {
            let mut at = START;
            [(); 2].iter().filter_map(|()| receive(&theirs, &mut at)).collect::<Vec<_>>()
        });
        // The third record lies over the first.
        let (ring, mut fates) = (memory.ring(), [0; 3]);
        let third = ring.write(second, &mut vec![1; 9]);
        fates[0] += u8::from(ring.claims().claim(START, second));
        let end = ring.write(third, &mut vec![2; 9]);
        fates[1] += u8::from(ring.claims().claim(second, third));
        for record in subscriber.join().unwrap() {
            assert_eq!(record, [record[0]; 9], "a torn record");
            fates[usize::from(record[0])] += 1;
        }
        fates[2] += u8::from(ring.claims().claim(third, end));
        assert_eq!(fates, [1; 3]);
    });
}

#[test]
fn a_publisher_that_loses_the_race_reuses_the_cells_after_they_were_read() {
    let subscriber = |memory: &Memory| {
        memory.touch_bytes();
        memory.ring().claims().claim(START, START.after(1))
    };
    let publisher = |memory: &Memory| {
        let has_won = memory.ring().claims().claim(START, START.after(1));
        (!has_won).then(|| memory.touch_bytes());
        has_won
    };
    race(subscriber, publisher, |one, other| assert_ne!(one, other));
    // loom lets the publisher look after the subscriber's claim only if the subscriber starts.
    race(publisher, subscriber, |one, other| assert_ne!(one, other));
}

#[test]
fn a_subscriber_that_has_joined_sees_the_kept_messages() {
    let publisher = |memory: &Memory| {
        memory.ring().write(START, &mut vec![1]);
        memory.ring().claims().set_joined();
    };
    let subscriber = |memory: &Memory| (memory.ring().claims().has_joined(), memory.peek(START));
    race(publisher, subscriber, |(), (has_joined, kept)| assert!(!has_joined || kept.is_some()));
}
