use std::io::Write;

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
