//! A connection's packets and records, and both of its rings.

use std::fs::File;
use std::time::Duration;

use tensorlend::channel::Error;
use tensorlend::{Connection, Device, Message, Options, Stream};

use super::{Outcome, Seed, private_tensor, use_message};
use crate::device::{self, BACKEND, ROUTE, UUID};
use crate::kit::{
    self, FOREIGN, Kit, LENS, ON_DEVICE, OVERFLOW_SOCKET, OWN, RECEIVED, RING, RING_CELLS,
};
use crate::script::{self, Step};
use crate::wire::{self, VERSION, field, kind, ledger, numbers, ring};

const RECEIVE: u8 = 0;
const SEND: u8 = 1;
const SEND_FROM_DEVICE: u8 = 2;
const SEND_LARGE: u8 = 3;
const FORWARD: u8 = 4;
const POLL: u8 = 5;
const COLLECT: u8 = 6;
const RECEIVE_LATEST: u8 = 7;
const RELEASE: u8 = 8;

/// This pause is long enough for the library's other threads to run.
const MOMENT: Duration = Duration::from_micros(500);

pub fn run(input: &[u8]) -> Outcome {
    device::mock();
    let options = Options::new().capacity(4).byte_capacity(1 << 20).device_events(true);
    let (end, socket) = wire::bare_connection(&options.spin(Duration::ZERO));
    let mut victim = Victim { end, held: Vec::new(), outcome: Outcome::default() };
    let (mut kit, mut position) = (Kit::default(), 0);
    let ring = File::from(kit.owned(RING));
    for step in script::read(input) {
        match step {
            Step::Packet { bytes, .. } if is_large_transfer(bytes) => {}
            Step::Packet { descriptors, bytes } => kit.send(&socket, descriptors, bytes),
            Step::Record(record) => position = wire::publish(&ring, RING_CELLS, position, record),
            Step::Write { file, offset, bytes } => kit.write(file, offset, bytes),
            Step::Act(action) if action % 9 == COLLECT => kit.collect(&socket),
            Step::Act(action) => victim.act(action % 9),
            Step::OverflowSocket { .. } => {}
        }
    }
    drop(socket);
    victim.drain();
    victim.outcome
}

/// Such packets are skipped: a peer may stage gigabytes, and the library would allocate them.
pub(super) fn is_large_transfer(mut packet: &[u8]) -> bool {
    let [kind, _, _, total] = [(); 4].map(|()| wire::take_number(&mut packet));
    kind == Some(kind::CHUNK) && total.is_some_and(|total| (256 << 10..1 << 48).contains(&total))
}

struct Victim {
    end: Connection,
    held: Vec<Message>,
    outcome: Outcome,
}

impl Victim {
    fn act(&mut self, action: u8) {
        let on = |device| Message::from(kit::filled(&kit::small_pool(device), 64));
        match action {
            RECEIVE => {
                let streams = [(device::mock(), Stream::DEFAULT)];
                self.keep(self.end.recv_on(&streams, Duration::ZERO));
            }
            RECEIVE_LATEST => self.keep(self.end.recv_latest(Duration::ZERO)),
            SEND => self.send(&on(Device::CPU)),
            SEND_FROM_DEVICE => self.send(&on(device::mock())),
            SEND_LARGE => self.send(&Message::new(vec![0; 128 << 10], [private_tensor()])),
            FORWARD => {
                let is_small = |it: &Message| it.tensors.iter().all(|it| it.nbytes() <= 4096);
                self.held.pop().filter(is_small).inspect(|message| self.send(message));
            }
            POLL => drop((self.end.poll_fd(), self.end.routes())),
            _ => self.held.clear(),
        }
    }

    fn send(&mut self, message: &Message) {
        self.outcome.note(self.end.send_timeout(message, MOMENT));
    }

    fn keep(&mut self, received: Result<Message, Error>) {
        self.held.extend(self.outcome.note(received).inspect(use_message));
    }

    /// Reads to the end of the stream, which must come once the peer is gone.
    fn drain(&mut self) {
        for _ in 0..4096 {
            match self.end.recv_timeout(test_support::LONG) {
                Err(Error::Timeout) => panic!("a receive outlasted its peer"),
                Err(Error::Closed) => return,
                Ok(message) => self.keep(Ok(message)),
                Err(error) => return self.keep(Err(error)),
            }
        }
        panic!("more messages arrived than the input can hold");
    }
}

pub(super) fn packet<'a>(descriptors: &'a [u8], bytes: &'a [u8]) -> Step<'a> {
    Step::Packet { descriptors, bytes }
}

