//! The mark that the shards and the index of one save share, so that two saves are never mixed.

use std::io;
use std::path::Path;

use crate::Result;
use crate::header::malformed;
use crate::shard_set::split_shard;

/// The key in a shard's `__metadata__` and in an index's `metadata`.
pub(crate) const KEY: &str = "tensorlend.save_id";

pub(crate) fn new() -> io::Result<String> {
    Ok(format!("{:016x}", getrandom::u64()?))
}

/// A file, and its mark if it has one.
pub(crate) type Marked<'a> = (&'a Path, Option<&'a str>);

/// Fails if a shard is from another save than the index, or than the first shard with a mark.
///
/// Shards that another tool has all rewritten have no mark, and pass. So does a file without a
/// mark or a shard's number, which someone has added to the index.
pub(crate) fn check(index: Option<Marked<'_>>, shards: &[Marked<'_>]) -> Result<()> {
    let Some(&first) = shards.iter().find(|(_, id)| id.is_some()) else { return Ok(()) };
    let (reference, wanted) = index.filter(|(_, id)| id.is_some()).unwrap_or(first);
    let is_numbered = |path: &Path| path.to_str().and_then(split_shard).is_some();
    match shards.iter().find(|&&(path, id)| id != wanted && (id.is_some() || is_numbered(path))) {
        None => Ok(()),
        Some((stray, _)) => {
            let reason = format!(
                "it is a shard of another save than {}; restore the set from one save, or load \
                 each shard by its own path",
                reference.display()
            );
            Err(malformed(stray, reason))
        }
    }
}
