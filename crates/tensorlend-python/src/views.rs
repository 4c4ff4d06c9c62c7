//! Views of the tensors of a model, for serving, assigning and broadcasting. None of them copies.

use pyo3::prelude::*;
use tensorlend::serving::internal as serving;

use crate::error::OrRaise;
use crate::tensor::Tensor;

/// `tensors`, with each frozen one on the host replaced by a view whose writes stay private.
#[pyfunction]
pub fn copy_on_write(tensors: Vec<PyRef<'_, Tensor>>) -> PyResult<Vec<Tensor>> {
    let mut tensors: Vec<_> = tensors.iter().map(|it| it.inner.clone()).collect();
    serving::make_private(&mut tensors).or_raise()?;
    Ok(tensors.into_iter().map(Tensor::from).collect())
}