/// A script that starts with a handshake.
fn seed(accepted: usize, steps: &[Step<'_>]) -> Seed {
    let hello = wire::hello(RING_CELLS);
    Seed { input: script::write(&[&[packet(&[RING], &hello)], steps].concat()), accepted }
}

pub fn seeds() -> Vec<Seed> {
    let kit = Kit::default();
    let refused = [b"tensorlend".into(), numbers(&[VERSION, kind::REFUSED, 1000])].concat();
    let refused = Seed { input: script::write(&[packet(&[], &refused)]), accepted: 0 };
    [refused].into_iter().chain(host_seeds(&kit)).chain(device_seeds(&kit)).collect()
}

pub(super) fn segment(kit: &Kit, pair: [u8; 2]) -> Vec<u8> {
    [&numbers(&[kind::SEGMENT]), kit.segment_descriptor(pair)].concat()
}

/// The head of a record with one tensor: the first segment's first storage, as bytes.
pub(super) const HEAD: [u64; 9] = [0, 1, 0, 0, 0, LENS[0], 1, 1 << 2, LENS[0]];

fn host_seeds(kit: &Kit) -> Vec<Seed> {
    let (foreign, own, head) = (segment(kit, FOREIGN), segment(kit, OWN), numbers(&HEAD));
    let plain = [&numbers(&[1 << 2]), &*head, b"payload"].concat();
    let strided =
        numbers(&[1 << 2, 1, 1, 0, 1 << 2 | 1, 1, LENS[1], 11, 2 << 2 | 1, 3, 4, 1, 9, 2]);
    let head_len = head.len() as u64;
    let spilled = numbers(&[1 << 2 | 1, head_len, LENS[1] - head_len, 0, 1 << 2, 1, LENS[1]]);
    let in_block = Step::Write { file: FOREIGN[1], offset: 64, bytes: &head };
    let (record, act) = (Step::Record, Step::Act);
    let rare = [&[kind::NUDGE][..], &[kind::OPTIONAL, 1], &[kind::FORGET, 0, 1]].map(numbers);
    let (foreign, own) = (packet(&FOREIGN, &foreign), packet(&OWN, &own));
    let write = |file, offset, bytes| Step::Write { file, offset, bytes };
    vec![
        seed(1, &[record(&[[0, 0, 0].as_slice(), &[b'x'; 100]].concat())]),
        seed(2, &[foreign, record(&plain), record(&strided)]),
        seed(2, &[own, record(&strided), act(RECEIVE), act(FORWARD), act(RELEASE)]),
        seed(1, &[foreign, in_block, record(&spilled)]),
        seed(1, &[foreign, record(&plain), record(&plain), act(RECEIVE_LATEST)]),
        seed(
            2,
            &[
                act(POLL),
                foreign,
                packet(&[OVERFLOW_SOCKET], &numbers(&[kind::DOORBELL])),
                packet(&[], &rare[0]),
                packet(&[], &rare[1]),
                packet(&[], &rare[2]),
                record(&plain),
                act(RECEIVE),
                act(SEND),
            ],
        ),
        seed(
            3,
            &[
                act(SEND),
                act(COLLECT),
                write(RECEIVED, ring::READER_BED, &[3, 0, 0, 0, 0, 0, 0, 0]),
                write(RECEIVED, ring::CONSUMED, &[1, 0, 0, 0, 1, 0, 0, 0]),
                write(RECEIVED + 1, ledger::EPOCHS + 8, &[6]),
                act(SEND_LARGE),
                act(SEND),
            ],
        ),
    ]
}

fn device_seeds(kit: &Kit) -> Vec<Seed> {
    let (record, act) = (Step::Record, Step::Act);
    let identity = [field(BACKEND), field(UUID)].concat();
    let (yes, no) =
        (|facts: &str| [vec![1], field(facts)].concat(), [vec![0], field("no")].concat());
    let propose = |mapped| {
        let route = [vec![1], field(ROUTE), yes("")].concat();
        [numbers(&[kind::PROPOSE, 0]), identity.clone(), field(mapped), route].concat()
    };
    let probe = [&numbers(&[kind::PROBE, 1]), kit.handle(ON_DEVICE)].concat();
    let event = [numbers(&[kind::EVENT]), identity.clone(), field(ROUTE), field("")].concat();
    let chunk = |offset, target| {
        let start = numbers(&[kind::CHUNK, 1, offset, offset + LENS[1]]);
        [&start, &*field(target), kit.handle(FOREIGN)].concat()
    };
    let answer = |verdict: &[u8]| {
        [&numbers(&[kind::ANSWER, 0]), &*yes("mock:0"), &numbers(&[1 << 20]), verdict].concat()
    };
    let probed = [numbers(&[kind::ANSWER, 0]), yes("other bytes")].concat();
    let signalled = numbers(&[&[2 << 2 | 2, 1, 1, 1][..], &HEAD].concat());
    let staged = numbers(&[1 << 2 | 2, 0, 0, 1, 1 << 1 | 1, 0, 1, 1 << 2 | 2, 64]);
    let mapped = [wire::hello(RING_CELLS), field("mock:0"), field("cpu")].concat();
    let (empty, send) = (record(&[0, 0, 0]), act(SEND_FROM_DEVICE));
    vec![
        seed(
            1,
            &[
                packet(&[], &propose("")),
                packet(&[], &propose("cpu")),
                packet(&ON_DEVICE, &probe),
                empty,
            ],
        ),
        seed(
            1,
            &[
                packet(&ON_DEVICE, &segment(kit, ON_DEVICE)),
                packet(&[], &event),
                Step::Write { file: RING, offset: ring::FINISHED, bytes: &[0; 8] },
                record(&signalled),
                act(RECEIVE),
            ],
        ),
        seed(1, &[packet(&FOREIGN, &chunk(0, "mock:0")), record(&staged)]),
        seed(1, &[packet(&FOREIGN, &chunk(64, "cpu")), record(&staged)]),
        seed(
            1,
            &[packet(&FOREIGN, &chunk(0, "cpu")), packet(&[], &numbers(&[kind::ABORT, 1])), empty],
        ),
        seed(1, &[act(POLL), send, packet(&[], &answer(&no)), act(POLL), send]),
        seed(1, &[act(POLL), send, packet(&[], &answer(&yes(""))), packet(&[], &probed), send]),
        Seed {
            input: script::write(&[
                packet(&[RING], &mapped),
                act(POLL),
                act(SEND),
                packet(&[], &answer(&no)),
                act(SEND),
            ]),
            accepted: 1,
        },
    ]
}
