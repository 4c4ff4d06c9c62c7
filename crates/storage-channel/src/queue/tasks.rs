//! Counting the messages that have been dealt with, for `task_done` and `join`.
//!
//! Each consumer counts its open tasks in a row of its own, so that those of a killed consumer
//! hold up no `join`.

use std::sync::atomic::Ordering::SeqCst;

use storage_core::Error as CoreError;

use super::LaneRef;
use super::layout::OpenTasks;
use super::member::Member;
use super::order::Word;
use crate::{Error, Result};

/// Takes a row for this process's open tasks.
pub(super) fn claim_row(lane: LaneRef<'_>) -> Result<usize> {
    let (member, limit) = (lane.file.member()?, lane.consumers.all.len());
    let index = lane.consumers.claim(|row| member.take(&row.owner));
    let index = index.ok_or(Error::TooLarge { what: "consumers", size: limit + 1, limit })?;
    lane.consumers.all[index].count.store(0, SeqCst);
    Ok(index)
}

/// Hands on the tasks of a consumer that ends in good order, since another may yet finish them.
pub(super) fn leave(lane: LaneRef<'_>, row: &OpenTasks) {
    let count = row.count.load(SeqCst);
    lane.tasks_left.fetch_add(count, SeqCst);
    // Another process may have finished some of them meanwhile.
    let finished = count - take_up_to(&row.count, count);
    take_up_to(&lane.tasks_left, finished);
}

/// Drops the unread messages once no consumer is left. A task stays open in their place, so that
/// `join` does not take the empty queue for a finished one.
pub(super) fn abandon_unread(lane: LaneRef<'_>) {
    if !lane.order.is_empty() {
        lane.tasks_left.fetch_add(1, SeqCst);
        lane.order.take_all();
    }
}

/// Lowers `count` by `most` or to zero, and returns by how much.
fn take_up_to(count: &Word, most: u64) -> u64 {
    let before = count.fetch_update(SeqCst, SeqCst, |now| Some(now.saturating_sub(most)));
    before.unwrap_or_default().min(most)
}

/// Stops counting one open task: this consumer's `own` if it has any, or else one that another has
/// taken. Tasks have no identity, so only the sum of the counts that `join` waits for is exact.
pub(super) fn count_down(lane: LaneRef<'_>, own: Option<&OpenTasks>) {
    let others = lane
        .consumers
        .used()
        .iter()
        .filter(|row| lane.file.member().map_or(true, |member| is_working(row, member)));
    let mut counts = own
        .map(|row| &row.count)
        .into_iter()
        .chain([&lane.tasks_left])
        .chain(others.map(|row| &row.count))
        // A consumer may have left during the search.
        .chain([&lane.tasks_left]);
    counts.any(|count| take_up_to(count, 1) == 1);
}

fn is_working(row: &OpenTasks, member: Member<'_>) -> bool {
    row.count.load(SeqCst) > 0 && member.is_alive(row.owner.load(SeqCst))
}

/// Marks one task as done.
pub(super) fn finish(lane: LaneRef<'_>, own: Option<&OpenTasks>) -> Result<()> {
    let finish = |done: u64| (done < lane.order.total()).then(|| done + 1);
    if lane.tasks_done.fetch_update(SeqCst, SeqCst, finish).is_err() {
        return Err(CoreError::invalid("task_done", "it was called too many times").into());
    }
    count_down(lane, own);
    if lane.order.is_empty() || is_all_done(lane) {
        lane.task_ended.notify();
    }
    Ok(())
}

fn is_all_done(lane: LaneRef<'_>) -> bool {
    lane.tasks_done.load(SeqCst) >= lane.order.total()
}

/// Whether every message has been dealt with, or was taken by a consumer that has been killed.
pub(super) fn are_finished(lane: LaneRef<'_>, member: Member<'_>) -> bool {
    // A consumer counts a task before it takes the message, and `leave` adds before it clears.
    is_all_done(lane)
        || (lane.order.is_empty()
            && !lane.consumers.used().iter().any(|row| is_working(row, member))
            && lane.tasks_left.load(SeqCst) == 0)
}
