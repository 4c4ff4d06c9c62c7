//! `Publisher` and `Subscriber`.

use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use storage_channel::Options;

use super::closable::explain_closed;
use super::object;
use super::options::options_by_path;
use crate::blocking::{self, Wakes};
use crate::devices::shortage::detach_making_room;
use crate::error::{InvalidError, OrRaise};
use crate::{reports, stats};

/// The options of a connection that would do nothing for a topic.
const NOT_FOR_TOPICS: [&str; 2] = ["capacity", "device_events"];
/// The options that govern sending, which a subscriber never does.
const ONLY_FOR_PUBLISHERS: [&str; 4] = ["byte_capacity", "pool", "route", "strict"];

fn options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Options> {
    refuse(keywords, &NOT_FOR_TOPICS, "topic")?;
    options_by_path(keywords)
}

fn refuse(keywords: Option<&Bound<'_, PyDict>>, names: &[&str], owner: &str) -> PyResult<()> {
    for name in names {
        if keywords.map_or(Ok(false), |it| it.contains(name))? {
            return Err(PyTypeError::new_err(format!("a {owner} has no option {name:?}")));
        }
    }
    Ok(())
}

/// Gives its newest objects to every `Subscriber` at `path`, and never waits for one.
///
/// Each subscriber has at most `keep` unread objects, and a late one gets the last `keep` at once.
/// The options are those of `pipe`, but for `capacity` and `device_events`.
///
///     >>> with tl.Publisher("camera") as camera, tl.Subscriber("camera") as viewer:
///     ...     for number in range(3):
///     ...         _ = camera.publish({"number": number, "frame": tl.empty((4, 4), "uint8")})
///     ...     viewer.recv()["number"], viewer.missed
///     (2, 2)
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Publisher {
    inner: storage_channel::Publisher,
    is_closed: AtomicBool,
}

#[pymethods]
impl Publisher {
    #[new]
    #[pyo3(signature = (path, keep=1, **options))]
    fn new(
        py: Python<'_>,
        path: PathBuf,
        keep: i64,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let keep = usize::try_from(keep)
            .map_err(|_| InvalidError::new_err(format!("invalid keep: {keep} is negative")))?;
        let options = self::options(options)?;
        let inner = py.detach(|| options.publisher(path, keep)).or_raise()?;
        Ok(Self { inner, is_closed: false.into() })
    }

    /// Offers whatever `Connection.send` takes to every subscriber. One that then has over `keep`
    /// unread objects loses the oldest.
    ///
    /// Lent memory is shared, so do not write to it afterwards. Other memory, such as an ordinary
    /// model's `state_dict()`, is copied once for all subscribers, and the `Receipt` says so.
    fn publish<'py>(&self, obj: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, message) = (obj.py(), object::encode_unless_message(obj)?);
        let receipt = detach_making_room(py, || self.inner.publish(&message)).or_raise();
        let receipt = receipt.map_err(|error| explain_closed(py, error, "publisher"))?;
        stats::count_sent(&receipt);
        reports::receipt(py, &receipt)
    }

    /// A `SubscriberReport` for each subscriber that is connected now.
    fn subscribers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let all = py.detach(|| self.inner.subscribers()).or_raise()?;
        all.into_iter().map(|report| reports::subscriber(py, report)).collect()
    }

    /// The topic's absolute path.
    #[getter]
    fn path(&self) -> PathBuf {
        self.inner.path().into()
    }

    /// Removes the path. Subscribers still get their unread objects, and then wait for the next
    /// publisher.
    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Relaxed);
        py.detach(|| self.inner.close());
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<tensorlend.Publisher at {}>", self.inner.path().display())
    }
}

/// Receives the newest objects of the `Publisher` at `path`.
///
/// It may come before the publisher, and follows it through restarts. It works in the process that
/// made it, so give another process the path. Of the options of `pipe`, it takes `spin`,
/// `device_map`, `allow_users` and `allow_any_user`.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Subscriber {
    inner: storage_channel::Subscriber,
    is_closed: AtomicBool,
}

#[pymethods]
impl Subscriber {
    #[new]
    #[pyo3(signature = (path, **options))]
    fn new(py: Python<'_>, path: PathBuf, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        refuse(options, &ONLY_FOR_PUBLISHERS, "subscriber")?;
        let options = self::options(options)?;
        let inner = py.detach(|| options.subscriber(path)).or_raise()?;
        Ok(Self { inner, is_closed: false.into() })
    }

    /// The oldest unread object. It waits through any restarts of the publisher, and raises
    /// `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let message =
            blocking::wait(py, timeout, Wakes::OnSignal, |it| self.inner.recv_timeout(it));
        let message = message.map_err(|error| explain_closed(py, error, "subscriber"))?;
        stats::count_received(&message);
        object::decode(py, message)
    }

    /// `recv`, for asyncio. If it is cancelled, no object is lost.
    fn recv_async<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let calls = (slf.getattr("fileno")?, slf.getattr("recv")?);
        slf.py().import("tensorlend._asyncio")?.call_method1("when_readable", calls)
    }

    /// Waits up to `timeout` seconds until an object is unread, and says whether that is so.
    #[pyo3(signature = (timeout=0.0))]
    fn poll(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        blocking::wait_until(py, timeout, Wakes::OnSignal, |slice| self.inner.poll(slice))
            .map_err(|error| explain_closed(py, error, "subscriber"))
    }

    /// A descriptor for `selectors`, which stays the same through restarts. It is readable while an
    /// object or an error is waiting, and rarely when neither is, so follow it with
    /// `recv(timeout=0)`. Never read it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let fd = py.detach(|| self.inner.poll_fd().map(|fd| fd.as_raw_fd())).or_raise();
        fd.map_err(|error| explain_closed(py, error, "subscriber"))
    }

    /// How many objects were superseded before this subscriber received them. Those that went by
    /// before it had joined their publisher do not count.
    #[getter]
    fn missed(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.inner.missed())
    }

    /// The publisher's `Peer`, or `None` while this subscriber has joined none.
    fn publisher<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        py.detach(|| self.inner.publisher()).map(|peer| reports::peer(py, peer)).transpose()
    }

    /// The topic's absolute path.
    #[getter]
    fn path(&self) -> PathBuf {
        self.inner.path().into()
    }

    /// Leaves the topic, and wakes the threads that wait. Tensors that were received stay valid.
    fn close(&self, py: Python<'_>) {
        self.is_closed.store(true, Relaxed);
        py.detach(|| self.inner.close());
    }

    /// Whether `close` has been called.
    #[getter]
    fn closed(&self) -> bool {
        self.is_closed.load(Relaxed)
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<tensorlend.Subscriber to {}>", self.inner.path().display())
    }
}
