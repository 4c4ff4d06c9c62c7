//! Handles, connections and queues, both ways: today's reader opens what version 1 wrote, and the
//! old reader opens what is written today.

use std::os::fd::AsFd;
use std::thread;

use rustix::net::{RecvFlags, recv};
use tensorlend::channel::{Error, STAGED_ROUTE};
use tensorlend::{Connection, Handle, Message, Options};
use test_support::{LONG, Link, assert_fails, tests};

use crate::capture::{self, Descriptor, Memfd, Packet};
use crate::old_reader::{self as old, Cursor};
use crate::samples::{self, describe, describe_storage};
use crate::stored;

tests![
    a_handle,
    a_connection,
    a_connection_that_lends_device_memory,
    a_connection_that_stages_device_memory,
    a_refusal,
    a_queue,
    a_queue_with_a_probe,
];

const PROPOSE: u8 = 6;
const ANSWER: u8 = 7;
const PROBE: u8 = 8;

/// Returns the packets that version 1 wrote in place of `today`.
fn stored_like(name: &str, today: &[Packet]) -> Vec<Packet> {
    if stored::is_recording() {
        stored::record(name, today);
    }
    capture::from_text(&stored::text(name))
}

/// This avoids `assert_eq`, which would print a payload of a mebibyte.
#[track_caller]
pub fn assert_same(found: Vec<old::Message>, sent: &[Message]) {
    assert_eq!(found.len(), sent.len());
    for (found, sent) in found.iter().zip(sent.iter().map(describe)) {
        assert_eq!(found.tensors, sent.tensors);
        assert!(*found == sent, "the kind, payload or descriptors differ");
    }
}

fn a_handle() {
    let storages = samples::storages();
    let today = [Packet::capture(Handle::export(&storages).unwrap().into_parts())];
    let (stored, expected) =
        (stored_like("handle.txt", &today), storages.each_ref().map(describe_storage));
    assert_eq!(Cursor::of(&today[0]).handle(), expected);
    assert_eq!(Cursor::of(&stored[0]).handle(), expected);

    let (bytes, descriptors) = stored[0].rebuild(&mut Vec::new());
    let opened = Handle::from_parts(bytes, descriptors).open().unwrap();
    assert_eq!(opened.iter().map(describe_storage).collect::<Vec<_>>(), expected);
}

/// Plays a receiver of version 1 that takes every route, and returns all that it was sent.
fn receive_as_version_1(socket: &Link) -> Vec<Packet> {
    // Version 1, Hello, 2,048 cells.
    socket.send(b"tensorlend\x01\x00\x80\x10", &[Memfd::empty(512 + 2048 * 64).rebuild()]);
    let mut arrivals = Vec::new();
    while recv(&socket.0, &mut [0], RecvFlags::PEEK).is_ok_and(|(len, _)| len > 0) {
        let (bytes, descriptors) = socket.recv();
        if let PROPOSE | PROBE = bytes[0] {
            let copies = descriptors.iter().map(|fd| fd.try_clone().unwrap()).collect();
            socket.send(&answer(&Packet::capture((bytes.clone(), copies))), &[]);
        }
        arrivals.push((bytes, descriptors));
    }
    arrivals.into_iter().map(Packet::capture).collect()
}

/// A verdict of "works", with these bytes.
fn verdict(bytes: &[u8]) -> Vec<u8> {
    let len = bytes.len();
    let len: &[u8] = if len < 0x80 { &[len as u8] } else { &[len as u8 | 0x80, (len >> 7) as u8] };
    [&[1], len, bytes].concat()
}

fn answer(question: &Packet) -> Vec<u8> {
    const BUDGET: &[u8] = b"\x80\x80\x80\x20";
    let mut question = Cursor::of(question);
    let (kind, id) = (question.number() as u8, question.number() as u8);
    if kind == PROBE {
        return [vec![ANSWER, id], verdict(&question.handle()[0].bytes)].concat();
    }
    let (backend, uuid, mapped) = (question.string(), question.field(), question.string());
    assert_eq!((backend, uuid, mapped), ("old", &b"version 1 device"[..], ""));
    assert_eq!((question.number(), question.string()), (1, "old-ipc"));
    let route = match (question.number(), question.field()) {
        (1, identity) => verdict(identity),
        (_, reason) => [&[0], &verdict(reason)[1..]].concat(),
    };
    assert_eq!(question.bytes, b"");
    [&[ANSWER, id], &verdict(b"old:0")[..], BUDGET, &route].concat()
}

