//! Starts a load again when a save has replaced its checkpoint under it.

use std::fs;
use std::path::{Path, PathBuf};

use crate::source::{Stamp, stamp_of};
use crate::{Error, Result, folder};

/// Saves that follow each other faster than a load would otherwise keep it going for ever.
const MOST_ATTEMPTS: usize = 32;

/// Runs `attempt` on the checkpoint at `path`, and again if it fails because shards have gone or
/// changed. The sign of that is a new index, or a folder that now has another checkpoint.
pub(crate) fn until_steady<T>(path: &Path, attempt: impl Fn() -> Result<T>) -> Result<T> {
    use Error::{Folder, Malformed, NoTensor, Read};
    for _ in 1..MOST_ATTEMPTS {
        let before = entry_point(path);
        match attempt() {
            Err(Read { .. } | Malformed { .. } | NoTensor { .. } | Folder { .. })
                if entry_point(path) != before => {}
            outcome => return outcome,
        }
    }
    attempt()
}

/// The file that a load of a folder or an index opens first. One file's load needs no second try,
/// since it keeps the file open.
fn entry_point(path: &Path) -> Option<(Option<Stamp>, PathBuf)> {
    let file = match path.is_dir() {
        true => folder::find(path).ok()?.into_iter().next()?,
        false => Some(path.into()).filter(|_| path.extension() == Some("json".as_ref()))?,
    };
    Some((fs::metadata(&file).ok().as_ref().map(stamp_of), file))
}
