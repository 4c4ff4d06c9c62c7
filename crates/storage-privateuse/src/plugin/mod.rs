//! Loading a back end from a shared library.
#![allow(unsafe_code, reason = "loads and reads a C library")]

mod abi;
mod calls;

use std::error::Error as _;
use std::ffi::CStr;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use storage_core::backend::delay_fork;
use storage_core::{Error, Result};

use crate::driver::Language;
use crate::{Builder, lock};
use abi::Table;
use calls::CHooks;

/// The newest `TL_ABI_VERSION` that [`load_plugin`] takes.
pub const ABI_VERSION: u32 = 1;

const ENTRY: &str = "tensorlend_plugin";

/// The loaded plug-ins, each with its table's address. It is locked only under `delay_fork`.
static LOADED: Mutex<Vec<(usize, Plugin)>> = Mutex::new(Vec::new());

/// A plug-in that has been loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plugin {
    /// The name of its back end: the `npu` of `npu:0`.
    pub name: String,
    /// The path by which another process can load the same plug-in.
    pub path: PathBuf,
    /// Whether it has the flag `TL_BINDS_IMPORTER`.
    pub binds_importer: bool,
}

/// The plug-ins of this process, in the order of their loading.
pub fn loaded_plugins() -> Vec<Plugin> {
    let _guard = delay_fork();
    lock(&LOADED).iter().map(|(_, plugin)| plugin.clone()).collect()
}

/// Registers the back end in a shared library, without starting its driver. A path with no `/` is
/// looked for as `dlopen` does. Loading a library again changes nothing.
///
/// ```no_run
/// // SAFETY: the library is the vendor's, built against the header.
/// let plugin = unsafe { storage_privateuse::load_plugin("./libexample_npu.so") }?;
/// let pool = storage_core::Pool::builder(plugin.name.parse()?).build()?;
/// # Ok::<(), storage_core::Error>(())
/// ```
///
/// # Safety
///
/// This runs the library's code, which must keep the contract of `tensorlend_plugin.h`.
pub unsafe fn load_plugin(path: impl AsRef<Path>) -> Result<Plugin> {
    let path = path.as_ref();
    let label = format!("plug-in {}", path.display());
    let failed =
        |call: &str, reason: &dyn ToString| Error::backend(&label, call, reason.to_string());
    // libloading keeps the dynamic loader's message in the error's source.
    let reason_of = |error: &libloading::Error| error.source().unwrap_or(error).to_string();
    if path.as_os_str().is_empty() {
        return Err(Error::invalid("plug-in path", "it is empty"));
    }
    // RTLD_NOW makes a symbol that the library lacks an error here, and not an abort later.
    // SAFETY: the caller vouches for the library.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        .map_err(|cause| failed("dlopen", &reason_of(&cause)))?;
    // The library is never unloaded, since its constructors may have started threads.
    let library = std::mem::ManuallyDrop::new(library);
    // SAFETY: the header gives the symbol this type.
    let entry = unsafe { library.get::<unsafe extern "C" fn() -> *const Table>(ENTRY.as_bytes()) }
        .map_err(|cause| failed(&format!("finding {ENTRY}"), &reason_of(&cause)))?;
    // SAFETY: the caller vouches for the library.
    let address = unsafe { entry() };
    // SAFETY: the entry point gives null or a table.
    let (name, table) = unsafe { read_table(address) }.map_err(|reason| failed(ENTRY, &reason))?;
    let builder = with_capabilities(&name, &format!("{name} ({label})"), table)
        .map_err(|reason| failed(ENTRY, &reason))?;

    let _guard = delay_fork();
    let mut loaded = lock(&LOADED);
    if let Some((_, plugin)) = loaded.iter().find(|(known, _)| *known == address.addr()) {
        return Ok(plugin.clone());
    }
    builder.register().map_err(|error| failed("registering", &error))?;
    let is_searched_for = path.parent() == Some(Path::new(""));
    let absolute = std::path::absolute(path).ok().filter(|_| !is_searched_for);
    let binds_importer = table.flags & abi::BINDS_IMPORTER != 0;
    let plugin = Plugin { name, path: absolute.unwrap_or_else(|| path.into()), binds_importer };
    loaded.push((address.addr(), plugin.clone()));
    Ok(plugin)
}

/// # Safety
///
/// `address` must be null, or a table of the version that it starts with.
unsafe fn read_table(address: *const Table) -> Result<(String, Table), String> {
    // SAFETY: every version starts with its number.
    let version = *unsafe { address.cast::<u32>().as_ref() }.ok_or("it returned NULL")?;
    if version == 0 {
        return Err("abi_version is 0; set it to TL_ABI_VERSION".into());
    }
    if version > ABI_VERSION {
        return Err(format!(
            "it has ABI version {version} and this tensorlend knows up to {ABI_VERSION}; upgrade \
             tensorlend"
        ));
    }
    // SAFETY: the table is of our version.
    let table = unsafe { *address };
    if table.name.is_null() {
        return Err("name is NULL".into());
    }
    // SAFETY: the name is a C string.
    Ok((unsafe { CStr::from_ptr(table.name) }.to_string_lossy().into_owned(), table))
}

fn with_capabilities(name: &str, label: &str, table: Table) -> Result<Builder<CHooks>, String> {
    macro_rules! has {
        ($($hook:ident),*) => { is_present(&[$((stringify!($hook), table.$hook.is_some())),*])? };
    }
    if !has!(device_count, device_info, allocate, free, read, write, synchronize) {
        return Err("every required hook is NULL".into());
    }
    let mut builder = Builder::labelled(name, label, Language::C, CHooks(table));
    if has!(export_memory, import_memory, close_memory) {
        builder = builder.ipc();
    }
    if has!(adopt, disown) {
        builder = builder.adoption();
    }
    if has!(create_event, destroy_event, record_event, query_event) {
        builder = builder.events();
    }
    if has!(export_event, import_event, wait_event)
        && has!(export_event, create_event, export_memory)
    {
        builder = builder.ipc_events();
    }
    Ok(builder)
}

/// Whether a group of hooks is present. A group that is only partly present is an error.
fn is_present(group: &[(&str, bool)]) -> Result<bool, String> {
    let first = |wanted| group.iter().find(|(_, is_set)| *is_set == wanted).map(|(name, _)| name);
    match (first(true), first(false)) {
        (Some(set), Some(missing)) => {
            Err(format!("the hook {missing} is NULL, and {set} needs it"))
        }
        (set, _) => Ok(set.is_some()),
    }
}
