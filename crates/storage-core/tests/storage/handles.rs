//! Handles over a socket of the user's own.

use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use storage_core::host::{self};
use storage_core::{Error, Handle, ImportCache, Pool, Sharing, process_stats};
use storage_os::memfd;
use test_support::census::{MemoryWatch, this_process};
use test_support::*;

tests![
    a_handle_keeps_the_order_and_takes_two_descriptors_per_segment,
    sharing_travels_with_the_storage,
    a_handle_opens_after_its_exporter_was_killed_and_is_the_last_holder,
    an_unopened_handle_holds_only_while_it_exists_even_inside_a_socket,
    an_opened_handle_holds_nothing_and_does_not_open_again,
    a_forwarded_handle_outlives_the_forwarder,
    more_handles_than_a_segment_has_leases_can_be_opened_and_kept,
    running_out_of_leases_is_a_named_error_that_passes,
    a_handle_that_fails_at_the_descriptor_limit_opens_later,
    the_owner_can_wait_until_a_storage_is_returned,
    an_import_cache_keeps_a_segment_mapped_but_no_block_until_the_owner_retires_it,
    damaged_bytes_give_an_error_or_storage_inside_the_segment,
    wrong_descriptors_are_refused,
    a_handle_of_another_wire_version_is_named_as_such,
];

/// A role: opens one handle when asked, and holds it until asked to drop it.
fn open_and_hold(parent: Link) {
    let handle = parent.handle();
    let storages = parent.on("open", || handle.open().unwrap());
    parent.on("drop", move || assert_filled(storages[0].as_slice(), 1));
    parent.linger();
}

fn copies(descriptors: &[OwnedFd]) -> Vec<OwnedFd> {
    descriptors.iter().map(|fd| fd.try_clone().unwrap()).collect()
}

fn a_handle_keeps_the_order_and_takes_two_descriptors_per_segment() {
    let mut child = spawn(|parent| {
        let storages = parent.handle().open().unwrap();
        assert_eq!((storages.len(), process_stats().imported_segments), (1001, 2));
        assert_eq!(storages[1000].id(), storages[0].id());
        for (seed, storage) in storages[..1000].iter().enumerate() {
            assert_filled(storage.as_slice(), seed);
            assert_eq!((storage.len(), storage.route()), (seed + 1, Some(host::ROUTE)));
        }
    });
    let pools = [Pool::host(), Pool::host()];
    let storages: Vec<_> = (0..1000).map(|seed| filled(&pools[seed % 2], seed + 1, seed)).collect();
    let (bytes, descriptors) =
        Handle::export(storages.iter().chain(&storages[..1])).unwrap().into_parts();
    assert_eq!(descriptors.len(), 4);
    child.send(&bytes, &descriptors);
    child.join();
    assert!(Handle::export([]).unwrap().open().unwrap().is_empty());
}

fn sharing_travels_with_the_storage() {
    let mut child = spawn(|parent| {
        let (frozen, writable) = (parent.borrowed(), parent.borrowed());
        assert_fails!(frozen.write(0, b"x"), Error::Frozen);
        assert_eq!(writable.sharing(), Sharing::Writable);
        writable.write(0, b"from the child").unwrap();
    });
    let pool = Pool::host();
    let writable = pool.allocate(14).unwrap().share_writable();
    child.lend(&filled(&pool, 8, 0));
    child.lend(&writable);
    child.join();
    let mut seen = [0; 14];
    writable.read(0, &mut seen).unwrap();
    assert_eq!(&seen, b"from the child");
}

fn a_handle_opens_after_its_exporter_was_killed_and_is_the_last_holder() {
    let mut exporter = spawn(|parent| {
        let pool = Pool::host();
        parent.on("lend", || parent.lend(&filled(&pool, MIB, 1)));
        parent.linger();
    });
    exporter.say("lend");
    let handle = exporter.handle();
    exporter.expect("done");
    let mut watch = MemoryWatch::everything_of(&[exporter.process()]);
    exporter.kill();
    let storages = handle.open().unwrap();
    drop(handle);
    assert_filled(storages[0].as_slice(), 1);
    assert_eq!(watch.alive(), 2);
    drop(storages);
    watch.wait_until_freed();
}

