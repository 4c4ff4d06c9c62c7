//! Loading, saving and attaching checkpoints.

mod slices;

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
use storage_checkpoint::{Entry, Loader, Progress, Saver};
use storage_core::Device;
use storage_os::lock;
use tensorlend::{Attacher, Error};

use crate::arguments;
use crate::blocking::{self, Wakes};
use crate::channel::options::options as channel_options;
use crate::devices::shortage::detach_making_room;
use crate::error::{
    IntoException, InvalidError, OrRaise, PeerError, TimedOutError, UnsupportedError,
};
use crate::pool::{self, Pool};
use crate::reports::{self, Record};
use crate::source::{Source, expect_tensor};
use crate::tensor::Tensor;

type Tensors = BTreeMap<String, Tensor>;
type Metadata = BTreeMap<String, String>;

fn wrap(tensors: BTreeMap<String, storage_core::Tensor>) -> Tensors {
    tensors.into_iter().map(|(name, tensor)| (name, tensor.into())).collect()
}

/// Tells the caller of a transfer's progress, and ends it on Ctrl-C or the callback's exception.
struct Watcher {
    callback: Option<Py<PyAny>>,
    caller: ThreadId,
    last_check: Mutex<Instant>,
    raised: Mutex<Option<PyErr>>,
}

impl Watcher {
    /// Taking the GIL can hold up every I/O thread, so signals are checked only this often.
    const PERIOD: Duration = Duration::from_millis(50);

    fn new(callback: Option<Py<PyAny>>) -> Arc<Self> {
        let (caller, last_check) = (thread::current().id(), Mutex::new(Instant::now()));
        Arc::new(Self { callback, caller, last_check, raised: Mutex::default() })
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
            call_python(|py| callback.call1(py, (done, total)).map(drop))?;
        }
        if thread::current().id() == self.caller && lock(&self.last_check).elapsed() > Self::PERIOD
        {
            *lock(&self.last_check) = Instant::now();
            call_python(|py| py.check_signals())?;
        }
        Ok(())
    }

    fn result<T>(&self, result: storage_checkpoint::Result<T>) -> PyResult<T> {
        lock(&self.raised).take().map_or_else(|| result.or_raise(), Err)
    }
}

/// A daemon thread's load or save can outlive the interpreter, and must then stop.
fn call_python(work: impl FnOnce(Python<'_>) -> PyResult<()>) -> PyResult<()> {
    Python::try_attach(work)
        .unwrap_or_else(|| Err(crate::error::Error::new_err("Python is exiting")))
}

/// A tensor's name, dtype and shape, its file, and the offset of its bytes there.
type Located<'py> = (String, Bound<'py, PyAny>, Vec<usize>, PathBuf, u64);

fn entry_of((name, dtype, shape, file, offset): Located<'_>) -> PyResult<Entry> {
    Entry::at(name, arguments::parse_dtype(Some(&dtype))?, shape, &file, offset).or_raise()
}

