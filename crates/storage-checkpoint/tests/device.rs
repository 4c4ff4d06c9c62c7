//! Loading onto a device whose memory the host cannot address.

mod common;

use std::sync::{Arc, Mutex};

use common::{entry, file, framed, pattern};
use storage_checkpoint::{Error, Loader};
use storage_core::backend::{Backend, DeviceInfo, Memory, Route, register};
use storage_core::{Device, Pool, Result, Stream, Uuid};

/// Sees the length of each copy to the device, and may fail it.
type OnWrite = Arc<dyn Fn(usize) -> Result<()> + Send + Sync>;

struct Opaque(&'static str, OnWrite);
struct OpaqueMemory(Mutex<Vec<u8>>, OnWrite);

impl Backend for Opaque {
    fn name(&self) -> &str {
        self.0
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        Ok(vec![DeviceInfo::new("opaque", Uuid([7; 16]), 1 << 30)])
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        Vec::new()
    }

    fn allocate(&self, _: Device, len: usize, _: Option<&str>) -> Result<Box<dyn Memory>> {
        Ok(Box::new(OpaqueMemory(Mutex::new(vec![0; len]), self.1.clone())))
    }

    fn synchronize(&self, _: Device, _: Stream) -> Result<()> {
        Ok(())
    }
}

#[allow(unsafe_code, reason = "`Memory` states a contract")]
// SAFETY: the size is fixed and there is no host pointer.
unsafe impl Memory for OpaqueMemory {
    fn size(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        into.copy_from_slice(&self.0.lock().unwrap()[offset..][..into.len()]);
        Ok(())
    }

    fn write(&self, offset: usize, from: &[u8]) -> Result<()> {
        self.0.lock().unwrap()[offset..][..from.len()].copy_from_slice(from);
        (self.1)(from.len())
    }
}

fn pool(
    name: &'static str,
    on_write: impl Fn(usize) -> Result<()> + Send + Sync + 'static,
) -> Pool {
    register(Opaque(name, Arc::new(on_write))).unwrap();
    Pool::builder(name.parse().unwrap()).build().unwrap()
}

const LEN: usize = 13 << 20;

fn model() -> tempfile::NamedTempFile {
    let (small, large) = (entry("s", "U8", &[5], 0, 5), entry("l", "U8", &[LEN - 5], 5, LEN));
    file(&framed(&format!("{{{small},{large}}}"), &pattern(LEN)))
}

#[test]
fn a_device_is_filled_through_bounded_buffers() {
    let pool = pool("bounded", |len| {
        assert!(len <= 4 << 20);
        Ok(())
    });
    let loaded = Loader::new().device(pool.device()).threads(3).load(model()).unwrap();
    assert_eq!(loaded.tensors["l"].device(), pool.device());
    let bytes = ["s", "l"].map(|name| loaded.tensors[name].to_vec::<u8>().unwrap());
    assert!(bytes.concat() == pattern(LEN));
}

#[test]
fn a_failed_copy_fails_the_load_and_keeps_no_storage() {
    let pool = pool("failing", |_| Err(storage_core::Error::backend("failing", "copy", "lost")));
    let error = Loader::new().pool(pool.clone()).load(model()).unwrap_err();
    assert!(error.to_string().ends_with("copy failed: lost"), "{error}");
    assert_eq!(pool.stats().live_storages, 0);
}

#[test]
fn a_file_that_shrinks_during_the_load_is_truncated() {
    let model = model();
    let writer = model.reopen().unwrap();
    let pool = pool("shrinking", move |_| {
        writer.set_len(1000).unwrap();
        Ok(())
    });
    let outcome = Loader::new().pool(pool).threads(1).load(&model);
    assert!(matches!(outcome, Err(Error::Truncated { size: 1000, .. })), "{outcome:?}");
}
