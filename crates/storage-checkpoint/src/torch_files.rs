//! Finds the files of a checkpoint that `torch.save` wrote. Only torch can say what is in them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::source::Source;
use crate::{Error, Result, folder, index, inspect};

/// The names that transformers and diffusers look for, in their order.
const STANDARD_NAMES: [&str; 4] = [
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
];
const INDEX_ENDINGS: [&str; 3] = [".bin.index.json", ".pt.index.json", ".pth.index.json"];
const FILE_ENDINGS: [&str; 4] = [".bin", ".pt", ".pth", ".ckpt"];

/// Lists the files of the `torch.save` file, shard index or model folder at `path`, each with the
/// tensors that an index puts in it. It is empty for a checkpoint of any other kind.
#[doc(hidden)]
pub fn torch_files(path: &Path) -> Result<BTreeMap<PathBuf, Vec<String>>> {
    let mut files = BTreeMap::<_, Vec<_>>::new();
    let is_folder = path.is_dir();
    let Some(path) = (if is_folder { in_folder(path)? } else { Some(path.into()) }) else {
        return Ok(files);
    };
    let source = Source::open(&path)?;
    if is_torchs(&source)? {
        files.insert(path.clone(), Vec::new());
    } else if is_not_safetensors(&source) && index::looks_like_index(&source)? {
        for (name, file) in index::read(&source)?.files {
            let shard = path.parent().unwrap_or(Path::new("")).join(file);
            files.entry(shard).or_default().push(name);
        }
        let may_be_torchs = |shard: &PathBuf| {
            let is_named = FILE_ENDINGS.iter().any(|end| lower_name(shard).ends_with(end));
            Source::open(shard).and_then(|it| is_torchs(&it)).unwrap_or(is_named)
        };
        if !files.keys().any(may_be_torchs) {
            files.clear();
        }
    }
    if is_folder && files.is_empty() {
        // The folder's own error would hide what the file is instead, such as a Git LFS pointer.
        inspect(&path)?;
    }
    Ok(files)
}

fn is_not_safetensors(source: &Source) -> bool {
    matches!(source.contents(false), Err(Error::NotSafetensors { .. }))
}

/// Whether the file is a zip archive or a pickle. A header's length can look like either's start.
fn is_torchs(source: &Source) -> Result<bool> {
    let start = source.start()?;
    Ok(matches!(start[..], [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..])
        && is_not_safetensors(source))
}

fn lower_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().to_lowercase()
}

/// Chooses a file in a folder, unless it has safetensors, whose errors must not be hidden.
fn in_folder(path: &Path) -> Result<Option<PathBuf>> {
    let path = folder::snapshot(path).unwrap_or_else(|| path.into());
    let listing = fs::read_dir(&path).map_err(|cause| Error::Read { path: path.clone(), cause })?;
    let mut paths: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
    paths.retain(|path| !lower_name(path).starts_with('.'));
    paths.sort();
    let ending = |ends: &[&str]| {
        let has_end = |path: &&PathBuf| ends.iter().any(|end| lower_name(path).ends_with(end));
        Vec::from_iter(paths.iter().filter(has_end).cloned())
    };
    if !ending(&[".safetensors", ".safetensors.index.json"]).is_empty() {
        return Ok(None);
    }
    let standard = STANDARD_NAMES.iter().map(|name| path.join(name)).find(|it| paths.contains(it));
    let kinds = [Vec::from_iter(standard), ending(&INDEX_ENDINGS), ending(&FILE_ENDINGS)];
    match kinds.iter().find(|found| !found.is_empty()).map(Vec::as_slice) {
        Some([first, second, ..]) => {
            let [first, second] = [first, second].map(|it| it.file_name().unwrap_or_default());
            let reason = format!("it has several, such as {first:?} and {second:?}; name one");
            Err(Error::Folder { path, reason })
        }
        only => Ok(only.and_then(<[_]>::first).cloned()),
    }
}
