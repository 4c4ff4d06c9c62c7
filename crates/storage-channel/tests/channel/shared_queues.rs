//! What a shared queue delivers, with producers and consumers in other processes.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use storage_channel::{Consumer, Error, Limit, Message, Options, Producer, shared_queue};
use storage_core::{Error as CoreError, Pool};
use test_support::census::{MemoryWatch, this_process};
use test_support::*;

use crate::peers::*;

tests![
    many_consumers_get_each_message_once_in_its_producers_order,
    a_send_that_ended_before_another_began_comes_first,
    payloads_of_every_size_arrive_whole,
    a_backlog_arrives_after_its_producer_was_killed,
    an_end_works_from_its_descriptors_and_others_are_refused,
    a_full_queue_holds_a_producer_back_until_its_last_consumer_dies,
    a_send_that_finds_no_room_lends_nothing,
    at_the_descriptor_limit_a_consumer_fails_and_leaves_the_message_to_others,
    an_attached_file_is_closed_as_soon_as_its_receiver_closes_it,
    the_descriptor_is_readable_exactly_while_a_message_waits,
    join_waits_for_live_consumers_and_not_for_killed_ones,
    join_never_succeeds_for_messages_that_no_consumer_is_left_to_read,
    join_succeeds_though_the_last_consumer_ends_just_after_its_task,
    a_task_that_another_process_finishes_is_not_mistaken_for_a_killed_consumers,
    a_task_can_be_forgotten_after_another_process_has_finished_one_in_its_name,
    a_segment_is_freed_once_its_messages_are_read_though_others_are_unread,
];

fn take(consumer: &Consumer) -> Message {
    consumer.recv_timeout(LONG).unwrap()
}

fn many_consumers_get_each_message_once_in_its_producers_order() {
    const EACH: usize = 2000;
    for capacity in [None, Some(3)] {
        let (producer, consumer) = shared_queue(capacity).unwrap();
        let mut producers = [0, EACH, 2 * EACH].map(|first| {
            fork(|_| {
                let pool = Pool::host();
                let send =
                    |n| assert!(producer.send(&numbered(&pool, KIB, n)).unwrap().copies.is_empty());
                thread::scope(|scope| {
                    scope.spawn(|| (first..first + EACH / 2).for_each(send));
                    (first + EACH / 2..first + EACH).for_each(send);
                });
            })
        });
        drop(producer);
        let consume = |parent: Link| {
            let mut numbers = Vec::new();
            loop {
                assert!(consumer.unread() <= capacity.unwrap_or(usize::MAX));
                match consumer.recv_timeout(LONG) {
                    Err(Error::Closed) => break,
                    message => numbers.push(number_of(&message.unwrap())),
                }
            }
            parent.say(numbers.len());
            numbers.iter().for_each(|number| parent.say(number));
        };
        let mut all = Vec::new();
        for consumer in [(); 3].map(|()| fork(consume)) {
            let share: Vec<_> = (0..consumer.number()).map(|_| consumer.number()).collect();
            assert!(
                (0..6).all(|thread| share.iter().filter(|&n| n * 2 / EACH == thread).is_sorted())
            );
            all.extend(share);
        }
        producers.iter_mut().for_each(Child::join);
        all.sort_unstable();
        assert_eq!(all, Vec::from_iter(0..3 * EACH));
    }
}

fn a_send_that_ended_before_another_began_comes_first() {
    let (producer, consumer) = shared_queue(None).unwrap();
    let relay = |parent: Link| loop {
        producer.send(&note(&parent.number().to_string())).unwrap();
        parent.say("sent");
    };
    let producers = [(); 3].map(|()| fork(relay));
    for number in 0..300 {
        producers[number * number / 7 % 3].say(number);
        producers[number * number / 7 % 3].expect("sent");
    }
    assert_eq!((producer.unread(), consumer.unread()), (300, 300));
    (0..300).for_each(|number| assert_eq!(take(&consumer).payload, number.to_string().as_bytes()));
}

