//! Devices as Python callers and DLPack name them.

use dlpark::ffi::{DLDevice, DLDeviceType};
use pyo3::prelude::*;
use storage_core::Device;
use tensorlend::cuda::NAME as CUDA;

use super::binding;
use crate::error::{DeviceError, OrRaise};

/// A device from its name, or from anything that prints as one, such as a `torch.device`.
pub fn parse(device: &Bound<'_, PyAny>) -> PyResult<Device> {
    binding::our_name(device.str()?.to_str()?).parse().or_raise()
}

/// [`parse`], for an argument that may be left out.
pub fn parse_optional(device: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Device>> {
    device.map(parse).transpose()
}

pub fn to_dlpack(device: Device) -> DLDevice {
    let device_type = match device.backend() {
        _ if device.is_host() => DLDeviceType::CPU,
        CUDA => DLDeviceType::CUDA,
        tensorlend::vulkan::NAME => DLDeviceType::VULKAN,
        _ => DLDeviceType::EXTDEV,
    };
    DLDevice { device_type, device_id: device.index() as i32 }
}

/// Whether a consumer would know what to do with an address on `device`. DLPack has one code for
/// all vendors, which means whichever is bound to torch.
pub fn has_dlpack_addresses(device: Device) -> bool {
    device.is_host() || device.backend() == CUDA || binding::backend() == Some(device.backend())
}

pub fn from_dlpack(device: DLDevice) -> PyResult<Device> {
    let backend = match (device.device_type, binding::backend()) {
        (DLDeviceType::CPU | DLDeviceType::CUDAHOST | DLDeviceType::ROCMHOST, _) => {
            return Ok(Device::CPU);
        }
        (DLDeviceType::CUDA, _) => CUDA,
        (DLDeviceType::EXTDEV, Some(bound)) => bound,
        (DLDeviceType(code), _) => {
            return Err(DeviceError::new_err(format!(
                "no back end serves DLPack device type {code}"
            )));
        }
    };
    format!("{backend}:{}", device.device_id).parse().or_raise()
}
