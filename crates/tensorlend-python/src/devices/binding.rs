//! Which back ends torch knows, by what name, and its current streams.

use std::borrow::Cow;
use std::sync::OnceLock;

use pyo3::intern;
use pyo3::prelude::*;
use storage_core::{Device, Stream};
use tensorlend::cuda::NAME as CUDA;

use super::streams;
use crate::error::{DeviceError, InvalidError, OrRaise};

/// torch has one PrivateUse1 device, and names it once.
struct Binding {
    backend: &'static str,
    torch_name: String,
    /// From a device's index to its current stream.
    current_stream: Py<PyAny>,
}

/// Set only with the GIL held, so never at a fork.
static BINDING: OnceLock<Binding> = OnceLock::new();

/// Makes `backend` stand behind the PrivateUse1 device, which torch calls `torch_name`. Returns
/// false, and changes nothing, if it does already.
#[pyfunction]
pub fn bind_torch(backend: &str, torch_name: String, current_stream: Py<PyAny>) -> PyResult<bool> {
    let backend = storage_core::backend::backend(backend).or_raise()?.name();
    if [Device::CPU.backend(), CUDA, tensorlend::vulkan::NAME].contains(&backend) {
        return Err(InvalidError::new_err(format!("{backend} is not a vendor's back end")));
    }
    let is_new = BINDING.set(Binding { backend, torch_name, current_stream }).is_ok();
    match self::backend() {
        Some(bound) if bound != backend => Err(InvalidError::new_err(format!(
            "torch has one PrivateUse1 device, and it is already bound to {bound}"
        ))),
        _ => Ok(is_new),
    }
}

/// The back end that is bound to PrivateUse1.
pub fn backend() -> Option<&'static str> {
    BINDING.get().map(|binding| binding.backend)
}

/// Our name for the device that torch, or a caller, calls `name`.
pub fn our_name(name: &str) -> Cow<'_, str> {
    let renamed = BINDING.get().and_then(|binding| {
        let index = name.strip_prefix(&binding.torch_name)?;
        (index.is_empty() || index.starts_with(':')).then(|| format!("{}{index}", binding.backend))
    });
    renamed.map_or(Cow::Borrowed(name), Cow::Owned)
}

pub fn torch_name(device: Device) -> String {
    match BINDING.get().filter(|binding| binding.backend == device.backend()) {
        Some(binding) => format!("{}:{}", binding.torch_name, device.index()),
        None => device.to_string(),
    }
}

/// torch's current stream on a device other than the host, if torch can use that device.
pub fn current_stream(py: Python<'_>, device: Device) -> PyResult<Option<Stream>> {
    let stream = match BINDING.get() {
        Some(binding) if binding.backend == device.backend() => {
            binding.current_stream.bind(py).call1((device.index(),))?
        }
        _ if device.backend() == CUDA => {
            let torch = py.import(intern!(py, "torch"))?;
            // A ROCm build has devices called `cuda` too.
            if torch.getattr(intern!(py, "version"))?.getattr(intern!(py, "cuda"))?.is_none() {
                return Ok(None);
            }
            let cuda = torch.getattr(intern!(py, "cuda"))?;
            match cuda.call_method1(intern!(py, "current_stream"), (device.index(),)) {
                // Its runtime may need a newer driver than we do.
                Err(_) if !cuda.call_method0("is_available")?.is_truthy()? => return Ok(None),
                stream => stream?,
            }
        }
        _ => return Ok(None),
    };
    streams::parse(device, &stream).map(Some)
}

/// [`current_stream`], for a device that a torch tensor is on.
pub fn expect_current_stream(py: Python<'_>, device: Device) -> PyResult<Stream> {
    current_stream(py, device)?.ok_or_else(|| unknown_to_torch(device))
}

fn unknown_to_torch(device: Device) -> PyErr {
    DeviceError::new_err(match device.backend() {
        CUDA => format!("torch cannot use {device}: it needs a CUDA build that suits the driver"),
        tensorlend::vulkan::NAME => format!("torch has no tensors on {device}"),
        name => format!("torch does not know {device}: call tensorlend.torch.bind({name:?})"),
    })
}
