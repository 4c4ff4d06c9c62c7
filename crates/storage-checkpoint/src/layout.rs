//! Where each tensor goes in a new file, and the header that says so.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{io, mem};

use safetensors::tensor::TensorInfo;
use serde::ser::{SerializeMap, Serializer};
use storage_core::Tensor;

use crate::contents::HEADER_START;
use crate::header::METADATA_KEY;
use crate::{Error, MAX_HEADER_BYTES, MAX_TENSORS, Result, dtype};

/// A saved file's data starts at a multiple of this many bytes, as direct I/O needs.
pub const DATA_ALIGNMENT: usize = 4096;

pub(crate) struct Placed {
    pub name: String,
    pub tensor: Tensor,
    /// The offset of the tensor's first byte in the file.
    pub offset: u64,
}

pub(crate) struct Layout {
    /// The bytes of the file before its first tensor.
    pub header: Vec<u8>,
    pub tensors: Vec<Placed>,
    pub data_len: usize,
}

impl Layout {
    pub fn new(
        path: &Path,
        mut tensors: Vec<(String, Tensor)>,
        metadata: &BTreeMap<String, String>,
    ) -> Result<Self> {
        let too_large = |what, limit| Err(Error::TooLarge { path: path.into(), what, limit });
        if tensors.len() > MAX_TENSORS {
            return too_large("tensors", MAX_TENSORS);
        }
        // The format allows no padding, so sizes that are multiples of larger powers of two go
        // first. Each tensor is then aligned for its dtype, and each that fills whole pages starts
        // on a page.
        let alignment = |tensor: &Tensor| (tensor.nbytes() | DATA_ALIGNMENT).trailing_zeros();
        tensors
            .sort_by(|(a, x), (b, y)| (Reverse(alignment(x)), a).cmp(&(Reverse(alignment(y)), b)));

        let (mut infos, mut data_len) = (Vec::new(), 0);
        for (name, tensor) in &tensors {
            let info =
                declare(name, tensor, data_len).map_err(|reason| refused(path, name, reason))?;
            data_len = info.data_offsets.1;
            infos.push((name, info));
        }
        let header = frame(metadata, &infos)
            .map_err(|cause| Error::Write { path: path.into(), cause: io::Error::from(cause) })?;
        if header.len() - HEADER_START as usize > MAX_HEADER_BYTES {
            return too_large("bytes of header", MAX_HEADER_BYTES);
        }
        let mut end = header.len() as u64;
        let place = |(name, tensor): (String, Tensor)| {
            let offset = end;
            end += tensor.nbytes() as u64;
            Placed { name, tensor, offset }
        };
        Ok(Self { tensors: tensors.into_iter().map(place).collect(), header, data_len })
    }

    pub fn file_size(&self) -> u64 {
        self.header.len() as u64 + self.data_len as u64
    }
}

/// Fails if two tensors have one name.
pub(crate) fn check_names(path: &Path, tensors: &[(String, Tensor)]) -> Result<()> {
    let mut names = HashSet::with_capacity(tensors.len());
    match tensors.iter().find(|(name, _)| !names.insert(name)) {
        Some((name, _)) => Err(refused(path, name, "it is given twice".into())),
        None => Ok(()),
    }
}

/// Deals `tensors` in their order into one or more shards of at most `limit` bytes of tensors. A
/// larger tensor has a shard to itself.
pub(crate) fn deal(tensors: Vec<(String, Tensor)>, limit: usize) -> Vec<Vec<(String, Tensor)>> {
    let (mut shards, mut shard, mut size) = (Vec::new(), Vec::new(), 0usize);
    for (name, tensor) in tensors {
        let is_full = size.saturating_add(tensor.nbytes()) > limit || shard.len() == MAX_TENSORS;
        if is_full && !shard.is_empty() {
            shards.push(mem::take(&mut shard));
            size = 0;
        }
        size += tensor.nbytes();
        shard.push((name, tensor));
    }
    shards.push(shard);
    shards
}

fn refused(path: &Path, name: &str, reason: String) -> Error {
    let cause = storage_core::Error::invalid("tensor", reason);
    Error::Unsaved { path: path.into(), tensor: name.into(), cause }
}

fn declare(name: &str, tensor: &Tensor, start: usize) -> Result<TensorInfo, String> {
    let (ours, shape) = (tensor.dtype(), tensor.shape());
    if name == METADATA_KEY {
        return Err("the format reserves its name".into());
    }
    let dtype = dtype::declare(ours).ok_or_else(|| format!("safetensors has no {ours}"))?;
    if !(tensor.numel() * ours.bits()).is_multiple_of(8) {
        return Err(format!("{ours} {shape:?} is not a whole number of bytes"));
    }
    let end = start.checked_add(tensor.nbytes()).filter(|&end| isize::try_from(end).is_ok());
    let end = end.ok_or("the file would be too large")?;
    Ok(TensorInfo { dtype, shape: shape.into(), data_offsets: (start, end) })
}

/// Encodes the header: its length, the JSON, and spaces up to the start of the data.
fn frame(
    metadata: &BTreeMap<String, String>,
    infos: &[(&String, TensorInfo)],
) -> serde_json::Result<Vec<u8>> {
    let mut header = vec![0; HEADER_START as usize];
    let mut json = serde_json::Serializer::new(&mut header);
    let mut map = json.serialize_map(None)?;
    if !metadata.is_empty() {
        map.serialize_entry(METADATA_KEY, metadata)?;
    }
    infos.iter().try_for_each(|(name, info)| map.serialize_entry(name, info))?;
    map.end()?;
    header.resize(header.len().next_multiple_of(DATA_ALIGNMENT), b' ');
    let len = header.len() as u64 - HEADER_START;
    header[..HEADER_START as usize].copy_from_slice(&len.to_le_bytes());
    Ok(header)
}
