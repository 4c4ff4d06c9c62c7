//! Host memory runs the suite like any other back end.

use storage_conformance::{Enrolment, Outcome, Owner};
use storage_core::host::{self, PrivateMemory, SharedMemory};
use storage_core::{Device, StorageMut};

fn adopt(device: Device, len: usize, owner: Owner) -> Outcome<StorageMut> {
    Ok(StorageMut::adopt(SharedMemory::create(len)?.with_owner(owner), device)?)
}

#[allow(unsafe_code, reason = "adopts a raw pointer")]
fn adopt_private(device: Device, len: usize, owner: Owner) -> Outcome<StorageMut> {
    let mut bytes = vec![0u8; len];
    let start = std::ptr::NonNull::from(bytes.as_mut_slice()).cast();
    // SAFETY: the owner keeps the vector, whose buffer does not move with it.
    Ok(StorageMut::adopt(
        unsafe { PrivateMemory::from_raw_parts(start, len, (bytes, owner)) },
        device,
    )?)
}

storage_conformance::suite!(
    Enrolment::new("host", "cpu", host::ROUTE).adoption(adopt).unexportable(adopt_private)
);
