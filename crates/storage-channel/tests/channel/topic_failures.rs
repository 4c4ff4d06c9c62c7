//! Topics with devices, with new segments, and at the limits of users and descriptors.

use std::os::fd::BorrowedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use rustix::net::sockopt::set_socket_send_buffer_size;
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
    a_refusal_is_no_missed_message_and_is_not_sought_again,
    messages_that_a_publisher_leaves_unwritten_count_as_missed,
    unwritten_messages_count_while_an_earlier_one_is_unread,
    a_socket_that_was_full_of_old_news_holds_nothing_up,
    publishers_that_end_without_a_message_push_none_out,
    closing_ends_the_work_for_stopped_subscribers,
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
    thread::sleep(25 * SHORT);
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

/// A role: publishes one message, and has descriptors for ten subscribers.
fn publish_to_ten(parent: Link) {
    os::set_limit(Resource::Nofile, 40);
    let publisher = publisher(1);
    publish(&publisher, &numbered(&Pool::host(), KIB, 1));
    parent.say("joined");
    parent.linger();
}

fn a_publisher_keeps_descriptors_for_itself() {
    let _publisher = start(publish_to_ten);
    let mut admitted: Vec<_> = (0..10).map(|_| joined()).collect();
    let refused = Subscriber::new(PATH).and_then(|it| it.recv_timeout(LONG));
    assert_fails!(refused, Error::Storage(_), "10 subscribers", "ulimit -n");
    admitted.pop();
    eventually("there is room", || Subscriber::new(PATH).is_ok_and(|it| it.publisher().is_some()));
    admitted.iter().for_each(|subscriber| assert_eq!(next_number(subscriber), 1));
}

fn a_refusal_is_no_missed_message_and_is_not_sought_again() {
    let mut first = start(publish_to_ten);
    let mut late = start(|parent| {
        let subscriber = joined();
        parent.say("joined");
        parent.expect("read");
        assert_eq!((subscriber.missed(), next_number(&subscriber)), (0, 1));
        assert_fails!(subscriber.recv_timeout(LONG), Error::Storage(_), "10 subscribers");
        parent.ask("make room");
        // The last attempt may have come before there was room.
        eventually("it is let in", || subscriber.recv_timeout(LONG).is_ok());
        assert_eq!(subscriber.missed(), 0);
    });
    late.stop();
    first.kill();
    let _second = start(publish_to_ten);
    let mut admitted: Vec<_> = (0..10).map(|_| joined()).collect();
    late.resume();
    eventually("no thread runs for 300 ms", || {
        let before = late.process().context_switches();
        thread::sleep(6 * SHORT);
        late.process().context_switches() == before
    });
    late.say("read");
    late.on("make room", || admitted.clear());
    late.join();
}

fn messages_that_a_publisher_leaves_unwritten_count_as_missed() {
    let publish_five = |parent: Link| {
        let publisher = publisher(1);
        parent.say("joined");
        parent.on("publish", || (0..5).for_each(|it| publish(&publisher, &in_new_segment(it))));
        parent.on("close", || publisher.close());
        parent.linger();
    };
    for is_killed in [true, false] {
        let mut source = start(publish_five);
        let mut stopped = start(|parent| {
            let subscriber = joined();
            parent.say("joined");
            parent.expect("count");
            eventually("the publisher has gone", || subscriber.publisher().is_none());
            let received = std::iter::from_fn(|| subscriber.try_recv().unwrap()).count();
            assert_eq!(received as u64 + subscriber.missed(), 5);
        });
        stopped.stop();
        source.ask("publish");
        if is_killed {
            source.kill()
        } else {
            source.ask("close")
        }
        stopped.resume();
        stopped.say("count");
        stopped.join();
    }
}

fn unwritten_messages_count_while_an_earlier_one_is_unread() {
    let mut source = start(|parent| {
        let (publisher, pool) = (publisher(4), faulty::pool());
        parent.say("joined");
        parent.on("publish", || {
            publish(&publisher, &note("written"));
            // These wait for a route, which a stopped subscriber cannot agree to.
            (1..4).for_each(|number| publish(&publisher, &on_device(&pool, KIB, number)));
        });
        parent.linger();
    });
    let mut stopped = start(|parent| {
        let subscriber = joined();
        parent.say("joined");
        parent.expect("count");
        eventually("the publisher has gone", || subscriber.publisher().is_none());
        assert_eq!(subscriber.missed(), 3);
        assert_eq!(subscriber.try_recv().unwrap().unwrap().payload, b"written");
        assert!(subscriber.try_recv().unwrap().is_none());
        assert_eq!(subscriber.missed(), 3);
    });
    stopped.stop();
    source.ask("publish");
    source.kill();
    stopped.resume();
    stopped.say("count");
    stopped.join();
}

fn publishers_that_end_without_a_message_push_none_out() {
    let (first, subscriber) = (publisher(1), joined());
    publish(&first, &note("last frame"));
    drop(first);
    for _ in 0..12 {
        let silent = publisher(1);
        eventually("it has joined", || silent.subscribers().unwrap().len() == 1);
    }
    assert_eq!(subscriber.try_recv().unwrap().unwrap().payload, b"last frame");
    assert_eq!(subscriber.missed(), 0);
}

fn closing_ends_the_work_for_stopped_subscribers() {
    let publisher = Options::new().route(STAGED_ROUTE).publisher(PATH, 1).unwrap();
    let (pool, in_copy, in_handshake) = (faulty::pool(), start(report_device), start(report_each));
    in_handshake.stop();
    publish(&publisher, &on_device(&pool, KIB, 0));
    assert_eq!(next_and_missed(&in_copy), (0, 1));
    in_copy.stop();
    // This is more than a staged copy may have on its way.
    publish(&publisher, &on_device(&pool, 20 * MIB, 1));
    publisher.close();
    drop(pool);
    eventually("no segment is left", || census::this_process().segments() == 0);
}

/// Gives each socket of this process room for only a few packets.
#[allow(unsafe_code, reason = "names the library's descriptors")]
fn shrink_sockets() {
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        let number = entry.unwrap().file_name().to_str().unwrap().parse().unwrap();
        // SAFETY: the descriptor is only passed to the kernel, which refuses one that has closed.
        let _ = set_socket_send_buffer_size(unsafe { BorrowedFd::borrow_raw(number) }, 1);
    }
}

fn a_socket_that_was_full_of_old_news_holds_nothing_up() {
    let (publisher, subscriber) = (publisher(1), start(report_each));
    let lasting = numbered(&Pool::host(), KIB, 0);
    shrink_sockets();
    let deliver = |message: &Message| {
        publish(&publisher, message);
        assert_eq!(next_and_missed(&subscriber), (number_of(message), 0));
    };
    // With one of these counts, the packets that say to forget the segments just fill the socket.
    for count in 4..10 {
        let old: Vec<_> = (0..count).map(in_new_segment).inspect(deliver).collect();
        deliver(&lasting);
        thread::sleep(SHORT);
        subscriber.stop();
        drop(old);
        thread::sleep(SHORT);
        publish(&publisher, &in_new_segment(count));
        thread::sleep(SHORT);
        subscriber.resume();
        assert_eq!(next_and_missed(&subscriber), (count, 0));
    }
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
