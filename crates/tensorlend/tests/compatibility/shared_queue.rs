//! A shared queue of version 1, whose producer has died with its messages unread.

use std::mem;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType, sockopt};
use tensorlend::channel::Error;
use tensorlend::{Message, Options, shared_queue};
use test_support::{LONG, Link, assert_fails, skip, tests};

use crate::capture::{self, Descriptor, Packet};
use crate::samples::{self, describe};
use crate::stored;
use crate::wire::assert_same;

tests![a_shared_queue_is_read_and_then_written];

const SAMPLE: &str = "../shared-queue-v1/queue.txt";

/// The file and the depot, as the descriptors of one packet.
fn record(messages: &[Message]) {
    let (producer, consumer) = shared_queue(None).unwrap();
    messages.iter().for_each(|message| drop(producer.send_timeout(message, LONG).unwrap()));
    let copy = |fd: &BorrowedFd<'_>| fd.try_clone_to_owned().unwrap();
    let parts = consumer.descriptors()[..2].iter().map(copy).collect();
    stored::record(SAMPLE, &[Packet::capture((Vec::new(), parts))]);
    // The capture has emptied the depot, so the ends must not tidy it.
    mem::forget((producer, consumer));
}

fn depot_with(packets: &[Packet]) -> OwnedFd {
    let depot = Link(net::socket(AddressFamily::UNIX, SocketType::DGRAM, None).unwrap());
    net::bind(&depot.0, &SocketAddrUnix::new_unnamed()).unwrap();
    net::connect(&depot.0, &net::getsockname(&depot.0).unwrap()).unwrap();
    for packet in packets {
        let (bytes, descriptors) = packet.rebuild(&mut Vec::new());
        depot.send(&bytes, &descriptors);
    }
    depot.0
}

fn a_shared_queue_is_read_and_then_written() {
    let (_, todays) = shared_queue(None).unwrap();
    if sockopt::socket_type(todays.descriptors()[1]) != Ok(SocketType::DGRAM) {
        skip("needs a kernel with SO_PEEK_OFF, on which the sample was made");
    }
    let messages = samples::queue_messages();
    if stored::is_recording() {
        record(&messages);
    }
    let sample = capture::from_text(&stored::text(SAMPLE));
    let [Descriptor::Memfd(file), Descriptor::Socket(entries)] = &sample[0].descriptors[..] else {
        panic!("the sample is not a file and a depot");
    };
    let (parts, bells) = ([file.rebuild(), depot_with(entries)], UnixStream::pair().unwrap());
    let with = |bell: UnixStream| {
        parts.iter().map(|part| part.try_clone().unwrap()).chain([bell.into()]).collect()
    };
    let producer = Options::new().open_producer(with(bells.0)).unwrap();
    let consumer = Options::new().open_consumer(with(bells.1)).unwrap();

    let receive_all = || {
        let received = messages.iter().map(|_| describe(&consumer.recv_timeout(LONG).unwrap()));
        assert_same(received.collect(), &messages);
    };
    receive_all();
    messages.iter().for_each(|message| drop(producer.send_timeout(message, LONG).unwrap()));
    receive_all();
    drop(producer);
    assert_fails!(consumer.recv_timeout(LONG), Error::Closed);
}
