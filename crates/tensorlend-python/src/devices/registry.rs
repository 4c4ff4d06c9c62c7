//! Plug-ins, and the list of devices.

use std::path::PathBuf;

use pyo3::prelude::*;
use storage_core::backend;
use tensorlend::privateuse;

use crate::error::OrRaise;
use crate::reports;

/// Registers the back end in a shared library, and returns its name and the library's path.
#[pyfunction]
#[allow(unsafe_code, reason = "runs the library that the caller names")]
pub fn load_plugin(path: PathBuf) -> PyResult<(String, PathBuf)> {
    // SAFETY: the caller vouches for a library by naming it, as with `ctypes`.
    let plugin = unsafe { privateuse::load_plugin(path) }.or_raise()?;
    Ok((plugin.name, plugin.path))
}

/// The names of the registered back ends, the host's first. This starts no driver.
#[pyfunction]
pub fn backends() -> Vec<&'static str> {
    backend::backends().map(backend::Backend::name).collect()
}

/// Starts the back end called `name`, and gives a `DeviceInfo` for each of its devices.
#[pyfunction]
pub fn devices_of<'py>(py: Python<'py>, name: &str) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let devices = py.detach(|| backend::devices(name)).or_raise()?;
    devices.into_iter().map(|status| reports::device(py, status)).collect()
}