fn payloads_of_every_size_arrive_whole() {
    let around = |bits: u32| [-33, -1, 0, 1].map(|by| (1usize << bits).saturating_add_signed(by));
    let lens = || (1..40).chain((6..=23).flat_map(around));
    for capacity in [None, Some(1)] {
        let (producer, consumer) = shared_queue(capacity).unwrap();
        let mut sender = fork(|_| {
            for len in lens() {
                let mut message = Message::new(vec![0; len], []);
                fill(&mut message.payload, len);
                producer.send(&message).unwrap();
            }
        });
        for len in lens() {
            let payload = take(&consumer).payload;
            assert_eq!(payload.len(), len);
            assert_filled(Ok(&payload), len);
        }
        sender.join();
    }
}

fn a_backlog_arrives_after_its_producer_was_killed() {
    const COUNT: usize = 50_000;
    let (producer, consumer) = shared_queue(None).unwrap();
    let mut sender = fork(move |parent| {
        let pool = Pool::host();
        let send = |n| assert!(producer.send(&numbered(&pool, 64, n)).unwrap().copies.is_empty());
        parent.on("send", || (0..COUNT).for_each(send));
        parent.linger();
    });
    sender.ask("send");
    sender.kill();
    assert_eq!(consumer.unread(), COUNT);
    (0..COUNT).for_each(|number| assert_eq!(number_of(&take(&consumer)), number));
    assert_fails!(consumer.recv_timeout(LONG), Error::Closed);
}

