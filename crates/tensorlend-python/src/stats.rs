//! What this process has mapped, sent and copied.

use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::{allocation, counters, pool};

/// This process's segments, messages and copies, and the figures of each default pool.
#[pyfunction]
pub fn stats(py: Python<'_>) -> PyResult<Bound<'_, PyDict>> {
    let pools = PyDict::new(py);
    for pool in allocation::default_pools()? {
        pools.set_item(pool.device().to_string(), pool::figures(py, &pool)?)?;
    }
    let process = storage_core::process_stats();
    let stats = PyDict::new(py);
    stats.set_item("own_segments", process.own_segments)?;
    stats.set_item("own_bytes", process.own_bytes)?;
    stats.set_item("imported_segments", process.imported_segments)?;
    stats.set_item("imported_bytes", process.imported_bytes)?;
    counters::add_to(&stats)?;
    stats.set_item("pools", pools)?;
    Ok(stats)
}
