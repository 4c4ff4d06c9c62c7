//! Devices as Python callers and DLPack name them.

use dlpark::ffi::{DLDevice, DLDeviceType};
use pyo3::prelude::*;
use storage_core::Device;
use storage_core::backend::Backend;
use tensorlend::dlpack::internal;
pub use tensorlend::dlpack::internal::{declared_type, to_dl_device as to_dlpack};

use super::torch;
use crate::error::OrRaise;

/// A device from its name, or from anything that prints as one, such as a `torch.device`.
pub fn parse(device: &Bound<'_, PyAny>) -> PyResult<Device> {
    torch::our_name(device.py(), device.str()?.to_str()?)?.parse().or_raise()
}

/// The back end that serves a DLPack device type. DLPack has one code for all the vendors that
/// lack their own, and that code means the back end that is bound to torch.
pub fn backend_of(device_type: DLDeviceType) -> Option<&'static dyn Backend> {
    internal::backend_of(device_type, torch::bound_backend())
}

pub fn from_dlpack(device: DLDevice) -> PyResult<Device> {
    internal::from_dl_device(device, torch::bound_backend()).or_raise()
}
