//! What the conformance suite is told of CUDA, for the stand-in and for a real driver alike.
#![allow(unsafe_code, reason = "calls the driver, as a user's code would")]

use std::ffi::c_void;

use storage_conformance::{Enrolment, Outcome, Owner, Streams};
use storage_core::{Device, Storage, StorageMut, Stream};
use storage_cuda::Gpu;
use storage_cuda::cudarc::driver::result;

type Work = Box<dyn FnOnce() + Send>;

struct CudaStreams;

impl Streams for CudaStreams {
    fn create(&self, device: Device) -> Outcome<Stream> {
        Ok(Gpu::of(device)?.create_stream()?)
    }

    fn block(&self, device: Device, stream: Stream, wait: Work) -> Outcome {
        unsafe extern "C" fn run(wait: *mut c_void) {
            // SAFETY: it is the box from below, and a host function runs once.
            (unsafe { Box::from_raw(wait.cast::<Work>()) })();
        }
        let gpu = Gpu::of(device)?;
        let (_current, raw) = (gpu.enter()?, gpu.raw_stream(stream)?);
        let wait = Box::into_raw(Box::new(wait)).cast();
        // SAFETY: the stream is never destroyed, and `run` takes that pointer.
        Ok(unsafe { result::stream::launch_host_function(raw as _, run, wait) }?)
    }

    fn fill(&self, storage: &Storage, stream: Stream, byte: u8) -> Outcome {
        let address = storage.device_address()?.ok_or("no address")?;
        // SAFETY: the suite records the stream, which keeps the range.
        Ok(unsafe { Gpu::of(storage.device())?.fill(address, byte, storage.len(), stream) }?)
    }
}

struct Malloced(Device, u64);

impl Drop for Malloced {
    fn drop(&mut self) {
        let _current = Gpu::of(self.0).unwrap().enter().unwrap();
        // SAFETY: we own the allocation.
        unsafe { result::free_sync(self.1) }.unwrap();
    }
}

/// Adopts from the middle of an allocation, as from a framework's caching allocator.
pub fn adopt(device: Device, len: usize, owner: Owner) -> Outcome<StorageMut> {
    const OFFSET: usize = 512;
    let _current = Gpu::of(device)?.enter()?;
    // SAFETY: the bytes are written before they are read.
    let memory = Malloced(device, unsafe { result::malloc_sync(len + (2 << 20)) }?);
    let address = memory.1 + OFFSET as u64;
    // SAFETY: `memory` keeps the range, and nothing else writes it.
    Ok(unsafe { storage_cuda::adopt(device, address, len, (memory, owner)) }?)
}

pub fn enrol(name: &str, route: &str) -> Enrolment {
    Enrolment::new(name, "cuda:0", route)
        .set_up(|| Ok(storage_cuda::register()?))
        .streams(CudaStreams)
        .hidden_by("CUDA_VISIBLE_DEVICES", "")
}

pub fn with_two_gpus(enrolment: Enrolment) -> Enrolment {
    enrolment.second_device("cuda:1").reordered_by("CUDA_VISIBLE_DEVICES", "1,0")
}
