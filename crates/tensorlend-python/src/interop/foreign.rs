//! Another library's view of memory, which is either ours already or private to this process.
#![allow(unsafe_code, reason = "takes other libraries' word for their addresses")]

use pyo3::prelude::*;
use storage_channel::object::Framework;
use storage_core::{DType, Storage, Stream, Tensor};
pub use tensorlend::dlpack::internal::{Layout, in_pairs};

use super::owner::Owner;
use crate::allocation;
use crate::devices::{adoption, streams};
use crate::error::{InvalidError, OrRaise};

pub struct Foreign {
    layout: Layout,
    pub framework: Framework,
    /// The stream after whose work the elements are ready. `None` on the host.
    pub(super) stream: Option<Stream>,
    owner: Box<dyn Send + Sync>,
}

impl Foreign {
    /// `owner` must keep the memory that `layout` describes readable. The protocol that supplied
    /// the layout promises this, and it cannot be checked.
    pub(super) fn new(
        layout: Layout,
        framework: Framework,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let stream = (!layout.device.is_host()).then_some(Stream::DEFAULT);
        Self { layout, framework, stream, owner: Box::new(owner) }
    }

    /// The same view at `address`, which stays readable while both `keeper` and the owner live.
    pub(super) fn at(self, address: usize, keeper: impl Send + Sync + 'static) -> Self {
        let layout = Layout { address, ..self.layout };
        Self { layout, owner: Box::new((self.owner, keeper)), ..self }
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The view as one of our tensors, if its memory is in one of our storages.
    pub fn lent(&self) -> Option<Tensor> {
        let tensor = self.layout.lent()?;
        if let Some(stream) = self.stream {
            streams::record(tensor.storage(), stream);
        }
        Some(tensor)
    }

    /// The view as storage that cannot be lent, so that sending it makes one reported copy.
    pub fn into_private(self) -> PyResult<Tensor> {
        let is_host = self.layout.device.is_host();
        self.into_tensor(|storage| if is_host { Ok(storage) } else { adoption::private(storage) })
    }

    /// The view as device storage that can be lent in place.
    pub fn into_adopted(self) -> PyResult<Tensor> {
        if self.layout.device.is_host() {
            let reason = "private host memory cannot be lent where it is; `tensor` makes a copy";
            return Err(InvalidError::new_err(reason));
        }
        self.into_tensor(Ok)
    }

    fn into_tensor(self, wrap: impl FnOnce(Storage) -> PyResult<Storage>) -> PyResult<Tensor> {
        let layout = self.layout;
        if layout.is_empty() {
            let pool = allocation::default_pool(layout.device)?;
            let empty = Python::attach(|py| allocation::allocate(py, &pool, DType::U8, &[0]))?;
            return layout.over(empty.storage().clone()).or_raise();
        }
        // SAFETY: the owner keeps the span valid, as `new` requires.
        let storage = wrap(unsafe { adoption::writable(&layout, Owner::boxed(self.owner)) }?)?;
        if let Some(stream) = self.stream {
            storage.record_stream(stream);
        }
        layout.over(storage).or_raise()
    }
}
