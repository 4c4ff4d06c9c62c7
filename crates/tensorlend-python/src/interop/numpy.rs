//! NumPy, through the array interface.

use pyo3::exceptions::PyAttributeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use storage_channel::object::Framework;
use storage_core::{DType, Device, Sharing, Tensor};

use super::array_struct;
use super::foreign::{Foreign, Layout};
use super::library::Library;
use crate::arguments::{Dims, Shape};
use crate::error::{UnsupportedError, type_name};

struct NumPy {
    ndarray: Py<PyAny>,
    memmap: Py<PyAny>,
    scalars: Py<PyAny>,
    array: Py<PyAny>,
    asarray: Py<PyAny>,
    /// Before 1.23, an array does not keep the capsule of `__array_struct__`.
    keeps_capsules: bool,
}

static NUMPY: Library<NumPy> = Library::new("numpy", |numpy| {
    let get = |name| numpy.getattr(name).map(Bound::unbind);
    let scalars = [get("bool_")?, get("integer")?, get("inexact")?];
    let version: String = numpy.getattr("__version__")?.extract()?;
    let release = version.split('.').map_while(|number| number.parse::<u32>().ok());
    Ok(NumPy {
        keeps_capsules: release.ge([1, 23]),
        ndarray: get("ndarray")?,
        memmap: get("memmap")?,
        scalars: PyTuple::new(numpy.py(), scalars)?.into_any().unbind(),
        array: get("array")?,
        asarray: get("asarray")?,
    })
});

/// Type strings without their byte order.
const TYPES: [(DType, &str); 14] = [
    (DType::Bool, "b1"),
    (DType::U8, "u1"),
    (DType::I8, "i1"),
    (DType::U16, "u2"),
    (DType::I16, "i2"),
    (DType::U32, "u4"),
    (DType::I32, "i4"),
    (DType::U64, "u8"),
    (DType::I64, "i8"),
    (DType::F16, "f2"),
    (DType::F32, "f4"),
    (DType::F64, "f8"),
    (DType::C64, "c8"),
    (DType::C128, "c16"),
];

const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };

/// Importing this package teaches NumPy the narrow floats, under the names that we have for them.
static ML_DTYPES: Library<Py<PyModule>> = Library::new("ml_dtypes", |it| Ok(it.clone().unbind()));

/// `None` if NumPy cannot view the tensor. `ml_dtypes` pads numbers of under 8 bits, and we do not.
fn type_string(py: Python<'_>, tensor: &Tensor) -> PyResult<Option<String>> {
    let dtype = tensor.dtype();
    Ok(match TYPES.iter().find(|(known, _)| *known == dtype) {
        _ if !tensor.device().is_host() || dtype.bits() < 8 => None,
        Some((_, name)) => Some(format!("{NATIVE_ORDER}{name}")),
        None => {
            let has_it = |module: &&Py<PyModule>| module.getattr(py, dtype.name()).is_ok();
            ML_DTYPES.if_imported(py)?.filter(has_it).map(|_| dtype.name().into())
        }
    })
}

/// Our dtype for NumPy's, whose type string is `name`.
fn our_dtype(theirs: &Bound<'_, PyAny>, name: &str) -> PyResult<DType> {
    if let Some(&(dtype, _)) = TYPES.iter().find(|(_, known)| name.get(1..) == Some(known)) {
        return Ok(dtype);
    }
    let by_name = theirs.getattr("name")?.extract::<String>()?.parse::<DType>().ok();
    by_name
        .filter(|dtype| dtype.bits() >= 8)
        .ok_or_else(|| UnsupportedError::new_err(format!("NumPy dtype {theirs} is not supported")))
}

/// The value of `__array_interface__`.
pub fn interface<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    address: impl FnOnce() -> PyResult<usize>,
) -> PyResult<Bound<'py, PyDict>> {
    let name = type_string(py, tensor)?.ok_or_else(|| {
        let (dtype, device) = (tensor.dtype(), tensor.device());
        let remedy =
            if device.is_host() && dtype.bits() >= 8 { " until ml_dtypes is imported" } else { "" };
        UnsupportedError::new_err(format!("NumPy cannot view {dtype} on {device}{remedy}"))
    })?;
    let width = tensor.dtype().bits() / 8;
    let strides = PyTuple::new(py, tensor.strides().iter().map(|stride| stride * width))?;
    let is_frozen = tensor.storage().sharing() == Sharing::Frozen;
    let interface = PyDict::new(py);
    interface.set_item(intern!(py, "version"), 3)?;
    interface.set_item(intern!(py, "typestr"), name)?;
    interface.set_item(intern!(py, "shape"), PyTuple::new(py, tensor.shape())?)?;
    interface.set_item(intern!(py, "strides"), strides)?;
    interface.set_item(intern!(py, "data"), (address()?, is_frozen))?;
    Ok(interface)
}

