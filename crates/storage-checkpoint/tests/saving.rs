//! Saved files, as the reference reader sees them.

mod common;

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use common::{bytes_on, listing, opaque, pattern};
use safetensors::SafeTensors;
use storage_checkpoint::{DATA_ALIGNMENT, IoPath, Saver, Transfer, inspect, load, save};
use storage_core::{DType, Pool, Tensor};
use tempfile::{NamedTempFile, tempdir};

fn view(of: &Tensor, dtype: DType, shape: &[usize], strides: &[usize], offset: usize) -> Tensor {
    Tensor::strided(of.storage().clone(), dtype, shape, strides, offset).unwrap()
}

#[test]
fn every_dtype_is_saved_aligned_with_its_metadata() {
    let data = bytes_on(&Pool::host(), &pattern(8192));
    let dtypes = DType::ALL.iter().filter(|&&dtype| dtype != DType::C128);
    let mut tensors: Vec<_> =
        dtypes.map(|&it| (it.name(), view(&data, it, &[3, 4], &[4, 1], 0))).collect();
    tensors.extend([
        ("odd \"ß\"", view(&data, DType::U8, &[3], &[1], 0)),
        ("scalar", view(&data, DType::F64, &[], &[], 0)),
        ("empty", view(&data, DType::F32, &[0, 2], &[2, 1], 0)),
        ("whole pages", data.clone()),
    ]);
    let file = NamedTempFile::new().unwrap();
    let saved = Saver::new().metadata([("step", "7 ✓")]).save(tensors.clone(), &file).unwrap();

    let bytes = fs::read(&file).unwrap();
    let (theirs, ours) = (SafeTensors::deserialize(&bytes).unwrap(), load(&file).unwrap());
    assert_eq!((saved.file_size, theirs.len()), (bytes.len() as u64, tensors.len()));
    assert_eq!(saved.transfers, [Transfer::new(IoPath::Host, ours.nbytes())]);
    assert_eq!(ours.metadata["step"], "7 ✓");
    for (name, tensor) in tensors {
        let found = theirs.tensor(name).unwrap();
        assert_eq!((found.shape(), found.data()), (tensor.shape(), tensor.as_bytes().unwrap()));
        assert_eq!(ours.tensors[name].dtype(), tensor.dtype());
    }
    let entries = inspect(&file).unwrap().entries;
    for entry in &entries {
        let is_first = entry.name == "whole pages" || *entry == entries[0];
        let alignment = if is_first { DATA_ALIGNMENT } else { (entry.dtype.bits() / 8).max(1) };
        assert_eq!(entry.range.start % alignment as u64, 0, "{entry:?}");
    }
}

#[test]
fn tied_weights_and_views_are_saved_as_their_values() {
    const ROWS: usize = 1100;
    const COLUMNS: usize = 1000;
    let values = Vec::from_iter(0..(ROWS * COLUMNS) as u32);
    let views: [(_, &[usize], &[usize], _); 7] = [
        ("embedding", &[ROWS, COLUMNS], &[COLUMNS, 1], 0),
        ("tied head", &[ROWS, COLUMNS], &[COLUMNS, 1], 0),
        ("transposed", &[COLUMNS, ROWS], &[1, COLUMNS], 0),
        ("cropped", &[ROWS, COLUMNS - 3], &[COLUMNS, 1], 2),
        ("tail", &[1, ROWS * COLUMNS - 5], &[0, 1], 5),
        ("expanded", &[2, ROWS * COLUMNS], &[0, 1], 0),
        ("column", &[ROWS, 1], &[COLUMNS, 1], 7),
    ];
    for pool in [Pool::host(), opaque::pool("viewed", |_| Ok(()))] {
        let base = Tensor::from_slice(&pool, &values, &[values.len()]).unwrap();
        let file = NamedTempFile::new().unwrap();
        save(views.map(|(name, a, b, c)| (name, view(&base, DType::U32, a, b, c))), &file).unwrap();

        let bytes = fs::read(&file).unwrap();
        let saved = SafeTensors::deserialize(&bytes).unwrap();
        for (name, shape, strides, offset) in views {
            let found = saved.tensor(name).unwrap();
            assert_eq!(found.shape(), shape);
            for (at, value) in found.data().chunks(4).enumerate() {
                let expected = offset + at / shape[1] * strides[0] + at % shape[1] * strides[1];
                assert!(value == (expected as u32).to_le_bytes(), "{name} at {at}");
            }
        }
    }
}

