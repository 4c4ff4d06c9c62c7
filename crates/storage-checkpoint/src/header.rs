//! Parses and validates a header.
//!
//! The `safetensors` crate's reader is not used: it needs the whole file in memory, accepts a
//! repeated name, cannot stop at a limit and does not say which tensor is wrong.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};
use storage_core::{DType, Tensor};

use crate::contents::HEADER_START;
use crate::{Contents, Entry, Error, MAX_TENSORS, Result, dtype};

pub(crate) const METADATA_KEY: &str = "__metadata__";

#[derive(Deserialize)]
#[serde(expecting = "an object with dtype, shape and data_offsets")]
struct Declared {
    dtype: String,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

/// The header as far as it has been parsed. It is kept after an error, to name the entry at fault.
#[derive(Default)]
struct Parsed {
    tensors: Vec<(String, Declared)>,
    metadata: Option<BTreeMap<String, String>>,
    failed_key: Option<String>,
}

impl<'de> Visitor<'de> for &mut Parsed {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object of tensors")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            let blame = |_: &A::Error| self.failed_key = Some(key.clone());
            if key == METADATA_KEY {
                self.metadata = map.next_value().inspect_err(blame)?;
                continue;
            }
            let declared = map.next_value().inspect_err(blame)?;
            self.tensors.push((key, declared));
            if self.tensors.len() > MAX_TENSORS {
                return Err(de::Error::custom("too many tensors"));
            }
        }
        Ok(())
    }
}

/// Parses a header, and checks that its tensors follow it with no gap or overlap.
pub(crate) fn parse(path: &Arc<Path>, json: &[u8]) -> Result<Contents> {
    let Parsed { mut tensors, metadata, .. } = parse_json(path, json)?;
    let mut names = HashSet::with_capacity(tensors.len());
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(malformed(path, format!("tensor {name:?} is listed twice")));
    }
    tensors.sort_by_key(|(_, declared)| declared.data_offsets);
    let data_start = HEADER_START + json.len() as u64;
    let mut entries = Vec::<Entry>::with_capacity(tensors.len());
    for (name, declared) in tensors {
        let entry = declared.into_entry(name, path, data_start)?;
        let (start, due) = (entry.range.start, entries.last().map_or(data_start, |e| e.range.end));
        let fault = match entries.last() {
            _ if start == due => None,
            Some(last) if start < due => Some(format!("overlaps {:?}", last.name)),
            _ => Some(format!("follows a gap of {} bytes", start - due)),
        };
        if let Some(fault) = fault {
            return Err(malformed(path, format!("tensor {:?} {fault}", entry.name)));
        }
        entries.push(entry);
    }
    Ok(Contents { entries, metadata: metadata.unwrap_or_default() })
}

fn parse_json(path: &Path, json: &[u8]) -> Result<Parsed> {
    let (mut parsed, mut parser) = (Parsed::default(), serde_json::Deserializer::from_slice(json));
    match parser.deserialize_map(&mut parsed).and_then(|()| parser.end()) {
        Ok(()) => Ok(parsed),
        Err(_) if parsed.tensors.len() > MAX_TENSORS => {
            Err(Error::TooLarge { path: path.into(), what: "tensors", limit: MAX_TENSORS })
        }
        Err(cause) => Err(match parsed.failed_key {
            Some(key) => malformed(path, format!("its header's entry {key:?} is wrong: {cause}")),
            None => malformed(path, format!("its header is not valid JSON: {cause}")),
        }),
    }
}

impl Declared {
    fn into_entry(self, name: String, path: &Arc<Path>, data_start: u64) -> Result<Entry> {
        let Self { dtype, shape, data_offsets } = self;
        let Some(dtype) = dtype::parse(&dtype) else {
            return Err(Error::UnknownDType { path: path.to_path_buf(), tensor: name, dtype });
        };
        entry(name, dtype, shape, data_offsets, path, data_start)
    }
}

/// Checks that a tensor can exist, and that it fills `start..end` of the data.
pub(crate) fn entry(
    name: String,
    dtype: DType,
    shape: Vec<usize>,
    (start, end): (u64, u64),
    path: &Arc<Path>,
    data_start: u64,
) -> Result<Entry> {
    let wrong = |fault: String| Err(malformed(path, format!("tensor {name:?} {fault}")));
    if shape.len() > Tensor::MAX_RANK {
        return wrong(format!("has {} dimensions, over {}", shape.len(), Tensor::MAX_RANK));
    }
    // Even an empty tensor has strides, which must not overflow.
    let mut extents = shape.iter().map(|&extent| extent.max(1));
    let bits = extents.try_fold(dtype.bits(), usize::checked_mul);
    let Some(bits) = bits.filter(|&bits| isize::try_from(bits).is_ok()) else {
        return wrong(format!("has the shape {shape:?}, which is too large"));
    };
    let bits = if shape.contains(&0) { 0 } else { bits as u64 };
    if !bits.is_multiple_of(8) {
        return wrong(format!("is {dtype} {shape:?}, which is not a whole number of bytes"));
    }
    if end.checked_sub(start) != Some(bits / 8) || end.checked_add(data_start).is_none() {
        let needs = format!("is {dtype} {shape:?}, which takes {} bytes", bits / 8);
        return wrong(format!("{needs}, but its offsets are {start} to {end}"));
    }
    let range = data_start + start..data_start + end;
    Ok(Entry { name, dtype, shape, file: path.clone(), range })
}

pub(crate) fn malformed(path: &Path, reason: String) -> Error {
    Error::Malformed { path: path.into(), reason }
}