/// The value of `__array_struct__`. `expose` gives a new view of the tensor, and its address. Without
/// this attribute NumPy goes on to `__array_interface__`, which also has the errors.
pub fn interface_struct<'py, V: Send>(
    py: Python<'py>,
    tensor: &Tensor,
    expose: impl FnOnce() -> PyResult<(V, usize)>,
) -> PyResult<Bound<'py, PyAny>> {
    // Only `freeze` needs arrays to be counted. Without a capsule, an array's `base` is its tensor.
    let storage = tensor.storage();
    let is_wanted = storage.sharing() != Sharing::Frozen
        && storage.route().is_none()
        && NUMPY.if_imported(py)?.is_some_and(|numpy| numpy.keeps_capsules);
    match if is_wanted { type_string(py, tensor)? } else { None } {
        Some(name) => array_struct::capsule(py, tensor, &name, expose()?),
        None => Err(PyAttributeError::new_err("__array_struct__")),
    }
}

/// A NumPy array over `tensor`, made from the object that `wrap` returns. `None` if NumPy is not
/// installed or cannot view the tensor.
pub fn received<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    wrap: impl FnOnce() -> PyResult<Bound<'py, PyAny>>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    if TYPES.iter().all(|(known, _)| *known != tensor.dtype()) {
        ML_DTYPES.get(py)?;
    }
    let (Some(numpy), Some(_)) = (NUMPY.get(py)?, type_string(py, tensor)?) else {
        return Ok(None);
    };
    numpy.asarray.bind(py).call1((wrap()?,)).map(Some)
}

/// The Python number for a NumPy number.
pub fn scalar<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    let Some(numpy) = NUMPY.if_imported(py)? else { return Ok(None) };
    let is_number = |object: &Bound<'_, PyAny>| object.is_instance(numpy.scalars.bind(py));
    if !is_number(object)? {
        return Ok(None);
    }
    // A long double has no Python counterpart, so its `item` returns another NumPy number.
    let item = object.call_method0(intern!(py, "item"))?;
    Ok((!is_number(&item)?).then_some(item))
}

pub fn import(array: &Bound<'_, PyAny>) -> PyResult<Option<Foreign>> {
    let py = array.py();
    let Some(numpy) = NUMPY.if_imported(py)? else { return Ok(None) };
    if !array.is_instance(numpy.ndarray.bind(py))? {
        return Ok(None);
    }
    if !array.get_type().is(&numpy.ndarray) && !array.get_type().is(&numpy.memmap) {
        let name = type_name(array);
        let reason = format!("a {name} is more than its elements; pass `numpy.asarray` of it");
        return Err(UnsupportedError::new_err(reason));
    }
    let numpy_dtype = array.getattr(intern!(py, "dtype"))?;
    let name: String = numpy_dtype.getattr(intern!(py, "str"))?.extract()?;
    let dtype = our_dtype(&numpy_dtype, &name)?;
    let width = dtype.bits() / 8;
    let in_elements = |bytes: isize| {
        usize::try_from(bytes).ok().filter(|bytes| bytes % width == 0).map(|bytes| bytes / width)
    };
    let strides: Vec<isize> = array.getattr(intern!(py, "strides"))?.extract()?;
    let strides: Option<Dims> = strides.into_iter().map(in_elements).collect();
    let Some(strides) = strides.filter(|_| name.starts_with([NATIVE_ORDER, '|'])) else {
        // The array is reversed, byte-swapped or a field of a record, so NumPy must copy it first.
        let options = PyDict::new(py);
        options.set_item("order", "C")?;
        return import(&numpy.array.bind(py).call((array, dtype.name()), Some(&options))?);
    };
    let data = array.getattr(intern!(py, "__array_interface__"))?.get_item(intern!(py, "data"))?;
    let Shape(shape) = array.getattr(intern!(py, "shape"))?.extract()?;
    let address = data.get_item(0)?.extract()?;
    let layout = Layout { device: Device::CPU, address, dtype, shape, strides };
    Ok(Some(Foreign::new(layout, Framework::NumPy, array.clone().unbind())))
}
