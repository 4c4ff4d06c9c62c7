//! `Publisher` and `Subscriber`.

use std::os::fd::{AsRawFd, RawFd};
use std::path::PathBuf;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use storage_channel::Options;

use super::object;
use super::options::options_by_path;
use crate::blocking::{self, Wakes};
use crate::devices::shortage::detach_making_room;
use crate::error::{ClosedError, InvalidError, OrRaise};
use crate::{reports, stats};

fn options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Options> {
    for name in ["capacity", "device_events"] {
        if keywords.map_or(Ok(false), |it| it.contains(name))? {
            return Err(PyTypeError::new_err(format!("a topic has no option {name:?}")));
        }
    }
    options_by_path(keywords)
}

/// Names the end in place of a peer, since a topic's end is closed only by its own user.
fn explain_closed(py: Python<'_>, error: PyErr, end: &str) -> PyErr {
    match error.is_instance_of::<ClosedError>(py) {
        true => ClosedError::new_err(format!("this {end} is closed")),
        false => error,
    }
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
pub struct Publisher(storage_channel::Publisher);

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
        py.detach(|| options.publisher(path, keep)).map(Self).or_raise()
    }

    /// Offers whatever `Connection.send` takes to every subscriber. One that then has over `keep`
    /// unread objects loses the oldest.
    ///
    /// Lent memory is shared, so do not write to it afterwards. Other memory, such as an ordinary
    /// model's `state_dict()`, is copied once for all subscribers, and the `Receipt` says so.
    fn publish<'py>(&self, obj: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, message) = (obj.py(), object::encode_unless_message(obj)?);
        let receipt = detach_making_room(py, || self.0.publish(&message)).or_raise();
        let receipt = receipt.map_err(|error| explain_closed(py, error, "publisher"))?;
        stats::count_sent(&receipt);
        reports::receipt(py, &receipt)
    }

    /// A `SubscriberReport` for each subscriber that is connected now.
    fn subscribers<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let all = py.detach(|| self.0.subscribers()).or_raise()?;
        all.into_iter().map(|report| reports::subscriber(py, report)).collect()
    }

    /// The topic's absolute path.
    #[getter]
    fn path(&self) -> PathBuf {
        self.0.path().into()
    }

    /// Removes the path. Subscribers still get their unread objects, and then wait for the next
    /// publisher.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<tensorlend.Publisher at {}>", self.0.path().display())
    }
}

/// Receives the newest objects of the `Publisher` at `path`.
///
/// It may come before the publisher, and follows it through restarts. It works in the process that
/// made it, so give another process the path. The options are those of `Publisher`.
#[pyclass(frozen, weakref, module = "tensorlend")]
pub struct Subscriber(storage_channel::Subscriber);

#[pymethods]
impl Subscriber {
    #[new]
    #[pyo3(signature = (path, **options))]
    fn new(py: Python<'_>, path: PathBuf, options: Option<&Bound<'_, PyDict>>) -> PyResult<Self> {
        let options = self::options(options)?;
        py.detach(|| options.subscriber(path)).map(Self).or_raise()
    }

    /// The oldest unread object. It waits through any restarts of the publisher, and raises
    /// `TimeoutError` after `timeout` seconds.
    #[pyo3(signature = (timeout=None))]
    fn recv<'py>(&self, py: Python<'py>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let message = blocking::wait(py, timeout, Wakes::OnSignal, |it| self.0.recv_timeout(it));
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
        blocking::wait_until(py, timeout, Wakes::OnSignal, |slice| self.0.poll(slice))
            .map_err(|error| explain_closed(py, error, "subscriber"))
    }

    /// A descriptor for `selectors`, which stays the same through restarts. It is readable while an
    /// object or an error is waiting, and rarely when neither is, so follow it with
    /// `recv(timeout=0)`. Never read it.
    fn fileno(&self, py: Python<'_>) -> PyResult<RawFd> {
        let fd = py.detach(|| self.0.poll_fd().map(|fd| fd.as_raw_fd())).or_raise();
        fd.map_err(|error| explain_closed(py, error, "subscriber"))
    }

    /// How many objects were superseded before this subscriber received them. Those that went by
    /// before it had joined their publisher do not count.
    #[getter]
    fn missed(&self, py: Python<'_>) -> u64 {
        py.detach(|| self.0.missed())
    }

    /// The publisher's `Peer`, or `None` while this subscriber has joined none.
    fn publisher<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        py.detach(|| self.0.publisher()).map(|peer| reports::peer(py, peer)).transpose()
    }

    /// The topic's absolute path.
    #[getter]
    fn path(&self) -> PathBuf {
        self.0.path().into()
    }

    /// Leaves the topic, and wakes the threads that wait. Tensors that were received stay valid.
    fn close(&self, py: Python<'_>) {
        py.detach(|| self.0.close());
    }

    fn __enter__(slf: Py<Self>) -> Py<Self> {
        slf
    }

    #[pyo3(signature = (*_exception))]
    fn __exit__(&self, _exception: &Bound<'_, PyTuple>) {
        self.close(_exception.py());
    }

    fn __repr__(&self) -> String {
        format!("<tensorlend.Subscriber to {}>", self.0.path().display())
    }
}
