//! A sharded save that is killed, or that meets a reader or another save, at each of its steps.
#![allow(missing_docs, reason = "`tests!` makes a public list")]

mod common;

use std::fs;
use std::ops::ControlFlow;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};

use common::versions::{INDEX, layout, save, saver, tensors, version_at, version_of};
use common::{bytes_on, listing};
use storage_checkpoint::{Error, Loader, Saver, load};
use storage_core::Pool;
use storage_os::failpoints::on_failpoint;
use test_support::{Child, Link, assert_fails, fork, mounts, spawn};

test_support::tests![
    a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new,
    a_kill_at_any_step_does_so_without_hard_links_too,
    a_kill_at_any_step_spares_a_checkpoint_of_other_names,
    a_second_kill_does_not_harm_what_the_first_has_left,
    a_killed_first_save_never_loads_in_part,
    a_killed_save_that_is_not_atomic_never_loads_mixed,
    a_load_that_a_save_overtakes_at_any_step_gets_one_version,
    a_load_of_more_shards_than_it_keeps_open_starts_again,
    a_second_save_waits_for_the_first_and_can_be_cancelled,
    a_killed_savers_forked_child_holds_up_no_save,
];

const FOLDER: &str = "model";
const FINISHED: &str = "finished";

fn main() {
    test_support::run(&[TESTS]);
}

/// A process that has paused at a failpoint of this crate, or has finished before reaching it.
struct Paused {
    child: Child,
    at: String,
}

/// Runs `work` in a child, which pauses at its `step`th failpoint until it hears `go`.
fn pause_at(step: usize, work: impl FnOnce()) -> Paused {
    static LINK: OnceLock<Link> = OnceLock::new();
    static LEFT: AtomicUsize = AtomicUsize::new(0);
    let child = fork(|link| {
        let link = LINK.get_or_init(|| link);
        LEFT.store(step, SeqCst);
        on_failpoint(|name| {
            let is_ours =
                ["checkpoint ", "file ", "index ", "shard "].map(|it| name.starts_with(it));
            if is_ours.contains(&true) && LEFT.fetch_sub(1, SeqCst) == 0 {
                LINK.wait().say(name);
                LINK.wait().expect("go");
            }
        });
        work();
        link.say(FINISHED);
        link.linger();
    });
    let at = String::from_utf8(child.recv().0).unwrap();
    Paused { child, at }
}

impl Paused {
    fn finish(&self) {
        if self.at != FINISHED {
            self.child.say("go");
            self.child.expect(FINISHED);
        }
    }
}

/// Kills `work` at each step in turn, on a folder that `prepare` makes. Returns what `check` gives.
fn kill_at_each_step<T>(prepare: impl Fn(), work: impl Fn(), check: impl Fn() -> T) -> Vec<T> {
    let mut results = Vec::new();
    loop {
        let _ = fs::remove_dir_all(FOLDER);
        prepare();
        let mut saver = pause_at(results.len(), &work);
        saver.child.kill();
        results.push(check());
        if saver.at == FINISHED {
            assert!(results.len() > 3, "the failpoints are off");
            return results;
        }
    }
}

fn saving(version: u8, shards: usize) -> impl Fn() {
    move || drop(save(version, shards, FOLDER).unwrap())
}

fn assert_next_save_tidies(shards: usize) {
    save(9, shards, FOLDER).unwrap();
    assert_eq!((version_at(FOLDER), listing(FOLDER)), (9, layout(shards)));
}

#[track_caller]
fn assert_switches_once(mut versions: Vec<u8>) {
    versions.dedup();
    assert_eq!(versions, [1, 2]);
}

fn check_replacement(old: usize, new: usize, next: usize) {
    assert_switches_once(kill_at_each_step(saving(1, old), saving(2, new), || {
        let version = version_at(FOLDER);
        assert_next_save_tidies(next);
        version
    }));
}

fn a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new() {
    let counts = [(2, 2, 2), (2, 2, 1), (3, 2, 3), (2, 3, 3), (1, 2, 2), (2, 1, 2), (1, 1, 2)];
    counts.into_iter().for_each(|(old, new, next)| check_replacement(old, new, next));
}

fn a_kill_at_any_step_does_so_without_hard_links_too() {
    mounts::refuse_links();
    mounts::refuse_nameless_files();
    check_replacement(2, 2, 2);
}

fn a_kill_at_any_step_spares_a_checkpoint_of_other_names() {
    let bare_shards = || {
        save(1, 3, FOLDER).unwrap();
        fs::remove_file(format!("{FOLDER}/{INDEX}")).unwrap();
    };
    assert_switches_once(kill_at_each_step(bare_shards, saving(2, 2), || version_at(FOLDER)));
}

