//! A topic's packets, records and claim words: a publisher's at a subscriber, and the reverse.
//!
//! An input is a byte that picks the real end, and then the steps of its peer after a good handshake.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tensorlend::{Device, Message, Options, Pool, Publisher, Subscriber};
use test_support::{LONG, Link, eventually};

use super::connection::{HEAD, is_large_transfer, packet, segment};
use super::{Outcome, Seed, private_tensor, use_message};
use crate::device;
use crate::kit::{self, FOREIGN, Kit, OVERFLOW_SOCKET, RECEIVED, RING, RING_CELLS};
use crate::script::{self, Step};
use crate::wire::{self, kind, numbers, ring};

const PATH: &str = "topic.sock";
const KEEP: usize = 2;

const AT_SUBSCRIBER: u8 = 0;
const AT_PUBLISHER: u8 = 1;

const ACTIONS: u8 = 6;
const COLLECT: u8 = 0;
const COUNT_MISSED: u8 = 1;
// A subscriber's other actions.
const POLL: u8 = 2;
const RELEASE: u8 = 3;
const RECEIVE: u8 = 4;
// A publisher's.
const PUBLISH_NEW_SEGMENT: u8 = 2;
const PUBLISH_LARGE: u8 = 3;
const PUBLISH_FROM_DEVICE: u8 = 4;
const PUBLISH: u8 = 5;

pub fn run(input: &[u8]) -> Outcome {
    device::mock();
    match input {
        [end, steps @ ..] if end % 2 == AT_SUBSCRIBER => feed_a_subscriber(steps),
        [_, steps @ ..] => join_a_publisher(steps),
        [] => Outcome::default(),
    }
}

fn new_socket() -> OwnedFd {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)
        .unwrap()
}

fn greet(socket: &Link, role: u64) -> Kit {
    let kit = Kit::default();
    kit.write(RING, ring::ROLE, &(role | 1 << 8).to_le_bytes());
    kit.write(RING, ring::ADMISSION, &[1]);
    kit.send(socket, &[RING], &wire::hello(RING_CELLS));
    kit
}

/// Takes the peer's steps, and then hangs up.
fn play(mut kit: Kit, socket: Link, steps: &[u8], mut act: impl FnMut(u8)) {
    let (ring, mut position) = (File::from(kit.owned(RING)), 0);
    for step in script::read(steps) {
        match step {
            Step::Packet { bytes, .. } if is_large_transfer(bytes) => {}
            Step::Packet { descriptors, bytes } => kit.send(&socket, descriptors, bytes),
            Step::Record(record) => position = wire::publish(&ring, RING_CELLS, position, record),
            Step::Write { file, offset, bytes } => kit.write(file, offset, bytes),
            Step::Act(action) if action % ACTIONS == COLLECT => kit.collect(&socket),
            Step::Act(action) => act(action % ACTIONS),
            Step::OverflowSocket { .. } => {}
        }
    }
}

/// Missed messages count as accepted, so that a seed shows that its words are in the right places.
fn count(outcome: &mut Outcome, missed: u64) {
    outcome.accepted += missed.min(100) as usize;
}

