//! Devices as DLPack names them.
//!
//! DLPack has one code for all the vendors that lack their own. `vendor` names the back end that
//! this code stands for.

use dlpark::ffi::{DLDevice, DLDeviceType};
use storage_core::backend::{Backend, backend, backends};
use storage_core::{Device, Error, Result};

/// The DLPack device type that the back end of `device` declares. The host declares none.
pub fn declared_type(device: Device) -> Option<DLDeviceType> {
    backend(device.backend()).ok()?.dlpack_device_type().map(DLDeviceType)
}

/// The back end that serves a DLPack device type.
pub fn backend_of(device_type: DLDeviceType, vendor: Option<&str>) -> Option<&'static dyn Backend> {
    match vendor.filter(|_| device_type == DLDeviceType::EXTDEV) {
        Some(vendor) => backend(vendor).ok(),
        None => backends().find(|it| it.dlpack_device_type() == Some(device_type.0)),
    }
}

/// The back end that declares no device type, if there is exactly one beside the host's.
pub(super) fn only_vendor() -> Option<&'static str> {
    let undeclared = backends().filter(|it| it.dlpack_device_type().is_none());
    let mut names = undeclared.map(Backend::name).filter(|name| *name != Device::CPU.backend());
    names.next().filter(|_| names.next().is_none())
}

/// DLPack's name for `device`.
pub fn to_dl_device(device: Device) -> DLDevice {
    let device_type = match device.is_host() {
        true => DLDeviceType::CPU,
        false => declared_type(device).unwrap_or(DLDeviceType::EXTDEV),
    };
    DLDevice { device_type, device_id: device.index() as i32 }
}

/// The device that DLPack names so.
pub fn from_dl_device(device: DLDevice, vendor: Option<&str>) -> Result<Device> {
    let DLDevice { device_type, device_id } = device;
    if matches!(device_type, DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST) {
        return Ok(Device::CPU);
    }
    let backend = backend_of(device_type, vendor).ok_or_else(|| {
        let reason = format!("no back end serves DLPack device type {}", device_type.0);
        Error::no_device("for the tensor", reason)
    })?;
    format!("{}:{device_id}", backend.name()).parse()
}
