//! Loading onto a device whose memory the host cannot address.

mod common;

use std::os::unix::fs::FileExt;
use std::time::SystemTime;

use common::opaque::pool;
use common::{entry, file, framed, pattern};
use storage_checkpoint::{Error, Loader};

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

#[test]
fn a_file_that_is_overwritten_during_the_load_is_refused() {
    let model = model();
    let writer = model.reopen().unwrap();
    // The clock of file times may not tick within the test.
    writer.set_modified(SystemTime::UNIX_EPOCH).unwrap();
    let pool = pool("overwritten", move |_| {
        writer.write_all_at(b"new", LEN as u64).unwrap();
        Ok(())
    });
    let error = Loader::new().pool(pool).load(&model).unwrap_err();
    assert!(error.to_string().contains("changed while the checkpoint was loading"), "{error}");
}