fn feed_a_subscriber(steps: &[u8]) -> Outcome {
    let listener = new_socket();
    net::bind(&listener, &SocketAddrUnix::new(PATH).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();
    let (subscriber, socket, kit) = thread::scope(|scope| {
        let joining = scope.spawn(|| Options::new().spin(Duration::ZERO).subscriber(PATH).unwrap());
        let socket = Link(net::accept_with(listener, SocketFlags::CLOEXEC).unwrap());
        fs::remove_file(PATH).unwrap();
        let kit = greet(&socket, (KEEP as u64) << 32 | 2);
        (joining.join().unwrap(), socket, kit)
    });
    let (mut outcome, mut held) = (Outcome::default(), Vec::new());
    play(kit, socket, steps, |action| match action {
        COUNT_MISSED => count(&mut outcome, subscriber.missed()),
        POLL => drop((subscriber.poll_fd(), subscriber.poll(Duration::ZERO))),
        RELEASE => held.clear(),
        _ => {
            let received = subscriber.try_recv().transpose();
            held.extend(received.and_then(|it| outcome.note(it)).inspect(use_message));
        }
    });
    eventually("the publisher has gone", || subscriber.publisher().is_none());
    for _ in 0..4096 {
        let Some(received) = subscriber.try_recv().transpose() else {
            count(&mut outcome, subscriber.missed());
            return outcome;
        };
        outcome.note(received).inspect(use_message);
    }
    panic!("more messages and errors arrived than the input can hold");
}

fn join_a_publisher(steps: &[u8]) -> Outcome {
    let (publisher, socket) = (Publisher::new(PATH, KEEP).unwrap(), Link(new_socket()));
    net::connect(&socket.0, &SocketAddrUnix::new(PATH).unwrap()).unwrap();
    let mut kit = greet(&socket, 1);
    let listed = || publisher.subscribers().unwrap();
    eventually("the peer is listed", || listed().len() == 1);
    kit.collect(&socket);

    let on = |pool: &Pool| Message::from(kit::filled(pool, 64));
    let (mut outcome, known) = (Outcome::default(), on(&kit::small_pool(Device::CPU)));
    play(kit, socket, steps, |action| {
        let message = match action {
            COUNT_MISSED => return listed().iter().for_each(|it| count(&mut outcome, it.missed)),
            PUBLISH_NEW_SEGMENT => on(&kit::small_pool(Device::CPU)),
            PUBLISH_LARGE => Message::new(vec![0; 128 << 10], [private_tensor()]),
            PUBLISH_FROM_DEVICE => on(&kit::small_pool(device::mock())),
            _ => known.clone(),
        };
        publisher.publish(&message).expect("no subscriber can make publishing fail");
    });

    eventually("the peer is unlisted", || listed().is_empty());
    (0..KEEP).for_each(|_| drop(publisher.publish(&Message::new("sound", [])).unwrap()));
    let sound = Subscriber::new(PATH).unwrap();
    assert_eq!(sound.recv_timeout(LONG).unwrap().payload, b"sound");
    outcome
}

fn seed(end: u8, accepted: usize, steps: &[Step<'_>]) -> Seed {
    Seed { input: [vec![end], script::write(steps)].concat(), accepted }
}

/// The progress after `count` records of one cell each.
fn after(count: u64) -> [u8; 8] {
    (count << 32 | count).to_le_bytes()
}

pub fn seeds() -> Vec<Seed> {
    let (foreign, one, two, three) =
        (segment(&Kit::default(), FOREIGN), after(1), after(2), after(3));
    let (foreign, plain) =
        (packet(&FOREIGN, &foreign), [numbers(&[1 << 2]), numbers(&HEAD)].concat());
    let (notice, forget) = (numbers(&[0, 255, 0]), numbers(&[kind::FORGET, 0, 3]));
    let (lent, empty, act) = (Step::Record(&plain), Step::Record(&[0, 0, 0]), Step::Act);
    let own = |offset, bytes| Step::Write { file: RING, offset, bytes };
    let theirs = |offset, bytes| Step::Write { file: RECEIVED, offset, bytes };
    let ([even, odd], doorbell) = (ring::CLAIMS, numbers(&[kind::DOORBELL]));
    let (publish, renew, missed) = (act(PUBLISH), act(PUBLISH_NEW_SEGMENT), act(COUNT_MISSED));
    vec![
        seed(AT_SUBSCRIBER, 2, &[foreign, lent, act(POLL), act(RECEIVE), act(RELEASE), empty]),
        // Two records are taken back, and the third is read.
        seed(
            AT_SUBSCRIBER,
            2 + 1 + 2,
            &[
                foreign,
                lent,
                lent,
                lent,
                own(even, &one),
                own(odd, &two),
                own(ring::WRITTEN, &three),
                packet(&[], &forget),
                missed,
            ],
        ),
        // One message was skipped, and two more were never written.
        seed(
            AT_SUBSCRIBER,
            1 + 3,
            &[empty, own(ring::SKIPPED, &[1]), own(ring::DUE, &[4, 0, 0, 0, 1]), act(RECEIVE)],
        ),
        seed(AT_SUBSCRIBER, 0, &[own(ring::ADMISSION, &[2]), Step::Record(&notice)]),
        // The claims go backward.
        seed(AT_SUBSCRIBER, 0, &[own(even, &three), act(POLL)]),
        // The peer claims the first of four, so only the second is taken back.
        seed(AT_PUBLISHER, 1, &[publish, theirs(even, &one), publish, publish, publish, missed]),
        seed(
            AT_PUBLISHER,
            3,
            &[
                packet(&[OVERFLOW_SOCKET], &doorbell),
                theirs(ring::READER_BED, &[3]),
                renew,
                renew,
                renew,
                act(COLLECT),
                theirs(ring::PACKETS_READ, &[3]),
                packet(&[], &numbers(&[kind::NUDGE])),
                act(PUBLISH_LARGE),
                renew,
                missed,
            ],
        ),
        seed(AT_PUBLISHER, 0, &[foreign, lent, act(PUBLISH_FROM_DEVICE), publish, missed]),
    ]
}
