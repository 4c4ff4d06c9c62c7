//! torch, through its Python objects. Nothing here depends on its C++ ABI.

pub mod moving;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyTuple, PyWeakrefReference};
use storage_channel::object::Framework;
use storage_core::{DType, Device, Storage, Tensor};

use super::foreign::{Foreign, Layout, in_pairs};
use super::{Library, dlpack, exposure};
use crate::devices::{self, binding, streams};
use crate::error::{InvalidError, OrRaise, UnsupportedError, type_name};
use crate::pool::{self, Pool};
use crate::tensor::{self, Dims, Shape};

struct Torch {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    strided: Py<PyAny>,
    from_dlpack: Py<PyAny>,
    empty: Py<PyAny>,
    empty_strided: Py<PyAny>,
    /// Those that this release has.
    dtypes: Vec<(DType, Py<PyAny>)>,
    returns_true: Py<PyAny>,
}

static TORCH: Library<Torch> = Library::new("torch", |torch| {
    let get = |name| torch.getattr(name).map(Bound::unbind);
    let dtype = |&dtype: &DType| {
        let name = if dtype == DType::F4 { "float4_e2m1fn_x2" } else { dtype.name() };
        Some((dtype, get(name).ok()?))
    };
    Ok(Torch {
        tensor: get("Tensor")?,
        parameter: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
        strided: get("strided")?,
        from_dlpack: torch.getattr("_C")?.getattr("_from_dlpack")?.unbind(),
        empty: get("empty")?,
        empty_strided: get("empty_strided")?,
        dtypes: DType::ALL.iter().filter_map(dtype).collect(),
        returns_true: PyBool::new(torch.py(), true).getattr("__bool__")?.unbind(),
    })
});

fn torch(py: Python<'_>) -> PyResult<&'static Torch> {
    TORCH.get(py)?.ok_or_else(|| UnsupportedError::new_err("torch is not installed"))
}

impl Torch {
    fn our_dtype(&self, theirs: &Bound<'_, PyAny>) -> PyResult<DType> {
        let known = self.dtypes.iter().find(|(_, object)| theirs.is(object));
        known.map(|(dtype, _)| *dtype).ok_or_else(|| {
            let name = theirs.repr().map(|name| name.to_string()).unwrap_or_default();
            UnsupportedError::new_err(format!("dtype {name} is not supported"))
        })
    }

    /// A tensor over the same memory. `None` if this release of torch cannot describe it.
    fn view<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Some((_, dtype)) = self.dtypes.iter().find(|(dtype, _)| *dtype == tensor.dtype())
        else {
            return Ok(None);
        };
        let storage = tensor.storage();
        if !storage.device().is_host() {
            let Some(stream) = binding::current_stream(py, storage.device())? else {
                return Ok(None);
            };
            streams::hand_to(py, storage, stream)?;
        }
        let known = self.known_storage(py, storage)?;
        if known.is_none() && takes_one_capsule(tensor) {
            return self.first_view(py, tensor).map(Some);
        }
        let dims = match tensor.dtype() {
            DType::F4 => in_pairs(tensor),
            _ => Some((tensor.shape().into(), tensor.strides().into(), tensor.offset())),
        };
        let Some((shape, strides, offset)): Option<(Dims, Dims, _)> = dims else { return Ok(None) };
        let (shape, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?);
        let options = PyDict::new(py);
        options.set_item(intern!(py, "dtype"), dtype)?;
        if storage.is_empty() {
            options.set_item(intern!(py, "device"), binding::torch_name(storage.device()))?;
            return self.empty_strided.bind(py).call((shape, strides), Some(&options)).map(Some);
        }
        let whole = match known {
            Some(whole) => whole,
            None => storage_of(&self.first_view(py, &storage.clone().into())?)?,
        };
        options.set_item(intern!(py, "device"), whole.getattr(intern!(py, "device"))?)?;
        let view = self.empty.bind(py).call((0,), Some(&options))?;
        view.call_method1(intern!(py, "set_"), (whole, offset, shape, strides)).map(Some)
    }

    /// torch's object for `storage`, unless torch has since moved that elsewhere.
    fn known_storage<'py>(
        &self,
        py: Python<'py>,
        storage: &Storage,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let address = devices::address(storage)?;
        let Some(known) = exposure::torch_storage(py, storage.device(), address) else {
            return Ok(None);
        };
        Ok((extent_of(&known)? == (address, storage.len())).then_some(known))
    }

    /// `tensor` must cover its storage.
    fn first_view<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let view = self.from_dlpack.bind(py).call1((dlpack::capsule(py, tensor)?,))?;
        let (device, address) = (tensor.device(), devices::address(tensor.storage())?);
        if exposure::find(device, address).is_some() {
            self.note(&storage_of(&view)?, device, address)?;
        }
        Ok(view)
    }

    /// torch calls only its own kind of memory shared, and `share_memory_` would move ours into
    /// that, away from the other holders. A storage's object lives as long as the storage, so
    /// attributes on it set both right. Calling the weak reference returns the storage.
    fn note(&self, storage: &Bound<'_, PyAny>, device: Device, address: usize) -> PyResult<()> {
        let (py, weak) = (storage.py(), PyWeakrefReference::new(storage)?);
        storage.setattr(intern!(py, "is_shared"), &self.returns_true)?;
        storage.setattr(intern!(py, "share_memory_"), &weak)?;
        exposure::note_torch_storage(device, address, weak.unbind());
        Ok(())
    }
}

