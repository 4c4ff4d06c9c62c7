//! Route policy: a rejection that may pass is tried again, and a back end's delay or panic stays
//! with the connection that met it.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use storage_channel::{Connection, Error, Limit, Message, Options, STAGED_ROUTE};
use storage_core::Error as CoreError;
use test_support::*;

use crate::faulty_device::{self as faulty, IMPORTS, IS_FULL, REFUSES_IMPORTS, STALLS_IMPORTS};
use crate::peers::*;

tests![
    a_connection_lends_again_after_the_senders_device_was_full,
    a_connection_lends_again_after_the_receivers_driver_refused_a_probe,
    a_route_that_is_always_refused_is_probed_ever_more_rarely,
    a_slow_import_delays_neither_the_news_of_another_peers_death_nor_a_fork,
    closing_a_receiver_during_an_import_blames_nobody_and_spares_the_sender,
    a_panic_at_the_sender_is_an_error_that_names_the_back_end,
    a_panic_at_the_receiver_is_an_error_that_names_the_back_end,
    try_send_by_staged_copy_does_not_wait_for_a_stopped_peer,
];

/// Sends `message`, which has to be copied, and returns the reason.
#[track_caller]
fn copy(end: &Connection, message: &Message) -> String {
    end.send_timeout(message, LONG).unwrap().copies.remove(0).reason
}

/// A role: checks the device tensors that arrive, and obeys "refuse", "accept" and "panic in ...".
fn receive_on_device(parent: Link) {
    let (_pool, end) = (faulty::pool(), take_end(&parent));
    while let Ok(message) = end.recv() {
        message.tensors.iter().for_each(|tensor| faulty::assert_on_device(tensor, 1));
        match str::from_utf8(&message.payload).unwrap() {
            "" => continue,
            "refuse" => REFUSES_IMPORTS.store(true, SeqCst),
            "accept" => REFUSES_IMPORTS.store(false, SeqCst),
            "count" => {}
            call => faulty::panic_in(call.strip_prefix("panic in ").unwrap()),
        }
        lend(&end, &note(&IMPORTS.load(SeqCst).to_string()));
    }
}

/// Has [`receive_on_device`] obey `order`, and returns how many imports it has begun.
fn tell(end: &Connection, order: &str) -> usize {
    lend(end, &note(order));
    str::from_utf8(&next(end).payload).unwrap().parse().unwrap()
}

pub fn on_device() -> Message {
    faulty::tensor(&faulty::pool(), KIB, 1).into()
}

fn a_connection_lends_again_after_the_senders_device_was_full() {
    let (message, (_receiver, end)) = (on_device(), peer(receive_on_device));
    IS_FULL.store(true, SeqCst);
    // A shortage is tried again at every send, however long it has lasted.
    (0..8).for_each(|_| assert!(copy(&end, &message).contains("out of order")));
    IS_FULL.store(false, SeqCst);
    lend(&end, &message);
    assert_eq!(end.routes().unwrap()[1].route.as_deref(), Some("faulty-ipc"));
    assert_eq!(tell(&end, "count"), 2, "one import of the probe, and one of the segment");
}

fn a_connection_lends_again_after_the_receivers_driver_refused_a_probe() {
    let (message, (_receiver, end)) = (on_device(), peer(receive_on_device));
    tell(&end, "refuse");
    assert!(copy(&end, &message).contains("out of order"));
    tell(&end, "accept");
    lend(&end, &message);
    tell(&end, "count");
}

fn a_route_that_is_always_refused_is_probed_ever_more_rarely() {
    let (message, (_receiver, end)) = (on_device(), peer(receive_on_device));
    tell(&end, "refuse");
    (0..100).for_each(|_| drop(copy(&end, &message)));
    let probes = tell(&end, "accept");
    assert!((4..20).contains(&probes), "{probes} probes for 100 sends");
    eventually("the route is back", || end.send(&message).unwrap().copies.is_empty());
}

