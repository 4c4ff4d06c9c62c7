//! `Tensor`.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyTuple};
use storage_core::Sharing;

use crate::arguments::bytes_of;
use crate::blocking::{self, Wakes};
use crate::devices::{naming, streams};
use crate::error::{InvalidError, OrRaise};
use crate::exposure::Exposure;
use crate::interop::{dlpack, numpy};

/// A typed, strided view of memory that can be lent. It has no arithmetic: hand it to
/// `numpy.asarray`, `tensorlend.torch.as_tensor` or any library's `from_dlpack`.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Tensor {
    pub inner: storage_core::Tensor,
    /// Set once the address has been given out. Whoever uses it keeps this object alive.
    exposure: OnceLock<Exposure>,
}

impl From<storage_core::Tensor> for Tensor {
    fn from(inner: storage_core::Tensor) -> Self {
        Self { inner, exposure: OnceLock::new() }
    }
}

#[pymethods]
impl Tensor {
    /// The extent of each dimension.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.shape())
    }

    /// The distance between neighbours along each dimension, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.inner.strides())
    }

    /// The position of the first element in its storage, in elements.
    #[getter]
    fn offset(&self) -> usize {
        self.inner.offset()
    }

    /// The name of the element type, such as `"bfloat16"`.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.inner.dtype().name()
    }

    /// The name of the device, such as `"cpu"`.
    #[getter]
    fn device(&self) -> String {
        self.inner.device().to_string()
    }

    /// The size of the elements in bytes.
    #[getter]
    fn nbytes(&self) -> usize {
        self.inner.nbytes()
    }

    /// Whether the memory is read-only, in every process.
    #[getter]
    fn frozen(&self) -> bool {
        self.inner.storage().sharing() == Sharing::Frozen
    }

    /// The route by which the memory came here; `None` in the process that allocated it.
    #[getter]
    fn route(&self) -> Option<&str> {
        self.inner.storage().route()
    }

    /// The address of the first element, valid while this object lives.
    fn data_ptr(&self) -> PyResult<usize> {
        let exposure = match self.exposure.get() {
            Some(exposure) => exposure,
            None => {
                let exposure = Exposure::new(self.inner.storage()).or_raise()?;
                self.exposure.get_or_init(|| exposure)
            }
        };
        Ok(exposure.address() + self.inner.span().start)
    }

    /// A copy of the elements in row-major order.
    fn tobytes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        PyBytes::new_with(py, self.nbytes(), |into| py.detach(|| self.inner.read(into)).or_raise())
    }

    /// Copies bytes into a contiguous tensor, starting `offset` bytes after its first element.
    #[pyo3(signature = (data, *, offset=0))]
    fn write(&self, data: &Bound<'_, PyAny>, offset: usize) -> PyResult<()> {
        if !self.inner.is_contiguous() {
            return Err(InvalidError::new_err(format!("{:?} is not contiguous", self.inner)));
        }
        let bytes = bytes_of(data)?;
        let bytes = bytes.as_bytes();
        storage_core::Error::check_bounds(offset, bytes.len(), self.nbytes()).or_raise()?;
        let start = self.inner.span().start + offset;
        // The clone counts as a view, which keeps another thread from freezing the memory meanwhile.
        let storage = self.inner.storage().clone();
        data.py().detach(move || storage.write(start, bytes)).or_raise()
    }

    /// Makes the memory read-only in place, here and wherever it is sent, so that a Rust receiver can
    /// take a slice of it. It raises `InvalidError` while anything else views the memory: an array,
    /// another tensor, a message or another process. An address from `data_ptr` counts as a view for
    /// as long as this object lives.
    #[allow(unsafe_code, reason = "Python's objects are never unique")]
    fn freeze(&self) -> PyResult<()> {
        // SAFETY: this thread has the GIL, and a call that writes or lends without it has a clone.
        unsafe { storage_core::internal::freeze_in_place(self.inner.storage()) }.or_raise()
    }

    /// Puts sends, copies and reuse after the work that `stream` has or will have on the memory.
    /// `stream` is a handle, or a CUDA library's object for one, and must outlive the memory.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let stream = streams::parse(self.inner.device(), stream)?;
        streams::record(self.inner.storage(), stream);
        Ok(())
    }

    /// Waits for the work on the recorded streams.
    fn synchronize(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.inner.storage().synchronize()).or_raise()
    }

    /// Waits until no other process holds the memory and no message carries it, and says whether
    /// that is so. Only the process that allocated it can ask.
    #[pyo3(signature = (timeout=None))]
    fn wait_until_released(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let released = |slice| Ok(self.inner.storage().wait_until_released(slice)?);
        blocking::wait_until(py, timeout, Wakes::Never, released)
    }

    /// Exports the memory. Some consumers ignore DLPack's read-only flag, so a frozen tensor is
    /// copied, with a `CopyWarning`, unless `copy` is false or the consumer is JAX.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<&Bound<'py, PyAny>>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(u32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let request = dlpack::ExportRequest::parse(stream, max_version, dl_device, copy)?;
        dlpack::export(py, &self.inner, &request)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        let device = naming::to_dlpack(self.inner.device());
        (device.device_type.0, device.device_id)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        numpy::interface(py, &self.inner, || self.data_ptr())
    }

    #[getter]
    fn __array_struct__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let view = Self::from(self.inner.clone());
        numpy::interface_struct(py, &self.inner, || view.data_ptr().map(|address| (view, address)))
    }

    fn __repr__(&self) -> String {
        let (tensor, frozen) = (&self.inner, if self.frozen() { ", frozen" } else { "" });
        let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), tensor.device());
        format!("<tensorlend.Tensor {dtype} {shape:?} on {device}{frozen}>")
    }
}
