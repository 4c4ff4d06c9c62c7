//! Handles and buffers are registered once, and given back.

use cuda_sim::{Object, calls, fail, live};
use storage_gds::{Error, GdsFile, IoPath, RegisteredBuffer};
use test_support::{MIB, assert_fails, fork, tests};

use crate::*;

tests![
    a_handle_is_registered_once,
    a_guard_keeps_its_storage_registered,
    a_refused_buffer_still_transfers,
    a_forked_child_never_calls_cufile,
];

fn a_handle_is_registered_once() {
    on_both_paths(|| {
        let (mut file, storage) = (GdsFile::create("data").unwrap(), holding(&[1]));
        assert_eq!(live(Object::FileHandle), u64::from(file.refusal().is_none()));
        assert_fails!(file.register_handle(), Error::AlreadyRegistered { .. }, "file handle");
        file.deregister_handle().unwrap();
        assert_eq!(live(Object::FileHandle), 0);
        assert_fails!(file.deregister_handle(), Error::NotRegistered { .. });
        assert_fails!(file.save(&storage, 0), Error::NotRegistered { .. });
        file.register_handle().unwrap();
        file.save(&storage, 0).unwrap();
    });
}

fn a_guard_keeps_its_storage_registered() {
    on_both_paths(|| {
        let (file, bytes) = (GdsFile::create("data").unwrap(), pattern(17 * MIB, 1));
        let guard = RegisteredBuffer::new(&holding(&bytes)).unwrap();
        assert_eq!(live(Object::FileBuffer), u64::from(file.refusal().is_none()));
        assert_eq!(guard.refusal(), file.refusal());
        let storage = guard.storage().clone();
        assert_fails!(RegisteredBuffer::new(&storage), Error::AlreadyRegistered { .. });
        file.save_range(&storage, 1..bytes.len(), 0).unwrap();
        assert!(fs::read("data").unwrap() == bytes[1..]);
        guard.deregister().unwrap();
        drop(RegisteredBuffer::new(&storage).unwrap());
        assert_eq!(live(Object::FileBuffer), 0);
    });
}

fn a_refused_buffer_still_transfers() {
    fail("cuFileBufRegister=5036");
    let guard = RegisteredBuffer::new(&holding(&[4; 10])).unwrap();
    assert!(guard.refusal().unwrap().contains("pinned"));
    let saved = GdsFile::create("data").unwrap().save(guard.storage(), 0).unwrap();
    assert_eq!((saved.path, fs::read("data").unwrap()), (IoPath::Direct, vec![4; 10]));
    drop(guard);
    assert_eq!(calls("cuFileBufDeregister"), 0);
}

/// The stand-in aborts on any such call.
fn a_forked_child_never_calls_cufile() {
    let (file, storage) = (GdsFile::create("data").unwrap(), holding(&[1; 8]));
    let mut inherited = Some((RegisteredBuffer::new(&storage).unwrap(), file));
    fork(|_| {
        let (guard, file) = inherited.take().unwrap();
        assert_fails!(file.save(&storage, 0), Error::Storage(_), "fork");
        assert_fails!(storage_gds::available(), Error::Unavailable { .. }, "forked");
        file.save(&test_support::filled(&Pool::host(), 8, 1), 0).unwrap();
        assert!(GdsFile::open("data").unwrap().refusal().is_some());
        drop((guard, file));
    })
    .join();
    assert_eq!(fs::read("data").unwrap(), pattern(8, 1));
    assert_eq!(inherited.unwrap().1.save(&storage, 0).unwrap().path, IoPath::Direct);
}