fn a_slow_import_delays_neither_the_news_of_another_peers_death_nor_a_fork() {
    let _pool = faulty::pool();
    let (lender, slow) = peer(|parent| {
        let (end, pool) = (take_end(&parent), faulty::pool());
        lend(&end, &faulty::tensor(&pool, KIB, 1).into());
        parent.on("send", || lend(&end, &faulty::tensor(&pool, 4 * MIB, 2).into()));
        parent.linger();
    });
    let (mut victim, other) = peer(mirror);
    lend(&other, &note("hello"));
    drop((next(&other), next(&slow)));

    STALLS_IMPORTS.store(true, SeqCst);
    let imports = IMPORTS.load(SeqCst);
    lender.ask("send");
    eventually("the import has begun", || IMPORTS.load(SeqCst) > imports);
    // The import lasts until both steps are over, so neither can have waited for it.
    thread::scope(|scope| {
        let waiter = scope.spawn(|| (other.recv_timeout(LONG / 2), Instant::now()));
        thread::sleep(SHORT);
        victim.kill();
        let killed = Instant::now();
        let (outcome, noticed) = waiter.join().unwrap();
        assert_fails!(outcome, Error::Closed);
        assert!(noticed.saturating_duration_since(killed) < Duration::from_millis(100));
    });
    fork(|_| ()).join();
    STALLS_IMPORTS.store(false, SeqCst);
    faulty::assert_on_device(&next(&slow).tensors[0], 2);
}

fn closing_a_receiver_during_an_import_blames_nobody_and_spares_the_sender() {
    let _pool = faulty::pool();
    let (mut lender, end) = peer(|parent| {
        let (end, pool) = (take_end(&parent), faulty::pool());
        lend(&end, &faulty::tensor(&pool, KIB, 1).into());
        let in_new_segments = [4, 16].map(|size| faulty::tensor(&pool, size * MIB, size));
        parent.on("send", || lend(&end, &Message::new("", in_new_segments.clone())));
        assert_eq!(next(&end).payload, b"still open");
    });
    drop(next(&end));
    let (sender, receiver) = end.split().unwrap();

    // The background thread backs off from an import that fails, and so leaves it to the receive.
    faulty::IMPORTS_LACK_MEMORY.store(true, SeqCst);
    lender.ask("send");
    thread::sleep(SHORT);
    STALLS_IMPORTS.store(true, SeqCst);
    faulty::IMPORTS_LACK_MEMORY.store(false, SeqCst);
    thread::scope(|scope| {
        scope.spawn(|| match receiver.recv_timeout(LONG) {
            Ok(_) | Err(Error::Closed) => {}
            Err(error) => panic!("{error}"),
        });
        thread::sleep(SHORT);
        scope.spawn(|| receiver.close());
        // The end counts as closed at once, though `close` waits for the import.
        thread::sleep(SHORT);
        STALLS_IMPORTS.store(false, SeqCst);
    });
    sender.send(&note("still open")).unwrap();
    lender.join();
}

#[track_caller]
pub fn assert_names_the_panic<T: std::fmt::Debug>(outcome: Result<T, Error>, call: &str) {
    let error = outcome.unwrap_err();
    assert!(matches!(error, Error::Storage(CoreError::Backend { .. })), "{error:?}");
    let text = error.to_string();
    assert!(text.starts_with("faulty") && text.contains(&format!("a bug in {call}")), "{text}");
}

fn a_panic_at_the_sender_is_an_error_that_names_the_back_end() {
    let message = on_device();
    for call in ["viable", "export"] {
        let (_receiver, end) = peer(receive_on_device);
        faulty::panic_in(call);
        assert_names_the_panic(end.send_timeout(&message, LONG), call);
        faulty::panic_in("nothing");
        lend(&end, &message);
        tell(&end, "count");
    }
}

fn a_panic_at_the_receiver_is_an_error_that_names_the_back_end() {
    let message = on_device();
    for call in ["viable", "import"] {
        let (_receiver, end) = peer(receive_on_device);
        tell(&end, &format!("panic in {call}"));
        assert_names_the_panic(end.send_timeout(&message, LONG), call);
        tell(&end, "panic in nothing");
        lend(&end, &message);
        tell(&end, "count");
    }
}

fn try_send_by_staged_copy_does_not_wait_for_a_stopped_peer() {
    let pool = faulty::pool();
    let (receiver, end) = peer_with(&Options::new().route(STAGED_ROUTE), receive_on_device);
    let message = faulty::tensor(&pool, 2 * MIB, 1).into();
    copy(&end, &message);
    tell(&end, "count");
    receiver.stop();
    while end.try_send(&message).is_ok() {}
    // The quickest of five calls is judged, so that a busy machine cannot fail the test.
    let time_one = |_| {
        let start = Instant::now();
        assert_fails!(end.try_send(&message), Error::Full(Limit::Staging));
        start.elapsed()
    };
    assert!((0..5).map(time_one).min() < Some(Duration::from_millis(15)));
}
