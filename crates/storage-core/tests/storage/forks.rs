//! What a forked child keeps, and what it may not touch.

use std::os::unix::process::CommandExt;
use std::process::Command;

use storage_core::{Error, Handle, Pool, process_stats};
use test_support::census::{MemoryWatch, this_process};
use test_support::*;

tests![
    inherited_storage_is_held_until_the_child_drops_it,
    a_childs_drop_never_releases_its_parents_hold,
    a_grandchild_holds_after_the_process_between_has_gone,
    unshared_storage_refuses_access_in_a_child,
    a_pool_starts_empty_in_a_child_which_keeps_none_of_its_idle_memory,
    two_hundred_forks_under_a_budget_reuse_nothing_under_a_child_and_stay_flat,
    ten_thousand_forks_that_exec_keep_memory_and_descriptors_flat,
    a_fork_at_the_descriptor_limit_still_protects_what_the_child_inherited,
    a_borrowers_fork_at_the_descriptor_limit_holds_until_both_have_gone,
    memory_inherited_at_the_descriptor_limit_comes_back_after_the_child,
];

fn inherited_storage_is_held_until_the_child_drops_it() {
    let pool = pool_of(2 * MIB);
    let storage = filled(&pool, MIB, 1);
    let child = fork(move |parent| {
        parent.on("drop", move || assert_filled(storage.as_slice(), 1));
        parent.linger();
    });
    pool.trim();
    assert_pinned(&pool, 1);
    child.ask("drop");
    assert_pinned(&pool, 0);
}

fn a_childs_drop_never_releases_its_parents_hold() {
    let pool = pool_of(2 * MIB);
    let mut holder = spawn(|test| {
        let mut storage = Some(test.borrowed());
        test.on("fork", || fork(|_| drop(storage.take())).join());
        test.on("check", || assert_filled(storage.as_ref().unwrap().as_slice(), 1));
    });
    holder.lend(&filled(&pool, MIB, 1));
    holder.ask("fork");
    assert_pinned(&pool, 1);
    holder.ask("check");
    holder.join();
    assert_pinned(&pool, 0);
}

fn a_grandchild_holds_after_the_process_between_has_gone() {
    let pool = pool_of(2 * MIB);
    let storage = filled(&pool, MIB, 1);
    let mut child = fork(move |test| {
        std::mem::forget(fork(|_| test.on("drop", move || assert_filled(storage.as_slice(), 1))));
    });
    child.join();
    assert_pinned(&pool, 1);
    child.ask("drop");
    assert_pinned(&pool, 0);
}

fn unshared_storage_refuses_access_in_a_child() {
    let mut storage = Some(Pool::host().allocate(KIB).unwrap());
    fork(|_| {
        let mut storage = storage.take().unwrap();
        assert_fails!(storage.as_slice(), Error::Inherited { .. }, "fork");
        assert_fails!(storage.as_mut_slice(), Error::Inherited { .. });
        assert_fails!(storage.write(0, &[1]), Error::Inherited { .. });
        assert_fails!(storage.read(0, &mut [0]), Error::Inherited { .. });
        assert_fails!(storage.host_ptr(), Error::Inherited { .. });
        let frozen = storage.freeze();
        assert_fails!(frozen.as_slice(), Error::Inherited { .. });
        assert_fails!(Handle::export([&frozen]), Error::Inherited { .. });
    })
    .join();
    storage.unwrap().write(0, b"still the parent's").unwrap();
}