/// Whether torch would rebuild the whole storage from a capsule, in any release.
fn takes_one_capsule(tensor: &Tensor) -> bool {
    let (dtype, len) = (tensor.dtype(), tensor.storage().len());
    let is_classic = dtype.bits() > 8 || matches!(dtype, DType::Bool | DType::U8 | DType::I8);
    is_classic && len > 0 && tensor.span() == (0..len)
}

fn storage_of<'py>(tensor: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    tensor.call_method0(intern!(tensor.py(), "untyped_storage"))
}

/// A torch storage's address and length.
fn extent_of(storage: &Bound<'_, PyAny>) -> PyResult<(usize, usize)> {
    let py = storage.py();
    let address = storage.call_method0(intern!(py, "data_ptr"))?.extract()?;
    Ok((address, storage.call_method0(intern!(py, "nbytes"))?.extract()?))
}

/// `None` if torch is not installed or cannot describe the tensor.
pub fn received<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    framework: Framework,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Some(torch) = TORCH.get(py)? else { return Ok(None) };
    let Some(view) = torch.view(py, tensor)? else { return Ok(None) };
    Ok(Some(match framework {
        Framework::TorchWithGrad => view.call_method0(intern!(py, "requires_grad_"))?,
        Framework::TorchParameter => torch.parameter.bind(py).call1((view, false))?,
        Framework::TorchParameterWithGrad => torch.parameter.bind(py).call1((view, true))?,
        _ => view,
    }))
}

pub fn import(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Foreign>> {
    let py = tensor.py();
    let Some(torch) = TORCH.if_imported(py)? else { return Ok(None) };
    let refuse = |what: String| Err(UnsupportedError::new_err(format!("{what} is not supported")));
    let is_parameter = tensor.get_type().is(&torch.parameter);
    if !is_parameter && !tensor.get_type().is(&torch.tensor) {
        return match tensor.is_instance(torch.tensor.bind(py))? {
            true => refuse(format!("the tensor subclass {}", type_name(tensor))),
            false => Ok(None),
        };
    }
    let is = |name| tensor.getattr(name)?.is_truthy();
    let torch_layout = tensor.getattr(intern!(py, "layout"))?;
    if is(intern!(py, "is_nested"))? {
        return refuse("a nested tensor".into());
    } else if !torch_layout.is(&torch.strided) {
        return refuse(format!("a tensor of layout {torch_layout}"));
    }
    let framework = match (is_parameter, is(intern!(py, "requires_grad"))?) {
        (false, false) => Framework::Torch,
        (false, true) => Framework::TorchWithGrad,
        (true, false) => Framework::TorchParameter,
        (true, true) => Framework::TorchParameterWithGrad,
    };
    let dtype = torch.our_dtype(&tensor.getattr(intern!(py, "dtype"))?)?;
    let device = match is(intern!(py, "is_cpu"))? {
        true => Device::CPU,
        false => devices::parse(&tensor.getattr(intern!(py, "device"))?)?,
    };
    let stream = (!device.is_host()).then(|| binding::expect_current_stream(py, device));
    let (stream, tensor) = (stream.transpose()?, resolve(tensor, dtype)?);
    let Shape(shape) = tensor.getattr(intern!(py, "shape"))?.extract()?;
    let Shape(strides) = tensor.call_method0(intern!(py, "stride"))?.extract()?;
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let mut layout = Layout { device, address, dtype, shape, strides };
    if dtype == DType::F4 {
        layout.unpack_pairs()?;
    }
    Ok(Some(Foreign::new(layout, framework, tensor.unbind()).on_stream(stream)))
}

/// Applies a lazy conjugation or negation, which the bytes do not show.
fn resolve<'py>(tensor: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut tensor) = (tensor.py(), tensor.clone());
    if matches!(dtype, DType::C64 | DType::C128) {
        tensor = tensor.call_method0(intern!(py, "resolve_conj"))?;
    }
    tensor.call_method0(intern!(py, "resolve_neg"))
}