/// `tensorlend.load`: gives the tensors, the metadata and the transfers. Given `entries`, it loads
/// those from files of any format, and `path` only names them in messages.
#[pyfunction]
#[pyo3(signature = (
    path, device, pool, names, frozen, strict, progress,
    *, dtype=None, slices=None, lenient=false, entries=None
))]
#[allow(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn load<'py>(
    py: Python<'py>,
    path: PathBuf,
    device: Option<&Bound<'_, PyAny>>,
    pool: Option<&Pool>,
    names: Option<Vec<String>>,
    frozen: bool,
    strict: bool,
    progress: Option<Py<PyAny>>,
    dtype: Option<&Bound<'_, PyAny>>,
    slices: Option<BTreeMap<String, Bound<'_, PyAny>>>,
    lenient: bool,
    entries: Option<Vec<Located<'_>>>,
) -> PyResult<(Tensors, Metadata, Vec<Record<'py>>)> {
    let (pool, watcher) = (pool::choose(device, pool, Device::CPU)?, Watcher::new(progress));
    let mut loader = Loader::new().pool(pool).sharing(arguments::sharing(frozen)).strict(strict);
    loader = loader.lenient(lenient);
    if let Some(names) = names {
        loader = loader.names(names);
    }
    if dtype.is_some() {
        loader = loader.dtype(arguments::parse_dtype(dtype)?);
    }
    for (name, subscripts) in slices.iter().flatten() {
        loader = loader.slices([(name, slices::parse(name, subscripts)?)]);
    }
    let entries = entries.map(|all| all.into_iter().map(entry_of).collect::<PyResult<Vec<_>>>());
    let (entries, loader) = (entries.transpose()?, loader.progress(watcher.clone().observer()));
    let loaded = watcher.result(detach_making_room(py, || match &entries {
        Some(entries) => loader.load_entries(&path, entries.clone()),
        None => loader.load(&path),
    }))?;
    Ok((wrap(loaded.tensors), loaded.metadata, reports::transfers(py, loaded.transfers)?))
}

/// `tensorlend.save`: gives the transfers.
#[pyfunction]
#[pyo3(signature = (tensors, path, metadata, strict, progress, *, max_shard_size=None, atomic=true))]
#[allow(clippy::too_many_arguments, reason = "they are the Python function's")]
pub fn save<'py>(
    py: Python<'py>,
    tensors: Vec<(String, Bound<'_, PyAny>)>,
    path: PathBuf,
    metadata: Metadata,
    strict: bool,
    progress: Option<Py<PyAny>>,
    max_shard_size: Option<usize>,
    atomic: bool,
) -> PyResult<Vec<Record<'py>>> {
    let take = |(name, source): (String, _)| match expect_tensor(&source)
        .and_then(Source::into_plain_tensor)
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
    let mut saver = Saver::new().metadata(metadata).strict(strict).atomic(atomic);
    if let Some(bytes) = max_shard_size {
        saver = saver.max_shard_size(bytes);
    }
    let saver = saver.progress(watcher.clone().observer());
    let saved = py.detach(|| saver.save(tensors.iter().map(|(name, it)| (name, it)), &path));
    reports::transfers(py, watcher.result(saved)?.transfers)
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
    let options = channel_options(Some(options))?;
    let mut attacher = Attacher::new().options(options).copy_on_write(copy_on_write);
    if let Some(names) = names {
        attacher = attacher.names(names);
    }
    let (mut slice, left) =
        (Wakes::Mostly.longest_slice(), || limit.saturating_sub(start.elapsed()));
    let attached = loop {
        if timeout.is_some() {
            attacher = attacher.timeout(left().min(slice));
        }
        match py.detach(|| attacher.attach(&path)) {
            Ok(attached) => break attached,
            Err(Error::Channel(ChannelError::Interrupted)) => {}
            Err(error) if timeout.is_some() && is_yet_to_appear(&error) => {
                if left().is_zero() {
                    return Err(TimedOutError::new_err(error.to_string()));
                }
            }
            // The server exists, so it gets all of the remaining time to answer.
            Err(Error::Channel(ChannelError::Timeout)) if !left().is_zero() => {
                slice = Duration::MAX
            }
            Err(Error::Channel(cause)) => return Err(cause.into_exception()),
            Err(Error::Storage(cause)) => return Err(cause.into_exception()),
            Err(missing @ Error::NoTensor { .. }) => {
                return Err(InvalidError::new_err(missing.to_string()));
            }
            Err(other) => return Err(PeerError::new_err(other.to_string())),
        }
        py.check_signals()?;
    };
    Ok((wrap(attached.tensors), attached.metadata, attached.copied, attached.copy_reason))
}

fn is_yet_to_appear(error: &Error) -> bool {
    matches!(error, Error::Channel(ChannelError::NoListener { cause, .. })
        if matches!(cause.kind(), NotFound | ConnectionRefused))
}
