//! Devices go by UUID, or where a map says.

use super::common::{FEW, expect_route, expect_usable};
use crate::Outcome;
use crate::enrolment::Variable;
use crate::peer::Peer;
use crate::protocol::{LinkOptions, Recipe, Request, Routing};
use crate::scene::{BARE_VARIABLE, Scene};

pub fn every_process_has_the_same_identity_for_the_device(scene: &Scene<'_>) -> Outcome {
    let (one, other) = (scene.start("first process")?, scene.start("second process")?);
    let (one, other) = (one.describe()?, other.describe()?);
    ensure!(one == other, "one process sees {one:?}, and another {other:?}");
    Ok(())
}

/// Sends to the receiver's device `there`, and back.
fn there_and_back(scene: &Scene<'_>, sender: &Peer, receiver: &Peer, there: &str) -> Outcome {
    let options = LinkOptions { map_to: Some(there.into()), ..LinkOptions::default() };
    let link = scene.connect_with(sender, receiver, options)?;
    let (batch, here) = (scene.make(sender, Recipe::frozen(FEW))?, sender.describe()?.device);
    let arrivals = sender.hand_to(receiver, link, batch)?;
    ensure!(arrivals.iter().all(|it| it.device == there), "not on {there}: {arrivals:?}");
    let report: Routing = sender.ask(Request::Routes(link))?;
    ensure!(report.peer_device.as_deref() == Some(there), "the report is {report:?}");
    let replies = receiver.hand_to(sender, link, batch)?;
    ensure!(replies.iter().all(|it| it.device == here), "not back on {here}: {replies:?}");
    Ok(())
}

pub fn a_map_to_the_host_is_inverted_for_replies(scene: &Scene<'_>) -> Outcome {
    there_and_back(scene, &scene.start("sender")?, &scene.start("receiver")?, "cpu")
}

pub fn a_map_to_another_device_is_inverted_for_replies(scene: &Scene<'_>) -> Outcome {
    let there = scene.enrolment.second_device.as_deref().unwrap_or_default();
    there_and_back(scene, &scene.start("sender")?, &scene.start("receiver")?, there)
}

pub fn a_peer_with_another_order_gets_the_same_device(scene: &Scene<'_>) -> Outcome {
    let sender = scene.start("sender")?;
    let receiver = scene.start_with("receiver", scene.enrolment.reordering.clone())?;
    let (link, ours) = (scene.connect(&sender, &receiver)?, sender.describe()?);
    let arrivals = sender.hand_to(&receiver, link, scene.make(&sender, Recipe::frozen(FEW))?)?;
    let is_right = arrivals.iter().all(|it| it.uuid == ours.uuid && it.device != ours.device);
    ensure!(is_right, "expected {} under another index: {arrivals:?}", ours.uuid);
    expect_route(scene, &arrivals)
}

fn an_error_until_mapped(scene: &Scene<'_>, hiding: Option<Variable>) -> Outcome {
    let (sender, receiver) = (scene.start("sender")?, scene.start_with("receiver", hiding)?);
    let (link, batch) =
        (scene.connect(&sender, &receiver)?, scene.make(&sender, Recipe::frozen(FEW))?);
    let refusal = sender.refusal(Request::Send(link, batch))?;
    let name = scene.enrolment.device.split(':').next().unwrap_or_default();
    ensure!(refusal.as_ref().is_some_and(|it| it.contains(name)), "the send gave {refusal:?}");
    expect_usable(scene, (&sender, &receiver, link))?;
    there_and_back(scene, &sender, &receiver, "cpu")
}

pub fn a_peer_without_the_back_end_is_an_error_until_mapped(scene: &Scene<'_>) -> Outcome {
    an_error_until_mapped(scene, Some((BARE_VARIABLE.into(), "1".into())))
}

pub fn a_peer_without_the_device_is_an_error_until_mapped(scene: &Scene<'_>) -> Outcome {
    an_error_until_mapped(scene, scene.enrolment.hiding.clone())
}
