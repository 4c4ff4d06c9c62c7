//! A topic's publisher or subscriber is killed or stopped at each of its steps.
//!
//! The test's process owns a block of each message, so its pool shows which are still held.

mod publisher;
mod subscriber;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rustix::process::{Signal, getpid, kill_process};
use storage_os::failpoints::{on_failpoint, plant};
use tensorlend::{Message, Publisher, Subscriber};
use test_support::{LONG, assert_filled, eventually, spawn};

use crate::failpoints;
use crate::hook::{Fate, Point};
use crate::run::{run, try_everywhere};
use crate::way::options;

test_support::tests![
    kills_of_a_publisher,
    stops_of_a_publisher,
    kills_of_a_subscriber,
    stops_of_a_subscriber,
    kept_messages_that_a_killed_publisher_had_yet_to_write_count_as_missed,
    reuse_too_early_is_caught,
];

const PATH: &str = "topic";
const KEEP: usize = 2;

fn publisher() -> Publisher {
    options().publisher(PATH, KEEP).unwrap()
}

fn joined() -> Subscriber {
    let subscriber = options().subscriber(PATH).unwrap();
    eventually("it has joined", || subscriber.publisher().is_some());
    subscriber
}

/// The number in the payload, which is also the pattern of each tensor.
fn number_of(message: &Message) -> usize {
    let number = message.payload[0].into();
    assert!(!message.tensors.is_empty() && message.copied.is_empty(), "{message:?}");
    message.tensors.iter().for_each(|tensor| assert_filled(tensor.as_bytes(), number));
    number
}

fn unread(subscriber: &Subscriber) -> impl Iterator<Item = Message> {
    std::iter::from_fn(|| subscriber.try_recv().unwrap())
}

fn kills_of_a_publisher() {
    try_everywhere(publisher::interrupt, &failpoints::of_publishers(), Fate::Killed);
}

fn stops_of_a_publisher() {
    try_everywhere(publisher::interrupt, &failpoints::of_publishers(), Fate::Stopped);
}

fn kills_of_a_subscriber() {
    try_everywhere(subscriber::interrupt, &failpoints::of_subscribers(), Fate::Killed);
}

fn stops_of_a_subscriber() {
    try_everywhere(subscriber::interrupt, &failpoints::of_subscribers(), Fate::Stopped);
}

fn kept_messages_that_a_killed_publisher_had_yet_to_write_count_as_missed() {
    let victim = spawn(|test| {
        let publisher = publisher();
        (0..KEEP).for_each(|it| drop(publisher.publish(&Message::new([it as u8], [])).unwrap()));
        on_failpoint(|step| {
            if step == "record published" {
                kill_process(getpid(), Signal::KILL).unwrap();
            }
        });
        test.say("subscribe");
        test.linger()
    });
    victim.expect("subscribe");
    let subscriber = options().subscriber(PATH).unwrap();
    assert_eq!(subscriber.recv_timeout(LONG).unwrap().payload, [0]);
    eventually("the other message is counted", || subscriber.missed() == KEEP as u64 - 1);
}

fn reuse_too_early_is_caught() {
    let point = Some(Point { step: "topic's grants revoked", occurrence: 1 });
    let attempt = || run(publisher::interrupt, Fate::Killed, point).1;
    assert!(attempt());
    plant("reuse-early");
    assert!(catch_unwind(AssertUnwindSafe(attempt)).is_err(), "the run passed");
}
