//! Versions of one checkpoint, each of which shows in all of its bytes.

use std::path::Path;

use storage_checkpoint::{Checkpoint, Result, Saved, Saver, load};
use storage_core::{Pool, Tensor};

use super::bytes_on;

pub const INDEX: &str = "model.safetensors.index.json";
const TENSORS: usize = 6;
const LEN: usize = 100;

pub fn tensors(version: u8) -> Vec<(String, Tensor)> {
    let pool = Pool::host();
    (0..TENSORS).map(|n| (format!("t{n}"), bytes_on(&pool, &[version; LEN]))).collect()
}

/// Options that deal the tensors into 1, 2, 3 or 6 files.
pub fn saver(shards: usize) -> Saver {
    Saver::new().max_shard_size(TENSORS * LEN / shards)
}

pub fn save(version: u8, shards: usize, path: impl AsRef<Path>) -> Result<Saved> {
    saver(shards).save(tensors(version), path)
}

/// The version of `checkpoint`, which must be whole.
#[track_caller]
pub fn version_of(checkpoint: &Checkpoint) -> u8 {
    let bytes = checkpoint.tensors.values().map(|it| it.as_bytes().unwrap());
    let bytes = Vec::from_iter(bytes).concat();
    assert_eq!(bytes, [bytes[0]; TENSORS * LEN]);
    bytes[0]
}

#[track_caller]
pub fn version_at(path: impl AsRef<Path>) -> u8 {
    version_of(&load(path).unwrap())
}

/// The sorted names in a folder that has just this many shards.
pub fn layout(shards: usize) -> Vec<String> {
    let shard = |n| format!("model-{n:05}-of-{shards:05}.safetensors");
    match shards {
        1 => vec!["model.safetensors".into()],
        _ => (1..=shards).map(shard).chain([INDEX.into()]).collect(),
    }
}
