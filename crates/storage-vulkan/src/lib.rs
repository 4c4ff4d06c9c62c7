//! Vulkan device memory for tensorlend, written on the hooks of `storage-privateuse` alone.
//!
//! Each segment is one `VkBuffer` with memory of its own, which reaches other processes as an
//! opaque descriptor. The loader is opened at the first use of a device, and needs Vulkan 1.1.
//!
//! ```no_run
//! use storage_core::{Pool, Tensor};
//! use storage_vulkan::VulkanStorage;
//!
//! storage_vulkan::register()?;
//! let pool = Pool::builder("vulkan:0".parse()?).alignment(256).build()?;
//! let tensor = Tensor::from_slice(&pool, &[1.0f32, 2.0], &[2])?;
//! let (buffer, offset) = tensor.storage().vulkan_buffer()?;
//! # Ok::<(), storage_core::Error>(())
//! ```
//!
//! To use the buffers, either bring your own `VkDevice` with [`adopt_device`], or take this crate's
//! from [`context`]. A [`Stream`] is a `VkQueue`: see [`stream`].
#![allow(unsafe_code, reason = "every Vulkan call is unsafe")]

mod buffer;
mod context;
mod copier;
mod hooks;
mod physical;

use std::sync::{Arc, OnceLock};

pub use ash;
use ash::vk::{self, Handle};
use storage_core::backend::Memory;
use storage_core::{Device, Error, Result, Storage, StorageMut, Stream};
use storage_privateuse::{Builder, Registered};

pub use context::Context;
use hooks::Vulkan;

/// The `vulkan` of `vulkan:0`.
pub const NAME: &str = "vulkan";
/// The route by which Vulkan memory crosses without a copy.
pub const ROUTE: &str = "vulkan-ipc";

/// Registers the back end, without opening the loader. Calling it again changes nothing.
pub fn register() -> Result<()> {
    registered().map(drop)
}

fn registered() -> Result<&'static Registered<Vulkan>> {
    static REGISTERED: OnceLock<Result<Registered<Vulkan>>> = OnceLock::new();
    let register = || Builder::new(NAME, Vulkan::default()).ipc().events().register();
    REGISTERED.get_or_init(register).as_ref().map_err(|error| Error::unavailable(NAME, error))
}

/// The `VkDevice` behind `device`: the adopted one, or else one that is made at the first use.
pub fn context(device: Device) -> Result<Arc<Context>> {
    if device.backend() != NAME {
        return Err(Error::invalid("device", format!("{device} is not a Vulkan device")));
    }
    device.info()?;
    let context = registered()?.hooks().context(device.index());
    context.cloned().map_err(|reason| Error::backend(NAME, "opening the device", reason))
}

/// Has all storage on a physical device live in your own `VkDevice`, and gives tensorlend's name
/// for it. Call this before anything is allocated or received there.
///
/// # Safety
///
/// - The handles must belong together, and stay valid for the rest of the process's life.
/// - `instance` must be for Vulkan 1.1 or later, and `queue` of a family that can transfer.
/// - From now on, hold [`Context::lock_queues`] around every use of `queue`.
pub unsafe fn adopt_device(
    instance: &ash::Instance,
    physical: vk::PhysicalDevice,
    device: &ash::Device,
    (queue_family, queue): (u32, vk::Queue),
) -> Result<Device> {
    let vulkan = registered()?.hooks();
    let failed = |reason| Error::backend(NAME, "adopt_device", reason);
    // SAFETY: the caller's promise.
    let physical = unsafe { physical::Physical::describe(instance, physical) }.map_err(failed)?;
    let found = Device::from_uuid(NAME, physical.info.uuid)?;
    // SAFETY: the caller's promise.
    let adopt = || unsafe { Context::new(physical, device.clone(), queue_family, queue) };
    vulkan.adopt(found.index(), adopt).map_err(failed)?;
    Ok(found)
}

/// `queue` as a stream, for `record_stream` and `recv_on`. [`Stream::DEFAULT`] is
/// [`Context::queue`].
///
/// # Safety
///
/// `queue` must be of the [`Context`]'s device and queue family. From now on, hold
/// [`Context::lock_queues`] around every use of it.
pub unsafe fn stream(queue: vk::Queue) -> Stream {
    // SAFETY: a queue lasts as long as its device, which is never destroyed.
    unsafe { Stream::from_raw(queue.as_raw()) }
}

/// Storage as Vulkan commands see it.
pub trait VulkanStorage {
    /// The buffer that has the bytes, and their offset in it. Other storages share the buffer, and
    /// it is valid while this one lives. Call `record_stream` for each queue that you use it on.
    fn vulkan_buffer(&self) -> Result<(vk::Buffer, vk::DeviceSize)>;
}

impl VulkanStorage for Storage {
    fn vulkan_buffer(&self) -> Result<(vk::Buffer, vk::DeviceSize)> {
        // SAFETY: no byte is touched.
        locate(unsafe { self.memory() }?)
    }
}

impl VulkanStorage for StorageMut {
    fn vulkan_buffer(&self) -> Result<(vk::Buffer, vk::DeviceSize)> {
        // SAFETY: no byte is touched.
        locate(unsafe { self.memory() }?)
    }
}

fn locate(memory: (&dyn Memory, usize)) -> Result<(vk::Buffer, vk::DeviceSize)> {
    let (buffer, offset) = registered()?.allocation(memory)?;
    Ok((buffer.handle, offset as u64))
}

/// A result whose error is a sentence.
type Outcome<T = ()> = std::result::Result<T, String>;

/// Names the Vulkan call in its error.
fn check<T>(call: &str, result: ash::prelude::VkResult<T>) -> Outcome<T> {
    result.map_err(|code| format!("{call} gave {code:?}"))
}
