//! Many handles and many small storages.

use std::iter;

use storage_core::{Error, Handle};
use test_support::census::this_process;
use test_support::*;

tests![
    a_thousand_unopened_handles_each_hold_their_own_block,
    the_smallest_storages_can_fill_a_large_budget,
];

fn a_thousand_unopened_handles_each_hold_their_own_block() {
    const COUNT: usize = 1000;
    const BLOCKS: usize = 2 * MIB / KIB;
    let limit = rustix::process::getrlimit(os::Resource::Nofile).maximum.unwrap_or(u64::MAX);
    if limit < 2100 {
        skip("needs a hard RLIMIT_NOFILE of 2100: raise `ulimit -Hn`");
    }
    os::set_limit(os::Resource::Nofile, 2100);
    let mut opener = spawn(|parent| {
        for seed in (0..COUNT).step_by(2) {
            assert_filled(parent.borrowed().as_slice(), seed);
        }
    });
    let pool = pool_of(2 * MIB);
    let export = |seed| Handle::export([&filled(&pool, KIB, seed)]).unwrap();
    let mut handles: Vec<_> = (0..COUNT).map(|seed| Some(export(seed))).collect();
    assert_eq!(scribble(&pool, KIB), BLOCKS - COUNT);
    assert!(this_process().shared_bytes() < 32 * MIB);
    handles.iter_mut().skip(1).step_by(2).for_each(|handle| *handle = None);
    assert_eq!(scribble(&pool, KIB), BLOCKS - COUNT / 2);
    for (bytes, descriptors) in handles.into_iter().flatten().map(Handle::into_parts) {
        opener.send(&bytes, &descriptors);
    }
    opener.join();
    assert_eq!(scribble(&pool, KIB), BLOCKS);
}

/// A ledger has a limited number of rows, so a segment must not be larger than they can use.
fn the_smallest_storages_can_fill_a_large_budget() {
    const BUDGET: usize = 52 * MIB;
    let pool = pool_of(BUDGET);
    let batches: Vec<_> = iter::from_fn(|| pool.allocate_many(&[64; 1024]).ok()).collect();
    assert_fails!(pool.allocate(64), Error::Budget { .. });
    assert_eq!(batches.len() * 1024 * 64, BUDGET);
}
