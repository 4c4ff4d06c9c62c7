//! A bad plug-in gives an error that names it and the call.
#![allow(unsafe_code, reason = "loads plug-ins")]

mod support;

use std::path::{Path, PathBuf};

use storage_core::{Device, Pool, Result};
use storage_privateuse::{Plugin, adopt, loaded_plugins};

fn load(path: impl AsRef<Path>) -> Result<Plugin> {
    // SAFETY: these libraries break the ABI only in ways that the loader can see.
    unsafe { storage_privateuse::load_plugin(path) }
}

fn from_source(name: &str, source: &str) -> PathBuf {
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();
    support::compile(name, file.path())
}

/// The example under another name, with its table `t` changed by `change`.
fn variant(name: &str, extra: &str, change: &str) -> PathBuf {
    let source = format!(
        r#"#define tensorlend_plugin original
        #include {example:?}
        #undef tensorlend_plugin
        {extra}
        const tl_plugin *tensorlend_plugin(void) {{
            static tl_plugin t;
            t = *original();
            t.name = "{name}";
            {change};
            return &t;
        }}"#,
        example = support::example_source(),
    );
    from_source(name, &source)
}

#[track_caller]
fn assert_fails<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let error = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|part| error.contains(part)), "expected {parts:?} in {error:?}");
}

fn first_device(library: PathBuf) -> Device {
    load(library).unwrap().name.parse().unwrap()
}

#[test]
fn a_missing_file_or_symbol_is_named() {
    assert_fails(load("/no/such/libnpu.so"), &["plug-in /no/such/libnpu.so", "dlopen"]);
    assert_fails(load(""), &["plug-in path", "empty"]);
    let unrelated = from_source("unrelated", "int answer(void) { return 42; }");
    assert_fails(load(unrelated), &["libunrelated.so", "finding tensorlend_plugin"]);
    let unlinked = variant("unlinked", "void vendor_start(void);", "vendor_start()");
    assert_fails(load(unlinked), &["libunlinked.so", "undefined symbol: vendor_start"]);
}

#[test]
fn a_bad_table_is_refused_and_registers_nothing() {
    for (name, change, cause) in [
        ("newer", "t.abi_version++", "ABI version 2 and this tensorlend knows up to 1"),
        ("unversioned", "t.abi_version = 0", "abi_version is 0"),
        ("tableless", "return NULL", "returned NULL"),
        ("nameless", "t.name = NULL", "name is NULL"),
        ("readless", "t.read = NULL", "the hook read is NULL"),
        ("half_ipc", "t.close_memory = NULL", "the hook close_memory is NULL"),
        ("half_events", "t.wait_event = NULL", "the hook wait_event is NULL"),
        ("reserved", "t.name = \"cuda\"", "\"cuda\" is reserved"),
        ("shouting", "t.name = \"NPU\"", "lower-case"),
    ] {
        assert_fails(load(variant(name, "", change)), &[&format!("lib{name}.so"), cause]);
        assert!(name.parse::<Device>().is_err());
    }
}

#[test]
fn a_library_loads_twice_but_a_name_is_taken_once() {
    let library = variant("first", "", "");
    let plugin = load(&library).unwrap();
    assert_eq!((plugin.name.as_str(), &plugin.path), ("first", &library));
    assert_eq!(load(&library).unwrap(), plugin);
    assert_eq!(loaded_plugins().iter().filter(|it| **it == plugin).count(), 1);
    let rival = variant("rival", "", "t.name = \"first\"");
    assert_fails(load(rival), &["librival.so", "already registered"]);
}

#[test]
fn a_failing_hook_is_named_with_its_reason() {
    let hook = r#"static int32_t no(uint32_t *n, tl_error *e) { return fail(e, "no firmware"); }"#;
    let device = first_device(variant("cold", hook, "t.device_count = no"));
    assert_fails(device.info(), &["libcold.so", "device_count: no firmware"]);

    let hook = "static int32_t no(uint32_t d, size_t n, void **a, tl_error *e) { return 801; }";
    let device = first_device(variant("full", hook, "t.allocate = no"));
    let outcome = Pool::builder(device).build().unwrap().allocate(1);
    assert_fails(outcome, &["libfull.so", "allocate failed", "status 801"]);
}

#[test]
fn errors_name_the_hooks_as_the_header_does() {
    let hooks = r#"
        int32_t no_info(uint32_t d, tl_device_info *i, tl_error *e) { return fail(e, "no"); }
        int32_t no_export(void *a, const tl_bytes *i, tl_export *x, tl_error *e) { return 7; }
        int32_t refuse(void *a, const tl_bytes *i, tl_export *x, tl_error *e) {
            return TL_NOT_EXPORTABLE;
        }
        int32_t no_import(uint32_t d, size_t n, const tl_export *x, void **a, tl_error *e) {
            return 8;
        }"#;
    let round_trip = |name, change| {
        let device = first_device(variant(name, hooks, change));
        let (route, pool) = (device.route(&format!("{name}-ipc"))?, Pool::builder(device).build()?);
        let storage = pool.allocate(1)?;
        // SAFETY: no byte is touched.
        let (memory, _) = unsafe { storage.memory() }?;
        route.import(device, 1, route.export(memory, None)?).map(drop)
    };
    for (name, change, expected) in [
        ("unlisted", "t.device_info = no_info", "listing its devices failed: device_info: no"),
        ("unexported", "t.export_memory = no_export", "export_memory failed"),
        ("refused", "t.export_memory = refuse", "TL_NOT_EXPORTABLE from export_memory"),
        ("unimported", "t.import_memory = no_import", "import_memory failed"),
    ] {
        assert_fails(round_trip(name, change), &[&format!("lib{name}.so"), expected]);
    }
}

#[test]
fn an_export_with_impossible_counts_is_an_error() {
    let hook = "static int32_t bad(void *a, const tl_bytes *i, tl_export *x, tl_error *e) {
        x->fd_count = 99;
        return TL_OK;
    }";
    let device = first_device(variant("boastful", hook, "t.export_memory = bad"));
    let storage = Pool::builder(device).build().unwrap().allocate(1).unwrap().freeze();
    assert_fails(storage_core::Handle::export([&storage]), &["libboastful.so", "fd_count is 99"]);
}

#[test]
fn adoption_checks_the_address_and_the_length() {
    let device = first_device(variant("adopting", "", ""));
    let storage = Pool::builder(device).build().unwrap().allocate(64).unwrap();
    let address = storage.device_address().unwrap().unwrap();
    // SAFETY: the example looks the address up, and each call fails before a byte is touched.
    let adopt = |device, address, len| unsafe { adopt(device, address, len, ()) };
    assert_fails(adopt(device, 8, 1), &["adopt failed", "not memory of this device"]);
    assert_fails(adopt(device, address, 1 << 40), &["adopt failed", "do not fit"]);
    let empty = adopt(device, 0, 0).unwrap();
    assert_eq!((empty.len(), empty.device()), (0, device));
    assert_fails(adopt(Device::CPU, address, 1), &["no `adopt` hook"]);
}
