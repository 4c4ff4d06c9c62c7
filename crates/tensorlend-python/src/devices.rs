//! Devices as Python callers, torch and DLPack name them.

use dlpark::ffi::{DLDevice, DLDeviceType};
use pyo3::prelude::*;
use storage_core::{Device, Storage};

use crate::error::{DeviceError, OrRaise};

/// A device from its name, or from anything that prints as one, such as a `torch.device`.
pub fn parse(device: &Bound<'_, PyAny>) -> PyResult<Device> {
    device.str()?.to_str()?.parse().or_raise()
}

/// [`parse`], for an argument that may be left out.
pub fn parse_optional(device: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Device>> {
    device.map(parse).transpose()
}

pub fn to_dlpack(device: Device) -> PyResult<DLDevice> {
    if !device.is_host() {
        return Err(DeviceError::new_err(format!("DLPack has no name for {device}")));
    }
    Ok(DLDevice { device_type: DLDeviceType::CPU, device_id: 0 })
}

pub fn from_dlpack(device: DLDevice) -> PyResult<Device> {
    match device.device_type {
        DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST => Ok(Device::CPU),
        DLDeviceType(code) => {
            Err(DeviceError::new_err(format!("no back end serves DLPack device type {code}")))
        }
    }
}

/// Where other libraries see the first byte of `storage`.
#[inline]
pub fn address(storage: &Storage) -> PyResult<usize> {
    let device = storage.device();
    if device.is_host() {
        return Ok(storage.host_ptr().or_raise()?.as_ptr().expose_provenance());
    }
    let address = storage.device_address().or_raise()?.map(|address| address as usize);
    address.ok_or_else(|| DeviceError::new_err(format!("memory on {device} has no addresses")))
}
