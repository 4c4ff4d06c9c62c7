//! Topics of version 1, both ways. The peer here is played from the wire format's page, by offsets.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketType};
use tensorlend::{Message, Publisher, Subscriber};
use test_support::{LONG, Link, eventually, tests};

use crate::capture::Memfd;

tests![a_publisher_serves_a_subscriber_of_version_1, a_subscriber_reads_a_publisher_of_version_1];

/// Version 1, Hello, 2,048 cells.
const HELLO: &[u8] = b"tensorlend\x01\x00\x80\x10";
const ROLE: u64 = 272;
const JOINED: u64 = 280;
const WRITTEN: u64 = 288;
const SKIPPED: u64 = 296;
const CLAIMS: [u64; 2] = [320, 448];

fn socket() -> OwnedFd {
    net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap()
}

fn ring_with(words: &[(u64, u64)]) -> File {
    let ring = File::from(Memfd::empty(512 + 2048 * 64).rebuild());
    words.iter().for_each(|&(at, word)| ring.write_all_at(&word.to_le_bytes(), at).unwrap());
    ring
}

fn word(ring: &File, at: u64) -> u64 {
    let mut bytes = [0; 8];
    ring.read_exact_at(&mut bytes, at).unwrap();
    u64::from_le_bytes(bytes)
}

/// The progress after `records` records of one cell each.
fn after(records: u64) -> u64 {
    records << 32 | records
}

/// The words of the record at `position`, which has no tensor and one byte of payload.
fn record(position: u64, payload: u8) -> [(u64, u64); 2] {
    let cell = 512 + 64 * position;
    [(cell, 4 << 32 | position), (cell + 8, u64::from(payload) << 24)]
}

fn a_publisher_serves_a_subscriber_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    let publisher = Publisher::new(folder.path().join("topic"), 1).unwrap();
    let link = Link(socket());
    net::connect(&link.0, &SocketAddrUnix::new(publisher.path()).unwrap()).unwrap();
    link.send(HELLO, &[ring_with(&[(ROLE, 0x101)]).into()]);
    let ring = File::from(link.recv().1.remove(0));
    eventually("the publisher counts the subscriber", || word(&ring, JOINED) != 0);

    for payload in ["a", "b", "c"] {
        publisher.publish(&Message::new(payload, [])).unwrap();
    }
    assert_eq!([ROLE, WRITTEN, SKIPPED].map(|at| word(&ring, at)), [1 << 32 | 0x102, after(3), 0]);
    assert_eq!(CLAIMS.map(|at| word(&ring, at)), [after(1), after(2)]);
    assert!(record(2, b'c').iter().all(|&(at, expected)| word(&ring, at) == expected));

    ring.write_all_at(&after(3).to_le_bytes(), CLAIMS[0]).unwrap();
    let report = &publisher.subscribers().unwrap()[0];
    assert_eq!((report.behind, report.missed), (0, 2));
}

fn a_subscriber_reads_a_publisher_of_version_1() {
    let folder = tempfile::tempdir().unwrap();
    let (path, listener) = (folder.path().join("topic"), socket());
    let subscriber = Subscriber::new(&path).unwrap();
    net::bind(&listener, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    net::listen(&listener, 1).unwrap();
    let link = Link(net::accept(&listener).unwrap());
    assert_eq!(word(&link.recv().1.remove(0).into(), ROLE), 0x101);

    let header = [
        (ROLE, 1 << 32 | 0x102),
        (JOINED, 1),
        (WRITTEN, after(2)),
        (SKIPPED, 5),
        (CLAIMS[0], after(1)),
    ];
    let ring = ring_with(&[&header[..], &record(0, b'a'), &record(1, b'b')].concat());
    link.send(HELLO, &[ring.try_clone().unwrap().into()]);
    assert_eq!(subscriber.recv_timeout(LONG).unwrap().payload, b"b");
    assert_eq!((subscriber.missed(), word(&ring, CLAIMS[1])), (6, after(2)));
}
