//! A shared queue's file, as its producers and consumers see it: a record's head, and any word that
//! is in use.

use std::fs::File;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{SeekFrom, seek};
use tensorlend::{Consumer, Device, Message, Options, Pool, Producer, Storage};

use super::{Outcome, Seed, forward, private_tensor, use_message};
use crate::device;
use crate::kit::{LENS, small_pool};
use crate::script::{self, Step};

const SEND_BYTES: u8 = 0;
const SEND_HOST: u8 = 1;
const SEND_DEVICE: u8 = 2;
const SEND_PRIVATE: u8 = 3;
const SEND_FILE: u8 = 4;
const SEND_LONG: u8 = 5;
const RECEIVE: u8 = 6;
const WAIT: u8 = 7;
const FINISH_TASK: u8 = 8;
const FORWARD: u8 = 9;
const REOPEN_PRODUCER: u8 = 10;
const REOPEN_CONSUMER: u8 = 11;
const ACTIONS: u8 = 12;

const CAPACITY: usize = 4;
const LINE: usize = 64;
const PAGE: usize = 4096;

struct Queue {
    producer: Producer,
    consumer: Consumer,
    file: File,
    /// The first extent starts where a new file ends, and has the first record.
    first_record: u64,
    pools: [Pool; 2],
    held: Vec<Storage>,
    outcome: Outcome,
}

pub fn run(input: &[u8]) -> Outcome {
    let (mut queue, mut is_order_intact) = (Queue::new(), true);
    for step in script::read(input) {
        match step {
            Step::Act(action) => queue.act(action),
            Step::Record(head) => queue.replace_first_head(head),
            Step::Write { file: line, offset, bytes } => {
                let lines = queue.lines_in_use();
                let start = lines.get(usize::from(line) % lines.len().max(1)).unwrap_or(&0);
                queue.file.write_all_at(bytes, start + (offset % (2 * LINE)) as u64).unwrap();
                is_order_intact = false;
            }
            Step::Packet { .. } | Step::OverflowSocket { .. } => {}
        }
    }
    queue.held.clear();
    if is_order_intact {
        // A bad record must not stand in the way. One that a driver refuses is tried three times.
        (0..3 * CAPACITY).for_each(|_| drop(queue.consumer.try_recv()));
        queue.producer.try_send(&Message::new("sound", [])).unwrap();
        assert_eq!(queue.consumer.try_recv().unwrap().unwrap().payload, b"sound");
    }
    queue.outcome
}

impl Queue {
    fn new() -> Self {
        let (producer, consumer) = options().shared_queue(Some(CAPACITY)).unwrap();
        let file = File::from(owned(producer.descriptors()).remove(0));
        let first_record = file.metadata().unwrap().len();
        let pools = [Device::CPU, device::mock()].map(small_pool);
        let (held, outcome) = Default::default();
        Self { producer, consumer, file, first_record, pools, held, outcome }
    }

    fn act(&mut self, action: u8) {
        let mut message = Message::new("hi", []);
        match action % ACTIONS {
            SEND_BYTES => {}
            action @ (SEND_HOST | SEND_DEVICE) => {
                let pool = &self.pools[usize::from(action - SEND_HOST)];
                // Grants that a bad record has left unsettled may have used up the pool.
                let storages = LENS.iter().flat_map(|&len| pool.allocate(len as usize));
                message.tensors.extend(storages.map(|it| it.freeze().into()));
            }
            SEND_PRIVATE => message.tensors.push(private_tensor()),
            SEND_FILE => message.descriptors.push(Arc::new(std::io::pipe().unwrap().0.into())),
            SEND_LONG => message.payload = vec![0; 65 << 10],
            action => return self.act_without_sending(action),
        }
        let refusal = self.producer.try_send(&message).err();
        self.outcome.refusals.extend(refusal.map(|error| error.to_string()));
    }

