//! A vendor's hooks as the core's [`Backend`].

use std::sync::Arc;
use std::time::Duration;

use storage_core::backend::{Backend, DeviceInfo, Fence, Memory, Route};
use storage_core::{Device, Result, Stream};

use crate::Hooks;
use crate::adopter::Adopter;
use crate::driver::Driver;
use crate::events::Recorder;
use crate::memory::{DeviceMemory, Whole};

/// Has no type parameter, so that it can be found again from a device alone.
pub(crate) struct PrivateUse {
    pub required: Arc<dyn Required>,
    pub sharing: Option<Sharing>,
    pub recorder: Option<Arc<dyn Recorder>>,
    pub adopter: Option<Arc<dyn Adopter>>,
}

pub(crate) struct Sharing {
    pub route: Arc<dyn Route>,
    pub outlives_exporter: bool,
    pub dead_holder_delay: Duration,
}

/// [`Hooks`], whatever their type.
pub(crate) trait Required: Send + Sync {
    fn name(&self) -> &str;
    fn list(&self) -> Result<Vec<DeviceInfo>>;
    fn synchronize(&self, device: u32, stream: Stream) -> Result<()>;
    fn allocate(
        self: Arc<Self>,
        device: u32,
        len: usize,
        sharing: Option<&Sharing>,
    ) -> Result<Box<dyn Memory>>;
}

impl<H: Hooks> Required for Driver<H> {
    fn name(&self) -> &str {
        &self.name
    }

    fn list(&self) -> Result<Vec<DeviceInfo>> {
        self.devices().map(<[_]>::to_vec)
    }

    fn synchronize(&self, device: u32, stream: Stream) -> Result<()> {
        self.call_on(device, "synchronize", |hooks| hooks.synchronize(device, stream))
    }

    fn allocate(
        self: Arc<Self>,
        device: u32,
        len: usize,
        sharing: Option<&Sharing>,
    ) -> Result<Box<dyn Memory>> {
        let allocation = self.call_on(device, "allocate", |hooks| hooks.allocate(device, len))?;
        Ok(Box::new(DeviceMemory {
            is_exportable: sharing.is_some(),
            outlives_exporter: sharing.is_some_and(|sharing| sharing.outlives_exporter),
            ..DeviceMemory::new(Arc::new(Whole::new(&self, device, len, allocation, H::free)))
        }))
    }
}

impl Backend for PrivateUse {
    fn name(&self) -> &str {
        self.required.name()
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        self.required.list()
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        self.sharing.iter().map(|sharing| sharing.route.clone()).collect()
    }

    fn allocate(&self, device: Device, len: usize, _: Option<&str>) -> Result<Box<dyn Memory>> {
        self.required.clone().allocate(device.index(), len, self.sharing.as_ref())
    }

    fn synchronize(&self, device: Device, stream: Stream) -> Result<()> {
        self.required.synchronize(device.index(), stream)
    }

    fn record(&self, device: Device, stream: Stream) -> Result<Option<Box<dyn Fence>>> {
        self.recorder.clone().map(|recorder| recorder.record(device.index(), stream)).transpose()
    }

    fn dead_holder_delay(&self) -> Duration {
        self.sharing.as_ref().map_or(Duration::ZERO, |sharing| sharing.dead_holder_delay)
    }
}
