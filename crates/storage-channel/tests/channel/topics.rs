//! Topics: who gets which messages, with subscribers and publishers that stop, die and come late.

use std::os::fd::BorrowedFd;
use std::time::Duration;
use std::{fs, thread};

use rustix::event::{PollFd, PollFlags, poll};
use storage_channel::{Error, Kind, Message, Publisher, Subscriber, connect, listen};
use storage_core::host::PrivateMemory;
use storage_core::{Device, Error as CoreError, Pool, StorageMut, Tensor};
use test_support::census::this_process;
use test_support::*;

use crate::peers::*;

tests![
    every_subscriber_gets_the_same_bytes_in_order,
    a_subscriber_keeps_the_newest_and_counts_the_rest,
    a_late_subscriber_gets_the_kept_messages_at_once,
    a_stopped_subscriber_delays_nobody_and_resumes_on_the_newest,
    a_race_for_each_message_has_one_winner,
    a_subscriber_may_come_before_the_folder_and_follows_restarts,
    a_dead_publishers_unread_messages_give_way_to_newer_ones,
    the_descriptor_is_readable_exactly_while_a_message_waits,
    a_private_tensor_is_copied_once_for_all_as_it_was,
    large_payloads_are_taken_back_too,
    an_idle_topic_wakes_no_thread,
    closing_wakes_a_blocked_receive_and_leaves_nothing,
    a_forked_child_neither_uses_nor_disturbs_the_ends,
    bad_arguments_and_wrong_peers_are_named,
];

pub const PATH: &str = "topic";

pub fn publisher(keep: usize) -> Publisher {
    Publisher::new(PATH, keep).unwrap()
}

/// A subscriber that has joined, however busy the machine is.
pub fn joined() -> Subscriber {
    let subscriber = Subscriber::new(PATH).unwrap();
    eventually("it has joined", || subscriber.publisher().is_some());
    subscriber
}

#[track_caller]
pub fn publish(publisher: &Publisher, message: &Message) {
    let receipt = publisher.publish(message).unwrap();
    assert!(receipt.copies.is_empty(), "{receipt:?}");
}

#[track_caller]
pub fn next_number(subscriber: &Subscriber) -> usize {
    number_of(&subscriber.recv_timeout(LONG).unwrap())
}

/// A role: joins, and answers each "next" with a message's number and the count of missed ones.
pub fn report_each(parent: Link) {
    let subscriber = joined();
    parent.say("joined");
    loop {
        parent.expect("next");
        parent.say(next_number(&subscriber));
        parent.say(subscriber.missed());
    }
}

pub fn start(role: fn(Link)) -> Child {
    let child = spawn(role);
    child.expect("joined");
    child
}

#[track_caller]
pub fn next_and_missed(child: &Child) -> (usize, usize) {
    child.say("next");
    (child.number(), child.number())
}

fn lags(publisher: &Publisher) -> Vec<(u64, u64)> {
    let mut lags: Vec<_> =
        publisher.subscribers().unwrap().iter().map(|it| (it.behind, it.missed)).collect();
    lags.sort_unstable();
    lags
}

fn is_readable(fd: BorrowedFd<'_>, timeout: Duration) -> bool {
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout.try_into().unwrap())).unwrap() == 1
}

fn every_subscriber_gets_the_same_bytes_in_order() {
    let (publisher, pool) = (publisher(4), Pool::host());
    let (children, own) = ([start(report_each), start(report_each)], joined());
    let messages: Vec<_> = (0..4).map(|number| numbered(&pool, MIB, number)).collect();
    messages.iter().for_each(|message| publish(&publisher, message));
    for (number, message) in messages.iter().enumerate() {
        children.iter().for_each(|child| assert_eq!(next_and_missed(child), (number, 0)));
        let received = own.recv_timeout(LONG).unwrap();
        assert_eq!(address(received.tensors[0].storage()), address(message.tensors[0].storage()));
    }
    assert_eq!(lags(&publisher), [(0, 0); 3]);
    assert_eq!(own.publisher().unwrap().pid, Some(std::process::id()));
}

