//! `Connection`.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict, PyTuple};
use storage_channel::{Error, internal};
use storage_os::{PerProcess, lock};

use super::closable::{Closable, explain_closed};
use super::message::Message;
use super::object;
use super::options::options;
use crate::arguments::duplicate;
use crate::blocking::{self, Wakes};
use crate::error::OrRaise;
use crate::{reports, stats};

/// One end of a two-way connection, from `pipe`, `connect` or `Listener.accept`.
///
/// Any number of threads may use it. An end of a pipe belongs to the first process that uses it,
/// and until then it can be an argument of a `Process`.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Connection {
    end: Closable<storage_channel::Connection>,
    /// The options as they were given, which go with the end to another process.
    keywords: Option<Py<PyDict>>,
    /// The descriptor that pickling gave out, which must stay open until the child has started.
    passed: Mutex<Option<OwnedFd>>,
}

impl Connection {
    pub(super) fn new(end: storage_channel::Connection) -> Self {
        Self { end: Closable::new(end), keywords: None, passed: Mutex::default() }
    }

    fn passable(end: storage_channel::Connection, keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self { keywords: keywords.map(|keywords| keywords.clone().unbind()), ..Self::new(end) }
    }

    /// `blocking::wait`, which does not blame the peer if another thread closes this end.
    #[inline]
    fn wait<T: Send>(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
        wakes: Wakes,
        attempt: impl Fn(Duration) -> Result<T, Error> + Sync,
    ) -> PyResult<T> {
        blocking::wait(py, timeout, wakes, attempt).map_err(|error| match self.end.is_closed() {
            true => explain_closed(py, error, "end"),
            false => error,
        })
    }
}

#[pyfunction]
fn finish_sends(py: Python<'_>) {
    py.detach(internal::finish_sends);
}

/// A forked `Process` ends by `os._exit`, which closes no connection but follows these finalizers.
#[cold]
fn finish_sends_at_exit(py: Python<'_>) -> PyResult<()> {
    static IS_REGISTERED: PerProcess<AtomicBool> = PerProcess::new();
    if !IS_REGISTERED.get_or_init(AtomicBool::default).swap(true, Relaxed) {
        let (finish, last) =
            (wrap_pyfunction!(finish_sends, py)?, [("exitpriority", -1000)].into_py_dict(py)?);
        py.import("multiprocessing.util")?.call_method(
            "Finalize",
            (py.None(), finish),
            Some(&last),
        )?;
    }
    Ok(())
}

