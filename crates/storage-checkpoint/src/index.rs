//! Reads and writes `model.safetensors.index.json`, which says which shard has each tensor.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path};

use encoding_rs::UTF_8;
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, Visitor};
use serde_json::{Value, json};

use crate::header::malformed;
use crate::source::Source;
use crate::{Error, MAX_HEADER_BYTES, Result, lookalike, save_id};

pub(crate) struct Index {
    /// The file of each tensor, relative to the index's folder.
    pub files: BTreeMap<String, String>,
    pub save_id: Option<String>,
}

#[derive(Default)]
struct WeightMap(BTreeMap<String, String>);

#[derive(Deserialize)]
struct Parsed {
    /// Other tools put anything here.
    #[serde(default)]
    metadata: Value,
    weight_map: Option<WeightMap>,
}

pub(crate) fn encode(
    path: &Path,
    files: &BTreeMap<&str, &str>,
    total_size: usize,
    save_id: &str,
) -> Result<Vec<u8>> {
    let metadata = json!({"total_size": total_size, save_id::KEY: save_id});
    let text = format!("{:#}\n", json!({"metadata": metadata, "weight_map": files}));
    if text.len() > MAX_HEADER_BYTES {
        let (what, limit) = ("bytes of index", MAX_HEADER_BYTES);
        return Err(Error::TooLarge { path: path.into(), what, limit });
    }
    Ok(text.into())
}

/// Whether `path` has the name of an index, or is one.
pub(crate) fn is_index(path: &Path) -> bool {
    let parses = |source| looks_like_index(&source).is_ok_and(|it| it) && read(&source).is_ok();
    let is_named = path.as_os_str().as_encoded_bytes().ends_with(b".index.json");
    is_named || Source::open(path).is_ok_and(parses)
}

/// Whether a file that is not safetensors looks like an index, and so should get an index's errors.
pub(crate) fn looks_like_index(source: &Source) -> Result<bool> {
    let (start, is_named) = (source.start()?, source.path.extension() == Some("json".as_ref()));
    Ok(UTF_8.decode(&start).0.trim_start().starts_with('{')
        || is_named && lookalike::describe(&start) == lookalike::UNKNOWN)
}

pub(crate) fn read(source: &Source) -> Result<Index> {
    let path = &*source.path;
    if source.size > MAX_HEADER_BYTES as u64 {
        let reason = format!("it is JSON text, and over an index's {MAX_HEADER_BYTES} bytes");
        return Err(Error::NotSafetensors { path: path.into(), reason });
    }
    let mut bytes = vec![0; source.size as usize];
    source.read(0, &mut bytes)?;
    // `decode` obeys a byte order mark, which matters because Windows tools write UTF-16.
    let (text, encoding, has_errors) = UTF_8.decode(&bytes);
    if has_errors {
        let reason = format!("it is not valid {}; save it as UTF-8", encoding.name());
        return Err(malformed(path, reason));
    }
    let index: Parsed = serde_json::from_str(&text)
        .map_err(|cause| malformed(path, format!("it is not a valid index: {cause}")))?;
    let Some(map) = index.weight_map else {
        let reason = "it is JSON text, but has no \"weight_map\" as an index does".into();
        return Err(Error::NotSafetensors { path: path.into(), reason });
    };
    if map.0.is_empty() {
        return Err(malformed(path, "its \"weight_map\" is empty".into()));
    }
    match map.0.iter().find(|(_, file)| !stays_inside(Path::new(file))) {
        Some((name, file)) => Err(malformed(
            path,
            format!("it puts tensor {name:?} in {file:?}, which is not a file in its folder"),
        )),
        None => {
            let save_id = index.metadata[save_id::KEY].as_str().map(String::from);
            Ok(Index { files: map.0, save_id })
        }
    }
}

/// Whether `file` is below the index's folder. A downloaded index must not name other files.
fn stays_inside(file: &Path) -> bool {
    let is_plain = |part| matches!(part, Component::Normal(_) | Component::CurDir);
    file.file_name().is_some() && file.components().all(is_plain)
}

impl<'de> Deserialize<'de> for WeightMap {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

/// This visitor rejects a tensor that is put in two files, where a plain map would keep the last.
impl<'de> Visitor<'de> for WeightMap {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object from tensor names to file names")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, file)) = map.next_entry::<String, String>()? {
            if self.0.get(&name).is_some_and(|earlier| *earlier != file) {
                return Err(de::Error::custom(format!("tensor {name:?} is put in two files")));
            }
            self.0.insert(name, file);
        }
        Ok(self)
    }
}
