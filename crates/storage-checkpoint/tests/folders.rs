//! Sharded indexes and model folders, as people have them.

mod common;

use std::fs;
use std::ops::ControlFlow;
use std::os::unix::fs::symlink;
use std::path::Path;

use common::{assert_refused, bytes_on};
use storage_checkpoint::{Checkpoint, Error, Loader, Saver, inspect, load};
use storage_core::Pool;
use tempfile::TempDir;

const INDEX: &str = "model.safetensors.index.json";
const FIRST: &str = "model-00001-of-00002.safetensors";
const SECOND: &str = "model-00002-of-00002.safetensors";

/// Each tensor holds its own name.
fn write_shard(path: impl AsRef<Path>, names: &[&str]) {
    let tensors = names.iter().map(|name| (name, bytes_on(&Pool::host(), name.as_bytes())));
    Saver::new().metadata([("format", "pt")]).save(tensors, path).unwrap();
}

fn index_text(pairs: &[(&str, &str)]) -> String {
    let lines: Vec<_> =
        pairs.iter().map(|(name, file)| format!("    {name:?}: {file:?}")).collect();
    format!(
        "{{\n  \"metadata\": {{\"total_size\": 9}},\n  \"weight_map\": {{\n{}\n  }}\n}}\n",
        lines.join(",\n")
    )
}

fn sharded() -> TempDir {
    let folder = tempfile::Builder::new().prefix("modèle 模型").tempdir().unwrap();
    write_shard(folder.path().join(FIRST), &["a", "вес"]);
    write_shard(folder.path().join(SECOND), &["b"]);
    let index = index_text(&[("a", FIRST), ("b", SECOND), ("вес", FIRST)]);
    fs::write(folder.path().join(INDEX), index).unwrap();
    folder
}

#[track_caller]
fn assert_holds(loaded: Result<Checkpoint, Error>, names: &[&str]) {
    let loaded = loaded.unwrap();
    assert_eq!(Vec::from_iter(loaded.tensors.keys()), names);
    assert!(loaded.tensors.iter().all(|(name, it)| it.as_bytes().unwrap() == name.as_bytes()));
    assert_eq!(loaded.metadata["format"], "pt");
}

#[test]
fn a_folder_its_index_and_its_bare_shards_load_alike() {
    let folder = sharded();
    assert_holds(load(&folder), &["a", "b", "вес"]);
    assert_holds(load(folder.path().join(INDEX)), &["a", "b", "вес"]);
    assert_eq!(*inspect(&folder).unwrap().entries[2].file, folder.path().join(SECOND));
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_holds(load(&folder), &["a", "b", "вес"]);
    fs::remove_file(folder.path().join(FIRST)).unwrap();
    assert_refused(&folder, FIRST);
}

#[test]
fn an_index_loads_as_windows_tools_write_it() {
    let folder = sharded();
    let path = folder.path().join(INDEX);
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    let wide = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
    for bytes in [text.clone().into_bytes(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)] {
        fs::write(&path, bytes).unwrap();
        assert_holds(load(&folder), &["a", "b", "вес"]);
    }
}

#[test]
fn a_hugging_face_cache_of_links_loads() {
    let (files, cache) = (sharded(), tempfile::tempdir().unwrap());
    let repository = cache.path().join("models--org--name");
    for folder in ["blobs", "refs", "snapshots/new", "snapshots/old"] {
        fs::create_dir_all(repository.join(folder)).unwrap();
    }
    fs::write(repository.join("refs/main"), "new").unwrap();
    let snapshot = repository.join("snapshots/new");
    for (blob, name) in [INDEX, FIRST, SECOND].into_iter().enumerate() {
        fs::copy(files.path().join(name), repository.join(format!("blobs/{blob}"))).unwrap();
        symlink(format!("../../blobs/{blob}"), snapshot.join(name)).unwrap();
    }
    for path in [&repository, &snapshot, &snapshot.join(INDEX)] {
        assert_holds(load(path), &["a", "b", "вес"]);
    }
    fs::remove_file(repository.join("blobs/2")).unwrap();
    assert_refused(&snapshot, "a link to ../../blobs/2, which is missing");
}

