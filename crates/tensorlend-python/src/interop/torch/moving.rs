//! Moving an ordinary host storage in place, which every `put` of a new tensor does.
//!
//! `torch/_sharing.py` does the same for every other storage, at several times the cost.

use pyo3::intern;
use pyo3::prelude::*;
use storage_channel::object::Framework;
use storage_core::{DType, Device, Sharing};

use super::{extent_of, import, storage_of, torch};
use crate::interop::{Foreign, Layout, dlpack};
use crate::tensor::{self, Dims, Tensor};
use crate::{devices, pool};

/// `find`, after moving the tensor's storage into the default pool if it is an ordinary one. No two
/// threads may do so at once.
#[pyfunction]
pub fn find_or_move(tensor: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    let Some(foreign) = import(tensor)? else { return Ok(None) };
    let lent = foreign.lent();
    if lent.is_some() || !foreign.layout().device.is_host() {
        return Ok(lent.map(Tensor::from));
    }
    let (py, storage) = (tensor.py(), storage_of(tensor)?);
    let (address, len) = extent_of(&storage)?;
    let is = |name| storage.call_method0(name)?.is_truthy();
    // An address outside the storage is that of a copy, made to apply a lazy conjugation.
    let offset = foreign.layout().address.wrapping_sub(address);
    if offset >= len || !is(intern!(py, "resizable"))? || is(intern!(py, "is_shared"))? {
        return Ok(None);
    }
    let Some(swap) = storage.getattr_opt(intern!(py, "_swap_data_ptr_"))? else { return Ok(None) };

    let (shape, strides) = (Dims::from_slice(&[len]), Dims::from_slice(&[1]));
    let bytes = Layout { device: Device::CPU, address, dtype: DType::U8, shape, strides };
    let bytes = Foreign::new(bytes, Framework::None, storage.clone().unbind()).into_private()?;
    let copy = tensor::copy(py, &bytes, &pool::default_for(Device::CPU)?, Sharing::Writable)?;
    let torch = torch(py)?;
    swap.call1((storage_of(&torch.from_dlpack.bind(py).call1((dlpack::capsule(py, &copy)?,))?)?,))?;
    torch.note(&storage, Device::CPU, devices::address(copy.storage())?)?;

    let Layout { dtype, shape, strides, .. } = foreign.layout();
    let offset = offset * 8 / dtype.bits();
    let view =
        storage_core::Tensor::strided(copy.storage().clone(), *dtype, shape, strides, offset);
    Ok(view.ok().map(Tensor::from))
}
