//! NumPy's array interface in its C form, `__array_struct__`.
//!
//! An array keeps this form's capsule, and so the storage counts it as a view for exactly as long as
//! it lives. Through `__array_interface__` it keeps only the `Tensor`, which cannot tell when it ends.
#![allow(unsafe_code, reason = "makes a capsule without a name, which NumPy requires")]

use std::ffi::{c_char, c_int};
use std::ptr;

use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyString;
use storage_core::Tensor;

const NOT_SWAPPED: c_int = 0x200;
const WRITEABLE: c_int = 0x400;
const HAS_DESCR: c_int = 0x800;

/// NumPy's `PyArrayInterface`, and after it what its pointers need.
#[repr(C)]
struct Interface<V> {
    two: c_int,
    rank: c_int,
    kind: c_char,
    width: c_int,
    flags: c_int,
    shape: *const usize,
    strides: *const usize,
    data: *mut u8,
    descr: *mut ffi::PyObject,

    dims: Vec<usize>,
    type_name: Option<Py<PyString>>,
    view: V,
}

/// Describes the writable `tensor`, whose first element stays at `address` while `view` lives.
/// `type_string` is one such as `<f4`, or a name that `ml_dtypes` has taught NumPy.
pub fn capsule<'py, V: Send>(
    py: Python<'py>,
    tensor: &Tensor,
    type_string: &str,
    (view, address): (V, usize),
) -> PyResult<Bound<'py, PyAny>> {
    let (rank, width) = (tensor.shape().len(), tensor.dtype().bits() / 8);
    let strides = tensor.strides().iter().map(|stride| stride.wrapping_mul(width));
    let dims: Vec<_> = tensor.shape().iter().copied().chain(strides).collect();
    let (kind, type_name) = match type_string.as_bytes() {
        [b'<' | b'>', kind, ..] => (*kind, None),
        _ => (b'V', Some(PyString::new(py, type_string).unbind())),
    };
    let interface = Box::into_raw(Box::new(Interface {
        two: 2,
        rank: rank as c_int,
        kind: kind as c_char,
        width: width as c_int,
        flags: NOT_SWAPPED | WRITEABLE | if type_name.is_some() { HAS_DESCR } else { 0 },
        shape: dims.as_ptr(),
        strides: dims[rank..].as_ptr(),
        data: ptr::with_exposed_provenance_mut(address),
        descr: type_name.as_ref().map_or(ptr::null_mut(), Py::as_ptr),
        dims,
        type_name,
        view,
    }));
    // SAFETY: the capsule takes the box over, and `free` is for its type. After a failure the box is
    // still this function's.
    unsafe {
        let capsule = ffi::PyCapsule_New(interface.cast(), ptr::null(), Some(free::<V>));
        Bound::from_owned_ptr_or_err(py, capsule).inspect_err(|_| drop(Box::from_raw(interface)))
    }
}

unsafe extern "C" fn free<V>(capsule: *mut ffi::PyObject) {
    // SAFETY: Python calls this once, for a capsule that `capsule` made around such a box.
    drop(unsafe {
        Box::from_raw(ffi::PyCapsule_GetPointer(capsule, ptr::null()).cast::<Interface<V>>())
    });
}
