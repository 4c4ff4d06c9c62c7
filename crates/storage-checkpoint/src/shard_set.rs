//! The file names of a checkpoint in the Hugging Face Hub's layout.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{self, Path, PathBuf};

use crate::folder;

const EXTENSION: &str = ".safetensors";
const INDEX_ENDING: &str = ".safetensors.index.json";
const HIDDEN: &str = ".tensorlend-";

/// The names that one checkpoint can have in its folder.
pub(crate) struct ShardSet {
    pub folder: PathBuf,
    stem: String,
    /// Whether the caller named the index, which must then exist even for one shard.
    pub needs_index: bool,
}

impl ShardSet {
    /// The set that `path` means, which is a folder or an index. Neither need exist.
    pub fn at(path: &Path) -> io::Result<Self> {
        let path = path::absolute(path)?;
        let name = path.file_name().unwrap_or_default().to_str().unwrap_or_default();
        let refuse = |message| Err(io::Error::new(ErrorKind::InvalidInput, message));
        if folder::snapshot(&path).is_some() {
            return refuse("it is a repository of the Hugging Face cache; name another folder");
        }
        if !path.is_dir() {
            if let Some((stem, folder)) = name.strip_suffix(INDEX_ENDING).zip(path.parent()) {
                return Ok(Self { folder: folder.into(), stem: stem.into(), needs_index: true });
            }
            if path.exists() || name.ends_with(EXTENSION) || name.ends_with(".json") {
                return refuse("with max_shard_size, name a folder or a *.safetensors.index.json");
            }
        }
        Ok(Self { folder: path, stem: "model".into(), needs_index: false })
    }

    /// The file of a checkpoint that has no shards. Readers prefer it to the index.
    pub fn single(&self) -> PathBuf {
        self.folder.join(format!("{}{EXTENSION}", self.stem))
    }

    pub fn index(&self) -> PathBuf {
        self.folder.join(format!("{}{INDEX_ENDING}", self.stem))
    }

    pub fn lock(&self) -> PathBuf {
        self.folder.join(format!("{HIDDEN}{}.lock", self.stem))
    }

    pub fn shard_names(&self, count: usize) -> Vec<String> {
        let name = |number| format!("{}-{number:05}-of-{count:05}{EXTENSION}", self.stem);
        (1..=count).map(name).collect()
    }

    /// The name that a save's shard has while an older one still has `name`.
    pub fn interim_name(name: &str, save_id: &str) -> String {
        format!("{HIDDEN}{save_id}-{name}")
    }

    pub fn is_interim(&self, name: &str) -> bool {
        let parts = name.strip_prefix(HIDDEN).and_then(|rest| rest.split_once('-'));
        parts.is_some_and(|(_, name)| self.is_shard(name))
    }

    /// Some published models repeat the extension before the numbers.
    pub fn is_shard(&self, name: &str) -> bool {
        let rest = split_shard(name).and_then(|(stem, _)| stem.strip_prefix(&self.stem));
        matches!(rest, Some("" | EXTENSION))
    }

    /// The names in the folder that `is_wanted` accepts.
    pub fn list(&self, is_wanted: impl Fn(&str) -> bool) -> io::Result<BTreeSet<String>> {
        let mut names = BTreeSet::new();
        for entry in fs::read_dir(&self.folder)? {
            names.extend(entry?.file_name().into_string().ok().filter(|name| is_wanted(name)));
        }
        Ok(names)
    }
}

/// Gives `model` and 2 for `model-00002-of-00003.safetensors`, and `None` for another form of name.
pub(crate) fn split_shard(name: &str) -> Option<(&str, u32)> {
    let (front, count) = name.strip_suffix(EXTENSION)?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    count.parse::<u32>().and(number.parse()).ok().map(|number| (stem, number))
}
