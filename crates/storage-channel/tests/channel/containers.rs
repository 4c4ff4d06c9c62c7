//! Processes in namespaces of their own.

use rustix::mount::{MountFlags, mount};
use storage_channel::{Options, listen};
use storage_core::{Pool, Tensor};
use test_support::*;

use crate::peers::*;

tests![
    peers_that_are_both_process_1_share_without_a_copy_and_notice_death,
    a_small_dev_shm_limits_nothing,
];

fn peers_that_are_both_process_1_share_without_a_copy_and_notice_death() {
    let mut lender = spawn_in_namespaces(|test| {
        assert_eq!(std::process::id(), 1);
        let (end, pool) = (listen("socket").unwrap().accept().unwrap(), pool_of(2 * MIB));
        let shared = Tensor::from(pool.allocate(MIB).unwrap().share_writable());
        lend(&end, &shared.clone().into());
        test.on("read", move || assert_eq!(&shared.to_vec::<u8>().unwrap()[..5], b"hello"));
        test.on("see it held", || assert_pinned(&pool, 1));
        assert_ended(&end);
        eventually("the block is back", || scribble(&pool, MIB) == 2);
    });
    let mut borrower = spawn_in_namespaces(|test| {
        assert_eq!(std::process::id(), 1);
        let end = Options::new().connect_timeout("socket", LONG).unwrap();
        let message = next(&end);
        test.on("write", || message.tensors[0].storage().write(0, b"hello").unwrap());
        test.linger();
    });
    borrower.ask("write");
    lender.ask("read");
    lender.ask("see it held");
    borrower.kill();
    lender.join();
}

fn a_small_dev_shm_limits_nothing() {
    spawn_in_namespaces(|_| {
        mount("small", "/dev/shm", "tmpfs", MountFlags::empty(), c"size=64m").unwrap();
        let (mut receiver, end) = peer(|parent| {
            let message = next(&take_end(&parent));
            assert_eq!((message.tensors[0].nbytes(), number_of(&message)), (256 * MIB, 1));
            assert_eq!(std::fs::read_dir("/dev/shm").unwrap().count(), 0);
        });
        lend(&end, &numbered(&Pool::host(), 256 * MIB, 1));
        receiver.join();
    })
    .join();
}