    fn act_without_sending(&mut self, action: u8) {
        let Self { producer, consumer, held, outcome, .. } = self;
        match action {
            RECEIVE => {
                let received = consumer.try_recv().transpose().and_then(|it| outcome.note(it));
                let tensors = received.inspect(use_message).map(|it| it.tensors);
                held.extend(tensors.iter().flatten().map(|tensor| tensor.storage().clone()));
            }
            WAIT => drop((consumer.poll_fd(), consumer.poll(Duration::from_micros(20)))),
            FINISH_TASK => drop((consumer.task_done(), producer.join(Duration::ZERO))),
            FORWARD => forward(&std::mem::take(held)),
            // Dropping an end sweeps the queue, and a new one takes over what the old one had.
            REOPEN_PRODUCER => {
                _ = options().open_producer(owned(producer.descriptors())).map(|it| *producer = it)
            }
            _ => {
                _ = options().open_consumer(owned(consumer.descriptors())).map(|it| *consumer = it)
            }
        }
        let _ = consumer.unread();
    }

    /// Gives the first record `head`, and no payload.
    fn replace_first_head(&self, head: &[u8]) {
        if self.file.metadata().unwrap().len() > self.first_record {
            let record = [&(head.len() as u64).to_le_bytes(), &[0; 8], head].concat();
            self.file.write_all_at(&record, self.first_record + 8).unwrap();
        }
    }

    fn first_head(&self) -> Vec<u8> {
        let mut start = [0; PAGE];
        self.file.read_exact_at(&mut start, self.first_record).unwrap();
        start[24..][..u64::from_le_bytes(start[8..16].try_into().unwrap()) as usize].to_vec()
    }

    /// The offsets of the cache lines that are not all zeros. The file is almost empty, so a write
    /// anywhere else would hardly ever be read.
    fn lines_in_use(&self) -> Vec<u64> {
        let (mut lines, mut from, mut page) = (Vec::new(), 0, [0; PAGE]);
        while let Ok(start) = seek(&self.file, SeekFrom::Data(from)) {
            let len = self.file.read_at(&mut page, start).unwrap();
            let all = (start..).step_by(LINE).zip(page[..len].chunks(LINE));
            lines.extend(all.filter(|(_, line)| *line != [0; LINE]).map(|(offset, _)| offset));
            from = start + PAGE as u64;
        }
        lines
    }
}

fn options() -> Options {
    Options::new().spin(Duration::ZERO)
}

fn owned(descriptors: Vec<BorrowedFd<'_>>) -> Vec<OwnedFd> {
    descriptors.iter().map(|fd| fd.try_clone_to_owned().unwrap()).collect()
}

pub fn seeds() -> Vec<Seed> {
    let seed =
        |steps: &[&[Step<'_>]], accepted| Seed { input: script::write(&steps.concat()), accepted };
    let sends = [SEND_BYTES, SEND_HOST, SEND_DEVICE, SEND_PRIVATE, SEND_FILE];
    let mut seeds = Vec::new();
    for send in sends {
        // A new queue gives the same tickets each time, so this head suits the seed's own queue.
        let mut queue = Queue::new();
        queue.act(send);
        let (before, after) = ([Step::Act(send)], [RECEIVE, FORWARD].map(Step::Act));
        seeds.push(seed(&[&before, &[Step::Record(&queue.first_head())], &after], 1));
    }
    // Mutations make a head with a storage's bytes in it only by luck, so one is written out here.
    let inline = [0, 0, 0, 1, 0, 1, 2, 7, 7, 5, 0, 1, 1, 1 << 2, 2];
    seeds.push(seed(&[&[Step::Act(SEND_BYTES), Step::Record(&inline), Step::Act(RECEIVE)]], 1));
    let before = [SEND_HOST, SEND_LONG, SEND_FILE, RECEIVE].map(Step::Act);
    let go_on = [REOPEN_PRODUCER, SEND_HOST, RECEIVE, FINISH_TASK].map(Step::Act);
    let drain = [REOPEN_CONSUMER, RECEIVE, RECEIVE, WAIT, SEND_LONG].map(Step::Act);
    for offset in [8, LINE + 8] {
        // These words pad the tail and the head, and a mutation moves the write to one in use.
        let write = Step::Write { file: 1, offset, bytes: &[0xff; 8] };
        seeds.push(seed(&[&before, &[write], &go_on, &drain], 4));
    }
    seeds
}
