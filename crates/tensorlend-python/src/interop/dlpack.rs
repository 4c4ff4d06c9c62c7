//! DLPack's Python protocol, both ways. The descriptors are those of `tensorlend::dlpack`.
#![allow(unsafe_code, reason = "vouches for deleters and the default stream")]

use dlpark::ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned};
pub use dlpark::python::ExportRequest;
use dlpark::python::consumer::stream::{DlpackStream, StreamArg};
use dlpark::python::{ExportAbi, ImportRequest, ImportedDlpack};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use pyo3::{IntoPyObjectExt, intern};
use storage_channel::object::Framework;
use storage_core::{Error, Sharing, Tensor};
use tensorlend::dlpack::internal::{Guard, describe, layout_of};

use super::foreign::Foreign;
use crate::allocation;
use crate::devices::{naming, streams};
use crate::error::{CopyWarning, IntoException, UnsupportedError, type_name};

/// Answers `__dlpack__`.
pub fn export<'py>(
    py: Python<'py>,
    source: &Tensor,
    request: &ExportRequest<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let elsewhere = request.device().filter(|asked| *asked != naming::to_dlpack(source.device()));
    let device = elsewhere.map_or(Ok(source.device()), naming::from_dlpack);
    let device = device.map_err(|error| PyBufferError::new_err(error.value(py).to_string()))?;
    let refuse = |why: &str| {
        let text = format!("DLPack cannot describe memory on {device}: {why}");
        Err(PyBufferError::new_err(text))
    };
    // A vendor's device that is not bound to torch has no DLPack type that leads back to it.
    if !device.is_host() && naming::from_dlpack(naming::to_dlpack(device)).ok() != Some(device) {
        refuse("ask for a copy on the host, or call tensorlend.torch.bind")?;
    }
    let check_address = |tensor: &Tensor| match tensor.storage().device_address() {
        Ok(None) if !device.is_host() && tensor.device() == device && tensor.nbytes() > 0 => {
            refuse("it has no addresses, so ask for a copy on the host")
        }
        _ => Ok(()),
    };
    check_address(source)?;
    let stream = streams::of_consumer(device, request.stream())?;
    let (moves, is_frozen) =
        (device != source.device(), source.storage().sharing() == Sharing::Frozen);
    let never_writes = is_frozen && source.device().is_host() && is_called_by_jax(py);
    let copy = match request.copy() {
        Some(false) if moves => {
            let reason = format!("{source:?} needs a copy to reach {device}");
            return Err(PyBufferError::new_err(reason));
        }
        Some(false) => None,
        None if !moves && (!is_frozen || never_writes) => None,
        asked => {
            if asked.is_none() && !moves {
                let text = c"a frozen tensor was copied; pass copy=False for a read-only alias";
                PyErr::warn(py, &py.get_type::<CopyWarning>(), text, 1)?;
            }
            let pool = allocation::default_pool(device)?;
            Some(allocation::copy(py, source, &pool, Sharing::Writable)?)
        }
    };
    let (tensor, flags) = match &copy {
        Some(copy) => (copy, DlpackFlags::IS_COPIED),
        None if is_frozen => (source, DlpackFlags::READ_ONLY),
        None => (source, DlpackFlags::empty()),
    };
    check_address(tensor)?;
    if let Some(stream) = stream {
        streams::prepare_for(py, tensor.storage(), stream)?;
    }
    match request.abi() {
        ExportAbi::Versioned => {
            let managed = manage::<DLManagedTensorVersioned>(tensor, flags, None)?;
            Ok(managed.into_pyobject(py)?.into_any())
        }
        ExportAbi::Legacy if flags == DlpackFlags::READ_ONLY && !never_writes => {
            Err(PyBufferError::new_err("DLPack before 1.0 cannot mark a tensor as read-only"))
        }
        ExportAbi::Legacy => capsule(py, tensor, None),
    }
}

/// JAX's arrays are immutable, but it passes on neither its caller's `copy` nor a version that has
/// the read-only flag. So it can be told from a consumer that writes only by its name.
fn is_called_by_jax(py: Python<'_>) -> bool {
    let caller = || -> PyResult<String> {
        let frame = py.import("sys")?.call_method0("_getframe")?;
        frame.getattr("f_globals")?.get_item("__name__")?.extract()
    };
    caller().is_ok_and(|module| module.starts_with("jax."))
}

/// An unversioned capsule, which every release of torch takes. It always aliases `tensor`. Its
/// deleter drops `guard` before it lets go of the storage.
pub fn capsule<'py>(py: Python<'py>, tensor: &Tensor, guard: Guard) -> PyResult<Bound<'py, PyAny>> {
    Ok(manage::<DLManagedTensor>(tensor, DlpackFlags::empty(), guard)?
        .into_pyobject(py)?
        .into_any())
}

fn manage<M: ManagedTensorBase>(
    tensor: &Tensor,
    flags: DlpackFlags,
    guard: Guard,
) -> PyResult<Managed<M>> {
    describe(tensor, flags, guard).map_err(|error| match error {
        Error::Invalid { reason, .. } => PyBufferError::new_err(reason),
        error => error.into_exception(),
    })
}

/// Releases an imported tensor when dropped.
struct Imported(#[expect(dead_code, reason = "held for its drop")] dlpark::AllocationDeleter);

// SAFETY: DLPack lets a deleter run on any thread, and nothing else is done with it.
unsafe impl Send for Imported {}
// SAFETY: a shared reference gives no access.
unsafe impl Sync for Imported {}

/// A device's default stream, by the number that `__dlpack__` takes for it. A producer is given it
/// explicitly, since not all of them order that stream after their work when they are given none.
struct DefaultStream(u64);

// SAFETY: a device's default stream always exists.
unsafe impl DlpackStream for DefaultStream {
    fn as_python_arg(&self, py: Python<'_>, _: DLDevice) -> PyResult<StreamArg> {
        self.0.into_py_any(py).map(StreamArg::from_python_object)
    }
}

fn take(object: &Bound<'_, PyAny>) -> PyResult<ImportedDlpack> {
    let (py, request) = (object.py(), ImportRequest::new(object.as_borrowed())?);
    let backend = request.device().ok().and_then(|it| naming::backend_of(it.device_type));
    let number = backend.and_then(|backend| backend.dlpack_default_streams().first().copied());
    match request.import(number.map(DefaultStream).as_ref().map(|stream| stream as _), None) {
        // A producer from before DLPack 1.0 takes no `max_version`.
        Err(error) if error.is_instance_of::<PyTypeError>(py) => {
            let stream = number.map(|number| [("stream", number)].into_py_dict(py)).transpose()?;
            let capsule = object.call_method(intern!(py, "__dlpack__"), (), stream.as_ref())?;
            ImportRequest::new(capsule.as_borrowed())?.import(None, None)
        }
        result => result,
    }
}

/// The view of any object with `__dlpack__`.
pub fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<Foreign>> {
    if !object.get_type().hasattr(intern!(object.py(), "__dlpack__"))? {
        return Ok(None);
    }
    let refuse = |reason: &dyn std::fmt::Display| {
        UnsupportedError::new_err(format!("cannot take the {}: {reason}", type_name(object)))
    };
    let imported = take(object)?;
    let view = imported.validate().map_err(|error| refuse(&error))?;
    let device = naming::from_dlpack(view.device())?;
    let layout = layout_of(&view, imported.flags(), device).map_err(|reason| refuse(&reason))?;
    Ok(Some(Foreign::new(layout, Framework::None, Imported(imported.into_deleter()))))
}
