//! `Message`, and the report of a send.

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};
use storage_channel::{Kind, Receipt};

use crate::tensor::{Tensor, bytes_of};
use crate::{interop, stats};

/// A payload of bytes and some tensors, as a Rust end sees them. `send` passes one on as it is, and
/// `recv` returns one for every `kind` but 1, the object encoding.
#[pyclass(frozen, module = "tensorlend")]
pub struct Message(pub storage_channel::Message);

/// torch frees a private tensor's memory when it is shared or given new data, so a message that
/// outlives the call takes a snapshot of it.
fn keep(tensor: &Bound<'_, PyAny>) -> PyResult<storage_core::Tensor> {
    match interop::expect_tensor(tensor)? {
        interop::Source::Foreign(view)
            if view.lent().is_none() && tensor.hasattr("untyped_storage")? =>
        {
            let snapshot = tensor.call_method0("detach")?.call_method0("clone")?;
            interop::expect_tensor(&snapshot)?.into_tensor()
        }
        source => source.into_tensor(),
    }
}

#[pymethods]
impl Message {
    #[new]
    #[pyo3(signature = (payload=None, tensors=None, kind=0))]
    pub(super) fn new(
        payload: Option<&Bound<'_, PyAny>>,
        tensors: Option<Vec<Bound<'_, PyAny>>>,
        kind: u32,
    ) -> PyResult<Self> {
        let payload = payload.map(bytes_of).transpose()?;
        let payload = payload.as_ref().map_or(&[][..], |bytes| bytes.as_bytes());
        let tensors = tensors.iter().flatten().map(keep);
        let tensors = tensors.collect::<PyResult<Vec<_>>>()?;
        Ok(Self(storage_channel::Message::new(payload, tensors).with_kind(Kind(kind))))
    }

    /// The bytes, which were copied.
    #[getter]
    fn payload<'py>(&self, py: Python<'py>) -> Bound<'py, PyBytes> {
        PyBytes::new(py, &self.0.payload)
    }

    /// The tensors, which were lent.
    #[getter]
    fn tensors(&self) -> Vec<Tensor> {
        self.0.tensors.iter().cloned().map(Tensor::from).collect()
    }

    /// How the payload is encoded: 0 is raw, and numbers from 256 up are free for applications.
    #[getter]
    fn kind(&self) -> u32 {
        self.0.kind.0
    }

    /// The positions of the tensors that the sender had to copy.
    #[getter]
    fn copied(&self) -> Vec<usize> {
        self.0.copied.clone()
    }

    fn __repr__(&self) -> String {
        let (kind, bytes, tensors) = (self.kind(), self.0.payload.len(), self.0.tensors.len());
        format!("<tensorlend.Message of kind {kind}: {bytes} bytes, {tensors} tensor(s)>")
    }
}

/// Counts a send, and gives its copies as `tensorlend.Copy` records.
pub fn report<'py>(py: Python<'py>, receipt: &Receipt) -> PyResult<Bound<'py, PyTuple>> {
    stats::count_sent(receipt);
    if receipt.copies.is_empty() {
        return Ok(PyTuple::empty(py));
    }
    let record = py.import("tensorlend._reports")?.getattr("Copy")?;
    let copies = receipt.copies.iter().map(|c| record.call1((c.tensor, c.bytes, &c.reason)));
    PyTuple::new(py, copies.collect::<PyResult<Vec<_>>>()?)
}