fn a_subscriber_keeps_the_newest_and_counts_the_rest() {
    let (publisher, pool) = (publisher(3), pool_of(8 * MIB));
    let subscriber = joined();
    (0..5000).for_each(|number| publish(&publisher, &numbered(&pool, KIB, number)));
    assert_eq!((subscriber.missed(), lags(&publisher)), (4997, vec![(5000, 4997)]));
    assert_eq!(next_number(&subscriber), 4997);
    assert_eq!(lags(&publisher), [(2, 4997)]);
    assert_eq!([next_number(&subscriber), next_number(&subscriber)], [4998, 4999]);
    assert!(subscriber.try_recv().unwrap().is_none());
    (0..3).for_each(|_| publish(&publisher, &note("")));
    assert_pinned(&pool, 0);
}

fn a_late_subscriber_gets_the_kept_messages_at_once() {
    let (publisher, pool) = (publisher(2), Pool::host());
    (0..9).for_each(|number| publish(&publisher, &numbered(&pool, KIB, number)));
    let subscriber = joined();
    for number in [7, 8] {
        assert_eq!(number_of(&subscriber.try_recv().unwrap().unwrap()), number);
    }
    assert_eq!((subscriber.missed(), lags(&publisher)), (0, vec![(0, 0)]));
}

fn a_stopped_subscriber_delays_nobody_and_resumes_on_the_newest() {
    const FRAME: usize = 6 * MIB;
    let (publisher, pool) = (publisher(1), Pool::host());
    let (fast, stopped) = (joined(), start(report_each));
    stopped.stop();
    for number in 0..2000 {
        // Only the last frame is filled, which keeps a debug build quick.
        let mut frame = pool.allocate(FRAME).unwrap();
        frame.as_mut_slice().unwrap().iter_mut().step_by(4096).for_each(|byte| *byte = 1);
        publish(&publisher, &Message::new(number.to_string(), [frame.freeze().into()]));
        assert_eq!(fast.recv_timeout(LONG).unwrap().payload, number.to_string().as_bytes());
    }
    publish(&publisher, &numbered(&pool, FRAME, 2000));
    assert!(this_process().shared_bytes() < 64 * MIB, "{}", this_process().shared_bytes());
    assert_eq!((next_number(&fast), fast.missed()), (2000, 0));
    assert_eq!(lags(&publisher), [(0, 0), (2001, 2000)]);
    stopped.resume();
    assert_eq!(next_and_missed(&stopped), (2000, 2000));
}

fn a_race_for_each_message_has_one_winner() {
    const LAST: usize = 30_000;
    let (publisher, pool) = (publisher(1), pool_of(2 * MIB));
    let mut racer = start(|parent| {
        let (subscriber, mut received) = (joined(), Vec::new());
        parent.say("joined");
        while received.last() != Some(&LAST) {
            received.push(next_number(&subscriber));
        }
        assert!(received.is_sorted_by(|a, b| a < b));
        assert_eq!(received.len() + subscriber.missed() as usize, LAST + 1);
        parent.say(subscriber.missed());
        parent.linger();
    });
    (0..=LAST).for_each(|number| publish(&publisher, &numbered(&pool, 256, number)));
    let missed = racer.number() as u64;
    assert_eq!(lags(&publisher), [(0, missed)]);
    publish(&publisher, &note(""));
    assert_pinned(&pool, 0);
    racer.kill();
    eventually("the subscriber is unlisted", || lags(&publisher).is_empty());
}

/// A role: publishes each number that it is told, with a `keep` of 2.
fn publish_on_demand(parent: Link) {
    let path = String::from_utf8(parent.recv().0).unwrap();
    let (publisher, pool) = (Publisher::new(path, 2).unwrap(), Pool::host());
    eventually("a subscriber has come", || !publisher.subscribers().unwrap().is_empty());
    loop {
        publish(&publisher, &numbered(&pool, KIB, parent.number()));
        parent.say("done");
    }
}

fn camera(path: &str, numbers: &[usize]) -> Child {
    let camera = spawn(publish_on_demand);
    camera.say(path);
    numbers.iter().for_each(|number| camera.ask(&number.to_string()));
    camera
}

