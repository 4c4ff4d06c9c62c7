//! A safetensors file's header, and a sharded model's index.
//!
//! An input is a file's bytes. One with a separator is a header and then data, and the target adds
//! the header's length.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, symlink};
use std::path::{Component, Path};
use std::sync::LazyLock;

use rustix::fs::{MemfdFlags, memfd_create};
use safetensors::SafeTensors;
use tensorlend::checkpoint::{Contents, Entry, Slice, inspect};
use tensorlend::{Checkpoint, DType, Loader};

use super::{Outcome, Seed};
use crate::script;

const FOLDER: &str = "model";
/// The library tells an index by its contents, and uses this extension only to word an error.
const INPUT: &str = "model/input.json";

/// The file that [`INPUT`] links to. Two shards lie beside the link.
static FILE: LazyLock<File> = LazyLock::new(|| {
    let file = File::from(memfd_create("input", MemfdFlags::CLOEXEC).unwrap());
    let _ = fs::remove_file(INPUT);
    fs::create_dir_all("model/sub").unwrap();
    symlink(format!("/proc/self/fd/{}", file.as_raw_fd()), INPUT).unwrap();
    for (path, names) in [("model/1", ["a", "b"]), ("model/sub/2", ["b", "c"])] {
        let entries = [entry(names[0], "U8", "2", 0, 2), entry(names[1], "U8", "2", 2, 4)];
        fs::write(path, framed(header(&entries).as_bytes(), b"1234")).unwrap();
    }
    // This copy would be loaded if an index could name a file outside its folder.
    fs::copy("model/1", "1").unwrap();
    file
});

pub fn run(input: &[u8]) -> Outcome {
    let bytes = match script::parts(input).collect::<Vec<_>>()[..] {
        [header, data, ..] => framed(header, data),
        _ => input.into(),
    };
    FILE.set_len(bytes.len() as u64).and_then(|()| FILE.write_all_at(&bytes, 0)).unwrap();
    let mut outcome = Outcome::default();
    if let Some(contents) = outcome.note(inspect(INPUT)) {
        let loaded =
            tensorlend::load(INPUT).expect("`inspect` makes every check that loading does");
        compare_with_files(&contents, &loaded);
        compare_with_reference(&bytes, &loaded);
        if let Some(first) = contents.entries.first() {
            let one = Loader::new().names([&first.name]).load(INPUT).unwrap();
            assert!(one.tensors.keys().eq([&first.name]));
            compare_with_parts(first, &loaded);
        }
    } else {
        // A lenient load takes more files, and must be as safe with them.
        let _ = Loader::new().lenient(true).load(INPUT);
    }
    outcome
}

fn compare_with_files(contents: &Contents, loaded: &Checkpoint) {
    assert_eq!(contents.entries.len(), loaded.tensors.len());
    for entry in &contents.entries {
        let is_plain = |part| matches!(part, Component::Normal(_));
        let inside = entry.file.strip_prefix(FOLDER).unwrap_or(Path::new("/"));
        assert!(inside.components().all(is_plain), "{entry:?}");
        let (tensor, file) = (&loaded.tensors[&entry.name], fs::read(&entry.file).unwrap());
        assert_eq!((tensor.dtype(), tensor.shape()), (entry.dtype, &*entry.shape));
        let range = entry.range.start as usize..entry.range.end as usize;
        assert_eq!(tensor.as_bytes().unwrap(), &file[range]);
    }
}

/// Loads every second element of the last dimension, as it is and converted.
fn compare_with_parts(entry: &Entry, loaded: &Checkpoint) {
    let (size, Some(&row)) = (entry.dtype.bits() / 8, entry.shape.last()) else { return };
    let odd = [Slice::ELLIPSIS, Slice::new(Some(1), None, 2)];
    let loader = Loader::new().names([&entry.name]).slices([(&entry.name, odd)]);
    let (Ok(part), 1..) = (loader.load(INPUT), size) else { return assert_eq!(size, 0) };
    let elements = loaded.tensors[&entry.name].as_bytes().unwrap().chunks(size).enumerate();
    let expected = elements.filter(|(at, _)| at % row % 2 == 1).flat_map(|(_, bytes)| bytes);
    let part = &part.tensors[&entry.name];
    assert!(part.as_bytes().unwrap().iter().eq(expected));
    let converted = loader.dtype(DType::F16).load(INPUT).unwrap();
    assert_eq!(converted.tensors[&entry.name].shape(), part.shape());
}

/// Compares with the `safetensors` crate. The two readers must agree on any file that both accept.
fn compare_with_reference(bytes: &[u8], loaded: &Checkpoint) {
    let Ok(reference) = SafeTensors::deserialize(bytes) else { return };
    assert_eq!(reference.len(), loaded.tensors.len());
    for (name, view) in reference.iter() {
        let tensor = &loaded.tensors[name];
        assert_eq!((tensor.shape(), tensor.as_bytes().unwrap()), (view.shape(), view.data()));
        assert_eq!(tensor.dtype().bits(), view.dtype().bitsize());
    }
}

fn framed(header: &[u8], data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header, data].concat()
}

fn entry(name: &str, dtype: &str, shape: &str, start: usize, end: usize) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":[{shape}],"data_offsets":[{start},{end}]}}"#)
}

fn header(entries: &[String]) -> String {
    format!("{{{}}}", entries.join(","))
}

pub fn seeds() -> Vec<Seed> {
    let mixed = header(&[
        r#""__metadata__":{"format":"pt"}"#.into(),
        entry("scalar", "F32", "", 8, 12),
        entry("w", "BF16", "2,2", 0, 8),
        entry("empty", "I64", "0,4294967296", 12, 12),
    ]);
    let narrow = header(&[entry("a", "F4", "2", 0, 1), entry("b", "F6_E2M3", "4", 1, 4)]);
    let index =
        r#"{"metadata":{"tensorlend.save_id":"1"},"weight_map":{"a":"1","b":"./1","c":"sub/2"}}"#;
    let utf16 = format!("\u{feff}{index}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let inputs = [
        framed(mixed.as_bytes(), &[1; 12]),
        script::join(&[mixed.into(), vec![1; 12]]),
        script::join(&[narrow.into(), vec![1; 4]]),
        index.into(),
        utf16,
    ];
    inputs.into_iter().map(|input| Seed { input, accepted: 1 }).collect()
}
