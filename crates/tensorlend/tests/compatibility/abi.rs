//! A plug-in of version 1, whose source has that version's sizes and offsets, still works.
#![allow(unsafe_code, reason = "loads a plug-in, and adopts an address")]

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use tensorlend::storage::Error;
use tensorlend::storage::backend::backend;
use tensorlend::{Stream, privateuse};
use test_support::{assert_fails, eventually, tests};

use crate::stored;

tests![todays_header_has_the_old_layout_and_takes_the_old_source, every_old_hook_is_reached];

const HOOKS: usize = 22;

fn todays_header_has_the_old_layout_and_takes_the_old_source() {
    let include = Path::new(env!("CARGO_MANIFEST_DIR")).join("../storage-privateuse/include");
    // SAFETY: the plug-in keeps version 1 of the ABI.
    let plugin = unsafe { privateuse::load_plugin(stored::compile_plugin(&include)) };
    assert_eq!(plugin.unwrap().name, "old");
}

fn every_old_hook_is_reached() {
    let (device, backend) = (stored::old_device(), backend("old").unwrap());
    let info = device.info().unwrap();
    assert_eq!((&*info.name, &info.uuid.0), ("An old NPU", b"version 1 device"));
    assert_eq!((info.memory, info.granularity), (1 << 30, 8192));
    assert_eq!(backend.dead_holder_delay(), Duration::from_millis(3));
    backend.synchronize(device, Stream::DEFAULT).unwrap();

    let route = device.route("old-ipc").unwrap();
    let identity = route.viable(device).unwrap();
    assert_eq!((&identity[..], route.caveat()), (&b"driver 1"[..], None));
    route.compatible(device, &identity).unwrap();
    assert_fails!(
        route.compatible(device, b"2"),
        Error::Backend { .. },
        "another driver (status 42)"
    );

    let (memory, mut seen) = (backend.allocate(device, 8192, None).unwrap(), [0; 3]);
    memory.write(5000, b"old").unwrap();
    assert_fails!(route.export(&*memory, Some(b"2")), Error::NotLendable { .. }, "a stranger");
    let exported = route.export(&*memory, Some(&identity)).unwrap();
    route.import(device, 8192, exported).unwrap().read(5000, &mut seen).unwrap();
    assert_eq!(&seen, b"old");
    drop(memory);

    let owner = b"-own".to_vec();
    let address = owner[1..].as_ptr().expose_provenance() as u64;
    // SAFETY: this device's addresses are the host's, and the vector keeps the range.
    let adopted = unsafe { privateuse::adopt(device, address, 3, owner) }.unwrap();
    adopted.read(0, &mut seen).unwrap();
    assert_eq!((&seen, adopted.device_address().unwrap()), (b"own", Some(address)));
    drop(adopted);

    let event = route.create_event(device).unwrap().unwrap();
    event.record(Stream::DEFAULT).unwrap();
    let imported = route.import_event(device, event.export(None).unwrap()).unwrap();
    imported.wait(Stream::DEFAULT).unwrap();
    assert!(imported.is_done());
    drop(imported);

    eventually("every hook has run", || {
        fs::read_to_string("hooks.log").unwrap().lines().collect::<BTreeSet<_>>().len() == HOOKS
    });
}
