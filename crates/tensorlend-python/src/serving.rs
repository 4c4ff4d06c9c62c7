//! The server under `tensorlend.serve`.

use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::thread;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use storage_channel::Listener;
use storage_checkpoint::{Checkpoint, Loader};
use storage_core::Device;
use tensorlend::serving::internal::{
    Snapshot, raise_descriptor_limit, shorten_backlog, start_dedicated,
};
use tensorlend::{Error, Server};

use crate::arguments::{Shape, parse_dtype};
use crate::channel::options::options_by_path;
use crate::devices::naming;
use crate::devices::shortage::detach_making_room;
use crate::error::{ClosedError, IntoException, OrRaise};
use crate::stats;
use crate::tensor::Tensor;

/// A server, which listens from the start and answers once `load` or `copy` has given it weights.
#[pyclass(module = "tensorlend._native")]
pub struct Serving {
    listener: Option<Listener>,
    server: Option<Server>,
    loader: Loader,
    is_dedicated: bool,
}

#[pymethods]
impl Serving {
    #[new]
    fn new(path: PathBuf, is_dedicated: bool, options: &Bound<'_, PyDict>) -> PyResult<Self> {
        if is_dedicated {
            raise_descriptor_limit();
        }
        // The server's threads have no use for an interrupted call, since they run no handlers.
        let (py, options) = (options.py(), options_by_path(Some(options))?.interruptible(false));
        let listener = py.detach(|| options.listen(path)).or_raise()?;
        shorten_backlog(&listener);
        let loader = Loader::new().sealed(true);
        Ok(Self { listener: Some(listener), server: None, loader, is_dedicated })
    }

    /// Serves the checkpoint at `path`.
    fn load(
        &mut self,
        py: Python<'_>,
        path: PathBuf,
        device: Option<&Bound<'_, PyAny>>,
        dtype: Option<&Bound<'_, PyAny>>,
    ) -> PyResult<()> {
        self.loader = self.loader.clone().device(device.map_or(Ok(Device::CPU), naming::parse)?);
        if dtype.is_some() {
            self.loader = self.loader.clone().dtype(parse_dtype(dtype)?);
        }
        let load = |loader: &Loader| detach_making_room(py, || loader.load(&path)).or_raise();
        self.start(until_signalled(py, &self.loader, load)?)
    }

    /// Serves copies of `sources`, which has a tensor for each place and is read one at a time.
    fn copy(
        &mut self,
        places: Vec<(Bound<'_, PyAny>, Bound<'_, PyAny>, Shape)>,
        sources: &Bound<'_, PyAny>,
        names: BTreeMap<String, usize>,
        metadata: BTreeMap<String, String>,
    ) -> PyResult<()> {
        let py = sources.py();
        let parse = |(device, dtype, shape): &(Bound<'_, PyAny>, Bound<'_, PyAny>, Shape)| {
            Ok((naming::parse(device)?, parse_dtype(Some(dtype))?, shape.0.to_vec()))
        };
        let places = places.iter().map(parse).collect::<PyResult<Vec<_>>>()?;
        let mut snapshot =
            detach_making_room(py, || Snapshot::allocate(places.clone())).or_raise()?;
        for (position, source) in sources.try_iter()?.enumerate() {
            let source = source?.cast_into::<Tensor>()?.get().inner.clone();
            py.detach(|| snapshot.fill(position, &source)).or_raise()?;
            stats::count_copy(source.nbytes());
            py.check_signals()?;
        }
        let mut checkpoint = py.detach(|| snapshot.seal(names)).or_raise()?;
        checkpoint.metadata = metadata;
        self.start(checkpoint)
    }

    /// Loads the checkpoint again. After a failure the old weights are still served.
    fn reload(&mut self, py: Python<'_>) -> PyResult<()> {
        let server = self.server.as_mut().ok_or_else(closed)?;
        until_signalled(py, &self.loader, |it| py.detach(|| server.reload(it)).map_err(exception))
    }

    fn close(&mut self, py: Python<'_>) {
        let parts = (self.listener.take(), self.server.take());
        py.detach(|| drop(parts));
    }
}

impl Serving {
    fn start(&mut self, checkpoint: Checkpoint) -> PyResult<()> {
        let listener = self.listener.take().ok_or_else(closed)?;
        let started = match self.is_dedicated {
            true => start_dedicated(listener, checkpoint, None),
            false => Server::start(listener, checkpoint),
        };
        self.server = Some(started.map_err(exception)?);
        Ok(())
    }
}

/// Gives `work` a copy of `loader` that runs signal handlers, and stops if one of them raises.
fn until_signalled<T>(
    py: Python<'_>,
    loader: &Loader,
    work: impl FnOnce(&Loader) -> PyResult<T>,
) -> PyResult<T> {
    let (caller, raised) = (thread::current().id(), Arc::new(OnceLock::new()));
    let seen = raised.clone();
    let outcome = work(&loader.clone().progress(move |_| {
        if thread::current().id() == caller
            && let Some(Err(error)) = Python::try_attach(|py| py.check_signals())
        {
            let _ = seen.set(error);
        }
        if seen.get().is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }));
    raised.get().map_or(outcome, |error| Err(error.clone_ref(py)))
}

fn closed() -> PyErr {
    ClosedError::new_err("the server is closed")
}

fn exception(error: Error) -> PyErr {
    match error {
        Error::Storage(cause) => cause.into_exception(),
        Error::Checkpoint(cause) => cause.into_exception(),
        other => crate::error::Error::new_err(other.to_string()),
    }
}
