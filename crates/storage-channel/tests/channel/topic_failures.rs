//! Topics with devices, with new segments, and at the limits of users and descriptors.

use std::sync::atomic::Ordering::SeqCst;

use rustix::process::Resource;
use storage_channel::{Error, Message, Options, STAGED_ROUTE, Subscriber};
use storage_core::{Device, Pool};
use test_support::*;

use crate::faulty_device as faulty;
use crate::peers::*;
use crate::topics::*;

tests![
    a_stopped_subscriber_is_sent_few_new_segments,
    a_subscriber_that_does_not_read_unmaps_old_segments,
    a_device_is_lent_though_a_subscriber_stops_before_the_route_is_agreed,
    staged_copies_wait_for_nobody_and_are_taken_back,
    a_subscriber_without_the_device_is_told_and_goes_on,
    a_subscriber_at_its_descriptor_limit_loses_nothing,
    a_publisher_keeps_descriptors_for_itself,
    only_admitted_users_subscribe,
];

/// A message in a segment of its own, whose pages are freed only all together.
fn in_new_segment(number: usize) -> Message {
    numbered(&Pool::builder(Device::CPU).build().unwrap(), KIB, number)
}

fn a_stopped_subscriber_is_sent_few_new_segments() {
    let (publisher, stopped) = (publisher(1), start(report_each));
    stopped.stop();
    let mut watched = Vec::new();
    for number in 0..40 {
        publish(&publisher, &in_new_segment(number));
        if number == 10 {
            watched.push(census::MemoryWatch::segments_of(census::this_process()));
        }
    }
    watched[0].wait_until_freed();
    assert_eq!(publisher.subscribers().unwrap()[0].missed, 39);
    stopped.resume();
    assert_eq!(next_and_missed(&stopped), (39, 39));
    publish(&publisher, &in_new_segment(40));
    assert_eq!(next_and_missed(&stopped), (40, 39));
}

fn a_subscriber_that_does_not_read_unmaps_old_segments() {
    let (publisher, idle) = (publisher(1), start(report_each));
    (0..40).for_each(|number| publish(&publisher, &in_new_segment(number)));
    eventually("only the newest is mapped", || idle.process().segments() == 1);
    assert_eq!(next_and_missed(&idle), (39, 39));
}

/// A role: like `report_each`, for tensors on the device, and says whether each was copied.
fn report_device(parent: Link) {
    let (_pool, subscriber) = (faulty::pool(), joined());
    parent.say("joined");
    loop {
        parent.expect("next");
        let message = subscriber.recv_timeout(LONG).unwrap();
        let number = str::from_utf8(&message.payload).unwrap().parse().unwrap();
        faulty::assert_on_device(&message.tensors[0], number);
        parent.say(number);
        parent.say(message.copied.len());
    }
}

fn on_device(pool: &Pool, len: usize, number: usize) -> Message {
    Message::new(number.to_string(), [faulty::tensor(pool, len, number)])
}

fn a_device_is_lent_though_a_subscriber_stops_before_the_route_is_agreed() {
    let (publisher, pool) = (publisher(1), faulty::pool());
    let (running, stopped) = (start(report_device), start(report_device));
    stopped.stop();
    for number in 0..100 {
        publish(&publisher, &on_device(&pool, MIB, number));
        assert_eq!(next_and_missed(&running), (number, 0));
    }
    stopped.resume();
    assert_eq!(next_and_missed(&stopped), (99, 0));
}

fn staged_copies_wait_for_nobody_and_are_taken_back() {
    let publisher = Options::new().route(STAGED_ROUTE).publisher(PATH, 1).unwrap();
    let (pool, running, other) = (faulty::pool(), start(report_device), start(report_device));
    // Together these copies are more than the other subscriber's device holds.
    let mut numbers = 0..;
    let mut publish_more = |count| {
        for number in numbers.by_ref().take(count) {
            publish(&publisher, &on_device(&pool, 4 * MIB, number));
            assert_eq!(next_and_missed(&running), (number, 1));
        }
    };
    publish_more(20);
    other.stop();
    publish_more(20);
    // A copy that has waited for over a second is dropped if it is outdated.
    std::thread::sleep(25 * SHORT);
    other.resume();
    assert_eq!(next_and_missed(&other), (39, 1));
}

fn a_subscriber_without_the_device_is_told_and_goes_on() {
    let (publisher, pool) = (publisher(2), faulty::pool());
    let mut lacking = start(|parent| {
        let subscriber = joined();
        parent.say("joined");
        assert_fails!(subscriber.recv_timeout(LONG), Error::Storage(_), "no device", "faulty");
        assert_eq!(next_number(&subscriber), 2);
    });
    publish(&publisher, &on_device(&pool, KIB, 1));
    publish(&publisher, &numbered(&Pool::host(), KIB, 2));
    lacking.join();
    assert_eq!(faulty::IMPORTS.load(SeqCst), 0);
}

fn a_subscriber_at_its_descriptor_limit_loses_nothing() {
    let publisher = publisher(1);
    let mut short = start(|parent| {
        let (subscriber, taken) = (joined(), os::use_up_descriptors(0));
        parent.say("joined");
        assert_fails!(subscriber.recv_timeout(LONG), Error::Storage(_), "ulimit -n");
        parent.ask("publish");
        drop(taken);
        assert_eq!([next_number(&subscriber), next_number(&subscriber)], [1, 2]);
    });
    publish(&publisher, &in_new_segment(1));
    short.on("publish", || publish(&publisher, &in_new_segment(2)));
    short.join();
}

fn a_publisher_keeps_descriptors_for_itself() {
    let _publisher = start(|parent| {
        os::set_limit(Resource::Nofile, 40);
        let publisher = publisher(1);
        publish(&publisher, &numbered(&Pool::host(), KIB, 1));
        parent.say("joined");
        parent.linger();
    });
    let mut admitted: Vec<_> = (0..10).map(|_| joined()).collect();
    let refused = Subscriber::new(PATH).and_then(|it| it.recv_timeout(LONG));
    assert_fails!(refused, Error::Storage(_), "10 subscribers", "ulimit -n");
    admitted.pop();
    eventually("there is room", || Subscriber::new(PATH).is_ok_and(|it| it.publisher().is_some()));
    admitted.iter().for_each(|subscriber| assert_eq!(next_number(subscriber), 1));
}

fn only_admitted_users_subscribe() {
    os::prepare_for_other_users();
    let publisher = Options::new().allow_user(60_001).publisher(PATH, 1).unwrap();
    publish(&publisher, &numbered(&Pool::host(), KIB, 1));
    let receive_as = |user| {
        os::become_user(user);
        Subscriber::new(PATH).and_then(|it| it.recv_timeout(LONG))
    };
    fork(|_| assert_eq!(number_of(&receive_as(60_001).unwrap()), 1)).join();
    fork(|_| assert_fails!(receive_as(60_002), Error::Refused { user: 60_002, .. })).join();
}
