//! Finds the files that hold the wanted tensors, and checks their headers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use crate::header::malformed;
use crate::source::{Source, Stamp};
use crate::{Contents, Entry, Error, Result, folder, index};

/// Shards beyond this many are closed and reopened, so that any number fit the descriptor limit.
const MOST_KEPT_OPEN: usize = 16;

/// Lists a file, a sharded index or a model folder without loading it, and makes every check of
/// the files that loading makes.
///
/// ```no_run
/// for entry in storage_checkpoint::inspect("model.safetensors")?.entries {
///     println!("{}: {} {:?}", entry.name, entry.dtype, entry.shape);
/// }
/// # Ok::<(), storage_checkpoint::Error>(())
/// ```
pub fn inspect(path: impl AsRef<Path>) -> Result<Contents> {
    let Shards { shards, metadata } = Shards::open(path.as_ref(), None)?;
    Ok(Contents { entries: shards.into_iter().flat_map(|shard| shard.entries).collect(), metadata })
}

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
    /// Returns the open file, or fails if it has changed since its header was read.
    pub fn take_source(&mut self) -> Result<Source> {
        if let Some(source) = self.source.take() {
            return Ok(source);
        }
        let source = Source::open(&self.path)?;
        source.check_stamp(self.stamp).map(|()| source)
    }
}

impl Shards {
    /// Opens the checkpoint at `path`. Given `names`, it keeps only those entries, and opens only
    /// the shards that an index lists for them.
    pub fn open(path: &Path, names: Option<&BTreeSet<String>>) -> Result<Self> {
        let files = if path.is_dir() { folder::find(path)? } else { vec![path.into()] };
        let mut found = Self::default();
        for file in &files {
            let source = Source::open(file)?;
            match source.contents() {
                Err(Error::NotSafetensors { .. }) if index::looks_like_index(&source)? => {
                    found.add_index(&source, names)?;
                }
                contents => found.add(source, contents?),
            }
        }
        found.keep(path, names)
    }

    /// Opens the files of `entries`, which no header lists, and checks that each is long enough.
    pub fn of(path: &Path, entries: Vec<Entry>, names: Option<&BTreeSet<String>>) -> Result<Self> {
        let mut files = BTreeMap::<_, Vec<_>>::new();
        for entry in entries.into_iter().filter(|it| names.is_none_or(|n| n.contains(&it.name))) {
            files.entry(entry.file.clone()).or_default().push(entry);
        }
        let mut found = Self::default();
        for (file, mut entries) in files {
            let source = Source::open(&file)?;
            entries.iter().try_for_each(|entry| source.require(entry.range.end))?;
            entries.sort_by_key(|entry| entry.range.start);
            found.add(source, Contents { entries, metadata: BTreeMap::new() });
        }
        found.keep(path, names)
    }

    /// Keeps only the entries of `names`, each of which must be in exactly one file.
    fn keep(mut self, path: &Path, names: Option<&BTreeSet<String>>) -> Result<Self> {
        let files_by_name = self.files_by_name()?;
        let Some(names) = names else { return Ok(self) };
        if let Some(absent) = names.iter().find(|name| !files_by_name.contains_key(name.as_str())) {
            return Err(Error::NoTensor { path: path.into(), tensor: absent.clone() });
        }
        for shard in &mut self.shards {
            shard.entries.retain(|entry| names.contains(&entry.name));
        }
        Ok(self)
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
        // Links are not resolved: in a model cache, the shards are beside the link, not its target.
        let folder = index.path.parent().unwrap_or(Path::new(""));
        let mut files = BTreeMap::<PathBuf, Vec<&String>>::new();
        for (name, file) in map.iter().filter(|(name, _)| names.is_none_or(|n| n.contains(*name))) {
            // Without its `.` components, one file has only one name.
            let parts = Path::new(file).components().filter(|&part| part != Component::CurDir);
            files.entry(folder.join(PathBuf::from_iter(parts))).or_default().push(name);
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

    /// Maps each tensor to its file, and fails if a tensor is in two.
    fn files_by_name(&self) -> Result<HashMap<&str, &Path>> {
        let mut files_by_name = HashMap::new();
        for Entry { name, file, .. } in self.shards.iter().flat_map(|shard| &shard.entries) {
            if let Some(first) = files_by_name.insert(name.as_str(), &**file) {
                let reason = format!("tensor {name:?} is in {} too", first.display());
                return Err(malformed(file, reason));
            }
        }
        Ok(files_by_name)
    }
}