/// An end whose peer has sent `packets`, and that peer's socket.
fn replay(packets: Vec<Packet>) -> (Connection, Vec<Link>) {
    let envelope =
        Packet { bytes: b"tlend".into(), descriptors: vec![Descriptor::Socket(packets)] };
    let mut far_ends = Vec::new();
    let fd = capture::socket_with(&[envelope], &mut far_ends);
    far_ends.pop();
    (Options::new().open_connection(fd).unwrap(), far_ends)
}

fn check_connection(name: &str, options: Options, messages: &[Message]) {
    let (sender, other) = options.pair().unwrap();
    let (magic, mut socket) = Link(other.unused_fd().unwrap()).recv();
    assert_eq!((&magic[..], socket.len()), (&b"tlend"[..], 1));
    let receiver = thread::spawn(move || receive_as_version_1(&Link(socket.remove(0))));
    sender.wait_for_peer(LONG).unwrap();
    sender.poll_fd().unwrap();
    messages.iter().for_each(|message| drop(sender.send_timeout(message, LONG).unwrap()));
    drop(sender);
    let today = receiver.join().unwrap();
    let stored = stored_like(name, &today);
    assert_same(old::connection(&today), messages);
    assert_same(old::connection(&stored), messages);

    let is_question = |packet: &&Packet| matches!(packet.bytes[0], PROPOSE | PROBE);
    let old_answers: Vec<_> = stored.iter().filter(is_question).map(answer).collect();
    let (connection, far_ends) = replay(stored);
    let received = messages.iter().map(|_| describe(&connection.recv_timeout(LONG).unwrap()));
    assert_same(received.collect(), messages);
    let peer = far_ends.last().unwrap();
    for old_answer in old_answers {
        let mut packets = std::iter::repeat_with(|| peer.recv().0);
        let answer = packets.find(|packet| packet[0] == ANSWER).unwrap();
        assert_eq!(gist(&answer), gist(&old_answer));
    }
    assert_fails!(connection.recv_timeout(LONG), Error::Closed);
}

/// An answer's id and verdicts, without the budget and the words of a reason.
fn gist(answer: &[u8]) -> (u64, Vec<Option<Vec<u8>>>) {
    let packet = Packet { bytes: answer[1..].into(), descriptors: Vec::new() };
    let mut answer = Cursor::of(&packet);
    let (id, mut verdicts) = (answer.number(), Vec::new());
    while !answer.bytes.is_empty() {
        if verdicts.len() == 1 {
            assert!(answer.number() > 0, "there is no budget for staged copies");
        }
        verdicts.push((answer.number() == 1).then_some(answer.field().to_vec()));
    }
    (id, verdicts)
}

fn a_connection() {
    check_connection("connection.txt", Options::new(), &samples::host_messages());
}

fn a_connection_that_lends_device_memory() {
    let message = samples::device_message(stored::old_device(), false);
    check_connection("connection-device.txt", Options::new().device_events(true), &[message]);
}

fn a_connection_that_stages_device_memory() {
    let message = samples::device_message(stored::old_device(), true);
    check_connection("connection-staged.txt", Options::new().route(STAGED_ROUTE), &[message]);
}

fn a_refusal() {
    let refusal = Packet { bytes: b"tensorlend\x01\x01\xe8\x07".into(), descriptors: Vec::new() };
    let (connection, _peer) = replay(vec![refusal]);
    assert_fails!(connection.recv_timeout(LONG), Error::Refused { user: 1000, .. });
}

fn check_queue(name: &str, messages: &[Message]) {
    let (producer, consumer) = tensorlend::queue().unwrap();
    let socket = Link(consumer.as_fd().try_clone_to_owned().unwrap());
    messages.iter().for_each(|message| drop(producer.send_timeout(message, LONG).unwrap()));
    let today = capture::drain(&socket);
    let stored = stored_like(name, &today);
    assert_same(today.iter().map(old::queue_message).collect(), messages);
    assert_same(stored.iter().map(old::queue_message).collect(), messages);

    let fd = capture::socket_with(&stored, &mut Vec::new());
    let consumer = Options::new().open_queue_receiver(fd).unwrap();
    let received = messages.iter().map(|_| describe(&consumer.recv_timeout(LONG).unwrap()));
    assert_same(received.collect(), messages);
    assert_fails!(consumer.recv_timeout(LONG), Error::Closed);
}

fn a_queue() {
    check_queue("queue.txt", &samples::queue_messages());
}

fn a_queue_with_a_probe() {
    check_queue("queue-device.txt", &[samples::device_message(stored::old_device(), false)]);
}
