//! Finding the files that `torch.save` wrote.

use std::path::PathBuf;

use pyo3::prelude::*;

use crate::error::OrRaise;

/// The files of the checkpoint at `path`, each with the tensors that an index puts in it. It is
/// empty unless `torch.save` wrote them.
#[pyfunction]
pub fn torch_files(py: Python<'_>, path: PathBuf) -> PyResult<Vec<(PathBuf, Vec<String>)>> {
    py.detach(|| storage_checkpoint::torch_files(&path)).map(Vec::from_iter).or_raise()
}
