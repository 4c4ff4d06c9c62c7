//! The process in the middle. Its script has every step of a shared queue, and waits for no timer.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;
use std::{mem, thread};

use tensorlend::{Message, Pool};
use test_support::{KIB, Link, MIB, filled, fork};

use super::{MESSAGES, copies};
use crate::hook::{self, Point, RECEIVED, SENT};
use crate::way::{has_packet, number_of, options, seed};

/// The message that is long, and that goes through a producer of its own.
const LONG_ONE: usize = 1;

pub fn relay(owner: Link) {
    let point = Point::read(&owner);
    let inward = options().open_consumer(owner.recv().1).unwrap();
    let onward = options().open_producer(owner.recv().1).unwrap();
    let [reports, child] = owner.recv().1.try_into().unwrap();
    hook::arm(Link(reports), point);

    let (pool, mut child) = (Pool::host(), Some(Link(child)));
    for turn in 0..MESSAGES {
        let message = inward.recv().unwrap();
        RECEIVED.fetch_add(1, SeqCst);
        let number = number_of(&message);
        let tensors = [message.tensors[0].clone(), filled(&pool, KIB, seed(number, 1)).into()];
        let len = if turn == LONG_ONE { MIB } else { 1 };
        let forward = Message::new(vec![number as u8; len], tensors);
        let open = || options().open_producer(copies(onward.descriptors())).unwrap();
        let second = (turn == LONG_ONE).then(open);
        let receipt = second.as_ref().unwrap_or(&onward).send(&forward).unwrap();
        SENT.fetch_add(1, SeqCst);
        assert!(receipt.copies.is_empty(), "{receipt:?}");
        number_of(&message);
        drop((message, forward));

        if let Some(second) = second {
            while onward.unread() > 0 {
                thread::sleep(Duration::from_micros(100));
            }
            // This punches its extent, and retires entries that are behind the first producer's.
            drop(second);
            // A child that has both ends must not keep the victim's tasks open or its blocks held.
            // It is forgotten, since dropping it would kill it.
            let owner = child.take().unwrap();
            mem::forget(fork(move |_| assert!(!has_packet(&owner))));
            // From here on, a receive that empties the queue also silences its bell.
            inward.poll_fd().unwrap();
        }
    }
    hook::end_script();
    owner.on("finish", || (0..MESSAGES).for_each(|_| inward.task_done().unwrap()));
    owner.linger()
}
