//! Saves in the hub's layout, and folders whose files do not belong together.

mod common;

use std::fs::{self, Permissions};
use std::io::Write;
use std::ops::ControlFlow;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use common::versions::{INDEX, layout, save, saver, tensors, version_at, version_of};
use common::{assert_refused, bytes_on, listing, pattern};
use safetensors::SafeTensors;
use serde_json::{Value, json};
use storage_checkpoint::{Error, Loader, Saver, load};
use storage_core::Pool;
use tempfile::tempdir;

fn index_in(folder: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(folder.as_ref().join(INDEX)).unwrap()).unwrap()
}

#[test]
fn tensors_are_dealt_in_their_order_and_the_index_finds_each() {
    let parent = tempdir().unwrap();
    let folder = parent.path().join("new/modèle");
    let sizes = [("z", 60), ("y \"ß\"", 40), ("large", 250), ("b", 1), ("a", 0), ("c", 100)];
    let tensors = sizes.map(|(name, len)| (name, bytes_on(&Pool::host(), &pattern(len))));
    let saver = Saver::new().max_shard_size(100).metadata([("step", "7")]);
    let saved = saver.save(tensors, &folder).unwrap();

    let (index, files) = (index_in(&folder), layout(4));
    assert_eq!((listing(&folder), &index["metadata"]["total_size"]), (files.clone(), &json!(451)));
    for ((name, len), shard) in sizes.into_iter().zip([0, 0, 1, 2, 2, 3]) {
        assert_eq!(index["weight_map"][name], files[shard]);
        let bytes = fs::read(folder.join(&files[shard])).unwrap();
        let shard = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(shard.tensor(name).unwrap().data(), pattern(len));
    }
    let size = |name| fs::metadata(folder.join(name)).unwrap().len();
    assert_eq!(saved.file_size, files[..4].iter().map(size).sum::<u64>());
    let loaded = load(&folder).unwrap();
    assert_eq!(json!(loaded.metadata), json!({"format": "pt", "step": "7"}));
    assert_eq!((loaded.nbytes(), saved.transfers), (451, loaded.transfers));
}

#[test]
fn a_save_removes_only_its_own_checkpoints_shards_and_keeps_their_mode() {
    let folder = tempdir().unwrap();
    let others = ["config.json", "model.fp16-00001-of-00002.safetensors", "vae.safetensors"];
    for name in others.iter().chain(&["model.safetensors-00001-of-000007.safetensors"]) {
        fs::write(folder.path().join(name), "theirs").unwrap();
        fs::set_permissions(folder.path().join(name), Permissions::from_mode(0o640)).unwrap();
    }
    for (version, shards) in (1..).zip([3, 3, 2, 1, 1, 6]) {
        save(version, shards, &folder).unwrap();
        let mut expected = [layout(shards), others.map(String::from).into()].concat();
        expected.sort();
        assert_eq!((version_at(&folder), listing(&folder)), (version, expected));
        for name in layout(shards) {
            let found = fs::metadata(folder.path().join(name)).unwrap();
            assert_eq!((found.mode() & 0o777, found.nlink()), (0o640, 1));
        }
    }
}

#[test]
fn a_save_that_fails_midway_leaves_the_folder_as_it_was() {
    let folder = tempdir().unwrap();
    save(1, 3, &folder).unwrap();
    for shards in [1, 2, 3] {
        let halting = saver(shards).progress(|progress| match progress.done {
            ..500 => ControlFlow::Continue(()),
            _ => ControlFlow::Break(()),
        });
        assert!(matches!(halting.save(tensors(2), &folder), Err(Error::Cancelled { .. })));
        assert_eq!((version_at(&folder), listing(&folder)), (1, layout(3)));
    }
}

#[test]
fn an_index_is_saved_to_as_shards_or_not_at_all() {
    let folder = tempdir().unwrap();
    let [index, renamed, other] =
        [INDEX, "shards.txt", "unet.safetensors.index.json"].map(|it| folder.path().join(it));
    save(1, 2, &folder).unwrap();
    fs::copy(&index, &renamed).unwrap();
    for path in [&index, &renamed, &other] {
        let message = Saver::new().save(tensors(2), path).unwrap_err().to_string();
        assert!(message.contains("index of shards; give max_shard_size"), "{message}");
    }
    assert_eq!((version_at(&index), version_at(&renamed), other.exists()), (1, 1, false));

    save(3, 3, &index).and(save(4, 1, &other)).unwrap();
    assert_eq!((version_at(&folder), version_at(&other)), (3, 4));
    assert!(folder.path().join("unet-00001-of-00001.safetensors").exists());
}

