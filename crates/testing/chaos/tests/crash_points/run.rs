//! Kills or stops a victim at each step of a script, in which it handles blocks of the test's pool.

use tensorlend::Pool;
use test_support::census::{MemoryWatch, this_process};
use test_support::{Child, KIB, Link, eventually, pool_of, scribble};

use crate::failpoints::Step;
use crate::hook::{FailureContext, Fate, Point, Report};

pub const BLOCK: usize = 16 * KIB;
pub const BLOCKS: usize = 4;

/// Has a victim meet its fate, checks what follows, and leaves the victim dead.
pub type Script = fn(&mut Run);

/// One victim's life.
pub struct Run {
    pub fate: Fate,
    /// With `None`, the victim pauses at every step on its way to the end of its script.
    pub point: Option<Point>,
    pub pool: Pool,
    /// Where the victim paused, in order.
    steps: Vec<Step>,
    /// Whether the victim met its fate at its point, and not at the end of its script.
    pub is_reached: bool,
    memory: Option<MemoryWatch>,
}

impl Run {
    /// Returns the link on which `victim`, which calls [`await_orders`], will report.
    pub fn give_orders(&self, victim: &Child) -> Link {
        let (reports, theirs) = Link::pair();
        Point::write(self.point, victim);
        victim.send(b"reports", &[theirs.0]);
        reports
    }

    /// Overwrites the free blocks at each of the victim's pauses, and kills or stops it at its last.
    pub fn interrupt(&mut self, victim: &mut Child, reports: &Link) -> Report {
        let last = loop {
            let report = Report::read(reports);
            self.steps.extend(report.step);
            self.held_blocks();
            if report.is_last {
                break report;
            }
            reports.say("go on");
        };
        self.is_reached = last.step.is_some();
        self.memory = Some(MemoryWatch::everything_of(&[victim.process()]));
        match self.fate {
            Fate::Killed => victim.kill(),
            Fate::Stopped => victim.stop(),
        }
        self.held_blocks();
        last
    }

    /// Overwrites every block that the pool counts as free, and returns how many are left.
    pub fn held_blocks(&self) -> usize {
        BLOCKS - scribble(&self.pool, BLOCK)
    }
}

/// The arguments of a victim's `hook::arm`.
pub fn await_orders(test: &Link) -> (Link, Option<Point>) {
    let point = Point::read(test);
    (Link(test.recv().1.remove(0)), point)
}

/// Runs `script`, and checks that all memory is back. Returns the run's `steps` and `is_reached`.
pub fn run(script: Script, fate: Fate, point: Option<Point>) -> (Vec<Step>, bool) {
    let (_context, pool) = (FailureContext(fate, point), pool_of(BLOCKS * BLOCK));
    let mut run = Run { fate, point, pool, steps: Vec::new(), is_reached: false, memory: None };
    script(&mut run);
    eventually("no block is held", || run.held_blocks() == 0);
    drop(run.pool);
    run.memory.unwrap().wait_until_freed();
    (run.steps, run.is_reached)
}

/// Tries every occurrence of every step of `script`, which must include all of `own`.
pub fn try_everywhere(script: Script, own: &[Step], fate: Fate) {
    crate::witness::warm_up();
    this_process().wait_until_asleep();
    let descriptors = this_process().descriptors();
    let steps = run(script, fate, None).0;
    let missed: Vec<_> = own.iter().filter(|step| !steps.contains(step)).collect();
    assert!(missed.is_empty(), "the victim's script does not reach {missed:?}");
    let mut reached = 0;
    for point in Point::all(&steps) {
        let is_reached = run(script, fate, Some(point)).1;
        // Other steps may depend on a race, such as whether a peer is asleep yet.
        assert!(is_reached || !own.contains(&point.step), "{point:?} did not come again");
        reached += usize::from(is_reached);
        eventually("this process is back at its baseline", || {
            this_process().mappings() == 0 && this_process().descriptors() <= descriptors
        });
    }
    println!("reached {reached} of {} points", steps.len());
}
