//! `Tensor`, and the functions that make one.

use std::sync::OnceLock;

use pyo3::exceptions::PyOverflowError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyString, PyTuple};
use smallvec::SmallVec;
use storage_core::{DType, Device, Sharing};

use crate::blocking::{self, Wakes};
use crate::error::{InvalidError, OrRaise, UnsupportedError, type_name};
use crate::interop::{self, Exposure, dlpack, numpy};
use crate::pool::{self, Pool};
use crate::{devices, stats};

pub type Dims = SmallVec<[usize; 6]>;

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
        match shape.try_iter() {
            Ok(extents) => extents.map(|item| extent(&item?)).collect::<PyResult<_>>().map(Self),
            Err(_) => Ok(Self(Dims::from_slice(&[extent(&shape)?]))),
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

/// An uninitialised, writable tensor.
pub fn allocate(
    py: Python<'_>,
    pool: &storage_core::Pool,
    dtype: DType,
    shape: &[usize],
) -> PyResult<storage_core::Tensor> {
    /// Fresh memory of this size takes long enough to let other threads run.
    const SLOW: usize = 1 << 20;
    let len = dtype.size_of(shape).or_raise()?;
    let storage = if len < SLOW { pool.allocate(len) } else { py.detach(|| pool.allocate(len)) };
    storage_core::Tensor::new(storage.or_raise()?.share_writable(), dtype, shape).or_raise()
}

/// A contiguous copy, which the statistics count.
pub fn copy(
    py: Python<'_>,
    source: &storage_core::Tensor,
    pool: &storage_core::Pool,
    sharing: Sharing,
) -> PyResult<storage_core::Tensor> {
    let host = pool::default_for(Device::CPU)?;
    let copy = py.detach(|| {
        let mut copy = pool.allocate(source.nbytes())?;
        if pool.device().is_host() {
            source.read(copy.as_mut_slice()?)?;
        } else {
            let mut staged = host.allocate(source.nbytes())?;
            source.read(staged.as_mut_slice()?)?;
            copy.write(0, staged.as_slice()?)?;
        }
        storage_core::Tensor::new(copy.share(sharing), source.dtype(), source.shape())
    });
    copy.inspect(|copy| stats::count_copy(copy.nbytes())).or_raise()
}

/// A typed, strided view of memory that can be lent. It has no arithmetic: hand it to
/// `numpy.asarray`, `tensorlend.torch.as_tensor` or any library's `from_dlpack`.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Tensor {
    pub inner: storage_core::Tensor,
    /// Set once the address has been given out: whoever has it keeps this object alive.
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
                let exposure = Exposure::new(self.inner.storage())?;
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
    #[pyo3(signature = (data, offset=0))]
    fn write(&self, data: &Bound<'_, PyAny>, offset: usize) -> PyResult<()> {
        if !self.inner.is_contiguous() {
            return Err(InvalidError::new_err(format!("{:?} is not contiguous", self.inner)));
        }
        let bytes = bytes_of(data)?;
        let bytes = bytes.as_bytes();
        storage_core::Error::check_bounds(offset, bytes.len(), self.nbytes()).or_raise()?;
        let start = self.inner.span().start + offset;
        data.py().detach(|| self.inner.storage().write(start, bytes)).or_raise()
    }

    /// Puts sends, copies and reuse after the work that `stream` has or will have on the memory.
    /// `stream` is a handle, or a CUDA library's object for one, and must outlive the memory.
    fn record_stream(&self, stream: &Bound<'_, PyAny>) -> PyResult<()> {
        let stream = devices::streams::parse(self.inner.device(), stream)?;
        devices::streams::record(self.inner.storage(), stream);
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
        let returned = |turn| Ok(self.inner.storage().wait_until_returned(turn)?);
        blocking::wait_until(py, timeout, Wakes::Never, returned)
    }

    /// Exports the memory. Some consumers ignore DLPack's read-only flag, so a frozen tensor is
    /// copied, with a `CopyWarning`, unless `copy` is false.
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
        let device = devices::to_dlpack(self.inner.device());
        (device.device_type.0, device.device_id)
    }

    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        numpy::interface(py, &self.inner, || self.data_ptr())
    }

    fn __reduce__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        slf.py().import("tensorlend._passing")?.call_method1("reduce_tensor", (slf,))
    }

    fn __repr__(&self) -> String {
        let (tensor, frozen) = (&self.inner, if self.frozen() { ", frozen" } else { "" });
        let (dtype, shape, device) = (tensor.dtype(), tensor.shape(), tensor.device());
        format!("<tensorlend.Tensor {dtype} {shape:?} on {device}{frozen}>")
    }
}

/// The content of anything with the buffer protocol, which the stable ABI of 3.10 lacks.
pub fn bytes_of<'py>(data: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
    if let Ok(bytes) = data.cast::<PyBytes>() {
        return Ok(bytes.clone());
    }
    let view = pyo3::types::PyMemoryView::from(data)?;
    Ok(view.call_method0(intern!(data.py(), "tobytes"))?.cast_into()?)
}

/// An uninitialised tensor in memory that can be lent. `dtype` defaults to `float32`.
#[pyfunction]
#[pyo3(signature = (shape, dtype=None, device=None, *, pool=None))]
pub fn empty(
    py: Python<'_>,
    shape: Shape,
    dtype: Option<&Bound<'_, PyAny>>,
    device: Option<&Bound<'_, PyAny>>,
    pool: Option<&Pool>,
) -> PyResult<Tensor> {
    let pool = pool::choose(device, pool, Device::CPU)?;
    allocate(py, &pool, parse_dtype(dtype)?, &shape.0).map(Tensor::from)
}

/// A contiguous copy of any library's tensor, in memory that can be lent. With `frozen` it is
/// read-only, here and wherever it is sent.
#[pyfunction]
#[pyo3(name = "tensor", signature = (source, *, device=None, frozen=false, pool=None))]
pub fn copy_of(
    source: &Bound<'_, PyAny>,
    device: Option<&Bound<'_, PyAny>>,
    frozen: bool,
    pool: Option<&Pool>,
) -> PyResult<Tensor> {
    let tensor = interop::expect_tensor(source)?.into_tensor()?;
    let pool = pool::choose(device, pool, tensor.device())?;
    copy(source.py(), &tensor, &pool, sharing(frozen)).map(Tensor::from)
}

/// `view`, but `None` for memory that cannot be lent.
#[pyfunction]
pub fn find(source: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    Ok(interop::expect_tensor(source)?.lent().map(Tensor::from))
}

/// The `Tensor` behind another library's view of lent memory. It never copies.
#[pyfunction]
pub fn view(source: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    find(source)?.ok_or_else(|| {
        let name = type_name(source);
        InvalidError::new_err(format!("the {name} is in private memory; `tensor` makes a copy"))
    })
}
