//! Allocation, reuse, the budget, and giving memory back.

use std::thread;
use std::time::{Duration, Instant};

use storage_core::{Device, Error, Handle, Pool, StorageMut, process_stats};
use test_support::census::{MemoryWatch, this_process};
use test_support::*;

tests![
    the_budget_is_an_error_that_names_the_remedy_and_the_pool_goes_on,
    absurd_sizes_fail_at_allocation,
    the_default_budget_is_below_the_machines_memory,
    limits_of_the_process_are_errors_that_name_them,
    storages_are_aligned_as_asked,
    a_pool_can_name_its_route,
    a_dropped_block_is_the_next_one_handed_out,
    freed_neighbours_merge_into_a_larger_block,
    empty_segments_make_way_for_a_request_as_large_as_the_budget,
    segments_grow_geometrically,
    statistics_tell_live_from_lent,
    trim_frees_the_pages_around_live_storage_and_then_the_segment,
    the_idle_timer_gives_memory_back_each_time_but_not_while_it_is_lent,
    without_an_idle_timer_memory_stays_for_reuse,
    storages_outlive_their_pool_whose_memory_goes_with_the_last,
    many_storages_are_allocated_side_by_side_or_not_at_all,
    a_timed_allocation_waits_for_another_process_to_let_go,
    threads_that_allocate_lend_and_trim_never_share_a_byte,
    a_million_small_storages_fit_under_256_descriptors,
];

fn start(storage: &StorageMut) -> usize {
    storage.host_ptr().unwrap().addr().get()
}

fn the_budget_is_an_error_that_names_the_remedy_and_the_pool_goes_on() {
    let pool = pool_of(4 * MIB);
    let mut held: Vec<_> = (0..4).map(|seed| filled(&pool, MIB, seed)).collect();
    assert_fails!(
        pool.allocate(1),
        Error::Budget { requested: 64, reserved: 4194304, budget: 4194304, .. },
        "raise the budget"
    );
    held.pop();
    assert_pinned(&pool, 3);
    (0..3).for_each(|seed| assert_filled(held[seed].as_slice(), seed));
}

fn absurd_sizes_fail_at_allocation() {
    let pool = Pool::host();
    for len in [1 << 46, isize::MAX as usize, usize::MAX - 63, usize::MAX] {
        assert_fails!(pool.allocate(len), Error::Budget { .. });
        assert_fails!(pool.allocate_timeout(len, Duration::MAX), Error::Budget { .. });
        assert_fails!(pool.allocate_many(&[len, len, 1]), Error::Budget { .. });
    }
    assert_fails!(pool_of(usize::MAX).allocate(1 << 60), Error::Os { .. }, "ulimit -v");
    assert_fails!(pool_of(0).allocate(0), Error::Budget { .. });
    assert_eq!(this_process().mappings(), 0);
}

fn the_default_budget_is_below_the_machines_memory() {
    let machine = rustix::system::sysinfo();
    let ram = machine.totalram as usize * machine.mem_unit as usize;
    let pool = Pool::host();
    assert!((1..ram).contains(&pool.stats().budget));
    assert_fails!(pool.allocate(ram), Error::Budget { .. });
}

fn limits_of_the_process_are_errors_that_name_them() {
    let pool = Pool::host();
    for spare in 0..3 {
        let _files = os::use_up_descriptors(spare);
        assert_fails!(pool.allocate(1), Error::DescriptorLimit { limit: 256, .. }, "ulimit -n");
    }
    let _fits = filled(&pool, KIB, 0);
    os::set_limit(os::Resource::Fsize, MIB as u64);
    assert_fails!(pool.allocate(8 * MIB), Error::Unavailable { .. }, "ulimit -f");
    assert_eq!(pool.stats().live_storages, 1);
}

fn storages_are_aligned_as_asked() {
    for alignment in [64, 256, 4096] {
        let pool = Pool::builder(Device::CPU).alignment(alignment).build().unwrap();
        let lens = [0, 1, 63, 65, 1000, 4097, 3 * MIB + 1];
        let mut storages = pool.allocate_many(&lens).unwrap();
        storages.extend(lens.map(|len| pool.allocate(len).unwrap()));
        for (storage, len) in storages.iter().zip(lens.iter().cycle()) {
            assert_eq!((start(storage) % alignment, storage.len()), (0, *len));
        }
    }
    for alignment in [0, 32, 96, 8192] {
        let builder = Pool::builder(Device::CPU).alignment(alignment);
        assert_fails!(builder.build(), Error::Invalid { what: "alignment", .. });
    }
}

