//! Every call into a vendor's hooks. It starts the driver, and names the hook in each error.

use std::panic::{AssertUnwindSafe, catch_unwind};

use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use rustix::io::{FdFlags, fcntl_setfd};
use storage_core::backend::{DeviceInfo, Exported, Generation};
use storage_core::{Error, Result};

use crate::{HookError, HookResult, Hooks};

/// What a vendor wrote its hooks in, which decides their names in errors.
#[derive(Clone, Copy)]
pub(crate) enum Language {
    Rust,
    C,
}

impl Language {
    /// The vendor's name for the method `hook` of our traits.
    fn name_of(self, hook: &str) -> &str {
        match (self, hook) {
            (Self::C, "export") => "export_memory",
            (Self::C, "import") => "import_memory",
            // In C this is two hooks, and the reason says which one failed.
            (Self::C, "devices") => "listing its devices",
            _ => hook,
        }
    }
}

pub(crate) struct Driver<H> {
    pub hooks: H,
    pub name: String,
    /// The back end's name in errors, which for a plug-in includes its path.
    pub label: String,
    language: Language,
    started_in: OnceBox<Generation>,
    /// Only the process `started_in` uses this cell, so a child may inherit it locked.
    devices: OnceCell<Vec<DeviceInfo>>,
}

impl<H: Hooks> Driver<H> {
    pub fn new(name: String, label: String, language: Language, hooks: H) -> Self {
        Self { hooks, name, label, language, started_in: OnceBox::new(), devices: OnceCell::new() }
    }

    /// Whether hooks may run. They may not in a child forked after the driver was started.
    pub fn is_usable(&self) -> bool {
        self.started_in.get_or_init(|| Box::new(Generation::current())).is_current()
    }

    pub fn devices(&self) -> Result<&[DeviceInfo]> {
        if !self.is_usable() {
            let reason = "its driver was started before this process was forked; start processes \
                          with spawn, or fork before the first use of the device";
            return Err(Error::unavailable(&self.label, reason));
        }
        let list = || self.catch_errors("devices", |hooks| checked(hooks.devices()?));
        self.devices.get_or_try_init(list).map(Vec::as_slice)
    }

    /// Runs the hook called `call`, after starting the driver if need be.
    pub fn call<T>(&self, call: &str, hook: impl FnOnce(&H) -> HookResult<T>) -> Result<T> {
        self.devices()?;
        self.catch_errors(call, hook)
    }

    /// Like [`Driver::call`], having checked that there is such a device.
    pub fn call_on<T>(
        &self,
        device: u32,
        call: &str,
        hook: impl FnOnce(&H) -> HookResult<T>,
    ) -> Result<T> {
        let count = self.devices()?.len();
        if device as usize >= count {
            let reason = format!("the back end has {count} device(s)");
            return Err(Error::no_device(format!("{}:{device}", self.name), reason));
        }
        self.catch_errors(call, hook)
    }

    /// Like [`Driver::call`], for a hook that gives descriptors.
    pub fn export(
        &self,
        call: &str,
        hook: impl FnOnce(&H) -> HookResult<Exported>,
    ) -> Result<Exported> {
        self.call(call, |hooks| {
            let exported = hook(hooks)?;
            // Drivers seldom set `CLOEXEC`, and a program started later would keep the memory.
            exported.descriptors.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::CLOEXEC))?;
            Ok(exported)
        })
    }

    /// Runs a hook that releases `value`. A forked child leaks the value, which is its parent's.
    pub fn release<T>(&self, value: T, hook: impl FnOnce(&H, T)) {
        if self.is_usable() {
            // A panic has been printed already, and a drop has no caller to report it to.
            let _ = catch_unwind(AssertUnwindSafe(|| hook(&self.hooks, value)));
        } else {
            std::mem::forget(value);
        }
    }

    fn catch_errors<T>(&self, call: &str, hook: impl FnOnce(&H) -> HookResult<T>) -> Result<T> {
        let result = catch_unwind(AssertUnwindSafe(|| hook(&self.hooks)));
        let name = self.language.name_of(call);
        result.unwrap_or_else(|_| Err("the hook panicked".into())).map_err(|error| match error {
            HookError { reason, is_refusal: true } if call == "export" => {
                Error::not_lendable(format!("{} cannot export it: {reason}", self.label))
            }
            HookError { reason, .. } => Error::backend(&self.label, name, reason),
        })
    }
}

fn checked(devices: Vec<DeviceInfo>) -> HookResult<Vec<DeviceInfo>> {
    for (index, DeviceInfo { uuid, granularity, .. }) in devices.iter().enumerate() {
        if !granularity.is_power_of_two() {
            let fault = format!("a granularity of {granularity}, which is not a power of two");
            return Err(format!("device {index} has {fault}").into());
        }
        if let Some(twin) = devices[..index].iter().position(|other| other.uuid == *uuid) {
            return Err(format!("devices {twin} and {index} have the same UUID, {uuid}").into());
        }
    }
    Ok(devices)
}