fn an_unopened_handle_holds_only_while_it_exists_even_inside_a_socket() {
    let (pool, (near, far)) = (pool_of(2 * MIB), Link::pair());
    near.lend(&filled(&pool, MIB, 1));
    assert_pinned(&pool, 1);
    drop(far);
    assert_pinned(&pool, 0);

    let mut child = spawn(open_and_hold);
    child.lend(&filled(&pool, MIB, 1));
    assert_pinned(&pool, 1);
    child.kill();
    assert_pinned(&pool, 0);
}

fn an_opened_handle_holds_nothing_and_does_not_open_again() {
    let (pool, child) = (pool_of(2 * MIB), spawn(open_and_hold));
    let (bytes, descriptors) = Handle::export([&filled(&pool, MIB, 1)]).unwrap().into_parts();
    child.send(&bytes, &descriptors);
    child.ask("open");
    let twin = Handle::from_parts(bytes, descriptors);
    assert_fails!(twin.open(), Error::Invalid { .. }, "opened before");
    assert_pinned(&pool, 1);
    child.ask("drop");
    assert_pinned(&pool, 0);
}

fn a_forwarded_handle_outlives_the_forwarder() {
    let (pool, last) = (pool_of(2 * MIB), spawn(open_and_hold));
    let mut middle = spawn(|parent| parent.lend(&parent.borrowed()));
    middle.lend(&filled(&pool, MIB, 1));
    let (bytes, descriptors) = middle.recv();
    middle.join();
    last.send(&bytes, &descriptors);
    drop(descriptors);
    assert_pinned(&pool, 1);
    last.ask("open");
    assert_pinned(&pool, 1);
    last.ask("drop");
    assert_pinned(&pool, 0);
}

fn more_handles_than_a_segment_has_leases_can_be_opened_and_kept() {
    let mut child = spawn(|parent| {
        os::set_limit(os::Resource::Nofile, 256);
        let storages: Vec<_> = (0..5000).map(|_| parent.borrowed()).collect();
        (0..5000).for_each(|seed| assert_filled(storages[seed].as_slice(), seed));
        assert!(this_process().descriptors() < 16 && this_process().mappings() < 8);
    });
    let pool = Pool::host();
    (0..5000).for_each(|seed| child.lend(&filled(&pool, 64, seed)));
    child.join();
}

fn running_out_of_leases_is_a_named_error_that_passes() {
    let limit = rustix::process::getrlimit(os::Resource::Nofile).maximum.unwrap_or(u64::MAX);
    if limit < 4200 {
        skip("needs a hard RLIMIT_NOFILE of 4200: raise `ulimit -Hn`");
    }
    os::set_limit(os::Resource::Nofile, 4200);
    let storage = filled(&Pool::host(), 64, 1);
    let lease = |_| Handle::export([&storage]).unwrap().into_parts().1.swap_remove(0);
    let mut leases: Vec<_> = (0..4095).map(lease).collect();
    assert_fails!(Handle::export([&storage]), Error::LeaseLimit { limit: 4095, .. });
    leases.swap_remove(2000);
    Handle::export([&storage]).unwrap();
}

fn a_handle_that_fails_at_the_descriptor_limit_opens_later() {
    let mut child = spawn(|parent| {
        let handle = parent.handle();
        let mut files = os::use_up_descriptors(0);
        assert_fails!(handle.open(), Error::DescriptorLimit { .. }, "ulimit -n");
        let storages = loop {
            files.pop();
            match handle.open() {
                Err(Error::DescriptorLimit { .. }) => {}
                outcome => break outcome.unwrap(),
            }
        };
        assert_filled(storages[0].as_slice(), 1);
        assert_fails!(Handle::export(&storages), Error::NotLendable { .. }, "ulimit -n");
    });
    child.lend(&filled(&Pool::host(), MIB, 1));
    child.join();
}

