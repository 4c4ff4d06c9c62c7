//! Allocating, copying and giving back.

use super::common::{MIB, lend};
use crate::Outcome;
use crate::peer::Peer;
use crate::protocol::{Recipe, Request, Solo};
use crate::scene::Scene;

const SEGMENT: usize = 8 * MIB;
const ROUNDS: usize = 12;

fn solo(scene: &Scene<'_>, check: Solo) -> Outcome {
    scene.start("process")?.tell(Request::Run(check))
}

pub fn copies_touch_exactly_their_range(scene: &Scene<'_>) -> Outcome {
    solo(scene, Solo::Ranges)
}

pub fn threads_use_the_device_at_once(scene: &Scene<'_>) -> Outcome {
    solo(scene, Solo::Threads)
}

pub fn an_absurd_size_is_an_error(scene: &Scene<'_>) -> Outcome {
    solo(scene, Solo::Limits)
}

pub fn a_checkpoint_loads(scene: &Scene<'_>) -> Outcome {
    solo(scene, Solo::Checkpoint)
}

pub fn a_forked_child_has_the_host_and_leaves_the_device_alone(scene: &Scene<'_>) -> Outcome {
    solo(scene, Solo::Fork)
}

/// Fails if `watched` keeps even a third of what the rounds, each with a fresh segment, go through.
fn expect_no_leak(watched: &Peer, round: impl Fn() -> Outcome) -> Outcome {
    // Drivers and allocators keep something of their first use.
    (0..2).try_for_each(|_| round())?;
    let before = watched.usage()?;
    (0..ROUNDS).try_for_each(|_| round())?;
    watched.settle(&format!("leaks, from {before:?} to"), |after| {
        after.descriptors < before.descriptors + ROUNDS / 3
            && after.resident_bytes < before.resident_bytes + ROUNDS / 3 * SEGMENT
            && after.device_bytes < before.device_bytes + ROUNDS / 3 * SEGMENT
    })
}

pub fn freed_memory_goes_back(scene: &Scene<'_>) -> Outcome {
    let owner = scene.start("owner")?;
    expect_no_leak(&owner, || {
        owner.release(scene.make(&owner, Recipe::frozen(&[SEGMENT]))?)?;
        owner.tell(Request::Trim)?;
        owner.settle("keeps a segment after trim", |usage| usage.segments == 0)
    })
}

pub fn imported_memory_is_unmapped(scene: &Scene<'_>) -> Outcome {
    let (sender, receiver, link) = scene.couple()?;
    expect_no_leak(&receiver, || {
        receiver.release(lend(scene, (&sender, &receiver, link), Recipe::frozen(&[SEGMENT]))?)?;
        sender.settle_loans()?;
        sender.tell(Request::Trim)?;
        receiver.settle("keeps a trimmed segment", |usage| usage.imported_bytes < SEGMENT)
    })
}