fn an_end_works_from_its_descriptors_and_others_are_refused() {
    let (producer, consumer) = shared_queue(Some(1)).unwrap();
    let own = |all: Vec<_>| {
        Vec::from_iter(
            all.iter().map(|fd: &std::os::fd::BorrowedFd<'_>| fd.try_clone_to_owned().unwrap()),
        )
    };
    let sender = spawn(|parent| {
        let producer = Options::new().open_producer(parent.recv().1).unwrap();
        (0..3).for_each(|n| drop(producer.send(&numbered(&Pool::host(), KIB, n)).unwrap()));
    });
    let mut receiver = spawn(|parent| {
        let consumer = Options::new().open_consumer(parent.recv().1).unwrap();
        (0..3).for_each(|number| assert_eq!(number_of(&take(&consumer)), number));
        assert_fails!(consumer.recv_timeout(LONG), Error::Closed);
    });
    sender.send(b"end", &own(producer.descriptors()));
    receiver.send(b"end", &own(consumer.descriptors()));
    let mut reversed = own(producer.descriptors());
    reversed.reverse();
    assert_fails!(Options::new().open_producer(reversed), _, "shared queue's end");
    assert_fails!(Options::new().open_consumer(Vec::new()), _, "shared queue's end");
    assert_fails!(shared_queue(Some(0)), _, "pass None");
    drop(producer);
    receiver.join();
}

fn a_full_queue_holds_a_producer_back_until_its_last_consumer_dies() {
    let ((producer, consumer), pool) = (shared_queue(Some(1)).unwrap(), pool_of(2 * MIB));
    let mut receiver = fork(move |parent| {
        let _consumer = consumer;
        parent.linger();
    });
    producer.send(&numbered(&pool, MIB, 1)).unwrap();
    assert_fails!(producer.send_timeout(&note("no room"), SHORT), Error::Full(Limit::Messages(1)));
    thread::scope(|scope| {
        let waiter = scope.spawn(|| producer.send(&note("no room")));
        this_process().wait_until_asleep();
        receiver.kill();
        assert_fails!(waiter.join().unwrap(), Error::Closed);
    });
    assert_pinned(&pool, 0);
}

fn a_send_that_finds_no_room_lends_nothing() {
    let ((producer, consumer), pool) = (shared_queue(Some(1)).unwrap(), pool_of(2 * MIB));
    let message = numbered(&pool, MIB, 1);
    let sent = thread::scope(|scope| {
        let race = || (0..20_000).filter(|_| producer.try_send(&message).is_ok()).count();
        let racers = [(); 3].map(|()| scope.spawn(race));
        let mut received = 0;
        while !racers.iter().all(|racer| racer.is_finished()) || consumer.unread() > 0 {
            received += consumer.try_recv().unwrap().iter().count();
        }
        (racers.map(|racer| racer.join().unwrap()).iter().sum::<usize>(), received)
    });
    assert_eq!(sent.0, sent.1);
    drop(message);
    assert_pinned(&pool, 0);
}

fn at_the_descriptor_limit_a_consumer_fails_and_leaves_the_message_to_others() {
    let (producer, consumer) = shared_queue(None).unwrap();
    let tensors = || (0..20).map(|n| filled(&pool_of(KIB), 8, n).into());
    let send = || drop(producer.send(&Message::new("", Vec::from_iter(tensors()))).unwrap());
    let check =
        |message: Message| (0..20).for_each(|n| assert_filled(message.tensors[n].as_bytes(), n));
    fork(|_| [(); 2].iter().for_each(|()| send())).join();
    fork(|_| {
        let mut files = os::use_up_descriptors(0);
        assert_fails!(consumer.try_recv(), Error::Storage(CoreError::DescriptorLimit { .. }));
        assert_eq!(consumer.unread(), 2);
        check(loop {
            files.pop().unwrap();
            match consumer.recv_timeout(SHORT) {
                Err(Error::Storage(CoreError::DescriptorLimit { .. })) => {}
                outcome => break outcome.unwrap(),
            }
        });
    })
    .join();
    check(take(&consumer));
}

fn an_attached_file_is_closed_as_soon_as_its_receiver_closes_it() {
    let ((producer, consumer), (mut near, far)) =
        (shared_queue(None).unwrap(), UnixStream::pair().unwrap());
    fork(move |_| {
        let mut message = note("with a socket");
        message.descriptors.push(Arc::new(OwnedFd::from(far)));
        producer.send(&message).unwrap();
    })
    .join();
    UnixStream::from(take(&consumer).descriptors[0].try_clone().unwrap()).write_all(b"hi").unwrap();
    near.set_nonblocking(true).unwrap();
    let mut text = String::new();
    near.read_to_string(&mut text).unwrap();
    assert_eq!(text, "hi");
}

fn the_descriptor_is_readable_exactly_while_a_message_waits() {
    const COUNT: usize = 5000;
    let (producer, consumer) = shared_queue(Some(4)).unwrap();
    producer.send(&note("before anybody polls")).unwrap();
    take(&consumer);
    let fd = consumer.poll_fd().unwrap();
    let is_readable = |timeout: std::time::Duration| {
        poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout.try_into().unwrap())) == Ok(1)
    };
    assert!(!is_readable(SHORT));
    let mut sender = fork(|_| (0..COUNT).for_each(|_| drop(producer.send(&note("ring")).unwrap())));
    for _ in 0..COUNT {
        assert!(is_readable(LONG));
        // A byte can be left only by a producer that stalls for 50 ms in the middle of ringing.
        take(&consumer);
    }
    sender.join();
    assert!(consumer.try_recv().unwrap().is_none() && !is_readable(SHORT));
    drop(producer);
    assert!(is_readable(LONG));
}

fn join_waits_for_live_consumers_and_not_for_killed_ones() {
    let (producer, consumer) = shared_queue(None).unwrap();
    producer.join(LONG).unwrap();
    assert_fails!(consumer.task_done(), _, "too many times");
    (0..3).for_each(|_| drop(producer.send(&note("task")).unwrap()));
    let work = |parent: Link| {
        parent.on("take", || take(&consumer));
        parent.on("finish", || consumer.task_done().unwrap());
    };
    let [finisher, mut victim, idle] = [(); 3].map(|()| fork(work));
    [&finisher, &victim].iter().for_each(|worker| worker.ask("take"));
    finisher.ask("finish");
    victim.kill();
    assert_fails!(producer.join(SHORT), Error::Timeout);
    idle.ask("take");
    idle.stop();
    assert_fails!(producer.join(SHORT), Error::Timeout);
    idle.resume();
    idle.ask("finish");
    producer.join(LONG).unwrap();
}

