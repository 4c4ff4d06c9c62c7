//! Which route a pool and a connection end up on, and what is said of the others.

use cuda_sim::{Object, live, set_env};
use storage_channel::{Options, STAGED_ROUTE};
use storage_core::{Error, Pool};
use storage_cuda::{HOST_MAPPED_ROUTE, IN_PROCESS_ROUTE, IPC_ROUTE, ROUTE_VARIABLE, VMM_ROUTE};
use test_support::{assert_fails, eventually, tests};

use crate::rig::{self, cuda, pool};

tests![
    an_export_that_gives_801_is_passed_over,
    an_open_that_fails_is_passed_over,
    a_default_pool_avoids_a_route_that_fails_at_import,
    a_driver_that_gives_zeros_is_found_out,
    the_environment_forces_the_staged_copy,
    mapped_host_memory_is_refused_on_a_discrete_gpu_unless_forced,
    a_full_gpu_does_not_condemn_a_route,
    two_ends_in_one_process_share_on_a_board_without_routes,
    memory_of_a_killed_producer_is_freed_with_its_last_holder,
];

/// Sends from a default pool, and checks the route and the reason against another.
fn expect(route: &str, (passed_over, words): (&str, &str)) {
    let (connection, peer) = rig::connect(Options::new(), rig::reporter);
    let receipt = rig::send(&connection, &rig::holding(&pool(), 9));
    peer.expect(&format!("9 by {}", if route == STAGED_ROUTE { "copy" } else { route }));
    assert_eq!(receipt.copies.len(), usize::from(route == STAGED_ROUTE));
    let report = connection.routes().unwrap().pop().unwrap();
    assert_eq!(report.route.as_deref(), Some(route));
    let is_named =
        |(name, reason): &(String, String)| name == passed_over && reason.contains(words);
    assert!(report.passed_over.iter().any(is_named), "{report:?}");
}

fn an_export_that_gives_801_is_passed_over() {
    rig::profile("orin");
    set_env("CUDA_SIM_ATTRIBUTES", "103=0");
    expect(
        HOST_MAPPED_ROUTE,
        (IPC_ROUTE, "cuIpcGetMemHandle failed: not supported (CUDA error 801)"),
    );
}

fn an_open_that_fails_is_passed_over() {
    rig::profile("orin-fails-at-open");
    set_env("CUDA_SIM_ATTRIBUTES", "103=0");
    expect(HOST_MAPPED_ROUTE, (IPC_ROUTE, "cuIpcOpenMemHandle_v2"));
}

fn a_default_pool_avoids_a_route_that_fails_at_import() {
    set_env("CUDA_SIM_FAIL", "cuMemImportFromShareableHandle=801");
    expect(IPC_ROUTE, (VMM_ROUTE, "cuMemImportFromShareableHandle"));
}

fn a_driver_that_gives_zeros_is_found_out() {
    rig::profile("zeros");
    expect(STAGED_ROUTE, (VMM_ROUTE, "wrong bytes"));
}

fn the_environment_forces_the_staged_copy() {
    set_env(ROUTE_VARIABLE, STAGED_ROUTE);
    expect(STAGED_ROUTE, (VMM_ROUTE, ROUTE_VARIABLE));
}

fn mapped_host_memory_is_refused_on_a_discrete_gpu_unless_forced() {
    let refused = Pool::builder(cuda()).route(HOST_MAPPED_ROUTE).build();
    assert_fails!(refused, Error::Unavailable { .. }, "not integrated", ROUTE_VARIABLE);
}

fn a_full_gpu_does_not_condemn_a_route() {
    let pool = pool();
    cuda_sim::fail("cuMemCreate=2");
    assert_fails!(pool.allocate(1), Error::Os { .. }, "full");
    cuda_sim::fail("");
    expect(VMM_ROUTE, (IN_PROCESS_ROUTE, "different processes"));
}

fn two_ends_in_one_process_share_on_a_board_without_routes() {
    rig::profile("copy-only");
    let (one, other) = Options::new().strict(true).pair().unwrap();
    other.poll_fd().unwrap();
    let storage = rig::holding(&pool(), 4);
    let address = rig::address(&storage);
    rig::send(&one, &storage);
    drop(storage);
    let received = rig::receive(&other);
    assert_eq!((rig::address(&received), rig::value(&received)), (address, 4));
}

fn memory_of_a_killed_producer_is_freed_with_its_last_holder() {
    storage_cuda::register().unwrap();
    let (connection, mut producer) = rig::connect(Options::new(), |parent| {
        let connection = rig::join(&parent);
        rig::send(&connection, &rig::holding(&pool(), 8));
        parent.linger();
    });
    let held = rig::receive(&connection);
    producer.kill();
    assert_eq!(rig::value(&held), 8);
    drop(held);
    let objects = || [Object::VmmHandle, Object::Reservation, Object::Mapping].map(live);
    eventually("nothing of it is left", || objects() == [0; 3]);
}
