//! Our tensors as torch's.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyWeakrefReference};
use storage_channel::object::Framework;
use storage_core::{DType, Device, Storage, Tensor};

use super::api::{TORCH, Torch, extent_of, storage_of, torch};
use crate::arguments::Dims;
use crate::devices::{binding, streams};
use crate::error::UnsupportedError;
use crate::exposure;
use crate::interop::dlpack;
use crate::interop::foreign::in_pairs;

impl Torch {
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
        let address = exposure::address(storage)?;
        let Some(known) = exposure::torch_storage(py, storage.device(), address) else {
            return Ok(None);
        };
        Ok((extent_of(&known)? == (address, storage.len())).then_some(known))
    }

    /// `tensor` must cover its storage.
    fn first_view<'py>(&self, py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
        let view = self.from_dlpack.bind(py).call1((dlpack::capsule(py, tensor)?,))?;
        let (device, address) = (tensor.device(), exposure::address(tensor.storage())?);
        if exposure::find(device, address).is_some() {
            self.note(&storage_of(&view)?, device, address)?;
        }
        Ok(view)
    }

    /// torch calls only its own kind of memory shared, and `share_memory_` would move ours into
    /// that, away from the other holders. A storage's object lives as long as the storage, so
    /// attributes on it set both right. Calling the weak reference returns the storage.
    pub(super) fn note(
        &self,
        storage: &Bound<'_, PyAny>,
        device: Device,
        address: usize,
    ) -> PyResult<()> {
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

/// A torch tensor over the same memory, even if that is frozen.
pub fn view<'py>(py: Python<'py>, tensor: &Tensor) -> PyResult<Bound<'py, PyAny>> {
    let torch = torch(py)?;
    if !tensor.device().is_host() {
        binding::expect_current_stream(py, tensor.device())?;
    }
    torch.view(py, tensor)?.ok_or_else(|| {
        UnsupportedError::new_err(format!("this release of torch cannot view {tensor:?}"))
    })
}
