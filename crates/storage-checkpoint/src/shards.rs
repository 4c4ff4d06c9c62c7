//! From a path to the files that hold the wanted tensors, all checked.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::header::malformed;
use crate::source::{Source, Stamp};
use crate::{Contents, Entry, Error, Result, folder, index};

/// Further shards are opened a second time, so that any number fit under the descriptor limit.
const MOST_KEPT_OPEN: usize = 16;

#[derive(Default)]
pub(crate) struct Shards {
    pub shards: Vec<Shard>,
    pub metadata: BTreeMap<String, String>,
}

pub(crate) struct Shard {
    pub entries: Vec<Entry>,
    path: Arc<Path>,
    stamp: Stamp,
    source: Option<Source>,
}

impl Shard {
    /// The file whose header was read, and no successor of it.
    pub fn take_source(&mut self) -> Result<Source> {
        if let Some(source) = self.source.take() {
            return Ok(source);
        }
        let source = Source::open(&self.path)?;
        source.check_stamp(self.stamp).map(|()| source)
    }
}

impl Shards {
    /// With `names`, keeps only those entries, and opens only the shards that an index has them in.
    pub fn open(path: &Path, names: Option<&BTreeSet<String>>) -> Result<Self> {
        let files = if path.is_dir() { folder::find(path)? } else { vec![path.into()] };
        let mut found = Self::default();
        for file in &files {
            let source = Source::open(file)?;
            match source.contents() {
                Err(Error::NotSafetensors { .. }) if index::is_meant(&source)? => {
                    found.add_index(&source, names)?;
                }
                contents => found.add(source, contents?),
            }
        }
        let homes = found.homes()?;
        let Some(names) = names else { return Ok(found) };
        if let Some(absent) = names.iter().find(|name| !homes.contains_key(name.as_str())) {
            return Err(Error::NoTensor { path: path.into(), tensor: absent.clone() });
        }
        for shard in &mut found.shards {
            shard.entries.retain(|entry| names.contains(&entry.name));
        }
        Ok(found)
    }

    fn add(&mut self, source: Source, Contents { entries, metadata }: Contents) {
        for (key, value) in metadata {
            self.metadata.entry(key).or_insert(value);
        }
        let (path, stamp) = (source.path.clone(), source.stamp);
        let source = (self.shards.len() < MOST_KEPT_OPEN).then_some(source);
        self.shards.push(Shard { entries, path, stamp, source });
    }

    /// As in transformers, a shard's tensors that the index does not list are loaded too.
    fn add_index(&mut self, index: &Source, names: Option<&BTreeSet<String>>) -> Result<()> {
        let map = index::read(index)?.0;
        let names = names.filter(|names| names.iter().all(|name| map.contains_key(name)));
        // Not resolved: in a cache of links, the shards are beside the link and not its target.
        let folder = index.path.parent().unwrap_or(Path::new(""));
        let mut files = BTreeMap::<PathBuf, Vec<&String>>::new();
        for (name, file) in map.iter().filter(|(name, _)| names.is_none_or(|n| n.contains(*name))) {
            files
                .entry(Path::new(file).components().fold(folder.into(), join))
                .or_default()
                .push(name);
        }
        for (path, listed) in files {
            let source = Source::open(&path)?;
            let mut contents = source.contents()?;
            contents.entries.retain(|entry| {
                listed.binary_search(&&entry.name).is_ok() || !map.contains_key(&entry.name)
            });
            let present: BTreeSet<_> = contents.entries.iter().map(|entry| &entry.name).collect();
            if let Some(&absent) = listed.iter().find(|name| !present.contains(**name)) {
                return Err(Error::NoTensor { path, tensor: absent.clone() });
            }
            self.add(source, contents);
        }
        Ok(())
    }

    /// The file of each tensor, which must have only one.
    fn homes(&self) -> Result<HashMap<&str, &Path>> {
        let mut homes = HashMap::new();
        for Entry { name, file, .. } in self.shards.iter().flat_map(|shard| &shard.entries) {
            if let Some(first) = homes.insert(name.as_str(), &**file) {
                let reason = format!("tensor {name:?} is in {} too", first.display());
                return Err(malformed(file, reason));
            }
        }
        Ok(homes)
    }
}

/// Leaves out `.`, so that one file has one name.
fn join(path: PathBuf, part: Component<'_>) -> PathBuf {
    if part == Component::CurDir { path } else { path.join(part) }
}
