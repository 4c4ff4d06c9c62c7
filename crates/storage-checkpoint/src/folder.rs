//! Finds the checkpoint in a model folder.

use std::fs;
use std::path::{Path, PathBuf};

use crate::shard_set::split_shard;
use crate::{Error, Result};

/// The names that transformers and diffusers look for, in their order.
const STANDARD_NAMES: [&str; 4] = [
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
];

/// Returns one file, one index, or a whole set of numbered shards.
pub(crate) fn find(folder: &Path) -> Result<Vec<PathBuf>> {
    let folder = &snapshot(folder).unwrap_or_else(|| folder.into());
    let listing =
        fs::read_dir(folder).map_err(|cause| Error::Read { path: folder.into(), cause })?;
    let mut paths: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    // Hidden files include the `._model.safetensors` that macOS leaves on other file systems.
    paths.retain(|path| !name_of(path).starts_with('.'));
    paths.sort();
    let ending = |end: &str| -> Vec<_> {
        paths.iter().filter(|path| name_of(path).to_lowercase().ends_with(end)).cloned().collect()
    };
    if let Some(found) =
        STANDARD_NAMES.iter().map(|name| folder.join(name)).find(|it| paths.contains(it))
    {
        return Ok(vec![found]);
    }
    let (indexes, files) = (ending(".safetensors.index.json"), ending(".safetensors"));
    let set = files.first().and_then(|first| numbered_set(first));
    let reason = match (&indexes[..], &files[..], set) {
        ([_], ..) => return Ok(indexes),
        ([], _, Some(set)) if files.iter().all(|file| set.contains(file)) => return Ok(set),
        ([], [_], _) => return Ok(files),
        ([], [], _) => match [".bin", ".pt", ".pth", ".ckpt"].map(ending).concat().first() {
            Some(other) => format!(
                "it has no safetensors file; if torch.save wrote {}, read that with \
                 tensorlend.torch.load, or convert it with safetensors.torch.save_file",
                name_of(other)
            ),
            None => "it has no *.safetensors or *.safetensors.index.json".into(),
        },
        ([], several, _) | (several, ..) => {
            let names: Vec<_> = several.iter().take(4).map(|path| name_of(path)).collect();
            let more = if several.len() > names.len() { ", ..." } else { "" };
            format!("it has several ({}{more}); name one", names.join(", "))
        }
    };
    Err(Error::Folder { path: folder.into(), reason })
}

/// Finds a whole set of numbered shards in `folder`, of a stem that `is_wanted` accepts.
pub(crate) fn whole_set(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Option<Vec<PathBuf>> {
    let listing = fs::read_dir(Path::new(".").join(folder)).ok()?.flatten();
    let names = listing.filter_map(|entry| entry.file_name().into_string().ok());
    let is_first = |name: &String| matches!(split_shard(name), Some((stem, 1)) if is_wanted(stem));
    let firsts = names.filter(|name| !name.starts_with('.')).filter(is_first);
    let mut sets = firsts.filter_map(|name| numbered_set(&folder.join(name)));
    sets.find(|set| set.iter().all(|shard| shard.exists()))
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Finds the snapshot of `main`, or the only one, if `repository` is in the Hugging Face cache.
pub(crate) fn snapshot(repository: &Path) -> Option<PathBuf> {
    if !name_of(&repository.canonicalize().ok()?).starts_with("models--") {
        return None;
    }
    let snapshots = repository.join("snapshots");
    if let Ok(revision) = fs::read_to_string(repository.join("refs/main")) {
        return Some(snapshots.join(revision.trim()));
    }
    let mut all = fs::read_dir(snapshots).ok()?.flatten();
    all.next().filter(|_| all.next().is_none()).map(|only| only.path())
}

/// Lists the set of a shard such as `model-00002-of-00003.safetensors`, missing files included.
fn numbered_set(shard: &Path) -> Option<Vec<PathBuf>> {
    let (front, back) = shard.file_name()?.to_str()?.rsplit_once("-of-")?;
    let (stem, number) = front.rsplit_once('-')?;
    let count: u16 = back.split_once('.')?.0.parse().ok()?;
    let digits = number.len();
    let nth = |n| shard.with_file_name(format!("{stem}-{n:0digits$}-of-{back}"));
    Some((1..=count).map(nth).collect())
}
