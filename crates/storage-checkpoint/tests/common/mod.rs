#![allow(dead_code, reason = "each test program uses some of these")]

pub mod opaque;
pub mod versions;

use std::fs;
use std::io::Write;
use std::path::Path;

use storage_core::{Pool, Tensor};
use tempfile::NamedTempFile;

pub fn file(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

/// A file's bytes with exactly this header.
pub fn framed(header: &str, data: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// A header's entry.
pub fn entry(name: &str, dtype: &str, shape: &[usize], start: usize, end: usize) -> String {
    format!(r#""{name}":{{"dtype":"{dtype}","shape":{shape:?},"data_offsets":[{start},{end}]}}"#)
}

/// Bytes whose period divides no power of two, so that a misplaced piece shows.
pub fn pattern(len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(1..=251).repeat(len / 251 + 1);
    bytes.truncate(len);
    bytes
}

/// A frozen vector of `values`.
pub fn bytes_on(pool: &Pool, values: &[u8]) -> Tensor {
    Tensor::from_slice(pool, values, &[values.len()]).unwrap()
}

/// The sorted names in `folder`, hidden ones too.
pub fn listing(folder: impl AsRef<Path>) -> Vec<String> {
    let name = |entry: fs::DirEntry| entry.file_name().into_string().unwrap();
    let mut names: Vec<_> = fs::read_dir(folder).unwrap().flatten().map(name).collect();
    names.sort();
    names
}

#[track_caller]
pub fn assert_refused(path: impl AsRef<Path>, cause: &str) {
    let message = storage_checkpoint::load(&path).unwrap_err().to_string();
    assert!(message.contains(path.as_ref().to_str().unwrap()), "{message}");
    assert!(message.contains(cause) && !message.contains('\n'), "{cause:?} is not in: {message}");
}
