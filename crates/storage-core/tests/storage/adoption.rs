//! Memory from elsewhere, and when its owner gets it back.

use std::fs::File;
use std::io::Write;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use storage_core::host::{PrivateMemory, SharedMemory};
use storage_core::{Device, Error, Handle, Storage, StorageMut, Tensor};
use test_support::*;

tests![
    the_owner_of_memory_never_lent_is_dropped_with_the_storage,
    the_owner_is_dropped_only_after_the_last_holder_in_any_process,
    a_forked_child_holds_adopted_memory_but_never_drops_its_owner,
    adopted_memory_goes_back_with_its_contents,
    a_write_sealed_memfd_is_lent_and_no_borrower_can_change_it,
    private_memory_is_adopted_in_place_and_has_no_handle,
];

/// Adopted storage, and a count that falls to 1 when its owner is dropped.
fn camera_frame() -> (Storage, Arc<()>) {
    let owner = Arc::new(());
    let memory = SharedMemory::create(MIB).unwrap().with_owner(owner.clone());
    let mut frame = StorageMut::adopt(memory, Device::CPU).unwrap();
    fill(frame.as_mut_slice().unwrap(), 1);
    (frame.freeze(), owner)
}

fn the_owner_of_memory_never_lent_is_dropped_with_the_storage() {
    let (frame, owner) = camera_frame();
    let clone = frame.clone();
    drop(frame);
    assert_eq!(Arc::strong_count(&owner), 2);
    drop(clone);
    assert_eq!(Arc::strong_count(&owner), 1);
}

fn the_owner_is_dropped_only_after_the_last_holder_in_any_process() {
    let hold = |parent: Link| {
        let frame = parent.borrowed();
        parent.on("drop", move || assert_filled(frame.as_slice(), 1));
        parent.linger();
    };
    let ((frame, owner), dropper, mut victim) = (camera_frame(), spawn(hold), spawn(hold));
    dropper.lend(&frame);
    victim.lend(&frame);
    drop(frame);
    dropper.ask("drop");
    std::thread::sleep(2 * SHORT);
    assert_eq!(Arc::strong_count(&owner), 2);
    victim.kill();
    eventually("the owner is dropped", || Arc::strong_count(&owner) == 1);
}

fn a_forked_child_holds_adopted_memory_but_never_drops_its_owner() {
    let (frame, owner) = camera_frame();
    let count = || Arc::strong_count(&owner);
    let mut child = fork(|parent| {
        parent.on("drop", move || assert_filled(frame.as_slice(), 1));
        assert_eq!(count(), 2);
    });
    std::thread::sleep(2 * SHORT);
    assert_eq!(count(), 2);
    child.ask("drop");
    child.join();
    eventually("the owner is dropped", || count() == 1);
}

fn adopted_memory_goes_back_with_its_contents() {
    let memory = SharedMemory::create(MIB).unwrap();
    let descriptor = memory.descriptor().unwrap();
    fill(StorageMut::adopt(memory, Device::CPU).unwrap().as_mut_slice().unwrap(), 1);
    let again = SharedMemory::from_fd(descriptor, MIB).unwrap();
    assert_filled(StorageMut::adopt(again, Device::CPU).unwrap().as_slice(), 1);
}

#[allow(unsafe_code, reason = "plays a borrower that breaks the rules")]
fn a_write_sealed_memfd_is_lent_and_no_borrower_can_change_it() {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(memfd_create("weights", flags).unwrap());
    file.write_all(b"weights").unwrap();
    let unsealed = SharedMemory::from_fd(file.try_clone().unwrap().into(), 7);
    assert_fails!(unsealed, _, "sealed against shrinking");
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::WRITE).unwrap();
    assert_fails!(SharedMemory::from_fd(file.try_clone().unwrap().into(), 8), _, "7 bytes");

    let adopt = |file: File| {
        StorageMut::adopt(SharedMemory::from_fd(file.into(), 7).unwrap(), Device::CPU).unwrap()
    };
    let writable = adopt(file.try_clone().unwrap()).share_writable();
    assert_fails!(Handle::export([&writable]), Error::NotLendable { .. }, "write-sealed");
    let storage = adopt(file).freeze();
    let mut borrower = spawn(|parent| {
        let storage = parent.borrowed();
        // SAFETY: no slice of the storage exists, and the mapping is writable.
        unsafe { storage.host_ptr().unwrap().write(b'h') };
        assert_eq!(Tensor::from(storage).to_vec::<u8>().unwrap(), b"heights");
    });
    borrower.lend(&storage);
    borrower.join();
    assert_eq!(Tensor::from(storage).to_vec::<u8>().unwrap(), b"weights");
}

fn private_memory_is_adopted_in_place_and_has_no_handle() {
    let values = vec![1u8, 2, 3];
    let start = values.as_ptr().addr();
    let storage = StorageMut::adopt(PrivateMemory::from(values), Device::CPU).unwrap().freeze();
    assert_eq!((address(&storage), storage.as_slice().unwrap()), (start, &[1, 2, 3][..]));
    assert_fails!(Handle::export([&storage]), Error::NotLendable { .. }, "private memory");
    assert!(storage.wait_until_released(SHORT).unwrap());
}
