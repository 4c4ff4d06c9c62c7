//! What a message carries, and when a tensor is copied.

use std::sync::Arc;

use storage_channel::{Error, Kind, Message, Options, pair};
use storage_core::host::{self, PrivateMemory, SharedMemory};
use storage_core::{DType, Device, Error as CoreError, Pool, Sharing, StorageMut, Tensor};
use test_support::census::this_process;
use test_support::*;

use crate::peers::*;

tests![
    views_come_back_from_another_process_as_the_same_storage_and_layout,
    a_send_that_starts_over_counts_each_hold_once,
    payloads_of_every_size_arrive_whole_and_in_order,
    both_sides_see_writes_to_writable_storage_and_neither_can_write_frozen,
    one_message_carries_over_100_000_tensors,
    one_message_carries_over_a_gibibyte_of_payload,
    a_message_with_too_many_tensors_is_refused_and_the_connection_goes_on,
    one_message_can_bring_more_new_segments_than_the_socket_has_room_for,
    private_memory_is_copied_once_and_both_ends_are_told,
    strict_mode_refuses_to_copy_and_sends_no_part_of_the_message,
    copies_and_large_payloads_come_from_the_given_pool_and_respect_its_budget,
    adopted_memory_is_lent_and_its_owner_dropped_after_it_has_been_there_and_back,
    receiving_into_a_message_releases_and_replaces_all_that_it_had,
];

fn private(values: Vec<i32>) -> Tensor {
    let len = values.len();
    let storage = StorageMut::adopt(PrivateMemory::from(values), Device::CPU).unwrap();
    Tensor::new(storage.freeze(), DType::I32, &[len]).unwrap()
}

fn views_come_back_from_another_process_as_the_same_storage_and_layout() {
    let (_mirror, end) = peer(mirror);
    let storage = filled(&Pool::host(), 4 * KIB, 1);
    let view = |dtype, shape: &[usize], strides: &[usize], offset| {
        Tensor::strided(storage.clone(), dtype, shape, strides, offset).unwrap()
    };
    let mut tensors = vec![
        view(DType::F32, &[3, 4], &[1, 3], 5),
        view(DType::I64, &[1, 1000], &[77, 0], 0),
        view(DType::U8, &[], &[], 9),
        view(DType::F16, &[2, 0, 3], &[3, 3, 1], 0),
        view(DType::U8, &[1; 64], &[1; 64], 0),
    ];
    tensors.extend(DType::ALL.iter().map(|&dtype| view(dtype, &[2, 4], &[4, 1], 0)));
    let sent = Message::new("views", tensors).with_kind(Kind(u32::MAX));
    lend(&end, &sent);
    let back = next(&end);
    assert_eq!(format!("{back:?}"), format!("{sent:?}"));
    assert!(back.tensors.iter().all(|tensor| tensor.storage().id() == storage.id()));
}

/// A send lends what it can before it finds that the message needs more.
fn a_send_that_starts_over_counts_each_hold_once() {
    let (pool, (here, there)) = (Pool::host(), Options::new().capacity(1).pair().unwrap());
    let known = || Tensor::from(filled(&pool, KIB, 1));
    here.send(&known().into()).unwrap();
    let refused = here.try_send(&known().into());
    assert!(matches!(refused, Err(Error::Full(_))), "{refused:?}");
    drop(next(&there));

    let strided = Tensor::strided(filled(&pool, KIB, 2), DType::U8, &[4], &[2], 1).unwrap();
    let deep = Tensor::new(filled(&pool, KIB, 3), DType::I16, &[2; 5]).unwrap();
    let new_segment = Tensor::from(filled(&Pool::host(), KIB, 4));
    let too_many = vec![known(); 7000];
    for rest in [vec![strided, deep], vec![new_segment], vec![private(vec![5])], too_many] {
        let sent = Message::new("", [vec![known()], rest, vec![known()]].concat());
        here.send(&sent).unwrap();
        assert_eq!(format!("{:?}", next(&there).tensors), format!("{:?}", sent.tensors));
    }
    assert_eq!((pool.stats().live_storages, pool.stats().lent_storages), (0, 0));
}