fn a_subscriber_may_come_before_the_folder_and_follows_restarts() {
    let subscriber = Subscriber::new("later/topic").unwrap();
    assert_fails!(subscriber.recv_timeout(SHORT), Error::Timeout);
    assert!(subscriber.publisher().is_none());
    fs::create_dir("later").unwrap();
    thread::scope(|scope| {
        let frames = scope.spawn(|| [(); 12].map(|()| subscriber.recv_timeout(LONG).unwrap()));
        for number in 0..12 {
            let mut camera = camera("later/topic", &[number]);
            eventually("it is read", || !subscriber.poll(Duration::ZERO).unwrap());
            camera.kill();
        }
        let frames = frames.join().unwrap();
        assert!(frames.iter().map(number_of).eq(0..12), "each outlives its publisher");
    });
    assert_eq!(subscriber.missed(), 0);
}

fn a_dead_publishers_unread_messages_give_way_to_newer_ones() {
    let subscriber = Subscriber::new(PATH).unwrap();
    camera(PATH, &[1, 2, 3]).kill();
    let _second = camera(PATH, &[4]);
    eventually("it has joined", || subscriber.publisher().is_some());
    assert_eq!([next_number(&subscriber), next_number(&subscriber)], [3, 4]);
    assert_eq!(subscriber.missed(), 2);
}

fn the_descriptor_is_readable_exactly_while_a_message_waits() {
    let subscriber = Subscriber::new(PATH).unwrap();
    let fd = subscriber.poll_fd().unwrap();
    for round in 0..3 {
        let camera = camera(PATH, &[]);
        eventually("it has joined", || subscriber.publisher().is_some());
        eventually("the descriptor is quiet", || !is_readable(fd, Duration::ZERO));
        assert!(!subscriber.poll(SHORT).unwrap());
        (0..5).for_each(|number| camera.ask(&number.to_string()));
        assert!(is_readable(fd, LONG) && subscriber.poll(Duration::ZERO).unwrap());
        assert_eq!(next_number(&subscriber), 3);
        drop(camera);
        assert!(is_readable(fd, Duration::ZERO));
        assert_eq!((next_number(&subscriber), subscriber.missed()), (4, 3 * round + 3));
        eventually("the publisher has gone", || subscriber.publisher().is_none());
        assert!(subscriber.try_recv().unwrap().is_none() && !is_readable(fd, SHORT));
    }
}

fn a_private_tensor_is_copied_once_for_all_as_it_was() {
    let (publisher, lent) = (publisher(1), filled(&Pool::host(), KIB, 1));
    let private = StorageMut::adopt(PrivateMemory::from(vec![7u8; KIB]), Device::CPU).unwrap();
    let private = Tensor::from(private.freeze());
    let (early, message) = (joined(), Message::new("", [lent.into(), private]));
    let receipt = publisher.publish(&message).unwrap();
    assert_eq!(receipt.copies.iter().map(|it| it.tensor).collect::<Vec<_>>(), [1]);
    let [one, other] = [early, joined()].map(|it| it.recv_timeout(LONG).unwrap());
    assert_eq!((&one.copied[..], one.tensors[1].as_bytes().unwrap()), (&[1][..], &[7; KIB][..]));
    assert_eq!(address(one.tensors[1].storage()), address(other.tensors[1].storage()));

    let subscriber = joined();
    publish(&publisher, &one);
    assert!(subscriber.recv_timeout(LONG).unwrap().copied.is_empty(), "it was passed on as it is");
    let strict = storage_channel::Options::new().strict(true).publisher("strict", 1).unwrap();
    assert_fails!(strict.publish(&message), Error::Storage(CoreError::NotLendable { .. }));
}

fn large_payloads_are_taken_back_too() {
    let (publisher, mut payload) = (publisher(2), vec![0; MIB]);
    let subscriber = joined();
    for number in 0..200 {
        fill(&mut payload, number);
        publish(&publisher, &Message::new(&payload[..], []));
    }
    assert!(this_process().shared_bytes() < 16 * MIB, "{}", this_process().shared_bytes());
    for number in [198, 199] {
        assert_filled(Ok(&subscriber.recv_timeout(LONG).unwrap().payload), number);
    }
}

