//! Python values that many calls take: shapes, dtypes, buffers and descriptors.

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyString, PyTuple};
use storage_core::{DType, Sharing};
pub use tensorlend::dlpack::internal::Dims;

use crate::error::{InvalidError, OrRaise, UnsupportedError};

/// A shape argument: one extent, or an iterable of them.
pub struct Shape(pub Dims);

impl FromPyObject<'_, '_> for Shape {
    type Error = PyErr;

    fn extract(shape: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let extent = |extent: &Bound<'_, PyAny>| {
            extent.extract().map_err(|error: PyErr| {
                match error.is_instance_of::<PyOverflowError>(extent.py()) {
                    true => InvalidError::new_err(format!("invalid shape: an extent is {extent}")),
                    false => error,
                }
            })
        };
        if let Ok(extents) = shape.cast::<PyTuple>() {
            return extents
                .iter_borrowed()
                .map(|it| extent(&it))
                .collect::<PyResult<_>>()
                .map(Self);
        }
        // Failing to iterate over a number would cost an exception.
        match (!shape.is_instance_of::<PyInt>()).then(|| shape.try_iter()) {
            Some(Ok(extents)) => extents.map(|it| extent(&it?)).collect::<PyResult<_>>().map(Self),
            _ => Ok(Self(Dims::from_slice(&[extent(&shape)?]))),
        }
    }
}

/// A dtype from its name, or from torch's or NumPy's object for it. The default is `float32`.
pub fn parse_dtype(dtype: Option<&Bound<'_, PyAny>>) -> PyResult<DType> {
    let Some(dtype) = dtype else { return Ok(DType::F32) };
    // `numpy.float32` is a class.
    let name = match dtype.is_instance_of::<PyString>() {
        true => dtype.str()?,
        false => dtype.getattr_opt("__name__")?.as_ref().unwrap_or(dtype).str()?,
    };
    let name = name.to_str()?;
    let parsed = name.strip_prefix("torch.").unwrap_or(name).parse();
    parsed.map_err(|error: storage_core::Error| UnsupportedError::new_err(error.to_string()))
}

pub fn sharing(frozen: bool) -> Sharing {
    if frozen { Sharing::Frozen } else { Sharing::Writable }
}

/// The content of anything with the buffer protocol, which the stable ABI of 3.10 lacks.
pub fn bytes_of<'py>(data: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = data.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = pyo3::types::PyMemoryView::from(data)?;
    Ok(view.call_method0(intern!(data.py(), "tobytes"))?.cast_into()?)
}

/// A copy of a descriptor that Python code owns.
#[allow(unsafe_code, reason = "Python passes descriptors as numbers")]
pub fn duplicate(fd: RawFd) -> PyResult<OwnedFd> {
    if fd < 0 {
        return Err(InvalidError::new_err(format!("{fd} is not a descriptor")));
    }
    // SAFETY: it is borrowed for one `fcntl`, which only fails if the number is not open.
    let copy = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
    copy.map_err(|cause| storage_core::Error::os("dup", cause)).or_raise()
}
