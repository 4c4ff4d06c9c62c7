//! Loading, saving and attaching checkpoints.

use std::collections::BTreeMap;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use pyo3::types::PyDict;
use storage_channel::Error as ChannelError;
use storage_checkpoint::{Loader, Progress, Saver, Transfer};
use storage_core::Device;
use storage_core::process::lock;
use tensorlend::{Attacher, Error};

use crate::error::{IntoException, OrRaise, PeerError, TimedOutError, UnsupportedError};
use crate::pool::{self, Pool};
use crate::tensor::{self, Tensor};
use crate::{blocking, channel, interop};

type Tensors = BTreeMap<String, Tensor>;
type Metadata = BTreeMap<String, String>;
/// The fields of `tensorlend.Transfer`.
pub type Report = (String, usize, Option<String>);

pub fn report(transfer: Transfer) -> Report {
    (transfer.path.to_string(), transfer.bytes, transfer.reason)
}

fn wrap(tensors: BTreeMap<String, storage_core::Tensor>) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect()
}

/// Tells the caller of a transfer's progress, and ends it on Ctrl-C or the callback's exception.
struct Watcher {
    callback: Option<Py<PyAny>>,
    caller: ThreadId,
    last_look: Mutex<Instant>,
    raised: Mutex<Option<PyErr>>,
}

impl Watcher {
    /// Taking the GIL can hold up every I/O thread, so signals are looked for only this often.
    const PERIOD: Duration = Duration::from_millis(50);

    fn new(callback: Option<Py<PyAny>>) -> Arc<Self> {
        let (caller, last_look) = (thread::current().id(), Mutex::new(Instant::now()));
        Arc::new(Self { callback, caller, last_look, raised: Mutex::default() })
    }

    fn observer(self: Arc<Self>) -> impl Fn(Progress) -> ControlFlow<()> {
        move |progress| {
            if lock(&self.raised).is_some() {
                return ControlFlow::Break(());
            }
            let Err(error) = self.observe(progress) else { return ControlFlow::Continue(()) };
            *lock(&self.raised) = Some(error);
            ControlFlow::Break(())
        }
    }

    fn observe(&self, Progress { done, total, .. }: Progress) -> PyResult<()> {
        if let Some(callback) = &self.callback {
            Python::attach(|py| callback.call1(py, (done, total)).map(drop))?;
        }
        if thread::current().id() == self.caller && lock(&self.last_look).elapsed() > Self::PERIOD {
            *lock(&self.last_look) = Instant::now();
            Python::attach(|py| py.check_signals())?;
        }
        Ok(())
    }

    fn outcome<T>(&self, outcome: storage_checkpoint::Result<T>) -> PyResult<T> {
        lock(&self.raised).take().map_or_else(|| outcome.or_raise(), Err)
    }
}

/// `tensorlend.load`: gives the tensors, the metadata and the transfers.
#[pyfunction]
pub fn load(
    path: PathBuf,
    device: Option<&Bound<'_, PyAny>>,
    pool: Option<&Pool>,
    names: Option<Vec<String>>,
    frozen: bool,
    strict: bool,
    progress: Option<Py<PyAny>>,
) -> PyResult<(Tensors, Metadata, Vec<Report>)> {
    let (pool, watcher) = (pool::choose(device, pool, Device::CPU)?, Watcher::new(progress));
    let mut loader = Loader::new().pool(pool).sharing(tensor::sharing(frozen)).strict(strict);
    if let Some(names) = names {
        loader = loader.names(names);
    }
    let loader = loader.progress(watcher.clone().observer());
    let loaded = watcher.outcome(Python::attach(|py| py.detach(|| loader.load(&path))))?;
    Ok((wrap(loaded.tensors), loaded.metadata, loaded.transfers.into_iter().map(report).collect()))
}

/// `tensorlend.save`: gives the transfers.
#[pyfunction]
pub fn save(
    py: Python<'_>,
    tensors: Vec<(String, Bound<'_, PyAny>)>,
    path: PathBuf,
    metadata: Metadata,
    strict: bool,
    progress: Option<Py<PyAny>>,
) -> PyResult<Vec<Report>> {
    let take = |(name, source): (String, _)| match interop::expect_tensor(&source)
        .and_then(interop::Source::into_plain_tensor)
    {
        Ok(tensor) => Ok((name, tensor)),
        Err(error) if error.is_instance_of::<UnsupportedError>(py) => {
            let text = format!("cannot save {name:?}: {}", error.value(py));
            Err(PyErr::from_type(error.get_type(py), text))
        }
        Err(error) => Err(error),
    };
    let tensors = tensors.into_iter().map(take).collect::<PyResult<Vec<_>>>()?;
    let watcher = Watcher::new(progress);
    let saver = Saver::new().metadata(metadata).strict(strict).progress(watcher.clone().observer());
    let saved = py.detach(|| saver.save(tensors.iter().map(|(name, it)| (name, it)), &path));
    Ok(watcher.outcome(saved)?.transfers.into_iter().map(report).collect())
}

/// `tensorlend.attach`: gives the tensors, the metadata, and the names of the tensors that were
/// copied with the reason.
#[pyfunction]
pub fn attach(
    path: PathBuf,
    timeout: Option<f64>,
    names: Option<Vec<String>>,
    copy_on_write: bool,
    options: &Bound<'_, PyDict>,
) -> PyResult<(Tensors, Metadata, Vec<String>, Option<String>)> {
    let (py, start, limit) = (options.py(), Instant::now(), blocking::duration(timeout)?);
    let options = channel::options(Some(options))?;
    let mut attacher = Attacher::new().options(options).copy_on_write(copy_on_write);
    if let Some(names) = names {
        attacher = attacher.names(names);
    }
    let attached = loop {
        if timeout.is_some() {
            attacher = attacher.timeout(limit.saturating_sub(start.elapsed()));
        }
        match py.detach(|| attacher.attach(&path)) {
            Ok(attached) => break attached,
            Err(Error::Channel(ChannelError::Interrupted)) => py.check_signals()?,
            Err(error) => return Err(attach_exception(error, timeout.is_some())),
        }
    };
    Ok((wrap(attached.tensors), attached.metadata, attached.copied, attached.copy_reason))
}

fn attach_exception(error: Error, has_waited: bool) -> PyErr {
    match error {
        Error::Channel(ChannelError::NoListener { ref cause, .. })
            if has_waited && matches!(cause.kind(), NotFound | ConnectionRefused) =>
        {
            TimedOutError::new_err(error.to_string())
        }
        Error::Channel(cause) => cause.into_exception(),
        Error::Storage(cause) => cause.into_exception(),
        other => PeerError::new_err(other.to_string()),
    }
}
