//! The victim joins the test's topic and reads the kept messages, while a bystander keeps up.

use tensorlend::{Message, Pool};
use test_support::{LONG, Link, eventually, filled, spawn};

use super::{KEEP, joined, number_of, publisher, unread};
use crate::hook::{self, Fate, Point};
use crate::run::{BLOCK, Run, await_orders};

/// The pool has too few blocks for these, unless the victim's are taken back.
const PUBLISHED: usize = 12;

fn read_kept(test: Link) {
    let (reports, point) = await_orders(&test);
    hook::arm(reports, point);
    let subscriber = joined();
    // A message is unread all the time, so even a call that loses the race for one gets another.
    let mut numbers: Vec<_> =
        unread(&subscriber).take(KEEP).map(|it| number_of(&it) as u8).collect();
    assert_eq!(numbers.len(), KEEP);
    hook::end_script();
    numbers.extend(unread(&subscriber).map(|it| number_of(&it) as u8));
    test.send(&numbers, &[]);
    test.say(subscriber.missed());
    test.linger()
}

pub fn interrupt(run: &mut Run) {
    let (mut victim, publisher) = (spawn(read_kept), publisher());
    let bystander = joined();
    let publish = |pool: &Pool, number| {
        let message = Message::new([number as u8], [filled(pool, BLOCK, number).into()]);
        publisher.publish(&message).unwrap();
        assert_eq!(number_of(&bystander.recv_timeout(LONG).unwrap()), number);
    };
    (0..KEEP).for_each(|number| publish(&run.pool, number));
    let reports = run.give_orders(&victim);
    run.interrupt(&mut victim, &reports);
    let has_joined = publisher.subscribers().unwrap().len() == 2;
    (KEEP..PUBLISHED).for_each(|number| publish(&run.pool, number));
    // Beside the kept messages, a stopped victim has at most the one that it has claimed.
    assert!(run.held_blocks() <= KEEP + usize::from(run.fate == Fate::Stopped));

    if run.fate == Fate::Stopped {
        victim.resume();
        reports.say("live on");
        let (numbers, missed) = (victim.recv().0, victim.number());
        assert!(numbers.is_sorted_by(|a, b| a < b) && numbers.ends_with(&[10, 11]), "{numbers:?}");
        assert!(numbers.len() + missed == PUBLISHED || !has_joined, "{numbers:?} and {missed}");
        let counts = publisher.subscribers().unwrap().into_iter().map(|it| (it.behind, it.missed));
        assert_eq!(counts.max(), Some((0, missed as u64)), "the two ends disagree");
        // A record that is only copied goes to the publisher, and one that is claimed stays.
        match run.point {
            Some(Point { step: "topic's record copied", occurrence }) => {
                assert_eq!(numbers.len(), KEEP + occurrence - 1);
            }
            Some(Point { step: "record peeked", occurrence }) => {
                assert_eq!(numbers.len(), KEEP + occurrence);
            }
            _ => {}
        }
    } else {
        eventually("the victim is unlisted", || publisher.subscribers().unwrap().len() == 1);
    }
    (0..KEEP).for_each(|_| drop(publisher.publish(&Message::default()).unwrap()));
    assert_eq!((run.held_blocks(), bystander.missed()), (0, 0));
    if run.fate == Fate::Stopped {
        victim.kill();
    }
}