/// Autograd's graph cannot follow a tensor to another process.
pub fn check_is_leaf(tensor: &Bound<'_, PyAny>) -> PyResult<()> {
    match tensor.getattr(intern!(tensor.py(), "is_leaf"))?.is_truthy()? {
        true => Ok(()),
        false => Err(UnsupportedError::new_err(
            "a non-leaf tensor that requires grad cannot be sent; call `detach()` on it",
        )),
    }
}

fn view_or_raise<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let torch = torch(py)?;
    if !tensor.device().is_host() {
        binding::expect_current_stream(py, tensor.device())?;
    }
    torch.view(py, tensor)?.ok_or_else(|| {
        UnsupportedError::new_err(format!("this release of torch cannot view {tensor:?}"))
    })
}

/// A torch tensor over the same memory, even if that is frozen.
#[pyfunction]
pub fn to_torch<'py>(py: Python<'py>, tensor: &tensor::Tensor) -> PyResult<Bound<'py, PyAny>> {
    view_or_raise(py, &tensor.inner)
}

/// An uninitialised torch tensor in memory that can be lent.
#[pyfunction]
#[pyo3(signature = (shape, dtype, device=None, pool=None))]
pub fn empty_torch<'py>(
    shape: Shape,
    dtype: &Bound<'py, PyAny>,
    device: Option<&Bound<'py, PyAny>>,
    pool: Option<&Pool>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, Shape(mut shape)) = (dtype.py(), shape);
    let dtype = torch(py)?.our_dtype(dtype)?;
    if let (DType::F4, Some(pairs)) = (dtype, shape.last_mut()) {
        *pairs = pairs.saturating_mul(2);
    }
    let pool = pool::choose(device, pool, Device::CPU)?;
    view_or_raise(py, &tensor::allocate(py, &pool, dtype, &shape)?)
}

/// A copy of a torch tensor of bytes in memory that can be lent. On a device it is made by torch,
/// which need not go through the host.
#[pyfunction]
#[pyo3(signature = (source, pool=None))]
pub fn lent_copy<'py>(
    source: &Bound<'py, PyAny>,
    pool: Option<&Pool>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = source.py();
    let device = source.getattr(intern!(py, "device"))?;
    if devices::parse(&device)?.is_host() {
        return to_torch(py, &tensor::copy_of(source, Some(&device), false, pool)?);
    }
    let pool = pool::choose(Some(&device), pool, Device::CPU)?;
    let lent = tensor::allocate(py, &pool, DType::U8, &[source.len()?])?;
    let copy = view_or_raise(py, &lent)?.call_method1(intern!(py, "copy_"), (source,))?;
    // The caller frees the source, which torch may then reuse on another stream.
    py.detach(|| lent.storage().synchronize()).or_raise()?;
    crate::stats::count_copy(lent.nbytes());
    Ok(copy)
}

/// Makes `storage`, which has been moved onto lent memory, torch's object for that memory.
#[pyfunction]
pub fn note_torch_storage(storage: &Bound<'_, PyAny>) -> PyResult<()> {
    let device = devices::parse(&storage.getattr(intern!(storage.py(), "device"))?)?;
    let (address, len) = extent_of(storage)?;
    match exposure::find(device, address) {
        Some((ours, 0)) if ours.len() == len => torch(storage.py())?.note(storage, device, address),
        _ => Err(InvalidError::new_err("the torch storage is not the whole of a lent storage")),
    }
}