#[test]
fn a_thin_slice_of_a_devices_matrix_is_fetched_in_pieces() {
    let bytes = pattern(16 << 20);
    let matrix = bytes_on(&opaque::pool("sliced", |_| Ok(())), &bytes);
    let (column, file) =
        (view(&matrix, DType::U8, &[4096], &[4096], 1), NamedTempFile::new().unwrap());
    Saver::new().threads(1).save([("column", column)], &file).unwrap();
    assert!((1..=4 << 20).contains(&opaque::LONGEST_READ.get()));
    let saved = load(&file).unwrap().tensors["column"].to_vec::<u8>().unwrap();
    assert!(saved.iter().eq(bytes[1..].iter().step_by(4096)));
}

#[test]
fn a_broadcast_on_a_device_is_fetched_once() {
    let bytes = pattern(16 << 20);
    let matrix = bytes_on(&opaque::pool("broadcast", |_| Ok(())), &bytes);
    let (columns, file) =
        (view(&matrix, DType::U8, &[8, 4096], &[0, 4096], 1), NamedTempFile::new().unwrap());
    Saver::new().threads(1).save([("columns", columns)], &file).unwrap();
    assert!(
        (1..=bytes.len()).contains(&opaque::TOTAL_READ.get()),
        "{:?}",
        opaque::TOTAL_READ.get()
    );
    let saved = load(&file).unwrap().tensors["columns"].to_vec::<u8>().unwrap();
    assert!(saved.iter().eq(bytes[1..].iter().step_by(4096).cycle().take(8 * 4096)));
}

#[test]
fn what_the_format_cannot_hold_is_named_and_the_old_file_stays() {
    let (folder, data) = (tempdir().unwrap(), bytes_on(&Pool::host(), &pattern(64)));
    let path = folder.path().join("model");
    fs::write(&path, "old").unwrap();
    const ROW: usize = (4 << 20) + 1;
    let large = bytes_on(&Pool::host(), &pattern(ROW + 1));
    let cases = [
        ("odd rows", view(&large, DType::F4, &[2, ROW], &[ROW + 1, 1], 0), "cannot be copied"),
        ("good", data.clone(), "given twice"),
        ("__metadata__", data.clone(), "reserves its name"),
        ("wide", view(&data, DType::C128, &[1], &[1], 0), "has no complex128"),
        ("nibbles", view(&data, DType::F4, &[3], &[1], 0), "whole number of bytes"),
        ("sparse", view(&data, DType::F4, &[4], &[2], 0), "cannot be copied"),
    ];
    for (name, tensor, cause) in cases {
        let message = save([("good", &data), (name, &tensor)], &path).unwrap_err().to_string();
        assert!(message.contains(name) && message.contains(cause), "{message}");
        assert_eq!(
            (fs::read(&path).unwrap(), listing(&folder)),
            (b"old".into(), vec!["model".into()])
        );
    }
}

#[test]
fn only_a_file_is_replaced() {
    let (folder, tensors) = (tempdir().unwrap(), [("w", bytes_on(&Pool::host(), &[1]))]);
    let _socket = std::os::unix::net::UnixListener::bind(folder.path().join("socket")).unwrap();
    let cases = [
        (".", "a directory"),
        ("new/", "a directory"),
        ("socket", "socket or device"),
        ("no/file", "No such"),
    ];
    for (name, cause) in cases {
        let message = save(tensors.clone(), folder.path().join(name)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(listing(&folder), ["socket"]);
}

#[test]
fn permissions_are_kept_and_a_links_target_is_spared() {
    let (folder, tensors) = (tempdir().unwrap(), [("w", bytes_on(&Pool::host(), &[1]))]);
    let [blob, link, new] = ["blob", "link", "new"].map(|name| folder.path().join(name));
    let mode = |path| fs::symlink_metadata(path).unwrap().mode();
    fs::write(&blob, "shared").unwrap();
    save(tensors.clone(), &new).unwrap();
    assert_eq!(mode(&new), mode(&blob));

    fs::set_permissions(&blob, Permissions::from_mode(0o640)).unwrap();
    symlink("blob", &link).unwrap();
    save(tensors, &link).unwrap();
    assert_eq!((mode(&link), fs::read(&blob).unwrap()), (mode(&blob), b"shared".into()));
}

#[test]
fn readers_see_one_whole_file_while_several_threads_overwrite_it() {
    let folder = tempdir().unwrap();
    let path = &folder.path().join("model");
    std::thread::scope(|scope| {
        for value in 1..=3 {
            scope.spawn(move || {
                let tensor = bytes_on(&Pool::host(), &vec![value; value as usize * 1000]);
                for _ in 0..10 {
                    save([("w", &tensor)], path).unwrap();
                    let found = load(path).unwrap().tensors["w"].to_vec::<u8>().unwrap();
                    assert_eq!(found, vec![found[0]; found[0] as usize * 1000]);
                }
            });
        }
    });
    assert_eq!(listing(&folder), ["model"]);
}
