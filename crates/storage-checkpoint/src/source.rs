//! One open file, and the checks of its header against its size.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use crate::contents::HEADER_START;
use crate::error::LENIENT;
use crate::{Contents, Error, MAX_HEADER_BYTES, Result, header, lookalike};

/// An open regular file, whose errors name it.
pub(crate) struct Source {
    pub path: Arc<Path>,
    pub file: File,
    pub size: u64,
    pub stamp: Stamp,
}

/// A file's inode, size and modification time, which change when it is replaced or written.
pub(crate) type Stamp = (u64, u64, Option<SystemTime>);

pub(crate) fn stamp_of(metadata: &fs::Metadata) -> Stamp {
    (metadata.ino(), metadata.len(), metadata.modified().ok())
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let failed = |cause: io::Error| {
            let cause = match (cause.kind(), fs::read_link(path)) {
                (kind @ io::ErrorKind::NotFound, Ok(target)) => {
                    let message = format!("it is a link to {}, which is missing", target.display());
                    io::Error::new(kind, message)
                }
                _ => cause,
            };
            Error::Read { path: path.into(), cause }
        };
        // The type is checked first, because opening a pipe would wait for a writer.
        let kind = fs::metadata(path).map_err(failed)?.file_type();
        if !kind.is_file() {
            let what = if kind.is_dir() { "a directory" } else { "a pipe, socket or device" };
            let reason = format!("it is {what}");
            return Err(Error::NotSafetensors { path: path.into(), reason });
        }
        let file = File::open(path).map_err(failed)?;
        let metadata = file.metadata().map_err(failed)?;
        Ok(Self { path: path.into(), file, size: metadata.len(), stamp: stamp_of(&metadata) })
    }

    /// Fails unless the file is still as it was when it had `stamp`.
    pub fn check_stamp(&self, stamp: Stamp) -> Result<()> {
        let cause = match self.file.metadata() {
            Ok(metadata) if stamp_of(&metadata) == stamp => return Ok(()),
            Ok(_) => io::Error::other("it changed while the checkpoint was loading"),
            Err(cause) => cause,
        };
        Err(Error::Read { path: self.path.to_path_buf(), cause })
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

    pub fn contents(&self, is_lenient: bool) -> Result<Contents> {
        let mut json = vec![0; self.header_len()?];
        self.read(HEADER_START, &mut json)?;
        let contents = header::parse(&self.path, &json)?;
        let data_start = HEADER_START + json.len() as u64;
        let end = contents.entries.last().map_or(data_start, |last| last.range.end);
        self.require(end)?;
        if end < self.size && !is_lenient {
            let reason = format!(
                "{} bytes follow the last tensor; truncate the file to {end} bytes, or {LENIENT} \
                 to ignore them",
                self.size - end
            );
            return Err(header::malformed(&self.path, reason));
        }
        Ok(contents)
    }

    /// Reads enough of the file's start to tell what kind of file it is.
    pub fn start(&self) -> Result<Vec<u8>> {
        let mut start = vec![0; self.size.min(256) as usize];
        self.read(0, &mut start).map(|()| start)
    }

    fn header_len(&self) -> Result<usize> {
        let start = self.start()?;
        let path = self.path.to_path_buf();
        // A real length can equal another format's magic number, so the JSON after it decides.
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

    /// Fails unless the file has at least `needed` bytes.
    pub fn require(&self, needed: u64) -> Result<()> {
        if needed > self.size {
            return Err(Error::Truncated { path: (*self.path).into(), size: self.size, needed });
        }
        Ok(())
    }
}