fn a_second_kill_does_not_harm_what_the_first_has_left() {
    let under_interim_names = || {
        save(0, 2, FOLDER).unwrap();
        let is_switched = |step| {
            pause_at(step, saving(1, 2)).child.kill();
            version_at(FOLDER) == 1
        };
        // The search is slow, so its result is kept.
        static FIRST: AtomicUsize = AtomicUsize::new(0);
        FIRST.store((FIRST.load(SeqCst)..).find(|&step| is_switched(step)).unwrap(), SeqCst);
        assert!(fs::read_to_string(format!("{FOLDER}/{INDEX}")).unwrap().contains(".tensorlend-"));
    };
    let versions = kill_at_each_step(under_interim_names, saving(2, 2), || version_at(FOLDER));
    assert_switches_once(versions);
}

/// The version in the folder, or `None` if it does not load.
fn version_if_any() -> Option<u8> {
    load(FOLDER).ok().as_ref().map(version_of)
}

fn a_killed_first_save_never_loads_in_part() {
    let mut versions = kill_at_each_step(
        || (),
        saving(2, 3),
        || {
            let version = version_if_any();
            assert_next_save_tidies(2);
            version
        },
    );
    versions.dedup();
    assert_eq!(versions, [None, Some(2)]);
}

fn a_killed_save_that_is_not_atomic_never_loads_mixed() {
    let in_place = || drop(saver(2).atomic(false).save(tensors(2), FOLDER).unwrap());
    let mut versions = kill_at_each_step(saving(1, 2), in_place, version_if_any);
    versions.dedup();
    assert_eq!(versions, [Some(1), None, Some(2)]);
}

fn a_load_that_a_save_overtakes_at_any_step_gets_one_version() {
    for (old, new) in [(2, 2), (3, 2), (1, 2), (2, 1)] {
        for step in 0.. {
            save(1, old, FOLDER).unwrap();
            let reader = pause_at(step, || assert!([1, 2].contains(&version_at(FOLDER))));
            save(2, new, FOLDER).unwrap();
            reader.finish();
            if reader.at == FINISHED {
                assert!(step >= 2, "the failpoints are off");
                break;
            }
        }
    }
}

fn a_load_of_more_shards_than_it_keeps_open_starts_again() {
    let save = |version| {
        let tensor = bytes_on(&Pool::host(), &[version]);
        let tensors = (0..20).map(|n| (n.to_string(), &tensor));
        Saver::new().max_shard_size(1).save(tensors, FOLDER).unwrap();
    };
    save(1);
    let pending = Mutex::new(Some(2));
    let loader = Loader::new().progress(move |_| {
        pending.lock().unwrap().take().map(save);
        ControlFlow::Continue(())
    });
    let loaded = loader.load(FOLDER).unwrap().tensors;
    assert!(loaded.len() == 20 && loaded.values().all(|it| it.as_bytes().unwrap() == [2]));
}

/// Saves version 3, and asks `answer` at the second report of progress. The first precedes any wait.
fn save_when_waiting(
    answer: impl Fn() -> ControlFlow<()> + Send + Sync + 'static,
) -> Result<(), Error> {
    let reports = AtomicUsize::new(0);
    let waiting = saver(3).progress(move |progress| match reports.fetch_add(1, SeqCst) {
        1 => {
            assert_eq!(progress.done, 0, "it has not waited");
            answer()
        }
        _ => ControlFlow::Continue(()),
    });
    waiting.save(tensors(3), FOLDER).map(drop)
}

fn a_second_save_waits_for_the_first_and_can_be_cancelled() {
    save(1, 2, FOLDER).unwrap();
    let first = pause_at(4, saving(2, 2));
    let before = listing(FOLDER);
    assert_fails!(save_when_waiting(|| ControlFlow::Break(())), Error::Cancelled { .. });
    assert_eq!(listing(FOLDER), before);

    let let_it_finish = move || {
        first.finish();
        assert_eq!(version_at(FOLDER), 2);
        ControlFlow::Continue(())
    };
    save_when_waiting(let_it_finish).unwrap();
    assert_eq!((version_at(FOLDER), listing(FOLDER)), (3, layout(3)));
}

fn a_killed_savers_forked_child_holds_up_no_save() {
    let mut trainer = spawn(|link| {
        let forking = saver(2).progress(move |progress| {
            if progress.done > 0 {
                // The worker lives until the test closes its end of the link.
                let worker = fork(|own| {
                    own.say("forked");
                    link.linger()
                });
                worker.expect("forked");
                link.say("saving");
                link.linger();
            }
            ControlFlow::Continue(())
        });
        forking.save(tensors(1), FOLDER).unwrap();
    });
    trainer.expect("saving");
    trainer.kill();
    assert_next_save_tidies(2);
}
