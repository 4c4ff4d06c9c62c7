//! An encoder for docs/reference/wire-format.md that shares no code with the library's own.

use std::fs::File;
use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::net::{self, RecvFlags, SendFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use tensorlend::{Connection, Options};
use test_support::Link;

/// The wire format's version.
pub const VERSION: u64 = 1;

/// The kinds of a connection's packets.
#[allow(missing_docs, reason = "docs/reference/wire-format.md has them")]
pub mod kind {
    pub const HELLO: u64 = 0;
    pub const REFUSED: u64 = 1;
    pub const SEGMENT: u64 = 2;
    pub const FORGET: u64 = 3;
    pub const DOORBELL: u64 = 4;
    pub const NUDGE: u64 = 5;
    pub const PROPOSE: u64 = 6;
    pub const ANSWER: u64 = 7;
    pub const PROBE: u64 = 8;
    pub const EVENT: u64 = 9;
    pub const CHUNK: u64 = 10;
    pub const ABORT: u64 = 11;
    pub const OPTIONAL: u64 = 64;
}

/// Offsets in a ring.
#[allow(missing_docs, reason = "docs/reference/wire-format.md has them")]
pub mod ring {
    pub const READER_BED: usize = 0;
    pub const WRITER_BED: usize = 128;
    pub const CONSUMED: usize = 256;
    pub const FINISHED: usize = 264;
    pub const ROLE: usize = 272;
    pub const ADMISSION: usize = 280;
    pub const WRITTEN: usize = 288;
    pub const SKIPPED: usize = 296;
    pub const PACKETS_READ: usize = 304;
    pub const DUE: usize = 312;
    pub const CLAIMS: [usize; 2] = [320, 448];
    pub const CELLS: usize = 512;
    pub const CELL_LEN: usize = 64;
}

/// Offsets in a ledger.
#[allow(missing_docs, reason = "docs/reference/wire-format.md has them")]
pub mod ledger {
    pub const COLUMN_COUNT: usize = 0;
    pub const CURSOR: usize = 64;
    pub const EPOCHS: usize = 128;
    pub const ROWS: usize = 64 << 10;
    pub const MAX_COLUMNS: usize = 4096;

    /// Returns the offsets of `column`'s hold counts and of its grant counts.
    pub fn column(slots: usize, column: usize) -> (usize, usize) {
        let up = |len: usize| len.next_multiple_of(64 << 10);
        let granted = (8 * slots).next_multiple_of(128);
        let start = ROWS + up(16 * slots) + column * up(granted + 4 * slots);
        (start, start + granted)
    }
}

/// Encodes numbers one after another.
pub fn numbers(numbers: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for mut number in numbers.iter().copied() {
        while number > 0x7f {
            bytes.push(number as u8 | 0x80);
            number >>= 7;
        }
        bytes.push(number as u8);
    }
    bytes
}

/// Takes a number off the front of `bytes`.
pub fn take_number(bytes: &mut &[u8]) -> Option<u64> {
    let len = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    let digits = bytes.split_off(..len)?;
    Some(digits.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}

/// Encodes bytes after their length.
pub fn field(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [&numbers(&[bytes.as_ref().len() as u64]), bytes.as_ref()].concat()
}

/// A connection's first packet.
pub fn hello(cells: usize) -> Vec<u8> {
    [b"tensorlend".into(), numbers(&[VERSION, kind::HELLO, cells as u64])].concat()
}

/// Returns the segment descriptor in a handle that has exactly one.
pub fn segment_descriptor_of(handle: &[u8]) -> &[u8] {
    let segment = handle.strip_prefix(b"tlhandle\x01\x01").unwrap();
    let mut rest = segment;
    for is_field in [false, false, false, false, false, true, true, true, true, false] {
        let number = take_number(&mut rest).unwrap();
        rest = &rest[if is_field { number as usize } else { 0 }..];
    }
    &segment[..segment.len() - rest.len()]
}

/// Publishes `record` at cell `position` of a ring of `cells`, and returns the next position.
pub fn publish(file: &File, cells: usize, position: usize, record: &[u8]) -> usize {
    let start = |position| (ring::CELLS + position % cells * ring::CELL_LEN) as u64;
    let parts = record.chunks(ring::CELL_LEN - 8);
    let next = position + parts.len();
    for (index, part) in parts.enumerate() {
        file.write_all_at(&[&[0; 8], part].concat(), start(position + index)).unwrap();
    }
    let stamp = (record.len() as u64) << 32 | position as u64;
    file.write_all_at(&stamp.to_le_bytes(), start(position)).unwrap();
    next
}

/// A real end of a connection, and the bare socket that is its peer.
pub fn bare_connection(options: &Options) -> (Connection, Link) {
    let ((socket, theirs), (flap, envelope)) = (Link::pair(), Link::pair());
    flap.send(b"tlend", &[theirs.0]);
    (options.open_connection(envelope.0).unwrap(), socket)
}

const CONTROL: usize = rustix::cmsg_space!(ScmRights(64));

/// Sends a packet, unless the socket is full or closed.
pub fn try_send(socket: impl AsFd, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> bool {
    let mut room = [MaybeUninit::uninit(); CONTROL];
    let mut extras = SendAncillaryBuffer::new(&mut room);
    assert!(descriptors.is_empty() || extras.push(SendAncillaryMessage::ScmRights(descriptors)));
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    net::sendmsg(socket, &[IoSlice::new(bytes)], &mut extras, flags).is_ok()
}

/// The start of the next packet and its descriptors, if one is waiting.
pub fn try_recv(socket: impl AsFd) -> Option<(Vec<u8>, Vec<OwnedFd>)> {
    let (mut bytes, mut room) = ([0; 256], [MaybeUninit::uninit(); CONTROL]);
    let mut extras = RecvAncillaryBuffer::new(&mut room);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let packet = net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut extras, flags);
    let len = packet.ok().map(|packet| packet.bytes).filter(|&len| len > 0)?;
    let descriptors = match extras.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(rights)) => rights.collect(),
        _ => Vec::new(),
    };
    Some((bytes[..len].into(), descriptors))
}
