//! What the hooks are promised, seen from a driver that writes down its calls.
#![allow(unsafe_code, reason = "adopts addresses and reaches allocations")]

use std::sync::Mutex;

use storage_core::backend::{DeviceInfo, Exported};
use storage_core::{Device, Error, Pool, Stream, Uuid};
use storage_privateuse::{Adopted, Adoption, Builder, HookResult, Hooks, Ipc, Registered, adopt};

/// The size of each allocation of the driver's own allocator.
const BLOCK: u64 = 1 << 20;

/// Its allocations are bare addresses.
struct Diary {
    devices: Vec<DeviceInfo>,
    calls: Mutex<Vec<String>>,
}

impl Diary {
    fn with_uuids(uuids: &[u8]) -> Self {
        let devices = uuids.iter().map(|&id| DeviceInfo::new("diary", Uuid([id; 16]), 1 << 30));
        Self { devices: devices.collect(), calls: Mutex::default() }
    }

    fn note(&self, call: String) {
        self.calls.lock().unwrap().push(call);
    }

    fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.calls.lock().unwrap())
    }
}

impl Hooks for Diary {
    type Allocation = u64;

    fn devices(&self) -> HookResult<Vec<DeviceInfo>> {
        self.note("devices".into());
        Ok(self.devices.clone())
    }
    fn allocate(&self, _: u32, _: usize) -> HookResult<u64> {
        Ok(BLOCK)
    }
    fn free(&self, _: u32, _: u64) {}
    fn read(&self, from: &u64, offset: usize, _: &mut [u8]) -> HookResult {
        self.note(format!("read {from:#x}+{offset}"));
        Ok(())
    }
    fn write(&self, _: &u64, _: usize, _: &[u8]) -> HookResult {
        panic!("a bug in the driver")
    }
    fn synchronize(&self, _: u32, _: Stream) -> HookResult {
        Ok(())
    }
    fn device_address(&self, allocation: &u64) -> Option<u64> {
        Some(*allocation)
    }
}

impl Ipc for Diary {
    fn outlives_exporter(&self) -> bool {
        false
    }
    fn export(&self, allocation: &u64, _: Option<&[u8]>) -> HookResult<Exported> {
        Ok(Exported::new(allocation.to_le_bytes().into(), Vec::new()))
    }
    fn import(&self, _: u32, len: usize, exported: Exported) -> HookResult<u64> {
        self.note(format!("import {len:#x}"));
        Ok(u64::from_le_bytes(exported.bytes[..].try_into()?))
    }
    fn close(&self, _: u32, _: u64) {
        self.note("close".into());
    }
}

impl Adoption for Diary {
    unsafe fn adopt(&self, _: u32, address: u64, _: usize) -> HookResult<Adopted<u64>> {
        Ok(Adopted::new(address / BLOCK * BLOCK, BLOCK as usize, (address % BLOCK) as usize))
    }
    fn disown(&self, _: u32, _: u64) {}
}

fn register(name: &str) -> Registered<Diary> {
    Builder::new(name, Diary::with_uuids(&[1, 2])).ipc().adoption().register().unwrap()
}

#[test]
fn any_number_of_back_ends_parse_and_print_and_start_once() {
    let (one, other) = (register("npu"), register("npu_2"));
    assert_eq!("npu_2:1".parse::<Device>().unwrap().to_string(), "npu_2:1");
    assert!(other.hooks().take().is_empty(), "registering or parsing started the driver");
    assert_ne!(one.device(1).unwrap(), other.device(1).unwrap());
    assert!(matches!(one.device(2), Err(Error::NoDevice { .. })));
    assert_eq!(one.hooks().take(), ["devices"]);

    let storage = Pool::builder(one.device(0).unwrap()).build().unwrap().allocate(1).unwrap();
    // SAFETY: no byte is touched.
    let memory = unsafe { storage.memory() }.unwrap();
    assert_eq!(one.allocation(memory).unwrap(), (&BLOCK, 0));
    assert!(other.allocation(memory).is_err());
}

#[test]
fn a_taken_reserved_or_malformed_name_is_an_error() {
    register("taken");
    for (name, cause) in [
        ("taken", "already registered"),
        ("cpu", "reserved"),
        ("cuda", "reserved"),
        ("", "lower-case"),
        ("npu:0", "lower-case"),
    ] {
        let error = Builder::new(name, Diary::with_uuids(&[1])).register().unwrap_err();
        assert!(error.to_string().contains(cause), "{name}: {error}");
    }
}

#[test]
fn devices_that_cannot_be_told_apart_or_sized_are_refused() {
    let mut odd = Diary::with_uuids(&[1]);
    odd.devices[0].granularity = 0;
    for (name, hooks, cause) in
        [("twins", Diary::with_uuids(&[1, 1]), "same UUID"), ("odd", odd, "power of two")]
    {
        let error = Builder::new(name, hooks).register().unwrap().device(0).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_panic_in_a_hook_is_an_error() {
    let pool = Pool::builder(register("buggy").device(0).unwrap()).build().unwrap();
    let error = pool.allocate(1).unwrap().write(0, &[1]).unwrap_err();
    assert_eq!(error.to_string(), "buggy: write failed: the hook panicked");
}

#[test]
fn ranges_of_one_adopted_allocation_share_one_import() {
    let diary = register("legacy");
    let device = diary.device(0).unwrap();
    let route = device.route("legacy-ipc").unwrap();
    assert!(route.caveat().is_some());
    let export = |offset| {
        // SAFETY: this driver touches no memory.
        let storage = unsafe { adopt(device, 2 * BLOCK + offset, 64, ()) }.unwrap();
        // SAFETY: as above.
        route.export(unsafe { storage.memory() }.unwrap().0, None).unwrap()
    };
    diary.hooks().take();
    let [first, second] = [0, 512].map(|at| route.import(device, 64, export(at)).unwrap());
    assert_eq!(second.device_address(), Some(2 * BLOCK + 512));
    drop(first);
    second.read(8, &mut [0]).unwrap();
    drop(second);
    assert_eq!(diary.hooks().take(), ["import 0x100000", "read 0x200000+520", "close"]);

    let too_long = route.import(device, BLOCK as usize, export(512)).err();
    assert!(matches!(too_long, Some(Error::Malformed { .. })), "{too_long:?}");
    assert!(matches!(route.import(device, 64, Exported::default()), Err(Error::Malformed { .. })));
    assert!(diary.hooks().take().is_empty(), "a malformed export reached the driver");
}
