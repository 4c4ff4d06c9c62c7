//! Finds the files that hold the wanted tensors, and checks their headers.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use storage_os::failpoint;

use crate::header::malformed;
use crate::reopening::until_steady;
use crate::shard_set::split_shard;
use crate::source::{Source, Stamp};
use crate::{Contents, Entry, Error, Result, folder, index, save_id};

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
    let path = path.as_ref();
    let Shards { shards, metadata } = until_steady(path, || Shards::open(path, None, false))?;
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
    save_id: Option<String>,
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
    pub fn open(path: &Path, names: Option<&BTreeSet<String>>, is_lenient: bool) -> Result<Self> {
        let files = if path.is_dir() { folder::find(path)? } else { vec![path.into()] };
        failpoint("checkpoint found");
        let mut found = Self::default();
        for file in &files {
            let source = Source::open(file)?;
            match source.contents(is_lenient) {
                Err(Error::NotSafetensors { .. }) if index::looks_like_index(&source)? => {
                    found.add_index(&source, names, is_lenient)?;
                }
                contents => found.add(source, contents?),
            }
        }
        if files.len() > 1 {
            found.check_save_ids(None)?;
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
            return Err(Error::no_tensor(path, absent));
        }
        for shard in &mut self.shards {
            shard.entries.retain(|entry| names.contains(&entry.name));
        }
        Ok(self)
    }

    fn add(&mut self, source: Source, Contents { entries, metadata }: Contents) {
        let save_id = metadata.get(save_id::KEY).cloned();
        for (key, value) in metadata {
            self.metadata.entry(key).or_insert(value);
        }
        let (path, stamp) = (source.path.clone(), source.stamp);
        let source = (self.shards.len() < MOST_KEPT_OPEN).then_some(source);
        self.shards.push(Shard { entries, path, stamp, save_id, source });
        failpoint("shard opened");
    }

    /// The mark belongs to the files and not to the checkpoint, so it leaves the metadata.
    fn check_save_ids(&mut self, index: Option<save_id::Marked<'_>>) -> Result<()> {
        self.metadata.remove(save_id::KEY);
        let marks = self.shards.iter().map(|shard| (&*shard.path, shard.save_id.as_deref()));
        save_id::check(index, &Vec::from_iter(marks))
    }

    /// As in transformers, a shard's tensors that the index does not list are loaded too.
    fn add_index(
        &mut self,
        index: &Source,
        names: Option<&BTreeSet<String>>,
        is_lenient: bool,
    ) -> Result<()> {
        let index::Index { files: map, save_id } = index::read(index)?;
        failpoint("index read");
        let names = names.filter(|names| names.iter().all(|name| map.contains_key(name)));
        // Links are not resolved: in a model cache, the shards are beside the link, not its target.
        let folder = index.path.parent().unwrap_or(Path::new(""));
        let mut files = BTreeMap::<PathBuf, Vec<&String>>::new();
        for (name, file) in map.iter().filter(|(name, _)| names.is_none_or(|n| n.contains(*name))) {
            // Without its `.` components, one file has only one name.
            let parts = Path::new(file).components().filter(|&part| part != Component::CurDir);
            files.entry(folder.join(PathBuf::from_iter(parts))).or_default().push(name);
        }
        let first = self.shards.len();
        for path in files.keys() {
            let source =
                Source::open(path).map_err(|it| blame_stale(&index.path, files.keys(), it))?;
            let contents = source.contents(is_lenient)?;
            self.add(source, contents);
        }
        self.check_save_ids(Some((&index.path, save_id.as_deref())))?;
        let mut misplaced = BTreeSet::new();
        for (shard, (path, listed)) in self.shards[first..].iter().zip(&files) {
            let present: BTreeSet<_> = shard.entries.iter().map(|entry| &entry.name).collect();
            misplaced.extend(listed.iter().copied().filter(|name| !present.contains(*name)));
            if let Some(&tensor) = misplaced.first().filter(|_| !is_lenient) {
                let index = Some(index.path.to_path_buf());
                return Err(Error::NoTensor { path: path.clone(), tensor: tensor.clone(), index });
            }
        }
        if !misplaced.is_empty() {
            // The index is not at fault if a save has replaced it since it was read.
            Source::open(&index.path)?.check_stamp(index.stamp)?;
        }
        for (shard, listed) in self.shards[first..].iter_mut().zip(files.values()) {
            shard.entries.retain(|Entry { name, .. }| {
                listed.binary_search(&name).is_ok()
                    || !map.contains_key(name)
                    || misplaced.contains(name)
            });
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

/// Adds to the error for a missing shard, if `index` seems to be left over from an earlier save. A
/// set of another stem may be a variant, and is a sign only if all that `index` lists is gone.
fn blame_stale<'a>(
    index: &Path,
    mut listed: impl Iterator<Item = &'a PathBuf>,
    error: Error,
) -> Error {
    let Error::Read { path, cause } = &error else { return error };
    let is_missing = cause.kind() == ErrorKind::NotFound && !path.is_symlink();
    let own = path.file_name().and_then(|name| split_shard(name.to_str()?));
    let are_all_gone = !listed.any(|shard| shard.exists());
    let is_sign = |stem: &str| are_all_gone || own.is_some_and(|(own, _)| own == stem);
    let set = index.parent().filter(|_| is_missing).and_then(|it| folder::whole_set(it, is_sign));
    let Some([first, ..]) = set.as_deref() else { return error };
    let message = format!(
        "{cause}; the index {} lists it but seems stale, since {} begins a whole set of other \
         shards; remove the index and its shards, and load the folder",
        index.display(),
        first.display()
    );
    Error::Read { path: path.clone(), cause: io::Error::new(ErrorKind::NotFound, message) }
}
