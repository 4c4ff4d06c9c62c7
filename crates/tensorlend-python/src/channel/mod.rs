//! The Python classes over `storage-channel`.

pub mod connection;
pub mod listener;
pub mod message;
pub mod queue;

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMapping};
use storage_channel::Options;
use storage_core::Device;
use storage_core::process::lock;

use crate::error::{ClosedError, InvalidError, OrRaise};
use crate::pool::{self, Pool};
use crate::{blocking, devices};

/// The options of an end, from a call's keyword arguments.
pub fn options(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<Options> {
    let mut options = Options::new().interruptible(true).pool(pool::default_for(Device::CPU)?);
    for (name, value) in keywords.into_iter().flatten() {
        options = match name.extract::<String>()?.as_str() {
            "byte_capacity" | "pool" | "device_map" | "route" if value.is_none() => options,
            "capacity" => options.capacity(value.extract()?),
            "byte_capacity" => options.byte_capacity(value.extract()?),
            "spin" => options.spin(blocking::duration(Some(value.extract()?))?),
            "strict" => options.strict(value.extract()?),
            "pool" => options.pool(value.cast::<Pool>()?.get().0.clone()),
            "device_map" => {
                let map = value.cast::<PyMapping>();
                let map = map.map_err(|_| PyTypeError::new_err("device_map must be a mapping"))?;
                let mut pairs = map.items()?.try_iter()?;
                pairs.try_fold(options, |options, pair| {
                    let (here, there): (Bound<'_, PyAny>, Bound<'_, PyAny>) = pair?.extract()?;
                    let there = devices::binding::our_name(there.str()?.to_str()?).into_owned();
                    PyResult::Ok(options.map_device(devices::parse(&here)?, there))
                })?
            }
            "route" => options.route(value.extract::<String>()?),
            "device_events" => options.device_events(value.extract()?),
            "allow_users" => {
                let mut users = value.try_iter()?;
                users.try_fold(options, |options, user| {
                    PyResult::Ok(options.allow_user(user?.extract()?))
                })?
            }
            "allow_any_user" if value.extract()? => options.allow_any_user(),
            "allow_any_user" => options,
            _ => return Err(PyTypeError::new_err(format!("there is no option {name:?}"))),
        };
    }
    Ok(options)
}

/// A value that `close` drops, once the calls that are using it have returned.
///
/// It is locked only with the GIL held, so never at a fork.
struct Closable<T>(Mutex<Option<Arc<T>>>);

impl<T> Closable<T> {
    fn new(value: T) -> Self {
        Self(Mutex::new(Some(Arc::new(value))))
    }

    #[inline]
    fn get(&self) -> PyResult<Arc<T>> {
        lock(&self.0).clone().ok_or_else(|| ClosedError::new_err("this end is closed"))
    }

    fn take(&self) -> Option<Arc<T>> {
        lock(&self.0).take()
    }

    fn is_closed(&self) -> bool {
        lock(&self.0).is_none()
    }
}

/// A copy of a descriptor that Python code owns.
#[allow(unsafe_code, reason = "Python passes descriptors as numbers")]
pub fn duplicate(fd: RawFd) -> PyResult<OwnedFd> {
    if fd < 0 {
        return Err(InvalidError::new_err(format!("{fd} is not a descriptor")));
    }
    // SAFETY: it is borrowed for one `fcntl`, which only fails if the number is not open.
    let copy = unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned();
    copy.map_err(|cause| storage_core::Error::os("dup", cause)).or_raise()
}
