//! Every call into the driver. Dropping an object releases it, which can block until the device is
//! idle, so other modules keep memory in a [`Deferred`](storage_core::backend::Deferred).
#![allow(unsafe_code, reason = "calls the CUDA driver")]

/// Calls an entry point, unless it is missing or the process has forked. Needs an `unsafe` block.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {{
        let (driver, call): (&$crate::driver::Driver, _) = ($driver, stringify!($name));
        match driver.table.$name {
            _ if !driver.generation.is_current() => Err($crate::driver::Fault::Forked),
            None => Err($crate::driver::Fault::Missing { call }),
            Some(function) => match function($($argument),*) {
                0 => Ok(()),
                code => Err($crate::driver::Fault::Code { call, code }),
            },
        }
    }};
}

/// Like [`call!`], with `$context` current during the call.
macro_rules! call_in {
    ($context:expr, $($call:tt)*) => {
        $context.enter().and_then(|_current| call!($context.driver, $($call)*))
    };
}

mod all_work;
mod context;
mod fault;
mod host;
mod legacy;
mod streams;
mod table;
mod vmm;

use std::env;
use std::error::Error as _;
use std::ffi::OsString;

use cudarc::driver::sys::CUresult;
use libloading::Library;
use storage_core::Error;
use storage_core::backend::{Generation, StartOnce};

pub use context::CurrentContext;
pub(crate) use context::{Context, PhysicalDevice};
pub(crate) use fault::Fault;
pub(crate) use host::{PageLocked, Registration};
pub(crate) use legacy::IpcMapping;
pub(crate) use streams::{Event, OwnedStream, RawStream};
pub(crate) use vmm::{Mapping, Physical};

use crate::{LIBRARY_VARIABLE, NAME};
use table::Table;

type Result<T, E = Fault> = std::result::Result<T, E>;

/// A legacy IPC handle, which identifies an allocation or an event to another process.
pub(crate) type IpcHandle = [u8; 64];

const OLDEST_RELEASE: (u32, u32) = (11, 4);

/// A pointer that identifies one of the driver's objects, and is never dereferenced here.
#[derive(Clone, Copy, PartialEq)]
struct Raw<P>(P);

// SAFETY: the driver's objects belong to the whole process, and its calls are thread-safe.
unsafe impl<T> Send for Raw<*mut T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Raw<*mut T> {}

pub(crate) struct Driver {
    table: Table,
    generation: Generation,
    /// The newest CUDA release that the driver supports, as its major and minor numbers.
    pub release: (u32, u32),
}

impl Driver {
    /// The driver, which the first call loads and initialises.
    pub fn get() -> Result<&'static Self, Error> {
        static DRIVER: StartOnce<Driver> = StartOnce::new(fault::FORKED);
        DRIVER.get_or_start(Self::start).map_err(|reason| Error::unavailable(NAME, reason))
    }

    fn start() -> Result<Self, String> {
        // The driver starts threads, so it can never be unloaded.
        let library = Box::leak(Box::new(load()?));
        // SAFETY: the library has the driver's name, or the user has named it as the driver.
        let table = unsafe { Table::resolve(library) };
        let mut driver = Self { table, generation: Generation::current(), release: (0, 0) };
        let mut version = 0;
        // SAFETY: the flags must be 0, and the pointer is to a local.
        unsafe { call!(&driver, cuInit(0)).and(call!(&driver, cuDriverGetVersion(&mut version))) }
            .map_err(explain)?;
        let (major, minor) = (version.unsigned_abs() / 1000, version.unsigned_abs() % 1000 / 10);
        driver.release = (major, minor);
        if driver.release < OLDEST_RELEASE {
            return Err(format!("the driver is for CUDA {major}.{minor}; install 11.4 or later"));
        }
        Ok(driver)
    }
}

fn load() -> Result<Library, String> {
    let open = |name: OsString| {
        // SAFETY: a CUDA driver's constructors have no preconditions.
        let library = unsafe { Library::new(name) };
        // libloading keeps the dynamic loader's message in the error's source.
        library.map_err(|error| error.source().unwrap_or(&error).to_string())
    };
    if let Some(path) = env::var_os(LIBRARY_VARIABLE).filter(|path| !path.is_empty()) {
        return open(path).map_err(|why| format!("no driver library at {LIBRARY_VARIABLE}: {why}"));
    }
    // `libcuda.so.1` is tried first, since `libcuda.so` is often the toolkit's stub.
    let found = open("libcuda.so.1".into());
    found.or_else(|first| open("libcuda.so".into()).or(Err(first))).map_err(|why| {
        format!("no driver library ({why}); install NVIDIA's driver, or give the container the GPU")
    })
}

fn explain(fault: Fault) -> String {
    let remedy = if fault.is(CUresult::CUDA_ERROR_STUB_LIBRARY) {
        "install NVIDIA's driver, and take the toolkit's stubs folder out of LD_LIBRARY_PATH"
    } else if fault.is(CUresult::CUDA_ERROR_NO_DEVICE) {
        "check nvidia-smi and CUDA_VISIBLE_DEVICES"
    } else if fault.is(CUresult::CUDA_ERROR_NOT_INITIALIZED) {
        // Another library started CUDA before the fork, which our own generation cannot show.
        fault::FORKED
    } else {
        "check the driver's installation"
    };
    format!("{fault}; {remedy}")
}
