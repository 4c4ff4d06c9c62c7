//! A driver that is missing, broken or inherited gives a reason, and the host goes on.

use cuda_sim::{Object, live, set_env};
use storage_channel::Options;
use storage_core::{Error, Pool};
use storage_cuda::cudarc::driver::{CudaContext, result};
use storage_cuda::{LIBRARY_VARIABLE, ROUTE_VARIABLE};
use test_support::{MIB, assert_fails, eventually, fork, tests};

use crate::rig::{self, cuda, pool};

tests![
    a_missing_library_is_a_reason,
    a_library_without_the_symbols_is_a_reason,
    a_stub_is_a_reason,
    no_device_is_a_reason,
    an_unknown_error_code_is_a_reason,
    a_wrong_index_or_route_is_named,
    registering_starts_nothing_and_spoils_no_fork,
    a_forked_child_sends_host_tensors_and_is_told_why_not_more,
    a_fork_after_another_librarys_start_is_named,
    a_failed_allocation_leaves_nothing_behind,
    the_callers_context_stays_current,
];

fn expect_only_the_host(words: &str) {
    assert_fails!(storage_cuda::device(0), Error::Unavailable { .. }, words);
    let (connection, peer) = rig::connect(Options::new().strict(true), rig::reporter);
    rig::send(&connection, &rig::holding(&Pool::host(), 5));
    peer.expect("5 by host-memfd");
}

fn a_missing_library_is_a_reason() {
    set_env(LIBRARY_VARIABLE, "./libcuda.so.1");
    expect_only_the_host("no driver library");
}

fn a_library_without_the_symbols_is_a_reason() {
    set_env(LIBRARY_VARIABLE, "libc.so.6");
    expect_only_the_host("no symbol cuInit");
}

fn a_stub_is_a_reason() {
    rig::profile("stub");
    expect_only_the_host("the library is a stub");
}

fn no_device_is_a_reason() {
    rig::profile("no-device");
    expect_only_the_host("CUDA_VISIBLE_DEVICES");
}

fn an_unknown_error_code_is_a_reason() {
    set_env("CUDA_SIM_FAIL", "cuInit=12345");
    expect_only_the_host("CUDA error 12345");
}

fn a_wrong_index_or_route_is_named() {
    set_env(ROUTE_VARIABLE, "cuda-fast");
    assert_fails!(storage_cuda::device(2), Error::NoDevice { .. }, "cuda:2", "2 GPU");
    assert_fails!(Pool::default_for(cuda()), Error::Invalid { .. }, "cuda-fast", "cuda-vmm");
}

fn registering_starts_nothing_and_spoils_no_fork() {
    storage_cuda::register().unwrap();
    storage_cuda::register().unwrap();
    fork(|_| assert_eq!(rig::value(&rig::holding(&pool(), 1)), 1)).join();
}

fn a_forked_child_sends_host_tensors_and_is_told_why_not_more() {
    let (pool, (ours, theirs)) = (pool(), storage_channel::pair().unwrap());
    let storage = rig::holding(&pool, 1);
    let mut child = fork(|_| {
        rig::send(&theirs, &rig::holding(&Pool::host(), 2));
        assert_fails!(pool.allocate(1), Error::Unavailable { .. }, "forked", "spawn");
        assert_fails!(storage.read(0, &mut [0]), Error::Inherited { .. }, "fork");
    });
    assert_eq!(rig::value(&rig::receive(&ours)), 2);
    child.join();
    assert_eq!(rig::value(&storage), 1);
}

fn a_fork_after_another_librarys_start_is_named() {
    let _context = CudaContext::new(0).unwrap();
    fork(|_| assert_fails!(storage_cuda::device(0), Error::Unavailable { .. }, "forked")).join();
}

fn a_failed_allocation_leaves_nothing_behind() {
    let pool = pool();
    let _first = pool.allocate(2 * MIB).unwrap();
    let objects = || [Object::VmmHandle, Object::Reservation, Object::Mapping].map(live);
    let steps = [
        "cuMemCreate",
        "cuMemExportToShareableHandle",
        "cuMemAddressReserve",
        "cuMemMap",
        "cuMemSetAccess",
    ];
    for call in steps {
        cuda_sim::fail(&format!("{call}=2"));
        assert_fails!(pool.allocate(4 * MIB), Error::Os { .. }, call, "full");
        eventually("only the first segment is left", || objects() == [1; 3]);
    }
    cuda_sim::fail("");
    pool.allocate(4 * MIB).unwrap();
}

fn the_callers_context_stays_current() {
    assert_eq!(rig::value(&rig::holding(&pool(), 1)), 1);
    assert_eq!(result::ctx::get_current().unwrap(), None);
    let other = CudaContext::new(1).unwrap();
    assert_eq!(rig::value(&rig::holding(&pool(), 2)), 2);
    assert_eq!(result::ctx::get_current().unwrap(), Some(other.cu_ctx()));
}
