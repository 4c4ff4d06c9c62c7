//! Saves to mounts that refuse what a disk's file system takes.
#![allow(missing_docs, reason = "`tests!` makes a public list")]

mod common;

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::symlink;
use std::process::Command;

use common::versions::{self, layout, saver, version_at};
use common::{bytes_on, listing, opaque, pattern};
use storage_checkpoint::{Error, IoPath, Saver, load, save};
use storage_core::{Pool, Tensor};
use test_support::{MIB, assert_fails, mounts, spawn_in_namespaces};

test_support::tests![
    a_mount_that_refuses_ftruncate_saves_atomically,
    a_mount_that_takes_only_sequential_writes_saves_atomically,
    a_mount_without_links_or_locks_saves_atomically,
    a_mount_without_rename_takes_new_files_and_replaces_them_by_an_option,
    an_object_store_is_refused_before_the_work_and_saves_by_an_option,
    a_file_that_is_a_mount_point_is_replaced_by_an_option,
    an_unfinished_save_in_place_does_not_load_and_spares_other_names,
];

fn main() {
    test_support::run(&[TESTS]);
}

/// Runs `work` on a thread of its own, so that its filters do not reach the pools.
fn on_mount<T: Send>(refusals: &[fn()], work: impl FnOnce() -> T + Send) -> T {
    let refusing = || {
        refusals.iter().for_each(|refuse| refuse());
        work()
    };
    std::thread::scope(|scope| scope.spawn(refusing).join().unwrap())
}

/// Tensors of several pieces, so that threads would write them out of order.
fn large() -> [(&'static str, Tensor); 2] {
    let (pool, bytes) = (Pool::host(), pattern(9 * MIB + 1));
    [("a", bytes_on(&pool, &bytes)), ("b", bytes_on(&pool, &bytes[7..MIB]))]
}

fn assert_large(path: &str) {
    let loaded = load(path).unwrap().tensors;
    assert!(
        large()
            .iter()
            .all(|(name, it)| it.as_bytes().unwrap() == loaded[*name].as_bytes().unwrap())
    );
}

/// Options that fail the test if a tensor is written.
fn idle(saver: Saver) -> Saver {
    saver.progress(|progress| {
        assert_eq!(progress.done, 0, "the work has begun");
        ControlFlow::Continue(())
    })
}

/// Writes and replaces a file and a sharded folder.
fn check_saves(refusals: &[fn()], is_atomic: bool) {
    for (version, shards) in [(1, 2), (2, 2), (3, 1), (4, 3)] {
        let tensors = versions::tensors(version);
        on_mount(refusals, || {
            Saver::new().atomic(is_atomic).save(tensors.clone(), "file").unwrap();
            saver(shards).atomic(is_atomic).save(tensors, "folder").unwrap();
        });
        assert_eq!((version_at("file"), version_at("folder")), (version, version));
        assert_eq!(listing("folder"), layout(shards));
    }
    let tensors = large();
    on_mount(refusals, || Saver::new().threads(3).atomic(is_atomic).save(tensors, "file")).unwrap();
    assert_large("file");
    assert_eq!(listing("."), ["file", "folder"]);
}

fn check_atomic_saves(refusals: &[fn()]) {
    check_saves(refusals, true);
    let tensors = versions::tensors(5);
    assert_fails!(on_mount(refusals, || halting().save(tensors, "file")), Error::Cancelled { .. });
    assert_large("file");
    assert_eq!(listing("."), ["file", "folder"]);
}

fn halting() -> Saver {
    Saver::new().progress(|progress| match progress.done {
        0 => ControlFlow::Continue(()),
        _ => ControlFlow::Break(()),
    })
}

fn a_mount_that_refuses_ftruncate_saves_atomically() {
    check_atomic_saves(&[mounts::refuse_resizing]);
}

fn a_mount_that_takes_only_sequential_writes_saves_atomically() {
    let refusals = [mounts::refuse_positioned_writes, mounts::refuse_nameless_files];
    check_atomic_saves(&refusals);

    let tensors = [("w", bytes_on(&opaque::pool("device", |_| Ok(())), &pattern(9)))];
    let transfers = on_mount(&refusals, || save(tensors, "file")).unwrap().transfers;
    assert_eq!(transfers[0].path, IoPath::Fallback);
    assert_eq!(load("file").unwrap().tensors["w"].as_bytes().unwrap(), pattern(9));
}

fn a_mount_without_links_or_locks_saves_atomically() {
    check_atomic_saves(&[mounts::refuse_links, mounts::refuse_locks]);
}

/// Asserts that neither a file nor a folder can be saved, and that the error says what to do.
fn assert_refused_early(refusals: &[fn()]) {
    for (saver, path) in [(Saver::new(), "file"), (saver(2), "folder")] {
        let tensors = versions::tensors(9);
        let outcome = on_mount(refusals, || idle(saver).save(tensors, path));
        assert_fails!(outcome, Error::Write { .. }, path, "refuses rename", "atomic=False");
    }
}

fn a_mount_without_rename_takes_new_files_and_replaces_them_by_an_option() {
    let named = [mounts::refuse_renames, mounts::refuse_nameless_files];
    for refusals in [&named[..1], &named] {
        let tensors = versions::tensors(1);
        on_mount(refusals, || save(tensors.clone(), "file").and(saver(2).save(tensors, "folder")))
            .unwrap();
        assert_refused_early(refusals);
        assert_eq!(
            (version_at("file"), version_at("folder"), listing("folder")),
            (1, 1, layout(2))
        );
        check_saves(refusals, false);
        fs::remove_file("file").and(fs::remove_dir_all("folder")).unwrap();
    }
}

fn an_object_store_is_refused_before_the_work_and_saves_by_an_option() {
    let refusals = [
        mounts::refuse_renames,
        mounts::refuse_links,
        mounts::refuse_nameless_files,
        mounts::refuse_resizing,
        mounts::refuse_positioned_writes,
        mounts::refuse_locks,
    ];
    assert_refused_early(&refusals);
    assert_eq!((listing("."), listing("folder").len()), (vec!["folder".into()], 0));
    check_saves(&refusals, false);
}

fn a_file_that_is_a_mount_point_is_replaced_by_an_option() {
    let mut container = spawn_in_namespaces(|_| {
        fs::write("outside", "old").and(fs::write("inside", "")).unwrap();
        let mount = Command::new("mount").args(["--bind", "outside", "inside"]).status();
        assert!(mount.unwrap().success());
        let outcome = idle(Saver::new()).save(large(), "inside");
        assert_fails!(outcome, Error::Write { .. }, "mount point", "atomic=False");
        Saver::new().atomic(false).save(large(), "inside").unwrap();
        assert_large("outside");
    });
    container.join();
}

fn an_unfinished_save_in_place_does_not_load_and_spares_other_names() {
    save(large(), "blob").unwrap();
    symlink("blob", "soft").and(fs::hard_link("blob", "hard")).unwrap();
    for path in ["soft", "hard"] {
        assert_fails!(halting().atomic(false).save(large(), path), Error::Cancelled { .. });
        assert_fails!(load(path), Error::Truncated { .. });
        assert_large("blob");
    }
}
