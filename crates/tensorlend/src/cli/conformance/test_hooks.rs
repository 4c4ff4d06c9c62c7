//! The optional table of `tensorlend_conformance.h`, by which the suite queues work on a plug-in's
//! streams and uses its allocator. Lending needs neither, so the plug-in ABI has no such hooks.
#![allow(unsafe_code, reason = "calls a plug-in's C functions")]

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use anyhow::{Context, Result, bail, ensure};
use libloading::Library;
use storage_conformance::{Enrolment, Outcome, Owner, Streams};
use storage_core::{Device, Storage, StorageMut, Stream};
use storage_privateuse::{Plugin, loaded_plugins};

use super::plan::TestHooks;

const ENTRY: &str = "tensorlend_conformance";
const VERSION: u32 = 1;

type ErrorText = [u8; 256];
type Callback = unsafe extern "C" fn(*mut c_void);
type Work = Box<dyn FnOnce() + Send>;

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Table {
    version: u32,
    create_stream: Option<unsafe extern "C" fn(u32, *mut u64, *mut ErrorText) -> i32>,
    launch: Option<unsafe extern "C" fn(u32, u64, Callback, *mut c_void, *mut ErrorText) -> i32>,
    fill: Option<unsafe extern "C" fn(u32, u64, u64, usize, u8, *mut ErrorText) -> i32>,
    device_malloc: Option<unsafe extern "C" fn(u32, usize, *mut u64, *mut ErrorText) -> i32>,
    device_free: Option<unsafe extern "C" fn(u32, u64)>,
    memory_in_use: Option<unsafe extern "C" fn(u32, *mut u64, *mut ErrorText) -> i32>,
}

/// Calls a hook of `$device`'s plug-in that returns a status.
macro_rules! call {
    ($device:expr, $hook:ident($($argument:expr),*)) => {{
        let (name, mut text) = (stringify!($hook), [0; _]);
        let hook = table($device)?.$hook.ok_or_else(|| format!("the test hook {name} is NULL"))?;
        // SAFETY: the plug-in follows the header, and each pointer is valid for what it says.
        let status = unsafe { hook($device.index(), $($argument,)* &raw mut text) };
        check_status(name, status, &text)?
    }};
}

fn check_status(hook: &str, status: i32, text: &ErrorText) -> Result<()> {
    let text = CStr::from_bytes_until_nul(text).map_or(&text[..], CStr::to_bytes);
    let text = String::from_utf8_lossy(text);
    ensure!(status == 0, "the test hook {hook} failed: {text} (status {status})");
    Ok(())
}

fn plugin_of(device: Device) -> Option<Plugin> {
    loaded_plugins().into_iter().find(|plugin| plugin.name == device.backend())
}

/// The table of the one back end that this process tests. It is empty if there is none.
fn table(device: Device) -> Result<Table> {
    static TABLE: OnceLock<Table> = OnceLock::new();
    match TABLE.get() {
        Some(table) => Ok(*table),
        None => read_table(device).map(|table| *TABLE.get_or_init(|| table)),
    }
}

fn read_table(device: Device) -> Result<Table> {
    let Some(plugin) = plugin_of(device) else { return Ok(Table::default()) };
    // SAFETY: the library is loaded already and never unloaded, so this runs none of its code.
    let library = unsafe { Library::new(&plugin.path) }?;
    // SAFETY: the header gives the symbol this type.
    let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const Table>(ENTRY.as_bytes()) };
    let Ok(entry) = entry else { return Ok(Table::default()) };
    // SAFETY: the user vouches for a plug-in by naming it.
    let address = unsafe { entry() };
    // SAFETY: the address is null or a table, and every version starts with its number.
    let version = unsafe { address.cast::<u32>().as_ref() };
    match *version.with_context(|| format!("{ENTRY} returned NULL"))? {
        // SAFETY: the table is of our version.
        VERSION => Ok(unsafe { *address }),
        other => bail!("{ENTRY} has version {other}, and this tensorlend knows version {VERSION}"),
    }
}

/// Whether the device's plug-in binds an export to its importer, and which test hooks it has.
pub(super) fn describe(device: Device) -> Result<(bool, TestHooks)> {
    let table = table(device)?;
    macro_rules! has {
        ($($hook:ident),*) => {{
            let missing = [$((stringify!($hook), table.$hook.is_none())),*];
            match missing.iter().find(|(_, is_null)| *is_null) {
                Some((hook, _)) if missing.iter().any(|(_, is_null)| !is_null) => {
                    bail!("the test hook {hook} is NULL, and others of its group are not")
                }
                first => first.is_none(),
            }
        }};
    }
    let hooks = TestHooks {
        streams: has!(create_stream, launch, fill),
        allocator: has!(device_malloc, device_free),
        gauge: has!(memory_in_use),
    };
    Ok((plugin_of(device).is_some_and(|plugin| plugin.binds_importer), hooks))
}

pub(super) fn enrol(mut enrolment: Enrolment, hooks: TestHooks) -> Enrolment {
    if hooks.streams {
        enrolment = enrolment.streams(PluginStreams);
    }
    if hooks.allocator {
        enrolment = enrolment.adoption(adopt);
    }
    if hooks.gauge {
        enrolment = enrolment.memory_in_use(|device| {
            let mut bytes = 0;
            call!(device, memory_in_use(&raw mut bytes));
            Ok(bytes.try_into()?)
        });
    }
    enrolment
}

struct PluginStreams;

impl Streams for PluginStreams {
    fn create(&self, device: Device) -> Outcome<Stream> {
        let mut stream = 0;
        call!(device, create_stream(&raw mut stream));
        // SAFETY: the header requires that the stream lasts as long as the process.
        Ok(unsafe { Stream::from_raw(stream) })
    }

    fn block(&self, device: Device, stream: Stream, wait: Work) -> Outcome {
        unsafe extern "C" fn run(work: *mut c_void) {
            // SAFETY: the pointer is the box from below, and a callback runs once.
            (unsafe { Box::from_raw(work.cast::<Work>()) })();
        }
        let work = Box::into_raw(Box::new(wait)).cast::<c_void>();
        call!(device, launch(stream.as_raw(), run, work));
        Ok(())
    }

    fn fill(&self, storage: &Storage, stream: Stream, byte: u8) -> Outcome {
        let address = storage.device_address()?.ok_or("the test hook fill needs device_address")?;
        call!(storage.device(), fill(stream.as_raw(), address, storage.len(), byte));
        Ok(())
    }
}

/// Memory from the vendor's own allocator.
struct Allocation(Device, u64);

impl Drop for Allocation {
    fn drop(&mut self) {
        if let Ok(Table { device_free: Some(free), .. }) = table(self.0) {
            // SAFETY: the address is from `device_malloc`, and is freed once.
            unsafe { free(self.0.index(), self.1) }
        }
    }
}

/// Adopts from the middle of an allocation, as from a framework's caching allocator.
fn adopt(device: Device, len: usize, owner: Owner) -> Outcome<StorageMut> {
    const MARGIN: usize = 512;
    let mut start = 0;
    call!(device, device_malloc(len + 2 * MARGIN, &raw mut start));
    let owner = (Allocation(device, start), owner);
    // SAFETY: the owner keeps the range, and nothing else writes it.
    Ok(unsafe { storage_privateuse::adopt(device, start + MARGIN as u64, len, owner) }?)
}
