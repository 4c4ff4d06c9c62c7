//! A reader of wire version 1, written from docs/wire-format.md and sharing no code with the
//! product. It panics at whatever the first release would refuse or misread.

use std::collections::BTreeMap;

use crate::capture::{Descriptor, Memfd, Packet};

#[rustfmt::skip]
pub const DTYPES: [&str; 23] = [
    "bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float16",
    "bfloat16", "float32", "float64", "complex64", "complex128", "float8_e4m3fn", "float8_e5m2",
    "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu", "float6_e2m3fn", "float6_e3m2fn",
    "float4_e2m1fn",
];
const SEAL_SHRINK: u32 = 2;
const LEDGER_PAGE: u64 = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Storage {
    pub backend: String,
    pub is_writable: bool,
    pub bytes: Vec<u8>,
}

#[derive(Debug, PartialEq)]
pub struct Tensor {
    pub storage: Storage,
    pub dtype: &'static str,
    pub shape: Vec<u64>,
    pub strides: Vec<u64>,
    pub offset: u64,
    pub is_copied: bool,
}

#[derive(Debug, PartialEq)]
pub struct Message {
    pub kind: u64,
    pub payload: Vec<u8>,
    pub tensors: Vec<Tensor>,
    pub descriptors: usize,
}

pub struct Cursor<'a> {
    pub bytes: &'a [u8],
    descriptors: Vec<&'a Descriptor>,
}

impl<'a> Cursor<'a> {
    pub fn of(packet: &'a Packet) -> Self {
        Self { bytes: &packet.bytes, descriptors: packet.descriptors.iter().collect() }
    }

    fn over(bytes: &'a [u8]) -> Self {
        Self { bytes, descriptors: Vec::new() }
    }

    pub fn number(&mut self) -> u64 {
        let len = self.bytes.iter().position(|&byte| byte < 0x80).expect("a whole number") + 1;
        self.take(len as u64).iter().rev().fold(0, |it, &byte| it << 7 | u64::from(byte & 0x7f))
    }

    fn take(&mut self, len: u64) -> &'a [u8] {
        self.bytes.split_off(..len as usize).expect("enough bytes")
    }

    pub fn field(&mut self) -> &'a [u8] {
        let len = self.number();
        self.take(len)
    }

    pub fn string(&mut self) -> &'a str {
        str::from_utf8(self.field()).unwrap()
    }

    fn version(&mut self, magic: &str) {
        assert_eq!((self.take(magic.len() as u64), self.number()), (magic.as_bytes(), 1));
    }

    fn memfd(&mut self) -> &'a Memfd {
        let Descriptor::Memfd(memfd) = self.descriptors.remove(0) else { panic!("not a memfd") };
        assert!(memfd.seals & SEAL_SHRINK != 0, "a memfd can shrink");
        memfd
    }

    fn socket(&mut self) -> &'a [Packet] {
        let Descriptor::Socket(packets) = self.descriptors.remove(0) else { panic!("no socket") };
        packets
    }

    fn finish(&self) {
        assert!(self.bytes.is_empty() && self.descriptors.is_empty(), "something is left over");
    }

    fn ticket(&mut self) -> Segment<'a> {
        let [column, tenure, _from_owner, slots, size] = [(); 5].map(|()| self.number());
        let (backend, uuid, route) = (self.string(), self.field(), self.string());
        let (mut export, descriptors) = (Cursor::over(self.field()), self.number());
        assert_eq!((uuid.len(), descriptors), (16, 1));
        let (ledger, memory) = (self.memfd(), self.memfd());
        let start = match (backend, route) {
            ("cpu", "host-memfd") => 0,
            // The hooks' route: the allocation's size, the range's offset, adopted, and the vendor's.
            ("old", "old-ipc") => {
                let [whole, offset, _is_adopted] = [(); 3].map(|()| export.number());
                assert_eq!((whole, export.take(6)), (memory.len, &b"memory"[..]));
                offset
            }
            other => panic!("no route {other:?}"),
        };
        export.finish();
        let segment = Segment { backend, column, slots, start, size, ledger, memory };
        assert!((1..4096).contains(&column) && (1..=1 << 18).contains(&slots));
        assert!(start + size <= memory.len && segment.column_start(4096) <= ledger.len);
        assert!(column < ledger.word(0, 4), "scans would not reach the column");
        assert_eq!((ledger.word(128 + 8 * column, 8), tenure & 3), (tenure, 1), "not on offer");
        let is_lease = |(first, last): &(u64, u64)| (first..=last).contains(&&(2 * column));
        assert!(ledger.locks.iter().any(is_lease), "the lease has no lock");
        segment
    }

    fn loan(&mut self, segment: &Segment<'_>) -> Storage {
        let [tagged, offset, len] = [(); 3].map(|()| self.number());
        let (slot, offset, Segment { column, slots, ledger, .. }) =
            (tagged >> 2, offset * 64, segment);
        assert!(slot < *slots && tagged & 3 < 2 && offset + len <= segment.size);
        assert!(ledger.word(LEDGER_PAGE + 16 * slot, 8) >> (column % 64) & 1 == 1, "not announced");
        let granted = segment.column_start(*column) + (8 * slots).next_multiple_of(128) + 4 * slot;
        assert!(ledger.word(granted, 4) > 0, "the loan is not counted");
        let bytes = segment.memory.read(segment.start + offset, len);
        Storage { backend: segment.backend.into(), is_writable: tagged & 1 == 1, bytes }
    }

    pub fn handle(&mut self) -> Vec<Storage> {
        self.version("tlhandle");
        let segments: Vec<_> = (0..self.number()).map(|_| self.ticket()).collect();
        let count = self.number();
        let storage = |_| {
            let segment = &segments[self.number() as usize];
            self.loan(segment)
        };
        let storages = (0..count).map(storage).collect();
        self.finish();
        storages
    }

    fn view(&mut self, storage: Storage) -> Tensor {
        let (dtype, flags) = (DTYPES[self.number() as usize], self.number());
        let rank = flags >> 2;
        let shape: Vec<_> = (0..rank).map(|_| self.number()).collect();
        let (strides, offset) = match flags & 1 {
            1 => ((0..rank).map(|_| self.number()).collect(), self.number()),
            _ => ((1..=shape.len()).map(|inner| shape[inner..].iter().product()).collect(), 0),
        };
        Tensor { storage, dtype, shape, strides, offset, is_copied: flags & 2 != 0 }
    }
}

