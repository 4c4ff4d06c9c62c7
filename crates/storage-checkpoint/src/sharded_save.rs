//! Replaces a sharded checkpoint as a whole.
//!
//! A reader takes the single file if there is one, and otherwise the index. So one rename or removal
//! switches it from the old checkpoint to the new, provided that the new shards are whole by then
//! and the old ones untouched. Where both want the same names, the new shards are written under
//! interim names and an index of those makes the switch. They then get their final names as second
//! links, and a second index lists those.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Read};
use std::path::Path;
use std::thread;
use std::time::Duration;

use storage_os::failpoint;

use crate::job::{Job, PIECE};
use crate::layout::Layout;
use crate::mount::{Mount, Naming};
use crate::set_lock::SetLock;
use crate::shard_set::ShardSet;
use crate::source::Source;
use crate::temp_file::{TempFile, replaced_file};
use crate::{Error, Result, folder, index, writing};

const LOCK_POLL: Duration = Duration::from_millis(10);

pub(crate) struct ShardedSave<'a> {
    pub job: &'a Job<'a>,
    pub set: &'a ShardSet,
    pub shards: &'a [Layout],
    /// The mark in the shards' headers. Without one, the only shard is saved as the single file.
    pub save_id: Option<&'a str>,
    pub is_atomic: bool,
}

impl ShardedSave<'_> {
    pub fn run(&self) -> Result<()> {
        let set = self.set;
        fs::create_dir_all(&set.folder).map_err(Error::writing(&set.folder))?;
        let _lock = self.wait_for_turn()?;
        failpoint("checkpoint locked");
        self.discard_unlisted(&[]);
        let old = set.list(|name| set.is_shard(name) || set.is_interim(name));
        let old = old.map_err(Error::writing(&set.folder))?;
        let old_files = [set.single()].into_iter().chain(old.iter().map(|it| set.folder.join(it)));
        let like = old_files.filter_map(|file| fs::metadata(file).ok()).find(Metadata::is_file);
        let kept = match self.save_id {
            Some(save_id) => self.save_shards(save_id, &old, like.as_ref())?,
            None => self.save_single(like.as_ref()).map(|()| Vec::new())?,
        };
        old.difference(&BTreeSet::from_iter(kept))
            .try_for_each(|name| remove(&set.folder.join(name)))
    }

    fn wait_for_turn(&self) -> Result<SetLock> {
        let path = self.set.lock();
        loop {
            if let Some(lock) = SetLock::try_take(&path).map_err(Error::writing(&path))? {
                return Ok(lock);
            }
            // This lets the caller cancel.
            self.job.report_progress(0)?;
            thread::sleep(LOCK_POLL);
        }
    }

    /// Prepares to write `entry`, the file that a reader opens first.
    fn mount(&self, entry: &Path, is_written_twice: bool) -> Result<Mount> {
        let prepare = || {
            replaced_file(entry, self.is_atomic)?;
            let replaces = is_written_twice || entry.symlink_metadata().is_ok();
            Mount::prepare(&self.set.folder, self.is_atomic, replaces)
        };
        prepare().map_err(Error::writing(entry))
    }

    fn save_single(&self, like: Option<&Metadata>) -> Result<()> {
        let path = self.set.single();
        let mount = self.mount(&path, false)?;
        self.shards.iter().try_for_each(|it| writing::save(self.job, &mount, &path, like, it))?;
        remove(&self.set.index())
    }

    /// Returns the names of the new shards.
    fn save_shards(
        &self,
        save_id: &str,
        old: &BTreeSet<String>,
        like: Option<&Metadata>,
    ) -> Result<Vec<String>> {
        let set = self.set;
        let names = set.shard_names(self.shards.len());
        // A checkpoint under other names is found only while no shard of ours is in sight.
        let is_other = |files: Vec<_>| files != [set.single()] && files != [set.index()];
        let needs_interim = self.is_atomic
            && (names.iter().any(|name| old.contains(name))
                || folder::find(&set.folder).is_ok_and(is_other));
        let mount = self.mount(&set.index(), needs_interim)?;
        let interim = Vec::from_iter(names.iter().map(|it| ShardSet::interim_name(it, save_id)));
        let first_names = if needs_interim { &interim } else { &names };
        let write = || {
            for (shard, name) in self.shards.iter().zip(first_names) {
                writing::save(self.job, &mount, &set.folder.join(name), like, shard)?;
            }
            self.publish_index(&mount, first_names, save_id, like)?;
            remove(&set.single())?;
            if needs_interim {
                for (from, to) in interim.iter().zip(&names) {
                    link(&mount, &set.folder.join(from), &set.folder.join(to))?;
                }
                mount.sync().map_err(Error::writing(&set.folder))?;
                self.publish_index(&mount, &names, save_id, like)?;
            }
            mount.sync().map_err(Error::writing(&set.folder))
        };
        let outcome = write();
        self.discard_unlisted(if self.is_atomic { first_names } else { &[] });
        outcome.map(|_| names)
    }

    fn publish_index(
        &self,
        mount: &Mount,
        files: &[String],
        save_id: &str,
        like: Option<&Metadata>,
    ) -> Result<()> {
        let path = self.set.index();
        let placed = self.shards.iter().zip(files).flat_map(|(shard, file)| {
            shard.tensors.iter().map(move |tensor| (tensor.name.as_str(), file.as_str()))
        });
        let total_size = self.shards.iter().map(|shard| shard.data_len).sum();
        let text = index::encode(&path, &BTreeMap::from_iter(placed), total_size, save_id)?;
        let publish = || TempFile::new(mount, &path, like, &text, text.len() as u64)?.publish();
        publish().map_err(Error::writing(&path))
    }

    /// Removes the shards with interim names, and those of `written`, that the index does not list.
    fn discard_unlisted(&self, written: &[String]) {
        let set = self.set;
        let listed = match Source::open(&set.index()).and_then(|source| index::read(&source)) {
            Ok(index) => BTreeSet::from_iter(index.files.into_values()),
            // The index may list any of them, and be readable again later.
            Err(Error::Read { cause, .. }) if cause.kind() != ErrorKind::NotFound => return,
            Err(_) => BTreeSet::new(),
        };
        let interim = set.list(|name| set.is_interim(name)).unwrap_or_default();
        for name in interim.iter().chain(written).filter(|name| !listed.contains(*name)) {
            let _ = remove(&set.folder.join(name));
        }
    }
}

fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Ok(()) => failpoint("file removed"),
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        Err(cause) => return Err(Error::writing(path)(cause)),
    }
    Ok(())
}

/// Gives `from` the second name `to`, which no index lists. Without links, that takes a copy.
fn link(mount: &Mount, from: &Path, to: &Path) -> Result<()> {
    remove(to)?;
    let linked = match mount.naming {
        Naming::Linked => fs::hard_link(from, to),
        _ => copy(mount, from, to),
    };
    failpoint("shard linked");
    linked.map_err(Error::writing(to))
}

fn copy(mount: &Mount, from: &Path, to: &Path) -> io::Result<()> {
    let mut source = File::open(from)?;
    let (like, mut buffer) = (source.metadata()?, vec![0; PIECE]);
    let temp = TempFile::new(mount, to, Some(&like), &[], like.len())?;
    for offset in (0..like.len()).step_by(PIECE) {
        let piece = &mut buffer[..(like.len() - offset).min(PIECE as u64) as usize];
        source.read_exact(piece)?;
        temp.write(offset, piece)?;
    }
    temp.publish()
}
