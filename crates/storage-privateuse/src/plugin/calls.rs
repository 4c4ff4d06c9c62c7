//! The Rust hooks, as calls through a plug-in's table.
#![allow(unsafe_code, reason = "calls C")]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr;
use std::time::Duration;

use storage_core::backend::{CloseOnFork, DeviceInfo, Exported};
use storage_core::{Stream, Uuid};

use super::abi::{self, Bytes, Export, Opaque, Table};
use crate::{Adopted, Adoption, Events, HookError, HookResult, Hooks, Ipc, IpcEvents};

/// A plug-in's table, from a library that the caller of `load_plugin` has vouched for.
pub(super) struct CHooks(pub Table);

/// One of the plug-in's allocations or events.
pub(super) struct Pointer(Opaque);

// SAFETY: the ABI requires that hooks can be called from any thread.
unsafe impl Send for CHooks {}
// SAFETY: the ABI requires that several threads can call hooks at once.
unsafe impl Sync for CHooks {}
// SAFETY: the pointer is only passed to hooks, which work on any thread.
unsafe impl Send for Pointer {}
// SAFETY: the pointer is only passed to hooks, which several threads can call at once.
unsafe impl Sync for Pointer {}

/// Calls a hook that returns a status.
macro_rules! call {
    ($hooks:ident . $hook:ident ( $($argument:expr),* )) => {{
        let hook = $hooks.0.$hook.ok_or("the hook is NULL")?;
        let mut text: abi::ErrorText = [0; _];
        // SAFETY: the plug-in follows the ABI. Each pointer is either its own and not yet released,
        // or borrowed for this call with the length that is passed beside it.
        let status = unsafe { hook($($argument,)* &raw mut text) };
        check_status(stringify!($hook), status, &text)
    }};
}

fn check_status(hook: &str, status: i32, text: &abi::ErrorText) -> HookResult {
    if status == abi::OK {
        return Ok(());
    }
    let text = Some(abi::text(text)).filter(|text| !text.is_empty());
    let text = text.as_deref().unwrap_or("it gave no reason");
    match status {
        abi::NOT_EXPORTABLE => {
            Err(HookError::not_exportable(format!("{text} (TL_NOT_EXPORTABLE from {hook})")))
        }
        _ => Err(format!("{text} (status {status})").into()),
    }
}

fn release(hook: Option<unsafe extern "C" fn(u32, Opaque)>, device: u32, pointer: Pointer) {
    if let Some(hook) = hook {
        // SAFETY: the plug-in follows the ABI, and its pointer is consumed here.
        unsafe { hook(device, pointer.0) }
    }
}

