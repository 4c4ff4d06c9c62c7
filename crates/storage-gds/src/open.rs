//! The ways to open a file, on every system.

use std::fs::File;
use std::path::Path;

use crate::{GdsFile, Options, Result};

impl Options {
    /// Opens a file for loads.
    pub fn open(self, path: impl AsRef<Path>) -> Result<GdsFile> {
        GdsFile::at(path.as_ref(), File::options().read(true), self)
    }

    /// Opens a file for loads and saves, and makes it if it is missing. Its contents are kept.
    pub fn create(self, path: impl AsRef<Path>) -> Result<GdsFile> {
        GdsFile::at(path.as_ref(), File::options().read(true).write(true).create(true), self)
    }

    /// Takes over an open regular file, with or without `O_DIRECT`. `name` is for messages.
    pub fn open_file(self, file: File, name: impl AsRef<Path>) -> Result<GdsFile> {
        GdsFile::new(file, name.as_ref(), self)
    }
}

impl GdsFile {
    /// [`Options::open`] with the defaults.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(path)
    }

    /// [`Options::create`] with the defaults.
    pub fn create(path: impl AsRef<Path>) -> Result<Self> {
        Options::new().create(path)
    }
}
