//! Registering a back end with the capabilities that its hooks have.

use std::fmt;
use std::sync::Arc;

use storage_core::backend::{self, Memory};
use storage_core::{Device, Error, Result};

use crate::backend::{PrivateUse, Sharing};
use crate::driver::Driver;
use crate::events::{EventPool, Signaller};
use crate::memory::DeviceMemory;
use crate::route::IpcRoute;
use crate::{Adoption, Events, Hooks, Ipc, IpcEvents};

/// Built-in back ends, whether or not this process has them, and PyTorch's device without memory.
const RESERVED_NAMES: [&str; 3] = ["cpu", "cuda", "meta"];

/// A back end that is about to be registered. A capability counts only if it is named here.
#[must_use]
pub struct Builder<H: Hooks> {
    driver: Arc<Driver<H>>,
    backend: PrivateUse,
    has_signals: bool,
}

impl<H: Hooks> Builder<H> {
    /// `name` is the `npu` of `npu:0`: a lower-case letter, then letters, digits or `_`.
    pub fn new(name: &str, hooks: H) -> Self {
        Self::labelled(name, name, hooks)
    }

    pub(crate) fn labelled(name: &str, label: &str, hooks: H) -> Self {
        let driver = Arc::new(Driver::new(name.into(), label.into(), hooks));
        let required = driver.clone();
        let backend = PrivateUse { required, sharing: None, recorder: None, adopter: None };
        Self { driver, backend, has_signals: false }
    }

    /// Adds the zero-copy route `<name>-ipc`.
    pub fn ipc(self) -> Self
    where
        H: Ipc,
    {
        if self.has_signals { self } else { self.share(None) }
    }

    /// Lets [`adopt`](crate::adopt()) take the vendor's own memory.
    pub fn adoption(mut self) -> Self
    where
        H: Adoption,
    {
        self.backend.adopter = Some(self.driver.clone());
        self
    }

    /// Uses events to learn when a dropped storage's streams are done with it.
    pub fn events(mut self) -> Self
    where
        H: Events,
    {
        self.backend.recorder = Some(Arc::new(EventPool::new(self.driver.clone())));
        self
    }

    /// [`Builder::ipc`] and [`Builder::events`], with events that order one process after another
    /// on connections that ask for `device_events`.
    pub fn ipc_events(mut self) -> Self
    where
        H: IpcEvents,
    {
        self.has_signals = true;
        let signals = self.driver.clone();
        self.events().share(Some(signals))
    }

    fn share(mut self, signaller: Option<Arc<dyn Signaller>>) -> Self
    where
        H: Ipc,
    {
        self.backend.sharing = Some(Sharing {
            route: Arc::new(IpcRoute::new(self.driver.clone(), signaller)),
            outlives_exporter: self.driver.hooks.outlives_exporter(),
            dead_holder_delay: self.driver.hooks.dead_holder_delay(),
        });
        self
    }

    /// Adds the back end for the rest of the process's life, without starting its driver. A name
    /// that is taken is an error, as are `cpu`, `cuda` and `meta`.
    pub fn register(self) -> Result<Registered<H>> {
        let name = &self.driver.name;
        if RESERVED_NAMES.contains(&name.as_str()) {
            return Err(Error::invalid("back-end name", format!("{name:?} is reserved")));
        }
        backend::register(self.backend)?;
        Ok(Registered(self.driver))
    }
}

/// The vendor's way from tensorlend's values back to its own. Dropping it changes nothing.
pub struct Registered<H: Hooks>(Arc<Driver<H>>);

impl<H: Hooks> Registered<H> {
    /// The hooks that were registered.
    pub fn hooks(&self) -> &H {
        &self.0.hooks
    }

    /// Starts the driver, and gives its device number `index`.
    pub fn device(&self, index: u32) -> Result<Device> {
        let device: Device = format!("{}:{index}", self.0.name).parse()?;
        device.info().map(|_| device)
    }

    /// Turns what [`Storage::memory`](storage_core::Storage::memory) gives into the vendor's
    /// allocation and the storage's offset in it.
    pub fn allocation<'a>(
        &self,
        (memory, offset): (&'a dyn Memory, usize),
    ) -> Result<(&'a H::Allocation, usize)> {
        let Some(memory) = DeviceMemory::of(&self.0, memory) else {
            return Err(Error::invalid(
                "storage",
                format!("it is not on a {} device", self.0.name),
            ));
        };
        Error::check_bounds(offset, 0, memory.size)?;
        Ok((memory.whole.allocation(), memory.offset + offset))
    }
}

impl<H: Hooks> fmt::Debug for Builder<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.driver.name).finish()
    }
}

impl<H: Hooks> fmt::Debug for Registered<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.0.name).finish()
    }
}
