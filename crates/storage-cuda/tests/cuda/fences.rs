//! Each fence matters: without it the stand-in gives the wrong result that the suite looks for.

use std::thread;

use storage_channel::Options;
use storage_core::backend::backend;
use test_support::{LONG, SHORT, eventually, tests};

use crate::rig::{self, address, cuda, gpu, pool};

tests![
    without_its_fence_a_send_gives_stale_bytes,
    without_its_fence_memory_is_reused_under_a_stream,
    a_stream_waits_for_a_peers_event_until_it_is_done,
    a_failed_stream_fails_the_send,
];

fn without_its_fence_a_send_gives_stale_bytes() {
    let (connection, peer) = rig::connect(Options::new(), rig::reporter);
    let storage = rig::holding(&pool(), 1);
    rig::send(&connection, &storage);
    peer.expect("1 by cuda-vmm");
    let (stream, gate) = rig::blocked_stream();
    rig::fill(&storage, 2, stream);
    rig::send(&connection, &storage);
    peer.expect("1 by cuda-vmm");

    storage.record_stream(stream);
    thread::scope(|scope| {
        scope.spawn(|| rig::send(&connection, &storage));
        thread::sleep(SHORT);
        gate.open();
    });
    peer.expect("2 by cuda-vmm");
}

fn without_its_fence_memory_is_reused_under_a_stream() {
    for is_fenced in [false, true] {
        let pool = pool();
        let (storage, (stream, gate)) = (rig::holding(&pool, 1), rig::blocked_stream());
        let first = address(&storage);
        rig::fill(&storage, 2, stream);
        if is_fenced {
            storage.record_stream(stream);
        }
        drop(storage);
        let next = rig::holding(&pool, 3);
        gate.open();
        backend("cuda").unwrap().synchronize(cuda(), stream).unwrap();
        assert_eq!(address(&next) != first, is_fenced);
        assert_eq!(rig::value(&next), if is_fenced { 3 } else { 2 });
        eventually("the first is released", || pool.stats().live_storages == 1);
    }
}

fn a_stream_waits_for_a_peers_event_until_it_is_done() {
    let (connection, peer) = rig::connect(Options::new().device_events(true), |parent| {
        let (connection, stream) = (rig::join(&parent), gpu().create_stream().unwrap());
        let copy = rig::holding(&pool(), 0);
        for _ in 0..2 {
            let message = connection.recv_on(&[(cuda(), stream)], LONG).unwrap();
            let from = address(message.tensors[0].storage());
            // SAFETY: both storages have the stream recorded.
            unsafe { gpu().copy(address(&copy), from, rig::LEN, stream) }.unwrap();
            copy.record_stream(stream);
            parent.say("queued");
            parent.say(rig::value(&copy));
        }
    });
    let storage = rig::holding(&pool(), 1);
    rig::send(&connection, &storage);
    peer.expect("queued");
    peer.expect("1");
    let (stream, gate) = rig::blocked_stream();
    rig::fill(&storage, 2, stream);
    storage.record_stream(stream);
    rig::send(&connection, &storage);
    peer.expect("queued");
    thread::sleep(SHORT);
    gate.open();
    peer.expect("2");
}

fn a_failed_stream_fails_the_send() {
    let (connection, peer) = rig::connect(Options::new(), rig::reporter);
    let (storage, stream) = (rig::holding(&pool(), 1), gpu().create_stream().unwrap());
    rig::send(&connection, &storage);
    peer.expect("1 by cuda-vmm");
    storage.record_stream(stream);
    let _current = gpu().enter().unwrap();
    cuda_sim::break_context();
    let message = storage_channel::Message::new([], [storage.into()]);
    let error = connection.send(&message).unwrap_err().to_string();
    assert!(error.contains("illegal address"), "{error}");
}
