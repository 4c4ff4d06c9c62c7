//! Held is valid and released is reclaimed, whoever dies.

use super::common::{FEW, MIB, churn, lend};
use crate::Outcome;
use crate::peer::Peer;
use crate::protocol::{Recipe, Request};
use crate::scene::Scene;

/// Whether what `owner` lends is promised to outlive it. A route that cannot must say so.
fn outlives(scene: &Scene<'_>, owner: &Peer) -> Outcome<bool> {
    let (route, description) = (&scene.enrolment.route, owner.describe()?);
    let outlives = !scene.enrolment.is_zero_copy() || description.outlives_exporter;
    ensure!(outlives || description.caveat.is_some(), "{route} dies with its exporter, unsaid");
    Ok(outlives)
}

pub fn a_message_from_a_killed_sender_arrives(scene: &Scene<'_>) -> Outcome {
    let (sender, receiver, link) = scene.couple()?;
    let (outlives, batch) = (outlives(scene, &sender)?, scene.make(&sender, Recipe::frozen(FEW))?);
    sender.send(link, batch)?;
    sender.kill();
    let refusal = receiver.refusal(Request::Receive(link, batch))?;
    if outlives {
        refusal.map_or_else(|| receiver.check(batch), |error| Err(error.into()))?;
        let end = receiver.refusal(Request::Receive(link, batch))?;
        ensure!(end.as_ref().is_some_and(|it| it.contains("closed")), "no end of stream: {end:?}");
    }
    Ok(())
}

pub fn held_memory_survives_its_killed_owner(scene: &Scene<'_>) -> Outcome {
    let (owner, holder, link) = scene.couple()?;
    let outlives = outlives(scene, &owner)?;
    let batch = lend(scene, (&owner, &holder, link), Recipe::frozen(FEW))?;
    owner.kill();
    if outlives {
        churn(scene, &scene.start("successor")?)?;
        holder.check(batch)?;
    }
    holder.release(batch)?;
    holder.settle("keeps a dead owner's memory", |usage| usage.imported_segments == 0)
}

pub fn held_memory_survives_its_pool(scene: &Scene<'_>) -> Outcome {
    let (owner, holder, link) = scene.couple()?;
    let batch = lend(scene, (&owner, &holder, link), Recipe::frozen(FEW))?;
    owner.tell(Request::Trim)?;
    holder.check(batch)?;
    owner.tell(Request::DropPool)?;
    owner.tell(Request::Disconnect(link))?;
    if owner.describe()?.outlives_exporter {
        owner.settle("keeps a dropped pool's memory", |usage| usage.own_segments == 0)?;
    }
    churn(scene, &owner)?;
    holder.check(batch)
}

pub fn forwarded_memory_survives_the_forwarder(scene: &Scene<'_>) -> Outcome {
    let ((owner, middle, first), last) = (scene.couple()?, scene.start("last process")?);
    let second = scene.connect(&middle, &last)?;
    let batch = lend(scene, (&owner, &middle, first), Recipe::frozen(FEW))?;
    middle.send(second, batch)?;
    // With events, only a living sender can say that its stream was idle.
    let middle = scene.enrolment.has_device_events.then_some(middle);
    churn(scene, &owner)?;
    last.receive(second, batch)?;
    drop(middle);
    churn(scene, &owner)?;
    last.check(batch)?;
    last.release(batch)?;
    owner.settle_loans()
}

pub fn a_handle_holds_until_it_is_opened_or_dropped(scene: &Scene<'_>) -> Outcome {
    let (owner, holder) = (scene.start("owner")?, scene.start("holder")?);
    let batch = scene.make(&owner, Recipe::frozen(FEW))?;
    let export = || owner.begin(Request::Export(batch)).and_then(|()| owner.finish_export());
    let (opened, unopened) = (export()?, export()?);
    owner.release(batch)?;
    churn(scene, &owner)?;
    holder.open(batch, opened)?;
    holder.check(batch)?;
    holder.release(batch)?;
    ensure!(owner.usage()?.lent_storages == FEW.len(), "an unopened handle holds nothing");
    drop(unopened);
    owner.settle_loans()
}

pub fn held_memory_is_not_reused(scene: &Scene<'_>) -> Outcome {
    let ((owner, early, first), late) = (scene.couple()?, scene.start("second holder")?);
    let second = scene.connect(&owner, &late)?;
    let batch = scene.make(&owner, Recipe::frozen(FEW))?;
    owner.hand_to(&early, first, batch)?;
    owner.hand_to(&late, second, batch)?;
    owner.release(batch)?;
    for holder in [early, late].iter() {
        churn(scene, &owner)?;
        holder.check(batch)?;
        holder.release(batch)?;
    }
    owner.settle_loans()
}

pub fn released_memory_is_reused(scene: &Scene<'_>) -> Outcome {
    let (owner, holder, link) = scene.couple()?;
    for _ in 0..100 {
        holder.release(lend(scene, (&owner, &holder, link), Recipe::frozen(&[MIB]))?)?;
    }
    let reserved = owner.usage()?.reserved_bytes;
    ensure!(reserved <= 32 * MIB, "100 loans of 1 MiB, one at a time, took {reserved} bytes");
    Ok(())
}

pub fn a_killed_holder_gives_memory_back(scene: &Scene<'_>) -> Outcome {
    let (owner, holder, link) = scene.couple()?;
    lend(scene, (&owner, &holder, link), Recipe::frozen(FEW))?;
    let unread = scene.make(&owner, Recipe::frozen(FEW))?;
    owner.send(link, unread)?;
    owner.release(unread)?;
    ensure!(owner.usage()?.lent_storages == 2 * FEW.len(), "held storages do not count as lent");
    holder.kill();
    owner.settle_loans()
}
