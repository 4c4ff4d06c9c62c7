//! What the routes put on the wire in version 1, which every later release must read and write.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use rustix::fs::{FileType, fstat};
use storage_core::backend::{Exported, Memory, Route, backend};
use storage_core::host::SharedMemory;
use storage_core::{Storage, Stream};
use storage_cuda::cudarc::driver::{result, sys};
use storage_cuda::{HOST_MAPPED_ROUTE, IPC_ROUTE, VMM_ROUTE};
use test_support::{MIB, spawn, tests};

use crate::rig::{self, LEN, cuda, gpu};

tests![
    virtual_and_mapped_host_memory_are_one_descriptor,
    a_legacy_handle_is_followed_by_its_offset,
    an_event_is_a_handle_a_pipe_and_two_counters,
];

/// An offset in an allocation, and its encoding.
const OFFSET: (u64, [u8; 2]) = (4096, [0x80, 0x20]);

fn route(name: &str) -> Arc<dyn Route> {
    cuda().route(name).unwrap()
}

fn kinds(descriptors: &[OwnedFd]) -> Vec<FileType> {
    descriptors.iter().map(|fd| FileType::from_raw_mode(fstat(fd).unwrap().st_mode)).collect()
}

fn virtual_and_mapped_host_memory_are_one_descriptor() {
    rig::profile("orin");
    assert_eq!([VMM_ROUTE, HOST_MAPPED_ROUTE], ["cuda-vmm", "cuda-host-mapped"]);
    for name in [VMM_ROUTE, HOST_MAPPED_ROUTE] {
        let (route, cuda) = (route(name), cuda());
        let memory = backend("cuda").unwrap().allocate(cuda, 2 * MIB, Some(name)).unwrap();
        let Exported { bytes, descriptors, .. } = route.export(&*memory, None).unwrap();
        assert_eq!((route.viable(cuda).unwrap(), bytes, descriptors.len()), (vec![], vec![], 1));
        route.import(cuda, 2 * MIB, Exported::new(Vec::new(), descriptors)).unwrap();
    }
}

/// Sevens at [`OFFSET`] in an allocation, and the driver's own handle for that.
fn adopted_range() -> (Storage, [u8; 64]) {
    let (_current, mut handle) =
        (gpu().enter().unwrap(), sys::CUipcMemHandle { reserved: [0; 64] });
    // SAFETY: the allocation is never freed, and the range is written before it is read.
    let mut range = unsafe {
        let base = result::malloc_sync(2 * MIB).unwrap();
        sys::cuIpcGetMemHandle(&raw mut handle, base).result().unwrap();
        storage_cuda::adopt(cuda(), base + OFFSET.0, LEN, ()).unwrap()
    };
    range.write(0, &[7; LEN]).unwrap();
    (range.freeze(), bytemuck::cast(handle.reserved))
}

fn a_legacy_handle_is_followed_by_its_offset() {
    let exporter = spawn(|parent| {
        let (range, handle) = adopted_range();
        let (exported, expected) =
            (rig::export(IPC_ROUTE, &range), [&[64], &handle[..], &OFFSET.1].concat());
        assert_eq!(
            (exported.bytes, kinds(&exported.descriptors)),
            (expected.clone(), vec![FileType::Fifo])
        );
        parent.send(&expected, &exported.descriptors);
        parent.linger();
    });
    let ((bytes, descriptors), mut seen) = (exporter.recv(), [0; LEN]);
    let memory = route("cuda-ipc").import(cuda(), LEN, Exported::new(bytes, descriptors)).unwrap();
    memory.read(0, &mut seen).unwrap();
    assert_eq!(seen, [7; LEN]);
}

fn an_event_is_a_handle_a_pipe_and_two_counters() {
    let event = route(VMM_ROUTE).create_event(cuda()).unwrap().unwrap();
    let Exported { bytes, mut descriptors, .. } = event.export(None).unwrap();
    assert_eq!(
        (bytes.len(), kinds(&descriptors)),
        (64, vec![FileType::Fifo, FileType::RegularFile])
    );
    let page = SharedMemory::from_fd(descriptors.remove(1), rustix::param::page_size()).unwrap();
    let recorded_and_finished = || {
        let mut counters = [0u64; 2];
        page.read(0, bytemuck::bytes_of_mut(&mut counters)).unwrap();
        counters
    };
    event.record(Stream::DEFAULT).unwrap();
    assert_eq!(recorded_and_finished(), [1, 0]);
    test_support::eventually("the event is done", || event.is_done());
    assert_eq!(recorded_and_finished(), [1, 1]);
}