fn payloads_of_every_size_arrive_whole_and_in_order() {
    let (_mirror, end) = peer(mirror);
    let large = [4095, 50_000, 57_340, 57_344, 60_000, 114_688, 200_000, 3 * MIB];
    for len in (0..300).chain(large) {
        let mut message = Message::new(vec![0; len], []);
        fill(&mut message.payload, len);
        (0..5).for_each(|_| lend(&end, &message));
        (0..5).for_each(|_| assert!(next(&end).payload == message.payload, "{len} bytes"));
    }
}

fn both_sides_see_writes_to_writable_storage_and_neither_can_write_frozen() {
    let (mut writer, end) = peer(|parent| {
        let end = take_end(&parent);
        let message = next(&end);
        let [frozen, writable] = [0, 1].map(|position| message.tensors[position].storage());
        assert_eq!((frozen.sharing(), frozen.route()), (Sharing::Frozen, Some(host::ROUTE)));
        assert_fails!(frozen.write(0, b"x"), CoreError::Frozen);
        parent.expect("written");
        assert_eq!(message.tensors[1].to_vec::<u8>().unwrap(), b"ping");
        writable.write(0, b"pong").unwrap();
    });
    let pool = Pool::host();
    let writable = Tensor::from(pool.allocate(4).unwrap().share_writable());
    lend(&end, &Message::new("", [filled(&pool, 8, 0).into(), writable.clone()]));
    writable.storage().write(0, b"ping").unwrap();
    writer.say("written");
    writer.join();
    assert_eq!(writable.to_vec::<u8>().unwrap(), b"pong");
    let routes = end.routes().unwrap();
    assert_eq!((routes[0].device, routes[0].route.as_deref()), (Device::CPU, Some(host::ROUTE)));
}

fn one_message_carries_over_100_000_tensors() {
    const COUNT: usize = 120_000;
    let (mut receiver, end) = peer(|parent| {
        let tensors = next(&take_end(&parent)).tensors;
        assert_eq!(tensors.len(), COUNT);
        (0..COUNT).for_each(|seed| assert_filled(tensors[seed].as_bytes(), seed));
    });
    let pool = Pool::host();
    let tensors: Vec<_> = (0..COUNT).map(|seed| filled(&pool, 8, seed).into()).collect();
    lend(&end, &Message::new("", tensors));
    receiver.join();
    assert_eq!(pool.stats().lent_storages, 0);
}

fn one_message_carries_over_a_gibibyte_of_payload() {
    const LEN: usize = (1 << 30) + 12_345;
    let (mut receiver, end) = peer(|parent| {
        let end = take_end(&parent);
        parent.expect("sent");
        let payload = next(&end).payload;
        assert_eq!(payload.len(), LEN);
        assert_filled(Ok(&payload), 1);
    });
    let mut message = Message::new(vec![0; LEN], []);
    fill(&mut message.payload, 1);
    lend(&end, &message);
    drop(message);
    receiver.say("sent");
    receiver.join();
}

fn a_message_with_too_many_tensors_is_refused_and_the_connection_goes_on() {
    let (one, other) = pair().unwrap();
    let tensors = vec![Tensor::from(filled(&Pool::host(), 1, 0)); Message::MAX_TENSORS + 1];
    assert_fails!(one.send(&Message::new("", tensors)), Error::TooLarge { what: "tensors", .. });
    lend(&one, &note("next"));
    assert_eq!(next(&other).payload, b"next");
}

fn one_message_can_bring_more_new_segments_than_the_socket_has_room_for() {
    const COUNT: usize = 400;
    os::set_limit(os::Resource::Nofile, 1024);
    let (mut receiver, end) = peer(|parent| {
        let end = take_end(&parent);
        parent.expect("receive");
        let tensors = next(&end).tensors;
        (0..COUNT).for_each(|seed| assert_filled(tensors[seed].as_bytes(), seed));
    });
    let tensors: Vec<_> = (0..COUNT).map(|seed| filled(&pool_of(KIB), 8, seed).into()).collect();
    let message = Message::new("", tensors);
    receiver.say("receive");
    lend(&end, &message);
    receiver.join();
}

