//! What a shared queue gives back, and what it keeps from piling up.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use storage_channel::{Consumer, Error, Message, shared_queue};
use storage_core::Pool;
use test_support::*;

use crate::peers::*;

tests![
    a_consumer_that_reads_a_trimmed_extent_does_not_bring_its_pages_back,
    steady_short_messages_do_not_keep_the_pages_of_a_long_one,
    a_waiting_consumer_gives_back_the_pages_that_dead_processes_left,
    a_consumer_that_is_short_of_address_space_unmaps_what_it_has_read,
    descriptors_that_were_received_do_not_fill_the_depot_behind_a_segment_in_use,
    polling_a_backlog_does_not_fill_the_socket_that_wakes_consumers,
    a_head_that_was_overwritten_causes_no_panic,
];

/// This is more than an idle queue's file takes, even in huge pages.
const IDLE: usize = 9 * MIB;

fn long(len: usize) -> Message {
    Message::new(vec![1; len], [])
}

fn file_of(consumer: &Consumer) -> File {
    consumer.descriptors()[0].try_clone_to_owned().unwrap().into()
}

fn resident(consumer: &Consumer) -> usize {
    file_of(consumer).metadata().unwrap().blocks() as usize * 512
}

fn a_consumer_that_reads_a_trimmed_extent_does_not_bring_its_pages_back() {
    let (producer, consumer) = shared_queue(None).unwrap();
    producer.send(&note("first")).unwrap();
    consumer.recv().unwrap();
    let start = file_of(&consumer).metadata().unwrap().len();
    producer.send(&long(16 * MIB)).unwrap();
    // This is what a consumer finds if others take the message and sweep while it is stopped.
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(file_of(&consumer), hole, start, 1 << 30).unwrap();
    assert!(consumer.try_recv().unwrap_err().to_string().contains("missing"));
    assert!(resident(&consumer) < IDLE, "{} bytes", resident(&consumer));
}

fn steady_short_messages_do_not_keep_the_pages_of_a_long_one() {
    let (producer, consumer) = shared_queue(None).unwrap();
    producer.send(&long(16 * MIB)).unwrap();
    consumer.recv().unwrap();
    eventually("the pages are given back", || {
        producer.send(&note("short")).unwrap();
        assert_eq!(consumer.recv().unwrap().payload, b"short");
        resident(&consumer) < IDLE
    });
}

fn a_waiting_consumer_gives_back_the_pages_that_dead_processes_left() {
    let (producer, consumer) = shared_queue(None).unwrap();
    fork(|_| drop(producer.send(&long(16 * MIB)).unwrap())).join();
    fork(|_| assert_eq!(consumer.recv().unwrap().payload.len(), 16 * MIB)).join();
    assert_fails!(consumer.recv_timeout(SHORT), Error::Timeout);
    eventually("the pages are given back", || resident(&consumer) < IDLE);
}

fn a_consumer_that_is_short_of_address_space_unmaps_what_it_has_read() {
    const COUNT: usize = 16;
    let (producer, consumer) = shared_queue(None).unwrap();
    let send_all = |_| (0..COUNT).for_each(|_| drop(producer.send(&long(7 * MIB)).unwrap()));
    fork(send_all).join();
    os::leave_address_space(80 * MIB);
    (0..COUNT).for_each(|_| assert_eq!(consumer.recv().unwrap().payload.len(), 7 * MIB));
}

fn descriptors_that_were_received_do_not_fill_the_depot_behind_a_segment_in_use() {
    os::set_limit(os::Resource::Nofile, 64);
    os::become_user(61_313);
    let ((producer, consumer), pool) = (shared_queue(None).unwrap(), Pool::host());
    let mut message = numbered(&pool, KIB, 1);
    message.descriptors.push(Arc::new(File::open("/dev/null").unwrap().into()));
    for _ in 0..1000 {
        producer.send(&message).unwrap();
        assert_eq!(consumer.recv().unwrap().descriptors.len(), 1);
    }
}

fn polling_a_backlog_does_not_fill_the_socket_that_wakes_consumers() {
    let (producer, consumer) = shared_queue(None).unwrap();
    for _ in 0..100 {
        producer.send(&note("unread")).unwrap();
        let bytes = rustix::io::ioctl_fionread(consumer.poll_fd().unwrap()).unwrap();
        assert!((1..=2).contains(&bytes), "{bytes} bytes");
    }
}

fn a_head_that_was_overwritten_causes_no_panic() {
    const HEAD: u64 = 128;
    let (producer, consumer) = shared_queue(None).unwrap();
    producer.send(&numbered(&Pool::host(), KIB, 1)).unwrap();
    file_of(&consumer).write_all_at(&[0xff; 8], HEAD).unwrap();
    assert!(consumer.try_recv().unwrap().is_none());
    drop(producer);
    assert_fails!(consumer.try_recv(), Error::Closed);
}
