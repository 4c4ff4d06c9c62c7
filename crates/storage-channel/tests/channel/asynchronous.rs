//! The ends for tokio. Each test has a runtime of one thread, so a call that blocked would hang it.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use storage_channel::{AsyncConnection, AsyncListener, AsyncSubscriber, Connection, Error};
use storage_channel::{Options, Publisher, Subscriber, connect, listen};
use storage_core::{Pool, Stream};
use test_support::*;
use tokio::time::timeout;

use crate::faulty_device::{self as faulty, IS_BUSY};
use crate::peers::*;

tests![
    a_listener_serves_several_clients_at_once,
    no_wake_is_lost_at_a_capacity_of_one,
    a_cancelled_send_has_sent_nothing_and_leaves_no_thread_waiting,
    a_send_waits_for_room_without_the_blocking_pool,
    waiting_calls_use_no_processor_and_end_when_the_peer_is_killed,
    closing_ends_the_waiting_calls,
    a_send_waits_for_the_byte_capacity,
    a_send_waits_for_a_stream_and_for_a_route_while_other_tasks_run,
    a_subscriber_comes_first_and_follows_a_killed_publisher,
];

fn run(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { timeout(LONG / 2, test).await.expect("a wake was lost") });
}

fn ours(end: Connection) -> Arc<AsyncConnection> {
    Arc::new(AsyncConnection::new(end).unwrap())
}

/// Asserts that `call` has to wait, and cancels it.
async fn assert_waits<T>(call: impl Future<Output = T>) {
    assert!(timeout(SHORT, call).await.is_err());
}

fn a_listener_serves_several_clients_at_once() {
    run(async {
        let listener = AsyncListener::new(listen("server.sock").unwrap()).unwrap();
        assert_waits(listener.accept()).await;
        let clients = [(); 3].map(|()| {
            spawn(|parent| {
                let end = connect("server.sock").unwrap();
                lend(&end, &numbered(&Pool::host(), KIB, 4));
                assert_eq!(number_of(&next(&end)), 4);
                parent.on("leave", || ());
            })
        });
        let mut tasks = Vec::new();
        for _ in &clients {
            let end = listener.accept().await.unwrap();
            tasks.push(tokio::spawn(async move {
                let receipt = end.send(&end.recv().await.unwrap()).await.unwrap();
                assert!(receipt.copies.is_empty());
                end
            }));
        }
        let mut ends = Vec::new();
        for task in tasks {
            ends.push(task.await.unwrap());
        }
        for mut client in clients {
            client.ask("leave");
            client.join();
        }
        for end in ends {
            assert_fails!(end.recv().await, Error::Closed);
        }
    });
}

fn no_wake_is_lost_at_a_capacity_of_one() {
    const MESSAGES: usize = 1000;
    let (_mirror, end) = peer_with(&Options::new().capacity(1), mirror);
    run(async {
        let end = ours(end);
        for first in [0, MESSAGES] {
            let (end, pool) = (end.clone(), Pool::host());
            tokio::spawn(async move {
                for number in first..first + MESSAGES {
                    end.send(&numbered(&pool, 64, number)).await.unwrap();
                }
            });
        }
        let mut due = [0, MESSAGES];
        for _ in 0..2 * MESSAGES {
            let number = number_of(&end.recv().await.unwrap());
            assert_eq!(number, due[number / MESSAGES]);
            due[number / MESSAGES] += 1;
        }
    });
}

fn a_cancelled_send_has_sent_nothing_and_leaves_no_thread_waiting() {
    let (here, there) = Options::new().capacity(1).pair().unwrap();
    let mut kept = None;
    // A runtime's drop waits for its blocking threads, and the connection is still open then.
    run(async {
        let here = kept.insert(ours(here));
        here.send(&note("first")).await.unwrap();
        assert_waits(here.send(&note("cancelled"))).await;
        assert_eq!(next(&there).payload, b"first");
        here.send(&note("second")).await.unwrap();
        assert_waits(here.send(&note("cancelled"))).await;
    });
    assert_eq!(next(&there).payload, b"second");
    assert!(there.try_recv().unwrap().is_none());
}

fn a_send_waits_for_room_without_the_blocking_pool() {
    let (child, end) = peer_with(&Options::new().capacity(1), |parent| {
        let end = take_end(&parent);
        parent.expect("start");
        let (_sender, receiver) = end.split().unwrap();
        for _ in 0..2 {
            receiver.recv().unwrap();
            parent.expect("go on");
        }
        drop(receiver);
        parent.linger();
    });
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_all().max_blocking_threads(1).build().unwrap();
    let (_release, occupied) = std::sync::mpsc::channel::<()>();
    runtime.spawn_blocking(move || occupied.recv());
    runtime.block_on(async {
        let (end, message) = (ours(end), note("any"));
        end.send(&message).await.unwrap();
        // The peer uses its end for the first time, then receives again, then stops receiving.
        for (word, is_open) in [("start", true), ("go on", true), ("go on", false)] {
            let mut send = std::pin::pin!(end.send(&message));
            assert_waits(&mut send).await;
            child.say(word);
            // Unlike `timeout`, this does not give the send another look when the time is up.
            let sent = tokio::select! {
                biased;
                () = tokio::time::sleep(LONG / 2) => panic!("a wake was lost"),
                sent = send => sent,
            };
            if is_open {
                sent.unwrap();
            } else {
                assert_fails!(sent, Error::Closed);
            }
        }
    });
}

