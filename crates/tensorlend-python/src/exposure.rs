//! The storages whose addresses other libraries have, and torch's objects for them.

use pyo3::prelude::*;
use pyo3::types::PyWeakrefReference;
use storage_core::{Device, Storage};
use tensorlend::dlpack::internal;
pub use tensorlend::dlpack::internal::{Exposure, find};

use crate::error::OrRaise;

/// Where other libraries see the first byte of `storage`.
#[inline]
pub fn address(storage: &Storage) -> PyResult<usize> {
    internal::address(storage).or_raise()
}

/// The torch storage that was noted for the storage that starts at `address`, if it lives.
pub fn torch_storage(py: Python<'_>, device: Device, address: usize) -> Option<Bound<'_, PyAny>> {
    let clone = |weak: &Py<PyWeakrefReference>| weak.clone_ref(py);
    internal::read_note(device, address, clone)?.into_bound(py).upgrade()
}

/// Notes torch's object for the whole storage, which all of its torch views in this process share.
pub fn note_torch_storage(device: Device, address: usize, weak: Py<PyWeakrefReference>) {
    internal::set_note(device, address, weak);
}
