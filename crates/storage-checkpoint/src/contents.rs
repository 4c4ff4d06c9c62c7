//! What a checkpoint holds, read from its header and checked against the file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use storage_core::DType;

use crate::{Error, Result, header, lookalike};

/// The longest header that is read, as in the `safetensors` package.
pub const MAX_HEADER_BYTES: usize = 100_000_000;
/// The most tensors in one file.
pub const MAX_TENSORS: usize = 1_000_000;

/// The header follows its length, a little-endian `u64`.
pub(crate) const HEADER_START: u64 = 8;

/// A checkpoint's table of contents.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// The tensors, in the order of their bytes.
    pub entries: Vec<Entry>,
    /// The header's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Its name, which no other entry has.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The extent of each dimension; none for a scalar.
    pub shape: Vec<usize>,
    /// The file that has its bytes.
    pub file: Arc<Path>,
    /// Where they are, counted from the start of that file.
    pub range: Range<u64>,
}

impl Entry {
    /// The size of the tensor in bytes.
    pub fn nbytes(&self) -> usize {
        self.range.end.saturating_sub(self.range.start) as usize
    }
}

/// Lists a checkpoint without loading it, and makes every check of the file that loading makes.
pub fn inspect(path: impl AsRef<Path>) -> Result<Contents> {
    Source::open(path.as_ref())?.contents()
}

/// An open regular file, whose errors name it.
pub(crate) struct Source {
    pub path: Arc<Path>,
    file: File,
    size: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause| Error::Read { path: path.into(), cause };
        // Before opening, which on a pipe would wait for a writer.
        let kind = fs::metadata(path).map_err(failed)?.file_type();
        if !kind.is_file() {
            let what = if kind.is_dir() { "a directory" } else { "a pipe, socket or device" };
            let reason = format!("it is {what}");
            return Err(Error::NotSafetensors { path: path.into(), reason });
        }
        let file = File::open(path).map_err(failed)?;
        let size = file.metadata().map_err(failed)?.len();
        Ok(Self { path: path.into(), file, size })
    }

    /// Fills `into`, or fails: the file may have shrunk since it was opened.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(into, offset).map_err(|cause| match cause.kind() {
            io::ErrorKind::UnexpectedEof => Error::Truncated {
                path: self.path.to_path_buf(),
                size: self.file.metadata().map_or(offset, |now| now.len()),
                needed: self.size,
            },
            _ => Error::Read { path: self.path.to_path_buf(), cause },
        })
    }

    pub fn storage_error(&self, cause: storage_core::Error) -> Error {
        Error::Storage { path: self.path.to_path_buf(), cause }
    }

    pub fn contents(&self) -> Result<Contents> {
        let mut json = vec![0; self.header_len()?];
        self.read(HEADER_START, &mut json)?;
        let contents = header::parse(&self.path, &json)?;
        let data_start = HEADER_START + json.len() as u64;
        let end = contents.entries.last().map_or(data_start, |last| last.range.end);
        self.require(end)?;
        if end < self.size {
            let reason = format!("{} bytes follow the last tensor", self.size - end);
            return Err(Error::Malformed { path: self.path.to_path_buf(), reason });
        }
        Ok(contents)
    }

    fn header_len(&self) -> Result<usize> {
        let mut start = vec![0; self.size.min(256) as usize];
        self.read(0, &mut start)?;
        let path = self.path.to_path_buf();
        // The shape of the start decides, since a real length can spell another format's magic.
        let len = match start.split_first_chunk() {
            Some((len, json)) if matches!(json.trim_ascii_start(), [] | [b'{', ..]) => {
                Some(u64::from_le_bytes(*len)).filter(|len| (1..1 << 40).contains(len))
            }
            None if start.contains(&0) => return self.require(HEADER_START).map(|()| 0),
            _ => None,
        };
        match len {
            None => Err(Error::NotSafetensors { path, reason: lookalike::describe(&start).into() }),
            Some(len) if len > MAX_HEADER_BYTES as u64 => {
                Err(Error::TooLarge { path, what: "bytes of header", limit: MAX_HEADER_BYTES })
            }
            Some(len) => self.require(HEADER_START + len).map(|()| len as usize),
        }
    }

    fn require(&self, needed: u64) -> Result<()> {
        if needed > self.size {
            return Err(Error::Truncated {
                path: self.path.to_path_buf(),
                size: self.size,
                needed,
            });
        }
        Ok(())
    }
}
