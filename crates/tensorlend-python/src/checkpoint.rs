//! Checkpoints.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use storage_checkpoint::Loader;
use storage_core::Device;

use crate::error::OrRaise;
use crate::pool::{self, Pool};
use crate::tensor::{self, Tensor};

/// Reads a safetensors checkpoint into memory that can be lent, and returns its tensors by name.
///
/// With `frozen`, no process can write them through this library.
#[pyfunction]
#[pyo3(signature = (path, device=None, *, frozen=false, pool=None))]
pub fn load(
    py: Python<'_>,
    path: PathBuf,
    device: Option<&Bound<'_, PyAny>>,
    frozen: bool,
    pool: Option<&Pool>,
) -> PyResult<BTreeMap<String, Tensor>> {
    let pool = pool::choose(device, pool, Device::CPU)?;
    let loader = Loader::new().pool(pool).sharing(tensor::sharing(frozen));
    let checkpoint = py.detach(|| loader.load(&path)).or_raise()?;
    Ok(checkpoint.tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect())
}
