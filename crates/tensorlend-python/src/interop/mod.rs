//! Tensors to and from other libraries, none of which is linked or required.
//!
//! | Module | Job |
//! |---|---|
//! | `exposure` | Which addresses other libraries have been given |
//! | `foreign` | Another library's view, as lent or private storage |
//! | `torch`, `numpy`, `dlpack` | One library or protocol each |

pub mod dlpack;
pub mod exposure;
mod foreign;
pub mod numpy;
pub mod torch;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyString};
use storage_channel::object::Framework;
use storage_core::Sharing;

pub use exposure::Exposure;
pub use foreign::{Foreign, Layout};

use crate::error::{UnsupportedError, type_name};
use crate::tensor::Tensor;

/// A tensor that a caller has passed in.
pub enum Source {
    Ours(storage_core::Tensor),
    Foreign(Foreign),
}

impl Source {
    /// `None` if `object` is no kind of tensor.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        if let Ok(tensor) = object.cast::<Tensor>() {
            return Ok(Some(Self::Ours(tensor.get().inner.clone())));
        }
        for import in [torch::import, numpy::import, dlpack::import] {
            if let Some(foreign) = import(object)? {
                return Ok(Some(Self::Foreign(foreign)));
            }
        }
        Ok(None)
    }

    /// The tensor, if its memory is ours.
    pub fn lent(self) -> Option<storage_core::Tensor> {
        match self {
            Self::Ours(tensor) => Some(tensor),
            Self::Foreign(foreign) => foreign.lent(),
        }
    }

    /// The tensor, with device memory that is not ours as its back end knows it, for file I/O.
    pub fn into_plain_tensor(self) -> PyResult<storage_core::Tensor> {
        match self {
            Self::Foreign(foreign) if !foreign.layout().device.is_host() => {
                foreign.lent().map_or_else(|| foreign.into_adopted(), Ok)
            }
            other => other.into_tensor(),
        }
    }

    /// The tensor, in private storage if its memory is not ours.
    pub fn into_tensor(self) -> PyResult<storage_core::Tensor> {
        match self {
            Self::Ours(tensor) => Ok(tensor),
            Self::Foreign(foreign) => foreign.lent().map_or_else(|| foreign.into_private(), Ok),
        }
    }
}

pub fn expect_tensor(object: &Bound<'_, PyAny>) -> PyResult<Source> {
    Source::of(object)?.ok_or_else(|| {
        UnsupportedError::new_err(format!("expected a tensor, not a {}", type_name(object)))
    })
}

/// A received tensor as `framework`'s type, or as ours where that cannot be.
pub fn to_framework<'py>(
    py: Python<'py>,
    tensor: storage_core::Tensor,
    framework: Framework,
) -> PyResult<Bound<'py, PyAny>> {
    let converted = match framework {
        _ if tensor.storage().sharing() == Sharing::Frozen => None,
        Framework::None => None,
        Framework::NumPy => numpy::received(py, &tensor)?,
        _ => torch::received(py, &tensor, framework)?,
    };
    converted.map_or_else(|| Ok(Bound::new(py, Tensor::from(tensor))?.into_any()), Ok)
}

/// What we need of a library that may not be installed.
struct Library<T> {
    name: &'static str,
    look_up: fn(&Bound<'_, PyModule>) -> PyResult<T>,
    api: PyOnceLock<T>,
    is_missing: PyOnceLock<()>,
}

impl<T> Library<T> {
    const fn new(name: &'static str, look_up: fn(&Bound<'_, PyModule>) -> PyResult<T>) -> Self {
        Self { name, look_up, api: PyOnceLock::new(), is_missing: PyOnceLock::new() }
    }

    /// Imports the library. `None` if it is not installed.
    fn get(&self, py: Python<'_>) -> PyResult<Option<&T>> {
        if self.api.get(py).is_none() && self.is_missing.get(py).is_none() {
            match py.import(self.name) {
                Ok(module) => drop(self.api.set(py, (self.look_up)(&module)?)),
                Err(error) if error.is_instance_of::<pyo3::exceptions::PyImportError>(py) => {
                    let _ = self.is_missing.set(py, ());
                }
                Err(error) => return Err(error),
            }
        }
        self.if_imported(py)
    }

    /// `None` unless the program has imported the library, before which none of its tensors exist.
    #[inline]
    fn if_imported(&self, py: Python<'_>) -> PyResult<Option<&T>> {
        if let Some(api) = self.api.get(py) {
            return Ok(Some(api));
        }
        let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?;
        let module = modules.cast::<PyDict>()?.get_item(PyString::intern(py, self.name))?;
        if module.is_some_and(|module| !module.is_none()) {
            // This waits for an import that another thread is in the middle of.
            let _ = self.api.set(py, (self.look_up)(&py.import(self.name)?)?);
        }
        Ok(self.api.get(py))
    }
}
