//! What a checkpoint holds, read from its header and checked against the file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use storage_core::DType;

use crate::{Result, header};

/// The longest header, as in the `safetensors` package, and the longest index.
pub const MAX_HEADER_BYTES: usize = 100_000_000;
/// The most tensors that one file may hold.
pub const MAX_TENSORS: usize = 1_000_000;

/// The offset of the header, which follows its own length as a little-endian `u64`.
pub(crate) const HEADER_START: u64 = 8;

/// A checkpoint's table of contents.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contents {
    /// The tensors, file by file, in the order of their bytes.
    pub entries: Vec<Entry>,
    /// The header's `__metadata__`. Where shards disagree, the first wins.
    pub metadata: BTreeMap<String, String>,
}

/// One tensor of a checkpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The tensor's name, which no other entry has.
    pub name: String,
    /// The type of the tensor's elements.
    pub dtype: DType,
    /// The extent of each dimension; none for a scalar.
    pub shape: Vec<usize>,
    /// The file that holds the tensor's bytes.
    pub file: Arc<Path>,
    /// The tensor's bytes, as offsets from the start of `file`.
    pub range: Range<u64>,
}

impl Entry {
    /// Describes a row-major tensor at `offset` of a file of any format, for
    /// [`Loader::load_entries`](crate::Loader::load_entries).
    #[doc(hidden)]
    pub fn at(
        name: String,
        dtype: DType,
        shape: Vec<usize>,
        file: &Path,
        offset: u64,
    ) -> Result<Self> {
        let len = dtype.size_of(&shape).unwrap_or(usize::MAX) as u64;
        header::entry(name, dtype, shape, (0, len), &file.into(), offset)
    }

    /// The size of the tensor in bytes.
    pub fn nbytes(&self) -> usize {
        self.range.end.saturating_sub(self.range.start) as usize
    }
}
