//! Registering a back end with the capabilities that its hooks have.

use std::fmt;
use std::sync::Arc;

use storage_core::backend::{self, Memory};
use storage_core::{Device, Error, Result};

use crate::backend::{PrivateUse, Sharing};
use crate::driver::{Driver, Language};
use crate::events::{EventPool, IpcEventHooks};
use crate::memory::DeviceMemory;
use crate::route::IpcRoute;
use crate::{Adoption, Events, Hooks, Ipc, IpcEvents};

/// Built-in back ends, whether or not this process has them, and PyTorch's device without memory.
const RESERVED_NAMES: [&str; 3] = ["cpu", "cuda", "meta"];

/// A back end that is about to be registered. A capability counts only if it is named here.
#[must_use]
pub struct Builder<H: Hooks> {
    backend: PrivateUse<H>,
    has_ipc_events: bool,
}

impl<H: Hooks> Builder<H> {
    /// `name` is the `npu` of `npu:0`: a lower-case letter, then letters, digits or `_`.
    pub fn new(name: &str, hooks: H) -> Self {
        Self::labelled(name, name, Language::Rust, hooks)
    }

    pub(crate) fn labelled(name: &str, label: &str, language: Language, hooks: H) -> Self {
        let driver = Arc::new(Driver::new(name.into(), label.into(), language, hooks));
        let backend = PrivateUse { driver, sharing: None, record: None, adoption: None };
        Self { backend, has_ipc_events: false }
    }

    /// Adds the zero-copy route `<name>-ipc`.
    pub fn ipc(self) -> Self
    where
        H: Ipc,
    {
        if self.has_ipc_events { self } else { self.share(None) }
    }

    /// Lets [`adopt`](crate::adopt()) take the vendor's own memory.
    pub fn adoption(mut self) -> Self
    where
        H: Adoption,
    {
        self.backend.adoption = Some((H::adopt, H::disown));
        self
    }

    /// Uses events to learn when a dropped storage's streams are done with it.
    pub fn events(mut self) -> Self
    where
        H: Events,
    {
        let pool = Arc::new(EventPool::new(self.backend.driver.clone()));
        self.backend.record = Some(Box::new(move |device, stream| pool.record(device, stream)));
        self
    }

    /// [`Builder::ipc`] and [`Builder::events`], with events that order one process after another
    /// on connections that ask for `device_events`.
    pub fn ipc_events(mut self) -> Self
    where
        H: IpcEvents,
    {
        self.has_ipc_events = true;
        self.events().share(Some(IpcEventHooks::new()))
    }

    fn share(mut self, events: Option<IpcEventHooks<H>>) -> Self
    where
        H: Ipc,
    {
        let driver = &self.backend.driver;
        self.backend.sharing = Some(Sharing {
            route: Arc::new(IpcRoute::new(driver.clone(), events)),
            outlives_exporter: driver.hooks.outlives_exporter(),
            dead_holder_delay: driver.hooks.dead_holder_delay(),
        });
        self
    }

    /// Adds the back end for the rest of the process's life, without starting its driver. A name
    /// that is taken is an error, as are `cpu`, `cuda` and `meta`.
    pub fn register(self) -> Result<Registered<H>> {
        let driver = self.backend.driver.clone();
        let name = &driver.name;
        if RESERVED_NAMES.contains(&name.as_str()) {
            return Err(Error::invalid("back-end name", format!("{name:?} is reserved")));
        }
        backend::register(self.backend)?;
        Ok(Registered(driver))
    }
}

/// A registered back end, which maps tensorlend's values to the vendor's own. Dropping it does not
/// unregister the back end.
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
        let foreign =
            || Error::invalid("storage", format!("it is not on a {} device", self.0.name));
        let memory = DeviceMemory::of(&self.0, memory).ok_or_else(foreign)?;
        Error::check_bounds(offset, 0, memory.size)?;
        Ok((memory.allocation.raw(), memory.offset + offset))
    }
}

impl<H: Hooks> fmt::Debug for Builder<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Builder").field(&self.backend.driver.name).finish()
    }
}

impl<H: Hooks> fmt::Debug for Registered<H> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Registered").field(&self.0.name).finish()
    }
}
