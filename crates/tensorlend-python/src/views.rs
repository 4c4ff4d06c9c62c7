//! Views of the tensors of a model, for serving, assigning and broadcasting. None of them copies.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use pyo3::prelude::*;
use storage_core::DType;
use storage_core::internal::is_plain_bytes;
use tensorlend::serving::internal as serving;

use crate::error::{OrRaise, UnsupportedError};
use crate::source::{Source, expect_tensor};
use crate::tensor::Tensor;

/// Any library's tensors as ours, with each set of tied ones only once, and the position there of
/// every tensor. The names are for errors.
#[pyfunction]
pub fn distinct(
    py: Python<'_>,
    tensors: Vec<(String, Bound<'_, PyAny>)>,
) -> PyResult<(Vec<Tensor>, Vec<usize>)> {
    // Private memory gets a new storage at each import, so its ties show only in its addresses.
    let mut foreign = HashMap::new();
    let mut import = |object| match expect_tensor(object)? {
        Source::Ours(tensor) => Ok(tensor),
        Source::Foreign(view) => match foreign.entry(view.layout().clone()) {
            Entry::Occupied(known) => Ok(storage_core::Tensor::clone(known.get())),
            Entry::Vacant(new) => Ok(new.insert(Source::Foreign(view).into_tensor()?).clone()),
        },
    };
    let mut all = Vec::new();
    for (name, object) in &tensors {
        all.push(import(object).map_err(|error: PyErr| {
            match error.is_instance_of::<UnsupportedError>(py) {
                true => {
                    PyErr::from_type(error.get_type(py), format!("{name:?}: {}", error.value(py)))
                }
                false => error,
            }
        })?);
    }
    let (kept, positions) = serving::distinct(&all);
    Ok((kept.into_iter().cloned().map(Tensor::from).collect(), positions))
}

/// The elements of a tensor as one row of bytes, if they lie in order.
#[pyfunction]
pub fn as_bytes(tensor: &Tensor) -> PyResult<Option<Tensor>> {
    let tensor = &tensor.inner;
    let (storage, span) = (tensor.storage().clone(), tensor.span());
    let bytes =
        || storage_core::Tensor::strided(storage, DType::U8, &[span.len()], &[1], span.start);
    is_plain_bytes(tensor).then(|| bytes().map(Tensor::from)).transpose().or_raise()
}

/// `tensors`, with each frozen one on the host replaced by a view whose writes stay private.
#[pyfunction]
pub fn copy_on_write(tensors: Vec<PyRef<'_, Tensor>>) -> PyResult<Vec<Tensor>> {
    let mut tensors: Vec<_> = tensors.iter().map(|it| it.inner.clone()).collect();
    serving::make_private(&mut tensors).or_raise()?;
    Ok(tensors.into_iter().map(Tensor::from).collect())
}
