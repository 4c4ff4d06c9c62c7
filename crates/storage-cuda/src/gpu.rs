//! What this process knows and keeps of each GPU.
#![allow(unsafe_code, reason = "takes raw addresses and the user's context")]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{fmt, mem};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
use once_cell::sync::OnceCell;
use storage_core::backend::DeviceInfo;
use storage_core::{Device, Error, Result, Stream};

use crate::driver::{Context, CurrentContext, Driver, Hardware, OwnedStream};
use crate::routes::Trials;
use crate::staging::Lanes;
use crate::streams::{self, SpareEvents};
use crate::{NAME, backend};

/// A legacy handle exposes the whole block of this size around its allocation.
pub(crate) const GRANULARITY: usize = 2 << 20;

/// One GPU, for code that calls CUDA or cuFile beside tensorlend.
pub struct Gpu {
    pub(crate) index: u32,
    pub(crate) hardware: Hardware,
    pub(crate) info: DeviceInfo,
    context: OnceCell<Context>,
    pub(crate) trials: Trials,
    pub(crate) lanes: Lanes,
    pub(crate) spare_events: SpareEvents,
    /// Set once the driver has refused an interprocess event.
    pub(crate) lacks_events: AtomicBool,
    /// Where waits for other processes' events queue.
    pub(crate) gate_stream: OnceCell<OwnedStream>,
}

/// The newest CUDA release that the driver supports, such as `(12, 8)`. Starts the driver.
pub fn driver_version() -> Result<(u32, u32)> {
    Ok(Driver::get()?.release())
}

/// Has tensorlend work in `context` on its GPU, and returns that device. The context is then kept
/// for good.
///
/// Only a context that is not the primary one needs this, and it must come before any other use
/// of the device.
pub fn use_context(context: &Arc<CudaContext>) -> Result<Device> {
    let device = backend::device(context.ordinal())?;
    // SAFETY: it is stored only together with a reference that is never dropped.
    let wanted = unsafe { Context::from_raw(Driver::get()?, context.cu_ctx()) };
    let keep = || {
        mem::forget(context.clone());
        wanted
    };
    if *Gpu::of(device)?.context.get_or_init(keep) != wanted {
        let reason = format!("{device} is already in use in another; call `use_context` first");
        return Err(Error::invalid("context", reason));
    }
    Ok(device)
}

impl Gpu {
    pub(crate) fn all() -> Result<&'static [Self]> {
        static GPUS: OnceCell<Vec<Gpu>> = OnceCell::new();
        let driver = Driver::get()?;
        let list = || (0..).zip(driver.hardware()?).map(Self::new).collect::<Result<_>>();
        GPUS.get_or_try_init(list).map(Vec::as_slice)
    }

    fn new((index, hardware): (u32, Hardware)) -> Result<Self> {
        let mut info = DeviceInfo::new(hardware.name()?, hardware.uuid()?, hardware.memory()?);
        info.granularity = GRANULARITY;
        Ok(Self {
            index,
            hardware,
            info,
            context: OnceCell::new(),
            trials: Trials::default(),
            lanes: Lanes::default(),
            spare_events: SpareEvents::default(),
            lacks_events: AtomicBool::new(false),
            gate_stream: OnceCell::new(),
        })
    }

    /// The GPU that is `device`, or why there is none. Starts the driver, but makes no context.
    pub fn of(device: Device) -> Result<&'static Self> {
        if device.backend() != NAME {
            return Err(Error::invalid("device", format!("{device} is not a CUDA device")));
        }
        let gpus = Self::all()?;
        gpus.get(device.index() as usize).ok_or_else(|| Error::NoDevice {
            name: device.to_string(),
            reason: format!("this process sees {} GPU(s)", gpus.len()),
        })
    }

    pub(crate) fn context(&self) -> Result<Context> {
        // A forked child must get its error before it can meet any of this GPU's locks.
        Driver::get()?;
        Ok(*self.context.get_or_try_init(|| self.hardware.primary_context())?)
    }

    /// Whether it shares the host's memory, as on Jetson.
    pub fn is_integrated(&self) -> bool {
        self.hardware.has(CU_DEVICE_ATTRIBUTE_INTEGRATED)
    }

    /// Makes the context of its storages current on this thread, until the result is dropped.
    pub fn enter(&self) -> Result<CurrentContext> {
        Ok(self.context()?.enter()?)
    }

    /// A new non-blocking stream, which lasts as long as the process.
    pub fn create_stream(&self) -> Result<Stream> {
        let stream = mem::ManuallyDrop::new(self.context()?.create_stream()?);
        // SAFETY: it is never destroyed.
        Ok(unsafe { Stream::from_raw(stream.as_raw().expose_provenance() as u64) })
    }

    /// The driver's `CUstream` for `stream`, valid for as long as the stream's owner keeps it.
    pub fn raw_stream(&self, stream: Stream) -> Result<u64> {
        Ok(streams::live(self, stream)?.as_raw().expose_provenance() as u64)
    }

    /// Makes the work that `later` gets from now on wait for the work now queued on `earlier`.
    /// Does not block.
    pub fn order(&'static self, earlier: Stream, later: Stream) -> Result<()> {
        match streams::resolve(self, earlier)? {
            Some(earlier) => streams::order(self, *earlier, *streams::live(self, later)?),
            None => Ok(()),
        }
    }

    /// Queues a copy of `len` bytes between device addresses. Record `stream` on the storages.
    ///
    /// # Safety
    ///
    /// The ranges must not overlap and must stay valid until the copy has run, and `to` must be
    /// the caller's to write.
    pub unsafe fn copy(&self, to: u64, from: u64, len: usize, stream: Stream) -> Result<()> {
        let stream = streams::live(self, stream)?;
        // SAFETY: the caller's promise.
        Ok(if len > 0 { unsafe { stream.copy(to, from, len) } } else { Ok(()) }?)
    }

    /// Queues work that sets `len` bytes at a device address. Record `stream` on the storage.
    ///
    /// # Safety
    ///
    /// The range must stay valid until the work has run, and be the caller's to write.
    pub unsafe fn fill(&self, to: u64, byte: u8, len: usize, stream: Stream) -> Result<()> {
        let stream = streams::live(self, stream)?;
        // SAFETY: the caller's promise.
        Ok(if len > 0 { unsafe { stream.fill(to, byte, len) } } else { Ok(()) }?)
    }
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gpu({NAME}:{}, {})", self.index, self.info.name)
    }
}