fn the_owner_can_wait_until_a_storage_is_returned() {
    let (storage, mut child) = (filled(&Pool::host(), MIB, 1), spawn(open_and_hold));
    assert!(storage.wait_until_released(Duration::ZERO).unwrap());
    child.lend(&storage);
    assert!(!storage.wait_until_released(SHORT).unwrap());
    child.ask("open");
    assert!(!storage.wait_until_released(SHORT).unwrap());
    std::thread::scope(|scope| {
        scope.spawn(|| assert!(storage.wait_until_released(Duration::MAX).unwrap()));
        child.kill();
    });

    let mut borrower = spawn(|parent| {
        assert_fails!(parent.borrowed().wait_until_released(SHORT), _, "another process");
    });
    borrower.lend(&storage);
    borrower.join();
}

fn an_import_cache_keeps_a_segment_mapped_but_no_block_until_the_owner_retires_it() {
    let child = spawn(|parent| {
        let cache = ImportCache::default();
        loop {
            let handle = parent.handle();
            parent.on("open", || assert_filled(cache.open(&handle).unwrap()[0].as_slice(), 1));
        }
    });
    let pool = pool_of(2 * MIB);
    for _ in 0..2 {
        for _ in 0..10 {
            child.lend(&filled(&pool, MIB, 1));
            child.ask("open");
            assert_eq!(child.process().segments(), 1);
            assert_pinned(&pool, 0);
        }
        let mut watch = MemoryWatch::segments_of(this_process());
        pool.trim();
        watch.wait_until_freed();
    }
}

fn damaged_bytes_give_an_error_or_storage_inside_the_segment() {
    let mut exporter = spawn(|parent| {
        let storage = filled(&pool_of(MIB), 1000, 1);
        loop {
            parent.expect("another");
            parent.lend(&storage);
        }
    });
    let fresh = || {
        exporter.say("another");
        exporter.recv()
    };
    let (bytes, descriptors) = fresh();
    for len in 0..bytes.len() {
        let truncated = Handle::from_parts(bytes[..len].to_vec(), copies(&descriptors));
        assert_fails!(truncated.open(), Error::Malformed { .. });
    }
    let padded = Handle::from_parts([&bytes[..], &[0]].concat(), copies(&descriptors));
    assert_fails!(padded.open(), Error::Malformed { .. }, "left over");
    for (position, value) in (0..bytes.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|to| (at, to))) {
        let (mut bytes, descriptors) = fresh();
        bytes[position] = value;
        for storage in Handle::from_parts(bytes, descriptors).open().unwrap_or_default() {
            storage.read(0, &mut vec![0; storage.len()]).unwrap();
        }
    }
    exporter.kill();
    assert_filled(Handle::from_parts(bytes, descriptors).open().unwrap()[0].as_slice(), 1);
}

fn wrong_descriptors_are_refused() {
    let mut exporter = spawn(|parent| parent.lend(&filled(&Pool::host(), KIB, 1)));
    let (bytes, descriptors) = exporter.recv();
    exporter.join();
    for position in 0..2 {
        let unsealed = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&unsealed, 1 << 40).unwrap();
        let impostors = [
            (unsealed, "sealed"),
            (tempfile::tempfile().unwrap().into(), "sealed"),
            (Link::pair().0.0, "sealed"),
            (memfd::create("short", 4096).unwrap(), "4096 bytes"),
        ];
        for (impostor, words) in impostors {
            let mut descriptors = copies(&descriptors);
            descriptors[position] = impostor;
            let handle = Handle::from_parts(bytes.clone(), descriptors);
            assert_fails!(handle.open(), Error::Malformed { .. }, words);
        }
        let too_few = Handle::from_parts(bytes.clone(), copies(&descriptors[..position]));
        assert_fails!(too_few.open(), Error::Malformed { .. }, "missing");
    }
    assert!(ftruncate(&descriptors[0], 0).is_err() && ftruncate(&descriptors[1], 0).is_err());
}

fn a_handle_of_another_wire_version_is_named_as_such() {
    let (mut bytes, descriptors) = Handle::export([]).unwrap().into_parts();
    bytes[b"tlhandle".len()] = 99;
    let handle = Handle::from_parts(bytes, descriptors);
    assert_fails!(handle.open(), Error::Version { theirs: 99, .. }, "matching");
}