fn a_pool_can_name_its_route() {
    let builder = Pool::builder(Device::CPU);
    let pool = builder.clone().route(storage_core::host::ROUTE).build().unwrap();
    assert_eq!(pool.allocate(1).unwrap().device(), pool.device());
    assert_fails!(builder.route("pigeon").build(), _, "pigeon");
}

fn a_dropped_block_is_the_next_one_handed_out() {
    let pool = Pool::host();
    let first = start(&pool.allocate(MIB).unwrap());
    (0..1000).for_each(|_| assert_eq!(start(&pool.allocate(MIB).unwrap()), first));
    assert_eq!((pool.stats().segments, pool.stats().allocations), (1, 1001));
}

fn freed_neighbours_merge_into_a_larger_block() {
    let pool = pool_of(2 * MIB);
    let mut small: Vec<_> = (0..512).map(|seed| filled(&pool, 4 * KIB, seed)).collect();
    let (first, last) = (address(&small[0]), small.pop().unwrap());
    drop(small);
    assert_eq!(address(&filled(&pool, 2 * MIB - 4 * KIB, 0)), first);
    assert_filled(last.as_slice(), 511);
}

fn empty_segments_make_way_for_a_request_as_large_as_the_budget() {
    let pool = pool_of(16 * MIB);
    assert_eq!(scribble(&pool, MIB), 16);
    assert!(pool.stats().segments > 1);
    assert_filled(filled(&pool, 16 * MIB, 1).as_slice(), 1);
}

fn segments_grow_geometrically() {
    let pool = Pool::host();
    let _held: Vec<_> = (0..1024).map(|_| pool.allocate(64 * KIB).unwrap()).collect();
    let stats = pool.stats();
    assert!(stats.segments <= 7 && stats.reserved_bytes <= 128 * MIB, "{stats:?}");
}

fn statistics_tell_live_from_lent() {
    let pool = pool_of(8 * MIB);
    let (_live, lent) = (filled(&pool, 100, 0), filled(&pool, 1000, 1));
    let handle = Handle::export([&lent]).unwrap();
    drop(lent);
    let stats = pool.stats();
    assert_eq!((stats.live_storages, stats.live_bytes), (1, 128));
    assert_eq!((stats.lent_storages, stats.lent_bytes), (1, 1024));
    assert_eq!((stats.budget, stats.segments, stats.allocations), (8 * MIB, 1, 2));
    assert_eq!((stats.reserved_bytes, stats.warm_bytes), (2 * MIB, 2 * MIB));
    let process = process_stats();
    assert_eq!((process.own_segments, process.own_bytes), (1, 2 * MIB));
    drop(handle);
    assert_eq!(pool.stats().lent_storages, 0);
}

fn trim_frees_the_pages_around_live_storage_and_then_the_segment() {
    let pool = pool_of(64 * MIB);
    let mut blocks = pool.allocate_many(&[100, 16 * MIB, 5000, 16 * MIB]).unwrap();
    blocks.iter_mut().for_each(|block| fill(block.as_mut_slice().unwrap(), 1));
    let mut watch = MemoryWatch::segments_of(this_process());
    assert!(this_process().shared_bytes() >= 32 * MIB);
    blocks.retain(|block| block.len() < MIB);
    pool.trim();
    assert!(this_process().shared_bytes() < 5 * MIB);
    blocks.drain(..).for_each(|block| assert_filled(block.as_slice(), 1));
    pool.trim();
    watch.wait_until_freed();
    assert_eq!((pool.stats().segments, this_process().mappings()), (0, 0));
    assert_filled(filled(&pool, MIB, 2).as_slice(), 2);
}

