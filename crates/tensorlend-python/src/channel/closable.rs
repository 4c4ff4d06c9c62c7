//! The cell that holds an endpoint until Python closes it.

use std::sync::{Arc, Mutex};

use pyo3::prelude::*;
use storage_os::lock;

use crate::error::ClosedError;

/// A value that `close` drops, once the calls that are using it have returned.
///
/// The lock is taken only with the GIL held, so never during a fork.
pub struct Closable<T>(Mutex<Option<Arc<T>>>);

impl<T> Closable<T> {
    pub fn new(value: T) -> Self {
        Self(Mutex::new(Some(Arc::new(value))))
    }

    #[inline]
    pub fn get(&self) -> PyResult<Arc<T>> {
        lock(&self.0).clone().ok_or_else(|| ClosedError::new_err("this end is closed"))
    }

    pub fn take(&self) -> Option<Arc<T>> {
        lock(&self.0).take()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.0).is_none()
    }
}

/// Names the end in place of a peer, for an end that its own user has closed.
pub fn explain_closed(py: Python<'_>, error: PyErr, end: &str) -> PyErr {
    match error.is_instance_of::<ClosedError>(py) {
        true => ClosedError::new_err(format!("this {end} is closed")),
        false => error,
    }
}
