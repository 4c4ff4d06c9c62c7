//! Finds out, before any tensor is written, how a folder's file system lets a file take its name.
//!
//! Mounts of object stores often have no links and no `rename`.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};

use crate::temp_names;

/// How a save's files get their names.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Naming {
    /// A file has no name until it is whole, if the file system has `O_TMPFILE`.
    Linked,
    /// A file has a temporary name until it is whole.
    Renamed,
    /// A file has its final name from the start, so the save is not atomic.
    InPlace,
}

/// A folder that a save writes to.
pub(crate) struct Mount {
    pub folder: PathBuf,
    pub naming: Naming,
}

impl Mount {
    /// Removes what killed saves have left in `folder`. An atomic save fails here if it could not
    /// give a file its name, which is harder if it `replaces` one.
    pub fn prepare(folder: &Path, is_atomic: bool, replaces: bool) -> io::Result<Self> {
        temp_names::sweep(folder);
        let naming = if is_atomic { try_naming(folder, replaces)? } else { Naming::InPlace };
        Ok(Self { folder: folder.into(), naming })
    }

    /// Syncs the folder's names to the disk, and returns whether that was possible.
    pub fn sync(&self) -> io::Result<bool> {
        use ErrorKind::{InvalidInput, PermissionDenied, Unsupported};
        match File::open(&self.folder).and_then(|folder| folder.sync_all()) {
            Err(it) if matches!(it.kind(), PermissionDenied | InvalidInput | Unsupported) => {
                Ok(false)
            }
            outcome => outcome.map(|()| true),
        }
    }
}

/// Links and renames an empty file, since nothing else tells whether a file system will.
fn try_naming(folder: &Path, replaces: bool) -> io::Result<Naming> {
    let create = |name: &Path| temp_names::create_locked(File::options().write(true), name);
    let (file, name) = temp_names::take(folder, create)?;
    let other = name.with_extension("trial.tmp");
    let links = fs::hard_link(&name, &other).is_ok();
    let _ = fs::remove_file(&other);
    if replaces {
        let _ = File::create_new(&other);
    }
    let renamed = if links && !replaces { Ok(()) } else { fs::rename(&name, &other) };
    // Some mounts refuse to remove a file that is open.
    let is_left = temp_names::has_name(&file, &name) && fs::remove_file(&name).is_err();
    let _ = file.unlock();
    drop(file);
    for name in [Some(other), is_left.then_some(name)].into_iter().flatten() {
        let _ = fs::remove_file(name);
    }
    match renamed {
        Ok(()) => Ok(if links { Naming::Linked } else { Naming::Renamed }),
        Err(cause) if is_out_of_room(&cause) => Err(cause),
        Err(cause) => Err(not_atomic(&format!("its file system refuses rename: {cause}"))),
    }
}

/// Fails if `file` is itself mounted, as a container's single files are, and so cannot be replaced.
pub(crate) fn check_replaceable(file: &Path) -> io::Result<()> {
    match statx(CWD, file, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::empty()) {
        Ok(found) if found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT) => {
            Err(not_atomic("it is a mount point, which rename cannot replace"))
        }
        _ => Ok(()),
    }
}

pub(crate) fn is_out_of_room(cause: &io::Error) -> bool {
    use ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(cause.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

fn not_atomic(reason: &str) -> io::Error {
    let advice = "pass atomic=False (in Rust, Saver::atomic) to write in place, where a kill loses \
                  the old checkpoint";
    io::Error::new(ErrorKind::Unsupported, format!("{reason}; {advice}"))
}
