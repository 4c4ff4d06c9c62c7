//! The status that a checkpoint server reports.

use std::collections::BTreeMap;
use std::fs;

use serde::{Deserialize, Serialize};
use storage_checkpoint::Checkpoint;

use super::snapshot::distinct;

/// A server's tensors, clients and memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Status {
    /// The checkpoint's path, as the server was given it. It is empty for a
    /// [snapshot](super::snapshot()).
    pub checkpoint: String,
    /// The tensors, in the order of their names.
    pub tensors: Vec<TensorInfo>,
    /// The checkpoint's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// The number of attaches that still hold weights, counted for the tensor with the most
    /// holders. An attach that got copies does not count.
    pub clients: usize,
    /// The number of attaches since the server started.
    pub attaches: u64,
    /// The size of the tensors, which all the clients share. Tied weights count once.
    pub weight_bytes: usize,
    /// The server's resident host memory, with the weights if they are there.
    pub resident_bytes: Option<usize>,
}

/// One tensor of a server.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The tensor's name.
    pub name: String,
    /// The [name](crate::DType::name) of its dtype.
    pub dtype: String,
    /// The extent of each dimension.
    pub shape: Vec<usize>,
    /// The tensor's size in bytes.
    pub bytes: usize,
    /// The server's name for its device.
    pub device: String,
}

impl Status {
    pub(super) fn of(checkpoint: &Checkpoint, attaches: u64) -> Self {
        let tensors = checkpoint.tensors.iter().map(|(name, tensor)| TensorInfo {
            name: name.clone(),
            dtype: tensor.dtype().to_string(),
            shape: tensor.shape().into(),
            bytes: tensor.nbytes(),
            device: tensor.device().to_string(),
        });
        let holders = checkpoint.tensors.values().flat_map(|tensor| tensor.storage().holders());
        Self {
            checkpoint: checkpoint.path.display().to_string(),
            tensors: tensors.collect(),
            metadata: checkpoint.metadata.clone(),
            clients: holders.max().unwrap_or(0),
            attaches,
            weight_bytes: weight_bytes(checkpoint),
            resident_bytes: resident_bytes(),
        }
    }
}

pub(super) fn weight_bytes(checkpoint: &Checkpoint) -> usize {
    distinct(checkpoint.tensors.values()).0.iter().map(|tensor| tensor.nbytes()).sum()
}

fn resident_bytes() -> Option<usize> {
    let statm = fs::read_to_string("/proc/thread-self/statm").ok()?;
    Some(statm.split(' ').nth(1)?.parse::<usize>().ok()? * rustix::param::page_size())
}