#[test]
fn what_cannot_be_sharded_is_refused_before_anything_is_made() {
    let parent = tempdir().unwrap();
    fs::write(parent.path().join("file"), "old").unwrap();
    let cases = [
        (saver(2), tensors(1), "file", "name a folder"),
        (saver(2), tensors(1), "model.safetensors", "name a folder"),
        (saver(2).max_shard_size(0), tensors(1), "new", "max_shard_size is zero"),
        (saver(6), [tensors(1), tensors(1)].concat(), "new", "given twice"),
        (saver(2), Vec::new(), INDEX, "at least one tensor"),
    ];
    for (saver, tensors, name, cause) in cases {
        let message = saver.save(tensors, parent.path().join(name)).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(listing(&parent), ["file"]);
}

#[test]
fn savers_on_several_threads_leave_one_whole_checkpoint() {
    let folder = &tempdir().unwrap();
    std::thread::scope(|scope| {
        for (version, shards) in [(1, 1), (2, 2), (3, 2), (4, 3)] {
            scope.spawn(move || (0..4).for_each(|_| drop(save(version, shards, folder).unwrap())));
        }
    });
    assert_eq!(listing(folder), layout([1, 2, 2, 3][version_at(folder) as usize - 1]));
}

#[test]
fn shards_of_two_saves_are_refused_by_name() {
    let (folder, other) = (tempdir().unwrap(), tempdir().unwrap());
    save(2, 3, &other).unwrap();
    for (shard, name) in layout(3).iter().zip(["t0", "t2", "t4"]) {
        save(1, 3, &folder).unwrap();
        fs::copy(other.path().join(shard), folder.path().join(shard)).unwrap();
        let cause = format!("{shard} is malformed: it is a shard of another save");
        assert_refused(&folder, &cause);
        let by_name = Loader::new().names([name]).lenient(true).load(&folder);
        assert!(by_name.unwrap_err().to_string().contains(&cause));
        assert_eq!(load(folder.path().join(shard)).unwrap().tensors.len(), 2);
    }
    fs::remove_file(folder.path().join(INDEX)).unwrap();
    assert_refused(&folder, "00003-of-00003.safetensors is malformed: it is a shard of another");
}

#[test]
fn a_shard_may_be_edited_or_added_but_not_swapped_for_an_unmarked_one() {
    let folder = tempdir().unwrap();
    save(1, 2, &folder).unwrap();
    let shards = [0, 1].map(|n| folder.path().join(&layout(2)[n]));
    let first = load(&shards[0]).unwrap();
    Saver::new().metadata(first.metadata).save(&first.tensors, &shards[0]).unwrap();
    assert_eq!(version_at(&folder), 1);

    let mut index = index_in(&folder);
    index["weight_map"]["head"] = "head.safetensors".into();
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    let head = [("head", &first.tensors["t0"])];
    Saver::new().save(head, folder.path().join("head.safetensors")).unwrap();
    assert_eq!(load(&folder).unwrap().tensors.len(), 7);

    let rewrite = |shard| Saver::new().save(load(shard).unwrap().tensors, shard).unwrap();
    rewrite(&shards[0]);
    assert_refused(&folder, "00001-of-00002.safetensors is malformed: it is a shard of another");
    rewrite(&shards[1]);
    assert_eq!(load(&folder).unwrap().tensors.len(), 7);
}

#[test]
fn a_stale_index_is_blamed_and_the_step_that_it_names_works() {
    let folder = tempdir().unwrap();
    let index = folder.path().join(INDEX);
    save(1, 3, &folder).unwrap();
    let stale = fs::read(&index).unwrap();
    save(2, 2, &folder).unwrap();
    fs::write(&index, stale).unwrap();
    assert_refused(&folder, &format!("{INDEX} lists it but seems stale"));
    assert_refused(&index, "00001-of-00002.safetensors begins a whole set of other shards; remove");
    fs::remove_file(index).unwrap();
    assert_eq!(version_at(&folder), 2);
}

#[test]
fn a_variant_beside_an_unfinished_download_does_not_make_its_index_stale() {
    let folder = tempdir().unwrap();
    save(1, 3, &folder).and(save(2, 2, folder.path().join("fp16.safetensors.index.json"))).unwrap();
    fs::remove_file(folder.path().join(&layout(3)[1])).unwrap();
    let message = load(&folder).unwrap_err().to_string();
    assert!(message.contains("00002-of-00003") && !message.contains("stale"), "{message}");
}

#[test]
fn an_index_that_lists_an_absent_tensor_is_blamed_and_loads_leniently() {
    let folder = tempdir().unwrap();
    save(1, 2, &folder).unwrap();
    let mut index = index_in(&folder);
    index["weight_map"]["tied"] = layout(2)[0].clone().into();
    index["weight_map"]["t0"] = layout(2)[1].clone().into();
    fs::write(folder.path().join(INDEX), index.to_string()).unwrap();
    assert_refused(&folder, &format!("{INDEX} lists it there; correct the index, or pass lenient"));
    let lenient = Loader::new().lenient(true);
    assert_eq!(version_of(&lenient.load(&folder).unwrap()), 1);
    assert!(matches!(lenient.names(["tied"]).load(&folder), Err(Error::NoTensor { .. })));
}

#[test]
fn bytes_after_the_last_tensor_are_ignored_or_cut_as_the_error_says() {
    let folder = tempdir().unwrap();
    save(1, 2, &folder).unwrap();
    let mut shard =
        fs::File::options().append(true).open(folder.path().join(&layout(2)[1])).unwrap();
    shard.write_all(b"signature").unwrap();
    let advice = "9 bytes follow the last tensor; truncate the file to 4396 bytes, or pass lenient";
    assert_refused(&folder, advice);
    assert_eq!(version_of(&Loader::new().lenient(true).load(&folder).unwrap()), 1);
    shard.set_len(4396).unwrap();
    assert_eq!(version_at(&folder), 1);
}