struct Segment<'a> {
    backend: &'a str,
    column: u64,
    slots: u64,
    start: u64,
    size: u64,
    ledger: &'a Memfd,
    memory: &'a Memfd,
}

impl Segment<'_> {
    fn column_start(&self, column: u64) -> u64 {
        let up = |len: u64| len.next_multiple_of(LEDGER_PAGE);
        let column_len = up((8 * self.slots).next_multiple_of(128) + 4 * self.slots);
        LEDGER_PAGE + up(16 * self.slots) + column * column_len
    }
}

/// What a connection's numbered packets have brought.
#[derive(Default)]
struct Numbered<'a> {
    count: u64,
    segments: BTreeMap<u64, Segment<'a>>,
    events: Vec<u64>,
    transfers: BTreeMap<u64, Storage>,
}

/// All that a sender which has closed left in its socket and ring.
pub fn connection(packets: &[Packet]) -> Vec<Message> {
    let mut hello = Cursor::of(&packets[0]);
    hello.version("tensorlend");
    assert_eq!(hello.number(), 0);
    let (cells, ring) = (hello.number(), hello.memfd());
    assert!(cells.is_power_of_two() && ring.len >= 512 + 64 * cells);
    assert_eq!(ring.word(4, 4), 1, "the writer has not closed");
    let mut numbered = Numbered::default();
    packets[1..].iter().for_each(|packet| numbered.read(Cursor::of(packet)));

    let (mut messages, mut position) = (Vec::new(), 0);
    while let stamp @ 1.. = ring.word(512 + 64 * position, 8) {
        assert_eq!(stamp & 0xffff_ffff, position);
        let (len, used) = (stamp >> 32, (stamp >> 32).div_ceil(56));
        let cell = |at: u64| ring.read(512 + 64 * at + 8, 56);
        let record: Vec<_> =
            (position..position + used).flat_map(cell).take(len as usize).collect();
        messages.push(numbered.record(&record, ring.word(264, 8)));
        position += used;
    }
    messages
}

