//! Connections by socket path.

use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use storage_channel::Error;

use super::closable::{Closable, explain_closed};
use super::connection::Connection;
use super::options::options_by_path;
use crate::blocking::{self, Wakes};
use crate::error::{OrRaise, TimedOutError};

/// Accepts connections at a socket path, and removes the path when it is closed.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Listener {
    listener: Closable<storage_channel::Listener>,
    /// The absolute path of the socket.
    #[pyo3(get)]
    path: PathBuf,
}

#[pymethods]
impl Listener {
    /// The next connection. Raises `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn accept(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Connection> {
        let listener = self.listener.get()?;
        let accept = |slice| listener.accept_timeout(slice);
        let result = blocking::wait(py, timeout, Wakes::Mostly, accept);
        result.map(Connection::new).map_err(|error| explain_closed(py, error, "listener"))
    }

    /// `accept`, for asyncio.
    fn accept_async<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let calls = (slf.getattr("fileno")?, slf.getattr("accept")?);
        slf.py().import("tensorlend._asyncio")?.call_method1("when_readable", calls)
    }

    /// A descriptor that is readable while a connection is waiting.
    fn fileno(&self) -> PyResult<RawFd> {
        Ok(self.listener.get()?.poll_fd().or_raise()?.as_raw_fd())
    }

    /// Stops listening, and makes a waiting `accept` raise. Connections that were accepted go on.
    fn close(&self) {
        if let Some(listener) = self.listener.take() {
            listener.close();
        }
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.listener.is_closed()
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close();
    }
}

/// Listens at `path`, for this user alone unless the options allow others. A dead listener's
/// socket is taken over; a live one's is an error. The options are those of `pipe`. Without a
/// `pool`, each connection has its own, so that no client can read another's copies.
///
///     >>> with tl.listen("socket") as listener, tl.connect("socket") as client:
///     ...     _ = client.send("hello")
///     ...     listener.accept().recv()
///     'hello'
#[pyfunction]
#[pyo3(signature = (path, **options))]
pub fn listen(
    py: Python<'_>,
    path: PathBuf,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Listener> {
    let options = options_by_path(options)?;
    let listener = py.detach(|| options.listen(path)).or_raise()?;
    Ok(Listener { path: listener.path().to_owned(), listener: Closable::new(listener) })
}

/// Connects to the listener at `path`. With a `timeout` it waits that many seconds for one to
/// appear; without, a missing listener is an `OSError` at once. The options are those of `pipe`.
#[pyfunction]
#[pyo3(signature = (path, timeout=None, **options))]
pub fn connect(
    py: Python<'_>,
    path: PathBuf,
    timeout: Option<f64>,
    options: Option<&Bound<'_, PyDict>>,
) -> PyResult<Connection> {
    use std::io::ErrorKind::{ConnectionRefused, NotFound};
    let options = options_by_path(options)?;
    let is_awaited = |error: &Error| match error {
        Error::NoListener { cause, .. } => {
            timeout.is_some() && matches!(cause.kind(), NotFound | ConnectionRefused)
        }
        error => matches!(error, Error::Timeout),
    };
    let connect = |slice| match timeout {
        Some(_) => options.connect_timeout(&path, slice),
        None => options.connect(&path),
    };
    let should_retry = |result: &Result<_, _>| result.as_ref().is_err_and(is_awaited);
    match blocking::retry(py, timeout, Wakes::Mostly, connect, should_retry)? {
        Err(error) if is_awaited(&error) => Err(TimedOutError::new_err(error.to_string())),
        result => result.map(Connection::new).or_raise(),
    }
}
