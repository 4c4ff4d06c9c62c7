//! Plug-ins, and the list of devices.

use std::path::PathBuf;

use pyo3::prelude::*;
use storage_core::backend::{self, DeviceStatus};
use tensorlend::privateuse;

use crate::error::OrRaise;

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
    let record = py.import("tensorlend._devices")?.getattr("DeviceInfo")?;
    let describe = |DeviceStatus { device, info, routes, .. }| {
        let (mut working, mut passed_over) = (Vec::new(), Vec::new());
        for (route, verdict) in routes {
            match verdict {
                Ok(()) => working.push(route),
                Err(reason) => passed_over.push((route, reason.to_string())),
            }
        }
        let (name, uuid) = (device.to_string(), info.uuid.to_string());
        record.call1((name, info.name, uuid, info.memory, working, passed_over))
    };
    py.detach(|| backend::devices(name)).or_raise()?.into_iter().map(describe).collect()
}
