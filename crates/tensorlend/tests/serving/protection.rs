//! One client cannot change another's host weights.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::process::Signal;
use tensorlend::{Attacher, Message, attach, pair};
use test_support::{os, spawn};

use crate::fixture::*;

test_support::tests![
    writes_to_a_copy_on_write_attach_stay_in_it,
    a_copy_on_write_attach_works_under_descriptor_pressure,
    the_kernel_refuses_every_way_to_write_the_weights,
];

fn writes_to_a_copy_on_write_attach_stay_in_it() {
    let server = Served::start();
    let private = || Attacher::new().copy_on_write(true).attach(SOCKET).unwrap().tensors;
    let (frozen, untouched, written) = (attach(SOCKET).unwrap().tensors, private(), private());
    assert!(frozen["bias"].storage().write(0, &[0]).is_err());
    written["bias"].storage().write(0, &1u32.to_ne_bytes()).unwrap();
    written["вес"].storage().write(0, &vec![0xff; 3_000_000]).unwrap();
    spawn(|_| assert_intact(&attach(SOCKET).unwrap().tensors)).join();
    assert!(server.end(Signal::TERM).success());
    assert_intact(&frozen);
    assert_intact(&untouched);

    // Passing it on sends what was written, not the server's bytes.
    let (here, there) = pair().unwrap();
    assert_eq!(here.send(&Message::from(written["bias"].clone())).unwrap().copies.len(), 1);
    assert_eq!(there.recv().unwrap().tensors[0].to_vec::<u32>().unwrap(), [1, 8, 9]);
}

fn a_copy_on_write_attach_works_under_descriptor_pressure() {
    let _server = Served::start();
    os::set_limit(os::Resource::Nofile, 256);
    let _taken = [(); 160].map(|()| File::open("/dev/null").unwrap());
    assert_intact(&Attacher::new().copy_on_write(true).attach(SOCKET).unwrap().tensors);
}

#[allow(unsafe_code, reason = "maps and writes as a faulty client would")]
fn the_kernel_refuses_every_way_to_write_the_weights() {
    let _server = Served::start();
    let before = attach(SOCKET).unwrap();
    let mut faulty = spawn(|_| {
        let weights = attach(SOCKET).unwrap().tensors;
        let links = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
        let is_segment =
            |link: &_| fs::read_link(link).is_ok_and(|it| it == *"/memfd:tensorlend (deleted)");
        let segments: Vec<_> = links.filter(is_segment).collect();
        assert!(!segments.is_empty());
        for link in segments {
            let file = File::options().read(true).write(true).open(link).unwrap();
            assert!(file.write_at(&[1], 0).is_err() && file.set_len(0).is_err());
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            assert!(fallocate(&file, punch, 0, 4096).is_err());
            // SAFETY: nothing is read or written through the mapping.
            assert!(unsafe { memmap2::MmapMut::map_mut(&file) }.is_err());
        }
        // SAFETY: the byte is mapped writable, and no slice of it exists.
        unsafe { weights["вес"].storage().host_ptr().unwrap().write(0xff) };
    });
    faulty.join();
    assert_intact(&before.tensors);
    assert_intact(&attach(SOCKET).unwrap().tensors);
}
