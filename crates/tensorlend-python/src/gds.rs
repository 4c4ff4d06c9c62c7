//! GPUDirect Storage, under `tensorlend.gds`.

use std::os::fd::RawFd;
use std::path::PathBuf;

use pyo3::prelude::*;
use storage_core::Storage;
use tensorlend::gds::{self, Error};

use crate::arguments::duplicate;
use crate::error::{
    self, CopyRefusedError, DeviceError, EndOfFileError, IntoException, InvalidError, OrRaise,
};
use crate::reports::{self, Record};
use crate::source::expect_tensor;

impl IntoException for Error {
    fn into_exception(self) -> PyErr {
        let text = self.to_string();
        match self {
            Self::Storage(cause) => cause.into_exception(),
            Self::Io { cause, .. } => error::os_error(&cause, text),
            Self::EndOfFile { .. } => EndOfFileError::new_err(text),
            Self::FallbackRefused { .. } => CopyRefusedError::new_err(text),
            Self::AlreadyRegistered { .. } | Self::NotRegistered { .. } => {
                InvalidError::new_err(text)
            }
            _ => DeviceError::new_err(text),
        }
    }
}

/// The storage that `source` is the whole of.
fn storage_of(source: &Bound<'_, PyAny>) -> PyResult<Storage> {
    let tensor = expect_tensor(source)?.into_plain_tensor()?;
    if !tensor.is_contiguous() || tensor.nbytes() != tensor.storage().len() {
        return Err(InvalidError::new_err(format!("{tensor:?} is not the whole of its storage")));
    }
    Ok(tensor.storage().clone())
}

/// A file with its handle registered. The constructor takes a copy of the descriptor.
#[pyclass(module = "tensorlend._native")]
pub struct GdsFile(gds::GdsFile);

#[pymethods]
impl GdsFile {
    #[new]
    fn new(py: Python<'_>, fd: RawFd, name: PathBuf, strict: bool) -> PyResult<Self> {
        let file = duplicate(fd)?.into();
        py.detach(|| gds::Options::new().strict(strict).open_file(file, name)).map(Self).or_raise()
    }

    /// Registers the handle again.
    fn register_handle(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.register_handle()).or_raise()
    }

    /// Deregisters the handle.
    fn deregister_handle(&mut self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.0.deregister_handle()).or_raise()
    }

    /// Fills the storage of `target` from `offset` in the file.
    fn load<'py>(&self, target: &Bound<'py, PyAny>, offset: u64) -> PyResult<Record<'py>> {
        let (py, storage) = (target.py(), storage_of(target)?);
        reports::transfer(py, py.detach(|| self.0.load_shared(&storage, offset)).or_raise()?)
    }

    /// Writes the storage of `source` at `offset` in the file.
    fn save<'py>(&self, source: &Bound<'py, PyAny>, offset: u64) -> PyResult<Record<'py>> {
        let (py, storage) = (source.py(), storage_of(source)?);
        reports::transfer(py, py.detach(|| self.0.save(&storage, offset)).or_raise()?)
    }
}

/// Keeps the storage of a tensor alive and registered.
#[pyclass(frozen, module = "tensorlend._native")]
pub struct RegisteredBuffer(
    #[expect(dead_code, reason = "held for its drop")] gds::RegisteredBuffer,
);

#[pymethods]
impl RegisteredBuffer {
    #[new]
    fn new(source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let storage = storage_of(source)?;
        source.py().detach(|| gds::RegisteredBuffer::new(&storage)).map(Self).or_raise()
    }
}

/// Whether cuFile works here. This starts the drivers.
#[pyfunction]
pub fn is_gds_available(py: Python<'_>) -> bool {
    py.detach(gds::available).is_ok()
}