fn an_idle_topic_wakes_no_thread() {
    let mut idle = start(|parent| {
        let (publisher, subscriber) = (publisher(1), joined());
        publish(&publisher, &note("once"));
        subscriber.recv().unwrap();
        parent.say("joined");
        subscriber.recv().unwrap();
    });
    eventually("no thread runs for 200 ms", || {
        let before = idle.process().context_switches();
        thread::sleep(4 * SHORT);
        idle.process().context_switches() == before
    });
    idle.kill();
}

fn closing_wakes_a_blocked_receive_and_leaves_nothing() {
    let round = |is_published| {
        let publisher = Publisher::new(if is_published { PATH } else { "other" }, 1).unwrap();
        let subscriber = if is_published { joined() } else { Subscriber::new(PATH).unwrap() };
        subscriber.poll_fd().unwrap();
        thread::scope(|scope| {
            let blocked = scope.spawn(|| subscriber.recv_timeout(LONG));
            thread::sleep(SHORT);
            subscriber.close();
            assert_fails!(blocked.join().unwrap(), Error::Closed);
        });
        publisher.close();
        assert!(!publisher.path().exists());
        assert_fails!(publisher.publish(&note("")), Error::Closed);
    };
    let census = || (this_process().descriptors(), this_process().mappings());
    drop(storage_channel::pair().unwrap().0.try_recv());
    let before = census();
    [true, false].into_iter().for_each(round);
    eventually("all is given back", || census() == before);
}

fn a_forked_child_neither_uses_nor_disturbs_the_ends() {
    let (publisher, pool) = (publisher(1), pool_of(2 * MIB));
    let subscriber = joined();
    publish(&publisher, &numbered(&pool, MIB, 1));
    let mut ends = Some((publisher, subscriber));
    let child = fork(|parent| {
        let (publisher, subscriber) = ends.as_ref().unwrap();
        assert_fails!(publisher.publish(&note("")), Error::Storage(_), "inherited through fork");
        assert_fails!(subscriber.try_recv(), Error::Storage(_), "inherited through fork");
        parent.on("look", || ());
        parent.on("drop", || drop(ends.take()));
        parent.linger();
    });
    let (publisher, subscriber) = ends.unwrap();
    child.ask("look");
    publish(&publisher, &note("next"));
    assert_pinned(&pool, 0);
    child.ask("drop");
    assert_eq!(subscriber.recv_timeout(LONG).unwrap().payload, b"next");
    assert!(joined().poll(LONG).unwrap());
}

fn bad_arguments_and_wrong_peers_are_named() {
    for keep in [0, Publisher::MAX_KEEP + 1] {
        assert_fails!(Publisher::new(PATH, keep), Error::Storage(_), "keep");
    }
    let publisher = publisher(1);
    assert_fails!(Publisher::new(PATH, 1), Error::CannotListen { .. });
    assert_fails!(publisher.publish(&note("").with_kind(Kind(255))), Error::Storage(_), "reserved");

    publish(&publisher, &numbered(&Pool::host(), KIB, 1));
    let plain = connect(PATH).unwrap();
    assert_fails!(plain.recv_timeout(LONG), Error::Storage(_), "publishes a topic");

    fs::write("file", "text").unwrap();
    assert_fails!(Subscriber::new("file"), Error::NoListener { .. }, "not a socket");
    let subscriber = Subscriber::new("later").unwrap();
    fs::write("later", "text").unwrap();
    assert!(is_readable(subscriber.poll_fd().unwrap(), LONG));
    assert_fails!(subscriber.recv_timeout(LONG), Error::NoListener { .. }, "not a socket");

    let subscriber = Subscriber::new("listener").unwrap();
    let _accepted = listen("listener").unwrap().accept_timeout(LONG).unwrap();
    assert_fails!(subscriber.recv_timeout(LONG), Error::Storage(_), "listens for connections");
}