/// Lets `hook` fill in an export, and takes ownership of its descriptors.
fn export(
    importer: Option<&[u8]>,
    hook: impl FnOnce(*const Bytes, *mut Export) -> HookResult,
) -> HookResult<Exported> {
    let importer = importer.map(Bytes::new).transpose()?;
    let mut raw = Export { bytes: Bytes::EMPTY, fd_count: 0, fds: [-1; _] };
    hook(importer.as_ref().map_or(ptr::null(), ptr::from_ref), &raw mut raw)?;
    let given = raw.fds.iter().take(raw.fd_count as usize).filter(|&&fd| fd >= 0);
    // SAFETY: the ABI passes these descriptors to us.
    let descriptors: Vec<_> = given.map(|&fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
    if descriptors.len() != raw.fd_count as usize {
        let (count, valid) = (raw.fd_count, descriptors.len());
        return Err(format!("fd_count is {count}, and fds has {valid} descriptor(s)").into());
    }
    Ok(Exported::new(raw.bytes.to_vec()?, descriptors))
}

/// Shows `exported` to `hook` in its C form. The hook may be slow, and only borrows the descriptors,
/// so they are closed in a child that is forked meanwhile.
fn import(
    exported: Exported,
    hook: impl FnOnce(*const Export, *mut Opaque) -> HookResult,
) -> HookResult<Pointer> {
    let mut raw = Export { bytes: Bytes::new(&exported.bytes)?, fd_count: 0, fds: [-1; _] };
    for fd in &exported.descriptors {
        *raw.fds.get_mut(raw.fd_count as usize).ok_or("over TL_MAX_FDS")? = fd.as_raw_fd();
        raw.fd_count += 1;
    }
    let _open: Vec<_> = exported.descriptors.into_iter().map(CloseOnFork::new).collect();
    create(|imported| hook(&raw const raw, imported))
}

/// The allocation or event that `hook` writes to its argument.
fn create(hook: impl FnOnce(*mut Opaque) -> HookResult) -> HookResult<Pointer> {
    let mut created = ptr::null_mut();
    hook(&raw mut created).map(|()| Pointer(created))
}

impl Hooks for CHooks {
    type Allocation = Pointer;

    fn devices(&self) -> HookResult<Vec<DeviceInfo>> {
        let within = |hook| move |error: HookError| format!("{hook}: {}", error.reason);
        let mut count = 0;
        call!(self.device_count(&raw mut count)).map_err(within("device_count"))?;
        let describe = |device| {
            let mut raw =
                abi::DeviceInfo { name: [0; _], uuid: [0; _], memory: 0, granularity: 4096 };
            call!(self.device_info(device, &raw mut raw)).map_err(within("device_info"))?;
            let memory = raw.memory.try_into().unwrap_or(usize::MAX);
            let mut info = DeviceInfo::new(abi::text(&raw.name), Uuid(raw.uuid), memory);
            info.granularity = raw.granularity.try_into()?;
            Ok(info)
        };
        (0..count).map(describe).collect()
    }

    fn allocate(&self, device: u32, len: usize) -> HookResult<Pointer> {
        create(|allocation| call!(self.allocate(device, len, allocation)))
    }

    fn free(&self, device: u32, allocation: Pointer) {
        release(self.0.free, device, allocation);
    }

    fn read(&self, from: &Pointer, offset: usize, into: &mut [u8]) -> HookResult {
        call!(self.read(from.0, offset, into.as_mut_ptr(), into.len()))
    }

    fn write(&self, into: &Pointer, offset: usize, from: &[u8]) -> HookResult {
        call!(self.write(into.0, offset, from.as_ptr(), from.len()))
    }

    fn synchronize(&self, device: u32, stream: Stream) -> HookResult {
        call!(self.synchronize(device, stream.as_raw()))
    }

    fn device_address(&self, allocation: &Pointer) -> Option<u64> {
        // SAFETY: the plug-in follows the ABI, and the allocation is live.
        Some(unsafe { self.0.device_address?(allocation.0) }).filter(|&address| address != 0)
    }
}

impl Ipc for CHooks {
    fn outlives_exporter(&self) -> bool {
        self.0.flags & abi::OUTLIVES_EXPORTER != 0
    }

    fn export(&self, allocation: &Pointer, importer: Option<&[u8]>) -> HookResult<Exported> {
        export(importer, |importer, raw| call!(self.export_memory(allocation.0, importer, raw)))
    }

    fn import(&self, device: u32, len: usize, exported: Exported) -> HookResult<Pointer> {
        import(exported, |raw, allocation| call!(self.import_memory(device, len, raw, allocation)))
    }

    fn close(&self, device: u32, allocation: Pointer) {
        release(self.0.close_memory, device, allocation);
    }

    fn identity(&self, device: u32) -> HookResult<Vec<u8>> {
        let mut identity = Bytes::EMPTY;
        if self.0.identity.is_some() {
            call!(self.identity(device, &raw mut identity))?;
        }
        identity.to_vec()
    }

    fn compatible(&self, device: u32, peer: &[u8]) -> HookResult {
        if self.0.compatible.is_none() {
            return Ok(());
        }
        let peer = Bytes::new(peer)?;
        call!(self.compatible(device, &raw const peer))
    }

    fn binds_importer(&self) -> bool {
        self.0.flags & abi::BINDS_IMPORTER != 0
    }

    fn dead_holder_delay(&self) -> Duration {
        Duration::from_millis(self.0.dead_holder_delay_ms)
    }
}

impl Adoption for CHooks {
    unsafe fn adopt(&self, device: u32, address: u64, len: usize) -> HookResult<Adopted<Pointer>> {
        let (mut whole, mut size, mut offset) = (ptr::null_mut(), 0, 0);
        call!(self.adopt(device, address, len, &raw mut whole, &raw mut size, &raw mut offset))?;
        Ok(Adopted::new(Pointer(whole), size, offset))
    }

    fn disown(&self, device: u32, allocation: Pointer) {
        release(self.0.disown, device, allocation);
    }
}

impl Events for CHooks {
    type Event = Pointer;

    fn create_event(&self, device: u32) -> HookResult<Pointer> {
        create(|event| call!(self.create_event(device, event)))
    }

    fn destroy_event(&self, device: u32, event: Pointer) {
        release(self.0.destroy_event, device, event);
    }

    fn record_event(&self, event: &Pointer, stream: Stream) -> HookResult {
        call!(self.record_event(event.0, stream.as_raw()))
    }

    fn query_event(&self, event: &Pointer) -> HookResult<bool> {
        let mut is_done = 0;
        call!(self.query_event(event.0, &raw mut is_done))?;
        Ok(is_done != 0)
    }
}

impl IpcEvents for CHooks {
    fn export_event(&self, event: &Pointer, importer: Option<&[u8]>) -> HookResult<Exported> {
        export(importer, |importer, raw| call!(self.export_event(event.0, importer, raw)))
    }

    fn import_event(&self, device: u32, exported: Exported) -> HookResult<Pointer> {
        import(exported, |raw, event| call!(self.import_event(device, raw, event)))
    }

    fn wait_event(&self, event: &Pointer, stream: Stream) -> HookResult {
        call!(self.wait_event(event.0, stream.as_raw()))
    }
}
