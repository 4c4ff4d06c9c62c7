//! Memory from another allocator.

use super::common::{KIB, expect_usable};
use crate::Outcome;
use crate::protocol::{LinkOptions, Recipe, Request, Source};
use crate::scene::Scene;

pub fn adopted_memory_goes_back_after_its_last_holder(scene: &Scene<'_>) -> Outcome {
    let (owner, holder, link) = scene.couple()?;
    let batch = scene.make(&owner, Recipe::of(Source::Adopted, &[64 * KIB, 4 * KIB]))?;
    let arrivals = owner.hand_to(&holder, link, batch)?;
    owner.release(batch)?;
    if scene.enrolment.is_zero_copy() {
        // Another allocator's memory may need a lesser route than a pool's.
        ensure!(arrivals.iter().all(|it| !it.was_copied), "it was copied: {arrivals:?}");
        ensure!(owner.usage()?.live_owners == 2, "adopted memory was given back while held");
    }
    holder.check(batch)?;
    holder.release(batch)?;
    owner.settle("never gives adopted memory back", |usage| usage.live_owners == 0)
}

pub fn unexportable_memory_is_one_reported_copy(scene: &Scene<'_>) -> Outcome {
    let (sender, receiver, link) = scene.couple()?;
    let batch = scene.make(&sender, Recipe::of(Source::Unexportable, &[64 * KIB]))?;
    let (arrivals, uuid) = (sender.hand_to(&receiver, link, batch)?, sender.describe()?.uuid);
    let is_right = matches!(&arrivals[..], [only] if only.was_copied && only.uuid == uuid);
    ensure!(is_right, "expected one copy on the same device: {arrivals:?}");

    let strict = LinkOptions { is_strict: true, ..LinkOptions::default() };
    let strict = scene.connect_with(&sender, &receiver, strict)?;
    ensure!(sender.refusal(Request::Send(strict, batch))?.is_some(), "strict mode made a copy");
    expect_usable(scene, (&sender, &receiver, strict))?;
    sender.release(batch)?;
    sender.settle("never gives adopted memory back", |usage| usage.live_owners == 0)
}
