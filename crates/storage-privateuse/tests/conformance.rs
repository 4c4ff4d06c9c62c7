//! The example C plug-in runs the suite: with IPC, with events too, and without.
#![allow(unsafe_code, reason = "calls the example's runtime, as a vendor's code would")]

mod support;

use std::env;
use std::ffi::{OsString, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::{Library, Symbol};
use storage_conformance::{Enrolment, Outcome, Owner, STAGED_ROUTE, Streams};
use storage_core::{Device, Storage, StorageMut, Stream};

/// Spares the processes of each case from compiling it again.
const BUILT: &str = "EXAMPLE_NPU_LIBRARY";

static PATH: LazyLock<OsString> = LazyLock::new(|| {
    let compile = || support::compile("example_npu", &support::example_source()).into();
    env::var_os(BUILT).unwrap_or_else(compile)
});

/// # Safety
///
/// `T` must be the function's type.
unsafe fn runtime<T>(name: &str) -> Symbol<'static, T> {
    // SAFETY: the example has no constructors.
    static LIBRARY: LazyLock<Library> = LazyLock::new(|| unsafe { Library::new(&*PATH) }.unwrap());
    // SAFETY: the caller's promise.
    unsafe { LIBRARY.get(name.as_bytes()) }.unwrap()
}

type Work = Box<dyn FnOnce() + Send>;

fn launch(device: Device, stream: Stream, work: Work) -> Outcome {
    type Kernel = unsafe extern "C" fn(*mut c_void);
    unsafe extern "C" fn run(work: *mut c_void) {
        // SAFETY: the pointer is the box from below, and a kernel runs once.
        (unsafe { Box::from_raw(work.cast::<Work>()) })();
    }
    let work = Box::into_raw(Box::new(work)).cast::<c_void>();
    // SAFETY: that is the function's type, and the stream is the example's.
    let status = unsafe {
        let launch = runtime::<unsafe extern "C" fn(u32, u64, Kernel, *mut c_void) -> i32>;
        launch("example_npu_launch")(device.index(), stream.as_raw(), run, work)
    };
    if status == 0 { Ok(()) } else { Err("cannot launch".into()) }
}

struct ExampleStreams;

impl Streams for ExampleStreams {
    fn create(&self, _: Device) -> Outcome<Stream> {
        // SAFETY: that is the function's type, and its streams are never destroyed.
        Ok(unsafe { Stream::from_raw(runtime::<extern "C" fn() -> u64>("example_npu_stream")()) })
    }

    fn block(&self, device: Device, stream: Stream, wait: Work) -> Outcome {
        launch(device, stream, wait)
    }

    fn fill(&self, storage: &Storage, stream: Stream, byte: u8) -> Outcome {
        let (address, len) = (storage.device_address()?.ok_or("no address")?, storage.len());
        let start = move || ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the example's addresses are pointers, and the recorded stream keeps the range.
        launch(
            storage.device(),
            stream,
            Box::new(move || unsafe { start().write_bytes(byte, len) }),
        )
    }
}

/// Memory from the example's own allocator.
struct Malloced(Device, u64);

impl Drop for Malloced {
    fn drop(&mut self) {
        // SAFETY: that is the function's type.
        (unsafe { runtime::<extern "C" fn(u32, u64)>("example_npu_free") })(self.0.index(), self.1);
    }
}

/// Adopts from the middle of an allocation, as from a framework's caching allocator.
fn adopt(device: Device, len: usize, owner: Owner) -> Outcome<StorageMut> {
    const OFFSET: usize = 512;
    // SAFETY: that is the function's type.
    let malloc = unsafe { runtime::<extern "C" fn(u32, usize) -> u64>("example_npu_malloc") };
    let memory = Malloced(device, malloc(device.index(), len + 2 * OFFSET));
    let address = memory.1 + OFFSET as u64;
    // SAFETY: `memory` keeps the range, and nothing else writes it.
    Ok(unsafe { storage_privateuse::adopt(device, address, len, (memory, owner)) }?)
}

fn example(name: &str, route: &str) -> Enrolment {
    Enrolment::new(name, "npu:0", route)
        .env(BUILT, &*PATH)
        // SAFETY: the example keeps the ABI.
        .set_up(|| Ok(unsafe { storage_privateuse::load_plugin(&*PATH) }.map(drop)?))
        .streams(ExampleStreams)
        .adoption(adopt)
        .second_device("npu:1")
        .reordered_by("EXAMPLE_NPU_VISIBLE", "1,0")
        .hidden_by("EXAMPLE_NPU_VISIBLE", "1")
}

storage_conformance::suite!(
    example("plugin", "npu-ipc"),
    example("plugin_with_events", "npu-ipc").device_events(),
    example("plugin_without_ipc", STAGED_ROUTE).env("EXAMPLE_NPU_IPC", "0").unexportable(adopt),
);
