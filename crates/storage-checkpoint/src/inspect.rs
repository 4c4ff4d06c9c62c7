//! From a path to its table of contents.

use std::path::Path;

use crate::shards::Shards;
use crate::{Contents, Result};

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
