//! The victim publishes blocks that it has borrowed and its own, to a subscriber that reads late.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use tensorlend::{Message, Pool};
use test_support::{KIB, LONG, Link, eventually, filled, spawn};

use super::{KEEP, PATH, number_of, publisher, unread};
use crate::hook::{self, Fate, SENT};
use crate::run::{BLOCK, BLOCKS, Run, await_orders};
use crate::way::{has_packet, options};

/// Publishes one message before the subscriber comes, and the others after it has joined.
fn publish_all(test: Link) {
    let ((reports, point), pool) = (await_orders(&test), Pool::host());
    let message = |number| {
        Message::new([number as u8], [test.borrowed().into(), filled(&pool, KIB, number).into()])
    };
    let mut messages = (0..BLOCKS).map(message).collect::<Vec<_>>().into_iter();
    let (publisher, until) = (publisher(), Link(test.recv().1.remove(0)));
    let publish = |message| {
        publisher.publish(&message).unwrap();
        SENT.fetch_add(1, SeqCst);
    };
    publish(messages.next().unwrap());
    hook::arm(reports, point);
    test.say("subscribe");
    assert!(!has_packet(&until));
    eventually("the subscriber is listed", || publisher.subscribers().unwrap().len() == 1);
    messages.for_each(publish);
    publisher.close();
    hook::end_script();
    test.say("closed");
    test.linger()
}

pub fn interrupt(run: &mut Run) {
    let mut victim = spawn(publish_all);
    let (reports, (joining, until)) = (run.give_orders(&victim), Link::pair());
    (0..BLOCKS).for_each(|number| victim.lend(&filled(&run.pool, BLOCK, number)));
    victim.send(b"until", &[until.0]);
    victim.expect("subscribe");
    let (subscriber, last) = thread::scope(|scope| {
        // The victim goes on when this thread hangs up.
        let subscribing = scope.spawn(|| (options().subscriber(PATH).unwrap(), joining).0);
        let last = run.interrupt(&mut victim, &reports);
        (subscribing.join().unwrap(), last)
    });

    let mut messages = Vec::new();
    if run.fate == Fate::Stopped {
        messages.extend(unread(&subscriber));
        victim.resume();
        reports.say("live on");
        victim.expect("closed");
    }
    eventually("the publisher has gone", || subscriber.publisher().is_none());
    let read_early = messages.len();
    messages.extend(unread(&subscriber));
    assert!(messages.len() - read_early <= KEEP, "{} were unread", messages.len() - read_early);
    run.held_blocks();
    let numbers: Vec<_> = messages.iter().map(number_of).collect();
    let seen = numbers.last().map_or(0, |last| last + 1);
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
    assert_eq!(numbers.len() + subscriber.missed() as usize, seen, "{numbers:?}");
    // Only a subscriber that had not joined may be without a message whose `publish` returned.
    let has_joined = last.sent > 1 || last.step == Some("topic's kept messages written");
    match run.fate {
        Fate::Stopped => assert_eq!(seen, BLOCKS),
        Fate::Killed => assert!(seen >= last.sent || !has_joined, "{numbers:?} after {last:?}"),
    }
    drop(messages);

    let successor = publisher();
    successor.publish(&Message::new("next", [])).unwrap();
    assert_eq!(subscriber.recv_timeout(LONG).unwrap().payload, b"next");
    eventually("the open subscriber holds no block", || run.held_blocks() == 0);
    if run.fate == Fate::Stopped {
        victim.kill();
    }
}
