//! What a call did, as the records of `tensorlend/_reports.py`.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use storage_channel::{Peer, Receipt, RouteReport, SubscriberReport};
use storage_checkpoint::Transfer;
use storage_core::backend::DeviceStatus;

pub type Record<'py> = Bound<'py, PyAny>;

macro_rules! record {
    ($py:ident, $class:ident { $($field:ident: $value:expr),* $(,)? }) => {{
        let fields = PyDict::new($py);
        $(fields.set_item(pyo3::intern!($py, stringify!($field)), $value)?;)*
        let records = $py.import(pyo3::intern!($py, "tensorlend._reports"))?;
        records.call_method(pyo3::intern!($py, stringify!($class)), (), Some(&fields))
    }};
}

pub fn receipt<'py>(py: Python<'py>, receipt: &Receipt) -> PyResult<Record<'py>> {
    /// Making a record takes longer than a send, so the usual receipt is cached.
    static NO_COPIES: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let new = || {
        let copies = receipt.copies.iter().map(|it| {
            record!(py, Copied { tensor: it.tensor, nbytes: it.nbytes, reason: &it.reason })
        });
        record!(py, Receipt { copies: PyTuple::new(py, copies.collect::<PyResult<Vec<_>>>()?)? })
    };
    if !receipt.copies.is_empty() {
        return new();
    }
    // `get_or_try_init` would run Python code under its lock, during which a thread may fork.
    if let Some(known) = NO_COPIES.get(py) {
        return Ok(known.bind(py).clone());
    }
    new().inspect(|made| drop(NO_COPIES.set(py, made.clone().unbind())))
}

pub fn peer(py: Python<'_>, peer: Peer) -> PyResult<Record<'_>> {
    record!(py, Peer { pid: peer.pid, user: peer.user })
}

pub fn subscriber(py: Python<'_>, report: SubscriberReport) -> PyResult<Record<'_>> {
    let who = report.peer.map(|it| peer(py, it)).transpose()?;
    record!(py, SubscriberReport { peer: who, behind: report.behind, missed: report.missed })
}

pub fn route(py: Python<'_>, report: RouteReport) -> PyResult<Record<'_>> {
    record!(
        py,
        RouteReport {
            device: report.device.to_string(),
            peer_device: report.peer_device,
            route: report.route,
            passed_over: report.passed_over,
        }
    )
}

pub fn transfer(py: Python<'_>, transfer: Transfer) -> PyResult<Record<'_>> {
    let Transfer { path, nbytes, reason, .. } = transfer;
    record!(py, Transfer { path: path.to_string(), nbytes: nbytes, reason: reason })
}

pub fn transfers(py: Python<'_>, transfers: Vec<Transfer>) -> PyResult<Vec<Record<'_>>> {
    transfers.into_iter().map(|each| transfer(py, each)).collect()
}

pub fn device(py: Python<'_>, status: DeviceStatus) -> PyResult<Record<'_>> {
    let (mut working, mut passed_over) = (Vec::new(), Vec::new());
    for (route, verdict) in status.routes {
        match verdict {
            Ok(()) => working.push(route),
            Err(reason) => passed_over.push((route, reason.to_string())),
        }
    }
    record!(
        py,
        DeviceInfo {
            device: status.device.to_string(),
            name: status.info.name,
            uuid: status.info.uuid.to_string(),
            memory: status.info.memory,
            routes: working,
            passed_over: passed_over,
        }
    )
}