fn a_pool_starts_empty_in_a_child_which_keeps_none_of_its_idle_memory() {
    let pool = pool_of(2 * MIB);
    drop(filled(&pool, MIB, 1));
    let mut watch = MemoryWatch::segments_of(this_process());
    let mut child = fork(|parent| {
        parent
            .on("count", || assert_eq!((pool.stats().segments, this_process().mappings()), (0, 0)));
        parent.on("allocate", || assert_pinned(&pool, 0));
    });
    child.ask("count");
    let storage = filled(&pool, MIB, 2);
    child.ask("allocate");
    child.join();
    assert_filled(storage.as_slice(), 2);
    drop(storage);

    let idle_child = fork(|parent| parent.linger());
    pool.trim();
    watch.wait_until_freed();
    assert_eq!(idle_child.process().segments(), 0);
    assert_eq!(process_stats().own_segments, 0);
}

fn two_hundred_forks_under_a_budget_reuse_nothing_under_a_child_and_stay_flat() {
    let (pool, mut children) = (pool_of(4 * MIB), std::collections::VecDeque::new());
    let mut settled = None;
    for round in 0..200 {
        let storage = filled(&pool, MIB, round);
        children.push_back(fork(move |parent| {
            parent.on("check", || assert_filled(storage.as_slice(), round));
        }));
        assert_pinned(&pool, children.len());
        if let Some(mut oldest) = (children.len() == 3).then(|| children.pop_front().unwrap()) {
            if round % 2 == 0 {
                oldest.ask("check");
                oldest.join();
            } else {
                oldest.kill();
            }
        }
        if round >= 20 {
            let descriptors = this_process().descriptors();
            assert_eq!(descriptors, *settled.get_or_insert(descriptors));
            assert!(this_process().shared_bytes() < 5 * MIB && this_process().mappings() < 40);
        }
    }
}

#[allow(unsafe_code, reason = "`pre_exec` makes `Command` use a real fork")]
fn ten_thousand_forks_that_exec_keep_memory_and_descriptors_flat() {
    let pool = pool_of(2 * MIB);
    let storage = filled(&pool, MIB, 1);
    let mut command = Command::new("/bin/true");
    // SAFETY: the closure does nothing.
    unsafe { command.pre_exec(|| Ok(())) };
    let (descriptors, bytes) = (this_process().descriptors(), this_process().shared_bytes());
    for _ in 0..10_000 / 20 {
        let running: Vec<_> = (0..20).map(|_| command.spawn().unwrap()).collect();
        running.into_iter().for_each(|mut child| assert!(child.wait().unwrap().success()));
    }
    assert_filled(storage.as_slice(), 1);
    drop(storage);
    assert_pinned(&pool, 0);
    assert_eq!(this_process().descriptors(), descriptors);
    assert!(this_process().shared_bytes() < bytes + 2 * MIB && this_process().mappings() < 40);
}

fn a_fork_at_the_descriptor_limit_still_protects_what_the_child_inherited() {
    let pool = pool_of(2 * MIB);
    let storage = filled(&pool, MIB, 1);
    let files = os::use_up_descriptors(2);
    let mut child =
        fork(move |parent| parent.on("drop", move || assert_filled(storage.as_slice(), 1)));
    drop(files);
    assert_pinned(&pool, 1);
    child.ask("drop");
    child.join();
}

fn a_borrowers_fork_at_the_descriptor_limit_holds_until_both_have_gone() {
    let pool = pool_of(2 * MIB);
    let mut borrower = spawn(|test| {
        let storage = test.borrowed();
        let _files = os::use_up_descriptors(2);
        std::mem::forget(fork(|_| test.on("drop", move || assert_filled(storage.as_slice(), 1))));
    });
    borrower.lend(&filled(&pool, MIB, 1));
    borrower.join();
    assert_pinned(&pool, 1);
    borrower.ask("drop");
    eventually("the block is back", || scribble(&pool, MIB) == 2);
}
fn memory_inherited_at_the_descriptor_limit_comes_back_after_the_child() {
    let pool = pool_of(2 * MIB);
    let storage = filled(&pool, MIB, 1);
    let files = os::use_up_descriptors(2);
    fork(move |_| assert_filled(storage.as_slice(), 1)).join();
    drop(files);
    assert_pinned(&pool, 0);
}
