//! An I/O engine's part in loads and saves, and the report of the path taken.

mod common;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::thread;

use common::{bytes_on, opaque, pattern};
use storage_checkpoint::engine::{self, Engine, EngineFile, Request};
use storage_checkpoint::{Error, IoPath, Loader, Saver, Transfer, load, save};
use storage_core::{DType, Device, Pool, Result, Storage, StorageMut, Tensor};
use tempfile::NamedTempFile;
use test_support::SHORT;

const PAGE: u64 = 4096;

/// An engine for the back end of the same name. It reports the given path, or refuses every file.
struct Scripted(&'static str, Option<IoPath>);
struct ScriptedFile(File, IoPath);

impl Engine for Scripted {
    fn name(&self) -> &str {
        self.0
    }

    fn serves(&self, device: Device) -> bool {
        device.backend() == self.0
    }

    fn viable(&self, _: Device) -> Result<()> {
        Ok(())
    }

    fn open(&self, request: &Request<'_>) -> Result<Box<dyn EngineFile>> {
        let path = self.1.ok_or_else(|| storage_core::Error::unavailable("driver", "not here"))?;
        Ok(Box::new(ScriptedFile(request.file.try_clone().unwrap(), path)))
    }
}

impl EngineFile for ScriptedFile {
    fn load(&self, offset: u64, into: &mut StorageMut) -> Result<Transfer> {
        let mut bytes = vec![0; into.len()];
        self.0.read_exact_at(&mut bytes, offset).unwrap();
        into.write(0, &bytes).map(|()| Transfer::new(self.1, bytes.len()))
    }

    fn save(&self, offset: u64, from: &Storage, range: Range<usize>) -> Result<Transfer> {
        // As cuFile does, it rewrites whole pages, and so undoes any write to them in between.
        let (start, file_end) = (offset / PAGE * PAGE, self.0.metadata().unwrap().len());
        let end = (offset + range.len() as u64).next_multiple_of(PAGE).min(file_end);
        let mut pages = vec![0; (end - start) as usize];
        self.0.read_exact_at(&mut pages, start).unwrap();
        thread::sleep(SHORT);
        from.read(range.start, &mut pages[(offset - start) as usize..][..range.len()])?;
        self.0.write_all_at(&pages, start).unwrap();
        Ok(Transfer::new(self.1, range.len()))
    }
}

fn model() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    let tensors = [("a", 700), ("b", 300), ("empty", 0)];
    save(tensors.map(|(name, len)| (name, bytes_on(&Pool::host(), &pattern(len)))), &file).unwrap();
    file
}

#[test]
fn a_registered_engine_moves_its_devices_tensors_both_ways() {
    let device = opaque::pool("fast", |_| Ok(())).device();
    engine::register(Scripted("fast", Some(IoPath::Direct))).unwrap();
    assert!(engine::register(Scripted("fast", None)).is_err());
    let loaded = Loader::new().device(device).strict(true).load(model()).unwrap();
    assert_eq!(loaded.transfers, [Transfer::new(IoPath::Direct, 1000)]);

    let view =
        |step| Tensor::strided(loaded.tensors["a"].storage().clone(), DType::U8, &[3], &[step], 9);
    let tensors = [
        ("slice", view(1).unwrap()),
        ("strided", view(2).unwrap()),
        ("host", bytes_on(&Pool::host(), &[7])),
    ];
    let file = NamedTempFile::new().unwrap();
    let refused = Saver::new().strict(true).save(tensors.clone(), &file).unwrap_err();
    assert!(refused.to_string().contains("not contiguous"), "{refused}");
    let transfers = save(tensors, &file).unwrap().transfers;
    let paths: Vec<_> = transfers.iter().map(|it| (it.path, it.nbytes)).collect();
    assert_eq!(paths, [(IoPath::Host, 1), (IoPath::Direct, 3), (IoPath::Fallback, 3)]);
    let saved = load(&file).unwrap().tensors;
    assert_eq!(saved["slice"].as_bytes().unwrap(), [10, 11, 12]);
    assert_eq!(saved["strided"].as_bytes().unwrap(), [10, 12, 14]);
}

#[test]
fn an_engine_loads_contiguous_slices_and_the_rest_is_a_fallback() {
    let loader = Loader::new().device(opaque::pool("partial", |_| Ok(())).device());
    let loader = loader.engine(Arc::new(Scripted("partial", Some(IoPath::Direct))));
    let file = NamedTempFile::new().unwrap();
    let matrix = Tensor::from_slice(&Pool::host(), &[1f32, 2., 3., 4.], &[2, 2]).unwrap();
    save([("rows", &matrix), ("columns", &matrix)], &file).unwrap();

    let rows = loader.slices([("rows", [1..])]).dtype(DType::F32);
    let transfers = rows.clone().strict(true).load(&file).unwrap().transfers;
    assert_eq!(transfers, [Transfer::new(IoPath::Direct, 24)]);
    let both = rows.clone().slices([("columns", [0..2, 1..2])]);
    let loaded = both.load(&file).unwrap();
    assert_eq!(loaded.tensors["rows"].to_vec::<f32>().unwrap(), [3., 4.]);
    assert_eq!(loaded.tensors["columns"].to_vec::<f32>().unwrap(), [2., 4.]);
    let paths: Vec<_> = loaded.transfers.iter().map(|it| (it.path, it.nbytes)).collect();
    assert_eq!(paths, [(IoPath::Direct, 8), (IoPath::Fallback, 8)]);
    for (loader, cause) in [(both, "not contiguous"), (rows.dtype(DType::F16), "converted")] {
        let refused = loader.strict(true).load(&file).unwrap_err();
        assert!(matches!(refused, Error::FallbackRefused { .. }));
        assert!(refused.to_string().contains(cause), "{refused}");
    }
}

#[test]
fn a_fallback_is_reported_with_its_reason_and_refused_when_strict() {
    let loader = Loader::new().device(opaque::pool("slow", |_| Ok(())).device());
    let with = |path| loader.clone().engine(Arc::new(Scripted("slow", path)));
    let cases = [
        (loader.clone(), Some("no I/O engine serves slow:0")),
        (with(None), Some("slow: driver is unavailable: not here")),
        (with(Some(IoPath::Fallback)), None),
    ];
    for (loader, reason) in cases {
        let loaded = loader.load(model()).unwrap();
        assert_eq!(loaded.tensors["b"].to_vec::<u8>().unwrap(), pattern(300));
        let [transfer] = &loaded.transfers[..] else { panic!("{loaded:?}") };
        assert_eq!((transfer.path, transfer.nbytes), (IoPath::Fallback, 1000));
        assert_eq!(transfer.reason.as_deref(), reason);
        assert!(matches!(loader.strict(true).load(model()), Err(Error::FallbackRefused { .. })));
    }
}

#[test]
fn an_engine_that_rewrites_whole_pages_undoes_no_write_beside_its_own() {
    let (device, host) = (opaque::pool("paged", |_| Ok(())), Pool::host());
    // The tensors fill more than two pieces, so that a second thread starts.
    let tensors = [("a", &device, 100), ("b", &host, 9 << 20 | 1), ("c", &device, 101)];
    let file = NamedTempFile::new().unwrap();
    let saver = Saver::new().threads(2).engine(Arc::new(Scripted("paged", Some(IoPath::Direct))));
    saver
        .save(tensors.map(|(name, pool, len)| (name, bytes_on(pool, &pattern(len)))), &file)
        .unwrap();
    let saved = load(&file).unwrap().tensors;
    for (name, _, len) in tensors {
        assert!(saved[name].as_bytes().unwrap() == pattern(len), "{name}");
    }
}
