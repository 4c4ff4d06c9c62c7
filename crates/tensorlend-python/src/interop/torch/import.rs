//! Viewing torch tensors as ours.

use pyo3::intern;
use pyo3::prelude::*;
use storage_channel::object::Framework;
use storage_core::backend::{Backend, backend};
use storage_core::{DType, Device};

use super::api::{TORCH, Torch, storage_of};
use super::readers;
use crate::arguments::Shape;
use crate::devices::{self, naming, streams};
use crate::error::{UnsupportedError, type_name};
use crate::exposure;
use crate::interop::foreign::{Foreign, Layout};

/// A view that stays readable even if another thread moves the storage. `None` for other objects.
pub fn import(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Foreign>> {
    let Some((foreign, tensor)) = describe(tensor)? else { return Ok(None) };
    let Layout { device, address, .. } = *foreign.layout();
    if exposure::find(device, address).is_some() {
        return Ok(Some(foreign));
    }
    let reading = readers::begin(storage_of(&tensor)?);
    // The address is read again, since a move just before `begin` may have freed the old memory.
    let address = tensor.call_method0(intern!(tensor.py(), "data_ptr"))?.extract()?;
    Ok(Some(foreign.at(address, reading)))
}

/// `view`, which is `tensor`, in a form whose copy stays on its device: torch's kernel gathers a
/// strided one, which a back end can do only on the host.
pub fn gather_on_device(tensor: &Bound<'_, PyAny>, view: Foreign) -> PyResult<Foreign> {
    let py = tensor.py();
    let is_torchs = !matches!(view.framework, Framework::None | Framework::NumPy);
    if !is_torchs || !backend(view.layout().device.backend()).is_ok_and(Backend::can_copy) {
        return Ok(view);
    }
    if tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()? {
        return Ok(view);
    }
    if let (Some(lent), Some(stream)) = (view.lent(), view.stream) {
        streams::prepare_for(py, lent.storage(), stream)?;
    }
    let Some(gathered) = import(&tensor.call_method0("detach")?.call_method0("contiguous")?)?
    else {
        return Ok(view);
    };
    // Callers tell tensors apart by their addresses, so the source's must not be reused meanwhile.
    let address = gathered.layout().address;
    Ok(gathered.at(address, view))
}

/// A view that is valid until its storage moves, and the torch tensor that has its bytes.
pub(super) fn describe<'py>(
    tensor: &Bound<'py, PyAny>,
) -> PyResult<Option<(Foreign, Bound<'py, PyAny>)>> {
    let py = tensor.py();
    let Some(torch) = TORCH.if_imported(py)? else { return Ok(None) };
    let is_parameter = tensor.get_type().is(&torch.parameter);
    if !is_parameter && !tensor.get_type().is(&torch.tensor) {
        return match tensor.is_instance(torch.tensor.bind(py))? {
            true => refuse(format!("the tensor subclass {}", type_name(tensor))),
            false => Ok(None),
        };
    }
    let (device, dtype, Shape(shape)) = metadata(torch, tensor)?;
    let framework = match (is_parameter, tensor.getattr(intern!(py, "requires_grad"))?.is_truthy()?)
    {
        (false, false) => Framework::Torch,
        (false, true) => Framework::TorchWithGrad,
        (true, false) => Framework::TorchParameter,
        (true, true) => Framework::TorchParameterWithGrad,
    };
    let stream = (!device.is_host()).then(|| devices::torch::expect_current_stream(py, device));
    let (stream, tensor) = (stream.transpose()?, resolve(tensor, dtype)?);
    let Shape(strides) = tensor.call_method0(intern!(py, "stride"))?.extract()?;
    let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
    let mut layout = Layout { device, address, dtype, shape, strides };
    if dtype == DType::F4 {
        layout.unpack_pairs().map_err(UnsupportedError::new_err)?;
    }
    let mut foreign = Foreign::new(layout, framework, tensor.clone().unbind());
    foreign.stream = stream;
    Ok(Some((foreign, tensor)))
}

/// A dense tensor's device, dtype and shape, as torch counts it.
pub fn metadata(torch: &Torch, tensor: &Bound<'_, PyAny>) -> PyResult<(Device, DType, Shape)> {
    let py = tensor.py();
    let is = |name| tensor.getattr(name)?.is_truthy();
    let torch_layout = tensor.getattr(intern!(py, "layout"))?;
    if is(intern!(py, "is_nested"))? {
        return refuse("a nested tensor".into());
    } else if !torch_layout.is(&torch.strided) {
        return refuse(format!("a tensor of layout {torch_layout}"));
    }
    let dtype = torch.our_dtype(&tensor.getattr(intern!(py, "dtype"))?)?;
    let device = match is(intern!(py, "is_cpu"))? {
        true => Device::CPU,
        false => naming::parse(&tensor.getattr(intern!(py, "device"))?)?,
    };
    Ok((device, dtype, tensor.getattr(intern!(py, "shape"))?.extract()?))
}

fn refuse<T>(what: String) -> PyResult<T> {
    Err(UnsupportedError::new_err(format!("{what} is not supported")))
}

/// Applies a lazy conjugation or negation, which the bytes do not show.
fn resolve<'py>(tensor: &Bound<'py, PyAny>, dtype: DType) -> PyResult<Bound<'py, PyAny>> {
    let (py, mut tensor) = (tensor.py(), tensor.clone());
    if matches!(dtype, DType::C64 | DType::C128) {
        tensor = tensor.call_method0(intern!(py, "resolve_conj"))?;
    }
    match tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        true => tensor.call_method0(intern!(py, "resolve_neg")),
        false => Ok(tensor),
    }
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