#[test]
fn a_bad_shard_is_named() {
    let folder = sharded();
    let shard = folder.path().join(SECOND);
    fs::File::options().write(true).open(&shard).unwrap().set_len(4096).unwrap();
    assert_refused(&folder, &format!("{SECOND} is truncated"));
    fs::write(&shard, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(&folder, &format!("{SECOND} is not a safetensors file: it is a Git LFS"));
    write_shard(&shard, &["c"]);
    assert_refused(&folder, &format!("{SECOND} has no tensor \"b\""));
    fs::remove_file(&shard).unwrap();
    assert_refused(&folder, &format!("{SECOND}: No such file"));
}

#[test]
fn a_bad_index_is_named() {
    let folder = sharded();
    let cases = [
        (index_text(&[]), "is empty"),
        (index_text(&[("a", "../other.safetensors")]), "not a file in its folder"),
        (index_text(&[("a", "/other.safetensors")]), "not a file in its folder"),
        (index_text(&[("a", FIRST), ("a", SECOND)]), "\"a\" is put in two files"),
        (index_text(&[("a", FIRST)])[..70].into(), "not a valid index: EOF"),
        ("// shards\n{}".into(), "not a valid index: expected value at line 1"),
        ("<html>404</html>".into(), "HTML"),
        (r#"{"model_type": "gpt2"}"#.into(), "no \"weight_map\""),
    ];
    for (text, cause) in cases {
        fs::write(folder.path().join(INDEX), text).unwrap();
        assert_refused(folder.path().join(INDEX), cause);
    }
}

#[test]
fn the_index_decides_between_shards_but_hides_no_tensor() {
    let folder = sharded();
    write_shard(folder.path().join(SECOND), &["a", "b", "extra"]);
    assert_holds(load(&folder), &["a", "b", "extra", "вес"]);
    assert_holds(Loader::new().names(["extra"]).load(&folder), &["extra"]);
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(&folder, "tensor \"a\" is in");
}

#[test]
fn named_tensors_need_only_their_shards() {
    let folder = sharded();
    let outcome = Loader::new().names(["a", "typo"]).load(&folder);
    assert!(matches!(outcome, Err(Error::NoTensor { tensor, .. }) if tensor == "typo"));
    fs::remove_file(folder.path().join(SECOND)).unwrap();
    assert_holds(Loader::new().names(["вес"]).load(&folder), &["вес"]);
}

#[test]
fn a_folder_is_never_guessed_at() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("pytorch_model.bin"), "PK").unwrap();
    assert_refused(&folder, "if torch.save wrote pytorch_model.bin");
    write_shard(folder.path().join("adapter.safetensors"), &["a"]);
    fs::write(folder.path().join("._adapter.safetensors"), "from macOS").unwrap();
    assert_holds(load(&folder), &["a"]);
    write_shard(folder.path().join("vae.safetensors"), &["b"]);
    assert_refused(&folder, "several (adapter.safetensors, vae.safetensors)");
    write_shard(folder.path().join("model.safetensors"), &["c"]);
    assert_holds(load(&folder), &["c"]);
}

#[test]
fn a_shard_that_is_replaced_during_the_load_is_not_mixed_in() {
    let folder = tempfile::tempdir().unwrap();
    let shard = |n: usize| folder.path().join(format!("m-{n:02}-of-20.safetensors"));
    let names: Vec<_> = (1..=20).map(|n| format!("{n:02}")).collect();
    names.iter().zip(1..).for_each(|(name, n)| write_shard(shard(n), &[name]));
    assert_holds(load(&folder), &names.iter().map(String::as_str).collect::<Vec<_>>());

    let last = shard(20);
    let loader = Loader::new().progress(move |progress| {
        if progress.done == 0 {
            write_shard(&last, &["xx"]);
        }
        ControlFlow::Continue(())
    });
    let message = loader.load(&folder).unwrap_err().to_string();
    assert!(message.contains("m-20-of-20.safetensors: it changed"), "{message}");
}
