//! The largest loads that the guarantees name. The benchmark times them; here they only must work.

use storage_channel::{Message, connect, listen};
use storage_core::{Pool, Tensor};
use test_support::census::this_process;
use test_support::*;

use crate::peers::*;

tests![
    a_peer_holds_a_million_storages_under_256_descriptors_until_it_is_killed,
    one_segment_is_lent_to_256_peers_and_each_kill_frees_only_that_peers_block,
    ten_thousand_connections_in_turn_leave_nothing_behind,
];

fn a_peer_holds_a_million_storages_under_256_descriptors_until_it_is_killed() {
    const BATCH: u32 = 1000;
    const COUNT: u32 = 1_000_000;
    os::set_limit(os::Resource::Nofile, 256);
    let (mut holder, end) = peer(|parent| {
        let (end, mut held) = (take_end(&parent), Vec::with_capacity(COUNT as usize));
        for _ in 0..COUNT / BATCH {
            held.extend(next(&end).tensors.iter().map(|tensor| tensor.storage().clone()));
        }
        parent.on("check", || {
            let mut numbered = held.iter().zip(0u32..);
            assert!(numbered.all(|(it, number)| it.as_slice().unwrap() == number.to_le_bytes()));
            assert!(this_process().descriptors() < 32 && this_process().mappings() < 48);
        });
        parent.linger();
    });
    let pool = Pool::host();
    for first in (0..COUNT).step_by(BATCH as usize) {
        let storages = pool.allocate_many(&[4; BATCH as usize]).unwrap();
        let tensors = storages.into_iter().zip(first..).map(|(mut storage, number)| {
            storage.write(0, &number.to_le_bytes()).unwrap();
            Tensor::from(storage.freeze())
        });
        lend(&end, &Message::new("", Vec::from_iter(tensors)));
    }
    holder.ask("check");
    assert_eq!(pool.stats().lent_storages, COUNT as usize);
    assert!(this_process().shared_bytes() < 128 * MIB);
    holder.kill();
    assert_eq!(pool.stats().lent_storages, 0);
}

fn one_segment_is_lent_to_256_peers_and_each_kill_frees_only_that_peers_block() {
    const PEERS: usize = 256;
    const BLOCK: usize = 4 * KIB;
    os::set_limit(os::Resource::Nofile, 1024);
    let listener = listen("socket").unwrap();
    let hold = |parent: Link| {
        let end = connect("socket").unwrap();
        let held = parent.on("take", || [next(&end), next(&end)]);
        parent.expect("check");
        held.iter().for_each(|message| parent.say(number_of(message)));
        parent.linger();
    };
    let peers: Vec<_> = (0..PEERS).map(|_| (fork(hold), listener.accept().unwrap())).collect();
    let pool = pool_of(2 * PEERS * BLOCK);
    let common = numbered(&pool, BLOCK, PEERS);
    for (number, (peer, end)) in peers.iter().enumerate() {
        lend(end, &numbered(&pool, BLOCK, number));
        lend(end, &common);
        peer.ask("take");
    }
    assert_eq!((pool.stats().segments, common.tensors[0].storage().holders().unwrap()), (1, PEERS));
    drop(common);
    for (number, (mut peer, _end)) in peers.into_iter().enumerate() {
        assert_eq!(scribble(&pool, BLOCK), PEERS - 1 + number);
        peer.say("check");
        assert_eq!([peer.number(), peer.number()], [number, PEERS]);
        peer.kill();
    }
    assert_eq!(scribble(&pool, BLOCK), 2 * PEERS);
}

fn ten_thousand_connections_in_turn_leave_nothing_behind() {
    const COUNT: usize = 10_000;
    let (listener, pool) = (listen("socket").unwrap(), pool_of(2 * MIB));
    let visitor = spawn(|parent| {
        for number in 0..COUNT {
            assert_eq!(number_of(&next(&connect("socket").unwrap())), number);
        }
        parent.linger();
    });
    for number in 0..COUNT {
        let end = listener.accept_timeout(LONG).unwrap();
        lend(&end, &numbered(&pool, 64, number));
        assert_ended(&end);
    }
    eventually("all is closed", || {
        let both = [this_process(), visitor.process()];
        both.iter().all(|it| it.descriptors() < 16) && visitor.process().mappings() == 0
    });
    assert!(this_process().mappings() < 32 && this_process().shared_bytes() < MIB);
    assert_pinned(&pool, 0);
}
