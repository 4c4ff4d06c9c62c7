//! A topic's publisher or subscriber is killed or stopped at each of its steps.
//!
//! The test's process owns a block of each message, so its pool shows which are still held.

mod publisher;
mod subscriber;

use std::panic::{AssertUnwindSafe, catch_unwind};

use storage_os::failpoints::plant;
use tensorlend::{Message, Publisher, Subscriber};
use test_support::{assert_filled, eventually};

use crate::failpoints;
use crate::hook::{Fate, Point};
use crate::run::{run, try_everywhere};
use crate::way::options;

test_support::tests![
    kills_of_a_publisher,
    stops_of_a_publisher,
    kills_of_a_subscriber,
    stops_of_a_subscriber,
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

fn reuse_too_early_is_caught() {
    let point = Some(Point { step: "topic's grants revoked", occurrence: 1 });
    let attempt = || run(publisher::interrupt, Fate::Killed, point).1;
    assert!(attempt());
    plant("reuse-early");
    assert!(catch_unwind(AssertUnwindSafe(attempt)).is_err(), "the run passed");
}