fn the_idle_timer_gives_memory_back_each_time_but_not_while_it_is_lent() {
    let pool = Pool::builder(Device::CPU).idle_timeout(Some(SHORT / 5)).build().unwrap();
    for seed in 0..3 {
        let handle = Handle::export([&filled(&pool, MIB, seed)]).unwrap();
        let mut watch = MemoryWatch::segments_of(this_process());
        thread::sleep(SHORT);
        assert_filled(handle.open().unwrap()[0].as_slice(), seed);
        drop(handle);
        watch.wait_until_freed();
    }
}

fn without_an_idle_timer_memory_stays_for_reuse() {
    let pool = pool_of(2 * MIB);
    drop(filled(&pool, MIB, 1));
    thread::sleep(SHORT);
    assert_filled(pool.allocate(MIB).unwrap().as_slice(), 1);
}

fn storages_outlive_their_pool_whose_memory_goes_with_the_last() {
    let pool = Pool::host();
    let (kept, idle) = (filled(&pool, MIB, 1), filled(&pool, 8 * MIB, 2));
    let mut watch = MemoryWatch::segments_of(this_process());
    drop((idle, pool));
    assert_eq!(watch.alive(), 1);
    assert_filled(kept.as_slice(), 1);
    drop(kept);
    watch.wait_until_freed();
}

fn many_storages_are_allocated_side_by_side_or_not_at_all() {
    let pool = pool_of(4 * MIB);
    assert!(pool.allocate_many(&[]).unwrap().is_empty());
    let storages = pool.allocate_many(&[100, 0, MIB, 64]).unwrap();
    let offsets: Vec<_> = storages.iter().map(|each| start(each) - start(&storages[0])).collect();
    assert_eq!(offsets, [0, 128, 192, 192 + MIB]);
    assert_fails!(pool.allocate_many(&[2 * MIB, MIB]), Error::Budget { .. });
    assert_eq!(pool.stats().live_storages, 4);
}

fn a_timed_allocation_waits_for_another_process_to_let_go() {
    let pool = pool_of(MIB);
    let mut holder = spawn(|parent| {
        let _storage = parent.borrowed();
        parent.linger();
    });
    holder.lend(&filled(&pool, MIB, 1));
    let began = Instant::now();
    assert_fails!(pool.allocate_timeout(MIB, SHORT), Error::Budget { .. });
    assert!(began.elapsed() >= SHORT);
    let waiter = thread::spawn(move || pool.allocate_timeout(MIB, LONG));
    thread::sleep(SHORT);
    holder.kill();
    assert_eq!(waiter.join().unwrap().unwrap().len(), MIB);
}

fn threads_that_allocate_lend_and_trim_never_share_a_byte() {
    let timer = Some(Duration::from_millis(2));
    let pool = Pool::builder(Device::CPU).idle_timeout(timer).build().unwrap();
    let churn = |worker: usize| {
        let mut held = vec![None; 17];
        for step in 0..1500 {
            let seed = worker << 16 | step;
            let mixed = seed.wrapping_mul(0x9e37_79b9) >> 7;
            let mut storage = filled(&pool, 1 + mixed % (1 << (mixed % 21)), seed);
            match step % 50 {
                0 => pool.trim(),
                1..5 => storage = Handle::export([&storage]).unwrap().open().unwrap().remove(0),
                _ => {}
            }
            if let Some((old, seed)) = held[mixed % 17].replace((storage, seed)) {
                assert_filled(old.as_slice(), seed);
            }
        }
    };
    thread::scope(|scope| (0..4).for_each(|worker| drop(scope.spawn(move || churn(worker)))));
    assert_eq!((pool.stats().live_bytes, pool.stats().lent_bytes), (0, 0));
}

fn a_million_small_storages_fit_under_256_descriptors() {
    os::set_limit(os::Resource::Nofile, 256);
    let pool = Pool::host();
    let allocate = |number: u32| {
        let mut storage = pool.allocate(4).unwrap();
        storage.write(0, &number.to_le_bytes()).unwrap();
        storage.freeze()
    };
    let storages: Vec<_> = (0..1_000_000).map(allocate).collect();
    assert!(this_process().descriptors() < 32 && this_process().mappings() < 48);
    assert!(this_process().shared_bytes() < 128 * MIB);
    for (number, storage) in (0u32..).zip(&storages) {
        assert_eq!(storage.as_slice().unwrap(), number.to_le_bytes());
    }
}