fn waiting_calls_use_no_processor_and_end_when_the_peer_is_killed() {
    let (mut waiter, mut victim) = (
        spawn(|parent| {
            run(async {
                let end = ours(take_end_with(&Options::new().capacity(1), &parent));
                let listener = AsyncListener::new(listen("idle.sock").unwrap()).unwrap();
                let message = end.recv().await.unwrap();
                end.send(&message).await.unwrap();
                parent.say("waiting");
                tokio::spawn(async move { listener.accept().await.map(drop) });
                let (sent, received) = tokio::join!(end.send(&message), end.recv());
                assert_fails!(sent, Error::Closed);
                assert_fails!(received, Error::Closed);
            });
        }),
        spawn(|parent| {
            let end = take_end(&parent);
            lend(&end, &note("hello"));
            parent.linger();
        }),
    );
    introduce(&waiter, &victim);
    waiter.expect("waiting");
    waiter.process().wait_until_asleep();
    eventually("nothing wakes the waiter", || {
        let before = waiter.process().context_switches();
        std::thread::sleep(4 * SHORT);
        waiter.process().context_switches() == before
    });
    victim.kill();
    waiter.join();
}

fn closing_ends_the_waiting_calls() {
    let (here, _there) = Options::new().capacity(1).pair().unwrap();
    run(async {
        let (end, message) = (ours(here), note("unread"));
        let subscriber = AsyncSubscriber::new(Subscriber::new("absent.sock").unwrap()).unwrap();
        end.send(&message).await.unwrap();
        let close = async {
            tokio::time::sleep(SHORT).await;
            end.get_ref().close();
            subscriber.get_ref().close();
        };
        let outcomes = tokio::join!(end.send(&message), end.recv(), subscriber.recv(), close);
        assert_fails!(outcomes.0, Error::Closed);
        assert_fails!(outcomes.1, Error::Closed);
        assert_fails!(outcomes.2, Error::Closed);
    });
}

fn a_send_waits_for_the_byte_capacity() {
    let (here, there) = Options::new().byte_capacity(MIB).pair().unwrap();
    run(async {
        let (here, there) = (ours(here), ours(there));
        let [first, second] = [1, 2].map(|number| numbered(&Pool::host(), MIB, number));
        here.send(&first).await.unwrap();
        let held = there.recv().await.unwrap();
        let release = async {
            assert_waits(there.recv()).await;
            drop(held);
        };
        tokio::join!(here.send(&second), release).0.unwrap();
        assert_eq!(number_of(&there.recv().await.unwrap()), 2);
    });
}

fn a_send_waits_for_a_stream_and_for_a_route_while_other_tasks_run() {
    let (mut child, end) = peer(|parent| {
        let (_pool, end) = (faulty::pool(), take_end(&parent));
        parent.expect("answer");
        faulty::assert_on_device(&next(&end).tensors[0], 1);
    });
    let tensor = faulty::tensor(&faulty::pool(), KIB, 1);
    tensor.storage().record_stream(Stream::DEFAULT);
    IS_BUSY.store(true, SeqCst);
    run(async {
        let (end, message) = (ours(end), tensor.into());
        let others = async {
            tokio::time::sleep(SHORT).await;
            IS_BUSY.store(false, SeqCst);
            tokio::time::sleep(SHORT).await;
            child.say("answer");
        };
        assert!(tokio::join!(end.send(&message), others).0.unwrap().copies.is_empty());
        child.join();
    });
}

fn a_subscriber_comes_first_and_follows_a_killed_publisher() {
    const LAST: usize = 2000;
    run(async {
        let subscriber = AsyncSubscriber::new(Subscriber::new("topic.sock").unwrap()).unwrap();
        for first in [1, LAST + 1] {
            assert_waits(subscriber.recv()).await;
            let mut publisher = spawn(|parent| {
                let (publisher, first) =
                    (Publisher::new("topic.sock", 1).unwrap(), parent.number());
                eventually("it has joined", || !publisher.subscribers().unwrap().is_empty());
                let pool = Pool::host();
                for number in first..first + LAST {
                    publisher.publish(&numbered(&pool, 64, number)).unwrap();
                }
                parent.linger();
            });
            publisher.say(first);
            let mut last = first - 1;
            while last < first + LAST - 1 {
                let number = number_of(&subscriber.recv().await.unwrap());
                assert!(number > last);
                last = number;
            }
            publisher.kill();
        }
    });
}