fn deliver(py: Python<'_>, message: storage_channel::Message) -> PyResult<Bound<'_, PyAny>> {
    stats::count_received(&message);
    object::decode(py, message)
}

#[pymethods]
impl Connection {
    /// Sends nested dicts, lists, tuples, scalars, strings, bytes and tensors, or a `Message`. Once
    /// this has returned, it arrives even if this process is killed.
    ///
    /// Lent memory is shared. Other memory is copied once, and the `Receipt` that is returned
    /// says so. Raises `TimeoutError` if the connection stays full for `timeout` seconds.
    #[pyo3(signature = (obj, timeout=None))]
    fn send<'py>(
        &self,
        obj: &Bound<'py, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, end) = (obj.py(), self.end.get()?);
        let message = object::encode_unless_message(obj)?;
        // At the byte capacity a send sleeps in steps, and so can miss a signal.
        let send = |slice| end.send_timeout(&message, slice);
        let receipt = self.wait(py, timeout, Wakes::Mostly, send)?;
        stats::count_sent(&receipt);
        if internal::has_unfinished_sends() {
            finish_sends_at_exit(py)?;
        }
        reports::receipt(py, &receipt)
    }

    /// The next object. Raises `TimeoutError` after `timeout` seconds, and `EOFError` once the peer
    /// is gone and everything that it sent has been received.
    #[pyo3(signature = (timeout=None))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let end = self.end.get()?;
        deliver(py, self.wait(py, timeout, Wakes::OnSignal, |slice| end.recv_timeout(slice))?)
    }

    /// Like `recv`, but skips to the newest object and releases those before it.
    #[pyo3(signature = (timeout=None))]
    fn recv_latest<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let end = self.end.get()?;
        deliver(py, self.wait(py, timeout, Wakes::OnSignal, |slice| end.recv_latest(slice))?)
    }

    /// Like `recv`, but gives the `Message` whatever its kind, without decoding it.
    #[pyo3(signature = (timeout=None))]
    fn recv_message(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Message> {
        let end = self.end.get()?;
        let message = self.wait(py, timeout, Wakes::OnSignal, |slice| end.recv_timeout(slice));
        message.inspect(stats::count_received).map(Message)
    }

    /// `send`, for asyncio. If it is cancelled, nothing has been sent.
    fn send_async<'py>(
        slf: &Bound<'py, Self>,
        obj: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        slf.py().import("tensorlend._asyncio")?.call_method1("send", (slf.getattr("send")?, obj))
    }

    /// `recv`, for asyncio. If it is cancelled, no message is lost.
    fn recv_async<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let calls = (slf.getattr("fileno")?, slf.getattr("recv")?);
        slf.py().import("tensorlend._asyncio")?.call_method1("when_readable", calls)
    }

    /// Waits up to `timeout` seconds until `recv` would not block, and says whether that is so.
    #[pyo3(signature = (timeout=0.0))]
    fn poll(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let end = self.end.get()?;
        blocking::wait_until(py, timeout, Wakes::OnSignal, |slice| end.poll(slice))
    }

    /// A descriptor for `selectors`. It is readable while a message or the end of the stream is
    /// waiting, and rarely when neither is, so follow it with `recv(timeout=0)`. Never read it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let end = self.end.get()?;
        py.detach(|| end.poll_fd().map(|fd| fd.as_raw_fd())).or_raise()
    }

    /// A `RouteReport` for the host, and for each device that this end has sent from.
    fn routes<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let routes = self.end.get()?.routes().or_raise()?;
        routes.into_iter().map(|report| reports::route(py, report)).collect()
    }

    /// The `Peer`: the process at the other end. Through a listener it is known at once. In a pipe
    /// it is the process that uses the other end; if none has within `timeout` seconds, or ever
    /// will, this gives `None`.
    #[pyo3(signature = (timeout=0.0))]
    fn peer<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let end = self.end.get()?;
        let is_settled = |slice| match end.peer()? {
            Some(_) => Ok(true),
            None => Ok(match end.wait_for_peer(slice) {
                Err(Error::Timeout) => false,
                Ok(()) | Err(Error::Closed) => true,
                Err(error) => return Err(error),
            }),
        };
        blocking::wait_until(py, timeout, Wakes::OnSignal, is_settled)?;
        py.detach(|| end.peer()).or_raise()?.map(|peer| reports::peer(py, peer)).transpose()
    }

    /// Closes this end and wakes the threads that wait on it. What was sent still arrives, and
    /// tensors that were received stay valid.
    fn close(&self, py: Python<'_>) {
        lock(&self.passed).take();
        if let Some(end) = self.end.take() {
            py.detach(|| end.close());
        }
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.end.is_closed()
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    /// The descriptor and the options from which another process can open this unused end.
    fn _pass(&self) -> PyResult<(RawFd, Option<&Py<PyDict>>)> {
        let fd = self.end.get()?.unused_fd().or_raise()?;
        Ok((lock(&self.passed).get_or_insert(fd).as_raw_fd(), self.keywords.as_ref()))
    }
}

/// Two connected ends. The options govern what an end sends:
///
/// - `capacity`: unread messages before `send` waits.
/// - `byte_capacity`: bytes that the peer may hold before `send` waits.
/// - `strict`: raise `CopyRefusedError` in place of a copy.
/// - `pool`: where copies on the host and large payloads go.
/// - `spin`: seconds that a call may spin before it sleeps.
/// - `device_map`, `route`, `device_events`: where device memory arrives, by which route, and
///   whether `send` may return before the device's work is done.
/// - `allow_users`, `allow_any_user`: who is admitted beside this user.
///
/// For example:
///
///     >>> here, there = tl.pipe(capacity=8)
///     >>> _ = here.send([1, "two", tl.empty(3)])
///     >>> there.recv(timeout=1)
///     [1, 'two', <tensorlend.Tensor float32 [3] on cpu>]
#[pyfunction]
#[pyo3(signature = (**options))]
pub fn pipe(options: Option<&Bound<'_, PyDict>>) -> PyResult<(Connection, Connection)> {
    let (one, other) = self::options(options)?.pair().or_raise()?;
    Ok((Connection::passable(one, options), Connection::passable(other, options)))
}

/// The unused end of a pipe, from a copy of its descriptor.
#[pyfunction]
#[pyo3(signature = (fd, **options))]
pub fn open_connection(fd: RawFd, options: Option<&Bound<'_, PyDict>>) -> PyResult<Connection> {
    let end = self::options(options)?.open_connection(duplicate(fd)?).or_raise()?;
    Ok(Connection::passable(end, options))
}