fn private_memory_is_copied_once_and_both_ends_are_told() {
    let (mut receiver, end) = peer(|parent| {
        let message = next(&take_end(&parent));
        assert_eq!(message.copied, [0, 2]);
        assert_eq!(message.tensors[0].as_slice::<i32>().unwrap(), [7, 8]);
        assert_filled(message.tensors[1].as_bytes(), 1);
        assert_eq!(message.tensors[2].as_slice::<i32>().unwrap(), [5, 1005, 2005, 3005]);
    });
    let large = private((0..100_000).collect()).storage().clone();
    let slice = Tensor::strided(large, DType::I32, &[4], &[1000], 5).unwrap();
    let tensors = [private(vec![7, 8]), filled(&Pool::host(), KIB, 1).into(), slice];
    let copies = end.send(&Message::new("", tensors)).unwrap().copies;
    let sizes: Vec<_> = copies.iter().map(|copy| (copy.tensor, copy.nbytes)).collect();
    assert_eq!(sizes, [(0, 8), (2, 16)]);
    assert!(copies[0].reason.contains("private memory"), "{copies:?}");
    receiver.join();
}

fn strict_mode_refuses_to_copy_and_sends_no_part_of_the_message() {
    let ((one, other), pool) = (Options::new().strict(true).pair().unwrap(), pool_of(2 * MIB));
    let mixed = Message::new("", [filled(&pool, MIB, 0).into(), private(vec![1])]);
    assert_fails!(one.send(&mixed), Error::Storage(CoreError::NotLendable { .. }), "private");
    drop(mixed);
    assert_pinned(&pool, 0);
    assert!(other.try_recv().unwrap().is_none());
    lend(&one, &numbered(&pool, MIB, 1));
    assert_eq!(number_of(&next(&other)), 1);
}

fn copies_and_large_payloads_come_from_the_given_pool_and_respect_its_budget() {
    let pool = pool_of(2 * MIB);
    let (one, other) = Options::new().pool(pool.clone()).pair().unwrap();
    let too_long = Message::new(vec![0; 3 * MIB], []);
    assert_fails!(one.try_send(&too_long), Error::Storage(CoreError::Budget { .. }));
    one.send(&Message::new(vec![1; MIB], [private(vec![1])])).unwrap();
    assert_eq!(pool.stats().lent_storages, 2);
    assert_eq!(next(&other).payload.len(), MIB);
    assert_eq!(pool.stats().lent_storages, 0);
}

fn adopted_memory_is_lent_and_its_owner_dropped_after_it_has_been_there_and_back() {
    let (mirror, end) = peer(mirror);
    let owner = Arc::new(());
    for _ in 0..20 {
        let memory = SharedMemory::create(MIB).unwrap().with_owner(owner.clone());
        let mut frame = StorageMut::adopt(memory, Device::CPU).unwrap();
        fill(frame.as_mut_slice().unwrap(), 1);
        lend(&end, &frame.freeze().into());
        let back = next(&end);
        assert_eq!(Arc::strong_count(&owner), 2);
        assert_filled(back.tensors[0].as_bytes(), 1);
        drop(back);
        eventually("the owner is dropped", || Arc::strong_count(&owner) == 1);
    }
    eventually("no frame is mapped", || {
        mirror.process().segments() + this_process().segments() == 0
    });
}

fn receiving_into_a_message_releases_and_replaces_all_that_it_had() {
    let ((one, other), pool) = (pair().unwrap(), pool_of(2 * MIB));
    let first = Message::new("first", [filled(&pool, MIB, 1).into(), private(vec![1])]);
    one.send(&first.with_kind(Kind(300))).unwrap();
    lend(&one, &note("2nd"));
    let mut message = Message::default();
    other.recv_into(&mut message, LONG).unwrap();
    assert_eq!((message.kind, &message.copied[..]), (Kind(300), &[1][..]));
    assert_pinned(&pool, 1);
    other.recv_into(&mut message, LONG).unwrap();
    assert_eq!(format!("{message:?}"), format!("{:?}", note("2nd")));
    assert_pinned(&pool, 0);
}