impl<'a> Numbered<'a> {
    fn read(&mut self, mut packet: Cursor<'a>) {
        match packet.number() {
            2 => drop(self.segments.insert(self.count, packet.ticket())),
            9 => {
                let (backend, uuid, route) = (packet.string(), packet.field(), packet.string());
                assert_eq!((backend, uuid.len(), route), ("old", 16, "old-ipc"));
                assert_eq!(packet.field(), b"event");
                self.events.push(self.count);
            }
            10 => {
                let [transfer, offset, total] = [(); 3].map(|()| packet.number());
                let backend = packet.string().split(':').next().unwrap().into();
                let new = Storage { backend, is_writable: false, bytes: vec![0; total as usize] };
                let chunk = packet.handle().remove(0).bytes;
                let whole = &mut self.transfers.entry(transfer).or_insert(new).bytes;
                whole[offset as usize..][..chunk.len()].copy_from_slice(&chunk);
            }
            3 => return assert!(self.segments.contains_key(&packet.number()), "nothing to forget"),
            // The talks on routes are read as they happen.
            4..=8 | 11 | 64.. => return,
            kind => panic!("no packet is of kind {kind}"),
        }
        packet.finish();
        self.count += 1;
    }

    fn record(&self, bytes: &[u8], finished: u64) -> Message {
        let mut record = Cursor::over(bytes);
        let start = record.number();
        assert!(start >> 2 <= self.count, "the record waits for packets that never came");
        let spilled;
        if start & 1 == 1 {
            let [head_len, payload_len, segment] = [(); 3].map(|()| record.number());
            spilled = record.loan(&self.segments[&(segment >> 1)]).bytes;
            record = Cursor::over(&spilled[..(head_len + payload_len) as usize]);
        }
        for _ in 0..if start & 2 != 0 { record.number() } else { 0 } {
            assert!(self.events.contains(&record.number()), "a signal names no event");
            assert!(record.number() <= finished, "the sender's work never finished");
        }
        let (kind, count) = (record.number(), record.number());
        let tensor = |_| {
            let storage = match record.number() {
                source if source & 1 == 0 => record.loan(&self.segments[&(source >> 1)]),
                source => Storage {
                    is_writable: record.number() == 1,
                    ..self.transfers[&(source >> 1)].clone()
                },
            };
            record.view(storage)
        };
        let tensors = (0..count).map(tensor).collect();
        Message { kind, tensors, payload: record.bytes.into(), descriptors: 0 }
    }
}

pub fn queue_message(packet: &Packet) -> Message {
    let mut packet = Cursor::of(packet);
    assert!(packet.bytes.len() <= 32 << 10 && packet.descriptors.len() <= 8);
    packet.version("tlqueue");
    let [flags, head_len, payload_len] = [(); 3].map(|()| packet.number());
    let body = match flags & 1 {
        1 => packet.memfd().read(0, head_len + payload_len),
        _ => packet.take(head_len + payload_len).into(),
    };
    let descriptors = match flags >> 1 {
        0 => std::mem::take(&mut packet.descriptors),
        1 => packet.socket().iter().flat_map(|it| &it.descriptors).collect(),
        _ => panic!("unknown flags {flags}"),
    };
    packet.finish();
    let (bytes, payload) = body.split_at(head_len as usize);
    let mut head = Cursor { bytes, descriptors };
    let attached = head.number() as usize;
    head.descriptors.drain(..attached);
    for _ in 0..head.number() {
        let (_route, expected) = (head.string(), head.field());
        assert!(bundle(&mut head)[0].bytes.starts_with(expected), "the probe would fail");
        for _ in 0..head.number() {
            head.socket();
        }
    }
    let (kind, tensors) = edition(&mut head);
    if !head.bytes.is_empty() {
        assert_eq!(edition(&mut head).1.len(), tensors.len());
    }
    head.finish();
    Message { kind, payload: payload.into(), tensors, descriptors: attached }
}

fn bundle(head: &mut Cursor<'_>) -> Vec<Storage> {
    let (bytes, count) = (head.field(), head.number() as usize);
    Cursor { bytes, descriptors: head.descriptors.drain(..count).collect() }.handle()
}

fn edition(head: &mut Cursor<'_>) -> (u64, Vec<Tensor>) {
    let (storages, mut views) = (bundle(head), Cursor::over(head.field()));
    let kind = views.number();
    assert_eq!(views.number(), storages.len() as u64);
    let mut tensors: Vec<_> = storages.into_iter().map(|storage| views.view(storage)).collect();
    for tensor in tensors.iter_mut().filter(|tensor| tensor.is_copied) {
        tensor.storage.backend = views.string().into();
        assert_eq!(views.field().len(), 16);
    }
    views.finish();
    (kind, tensors)
}
