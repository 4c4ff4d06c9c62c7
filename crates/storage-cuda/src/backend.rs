//! The [`Backend`] implementation, and its registration.
#![allow(unsafe_code, reason = "takes the user's contexts and addresses")]

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::CudaContext;
use storage_core::backend::{self, Backend, DeviceInfo, Fence, Memory, Route};
use storage_core::host::SharedMemory;
use storage_core::{Device, Error, Result, StorageMut, Stream};

use crate::driver::{Context, Driver};
use crate::memory::prepare_for;
use crate::routes::{self, CudaRoute};
use crate::{Gpu, NAME, pinning, staging, streams};

/// Registers the back end, unless it is registered already. This does not start the driver.
pub fn register() -> Result<()> {
    backend::register(Cuda).or_else(|error| backend::backend(NAME).map(drop).or(Err(error)))
}

/// The GPU that this process sees as `ordinal`, or why there is none. Registers the back end.
pub fn device(ordinal: usize) -> Result<Device> {
    register()?;
    let device = format!("{NAME}:{ordinal}").parse()?;
    Gpu::of(device).map(|_| device)
}

/// Makes tensorlend use `context` on its GPU, and returns that device. The context is then kept for
/// the life of the process.
///
/// Only a context that is not the primary one needs this, and it must come before any other use
/// of the device.
pub fn use_context(context: &Arc<CudaContext>) -> Result<Device> {
    let device = device(context.ordinal())?;
    // SAFETY: the context is stored only together with a reference that is never dropped.
    let wanted = unsafe { Context::from_raw(Driver::get()?, context.cu_ctx()) };
    let keep = || {
        mem::forget(context.clone());
        wanted
    };
    if *Gpu::of(device)?.context.get_or_init(keep) != wanted {
        let reason =
            format!("{device} is already in use in another context; call `use_context` first");
        return Err(Error::invalid("context", reason));
    }
    Ok(device)
}

struct Cuda;

impl Backend for Cuda {
    fn name(&self) -> &str {
        NAME
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let gpus = Gpu::all()?;
        routes::check_setting()?;
        Ok(gpus.iter().map(|gpu| gpu.info.clone()).collect())
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        CudaRoute::ALL.map(|route| Arc::new(route) as _).into()
    }

    fn allocate(&self, device: Device, len: usize, route: Option<&str>) -> Result<Box<dyn Memory>> {
        let gpu = Gpu::of(device)?;
        if len > gpu.info.memory {
            let reason = format!("{len} bytes are more than the {} of {device}", gpu.info.memory);
            return Err(Error::invalid("size", reason));
        }
        let allocate = || routes::allocate(gpu, len, route);
        allocate().or_else(|error| {
            if !error.is_out_of_memory() {
                return Err(error);
            }
            // A pool gives up its empty segments just before it asks for a larger one.
            backend::wait_for_releases(Duration::from_secs(10));
            allocate()
        })
    }

    fn synchronize(&self, device: Device, stream: Stream) -> Result<()> {
        streams::synchronize(Gpu::of(device)?, stream)
    }

    fn record(&self, device: Device, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        Ok(Some(Box::new(streams::fence(Gpu::of(device)?, stream)?)))
    }

    /// A dying process closes its descriptors in no set order, so its lease may end before the
    /// kernel module has stopped its work. NVIDIA documents no bound.
    fn dead_holder_delay(&self) -> Duration {
        Duration::from_secs(1)
    }

    fn order_streams(&self, device: Device, earlier: Stream, later: Stream) -> Result<()> {
        Gpu::of(device)?.order(earlier, later)
    }

    fn can_copy(&self) -> bool {
        true
    }

    unsafe fn copy(
        &self,
        device: Device,
        to: (&dyn Memory, usize),
        from: (&dyn Memory, usize),
        len: usize,
        stream: Option<Stream>,
    ) -> Result<()> {
        let gpu = Gpu::of(device)?;
        let locate = |(memory, offset): (&dyn Memory, usize)| {
            prepare_for(memory, gpu)?;
            let address = memory.device_address().map(|start| start + offset as u64);
            address
                .ok_or_else(|| Error::invalid("memory", format!("it has no address on {device}")))
        };
        // SAFETY: the caller makes the same promise.
        unsafe { staging::copy(gpu, locate(to)?, locate(from)?, len, stream) }?;
        // An exporter that died meanwhile has left the bytes undefined.
        prepare_for(from.0, gpu)
    }

    unsafe fn adopt(
        &self,
        device: Device,
        address: u64,
        len: usize,
        owner: Box<dyn Send + Sync>,
    ) -> Result<StorageMut> {
        // SAFETY: the caller makes the same promise.
        unsafe { crate::adopt(device, address, len, owner) }
    }

    fn pin_host(&self, device: Device, memory: SharedMemory) -> Result<Box<dyn Memory>> {
        pinning::pin(Gpu::of(device)?, memory)
    }

    fn record_all(&self) -> Result<Box<dyn Fence>> {
        Ok(Box::new(pinning::AllWork::record()?))
    }

    /// `kDLCUDA`.
    fn dlpack_device_type(&self) -> Option<u32> {
        Some(2)
    }

    /// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. The legacy stream is ordered with every
    /// thread's own stream, so it can stand for both on any thread.
    fn dlpack_default_streams(&self) -> &[u64] {
        &[1, 2]
    }
}