fn join_never_succeeds_for_messages_that_no_consumer_is_left_to_read() {
    for has_sent_again in [false, true] {
        let (producer, consumer) = shared_queue(None).unwrap();
        producer.send(&note("task")).unwrap();
        drop(consumer);
        if has_sent_again {
            assert_fails!(producer.send(&note("late")), Error::Closed);
        }
        (0..2).for_each(|_| assert_fails!(producer.join(LONG), Error::Closed));
    }
}

fn join_succeeds_though_the_last_consumer_ends_just_after_its_task() {
    // On one core, the consumer does all of its work between two instructions of the producer.
    os::stay_on_this_core();
    for _ in 0..100 {
        let (producer, consumer) = shared_queue(None).unwrap();
        producer.send(&note("task")).unwrap();
        take(&consumer);
        thread::scope(|scope| {
            scope.spawn(move || {
                thread::sleep(SHORT / 100);
                consumer.task_done().unwrap();
            });
            let mut attempts = std::iter::repeat_with(|| producer.join(Duration::ZERO));
            attempts.find(|it| !matches!(it, Err(Error::Timeout))).unwrap().unwrap();
        });
    }
}

fn a_task_that_another_process_finishes_is_not_mistaken_for_a_killed_consumers() {
    let (producer, consumer) = shared_queue(None).unwrap();
    let [mut victim, _taker] = [(); 2].map(|()| holding_a_task(&producer, &consumer));
    victim.kill();
    assert_fails!(producer.join(SHORT), Error::Timeout);
    consumer.task_done().unwrap();
    producer.join(SHORT).unwrap();
}

fn a_task_can_be_forgotten_after_another_process_has_finished_one_in_its_name() {
    let (producer, consumer) = shared_queue(None).unwrap();
    let [first, _second] = [(); 2].map(|()| holding_a_task(&producer, &consumer));
    consumer.task_done().unwrap();
    assert_fails!(producer.join(SHORT), Error::Timeout);
    first.ask("forget");
    producer.join(SHORT).unwrap();
}

/// A child that has taken a new message, and forgets that task when it is asked to.
fn holding_a_task(producer: &Producer, consumer: &Consumer) -> Child {
    producer.send(&note("task")).unwrap();
    let child = fork(|parent| {
        parent.on("take", || take(consumer));
        parent.on("forget", || consumer.forget_task());
        parent.linger()
    });
    child.ask("take");
    child
}

fn a_segment_is_freed_once_its_messages_are_read_though_others_are_unread() {
    let (producer, consumer) = shared_queue(None).unwrap();
    let send = |parent: Link| {
        let pool = Pool::host();
        // The segment is parked before the other producer's, and its message comes after.
        parent.on("send", || producer.send(&numbered(&pool, KIB, 1)).unwrap());
        parent.on("send", || producer.send(&numbered(&pool, KIB, 2)).unwrap());
        parent.linger();
    };
    let [mut first, mut second] = [(); 2].map(|()| fork(send));
    [&first, &second, &first].iter().for_each(|sender| sender.ask("send"));
    let mut watches = [&first, &second].map(|it| MemoryWatch::segments_of(it.process()));
    first.kill();
    second.kill();
    (0..2).for_each(|_| assert_eq!(number_of(&take(&consumer)), 1));
    watches[1].wait_until_freed();
    assert_eq!(number_of(&take(&consumer)), 2);
    watches[0].wait_until_freed();
}
