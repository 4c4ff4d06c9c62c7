//! What a device says that it can do, and the enrolments that hold it to that.

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use storage_conformance::{Enrolment, STAGED_ROUTE};
use storage_core::Device;
use storage_core::backend::{self, DeviceStatus};

#[cfg(feature = "privateuse")]
use super::test_hooks;

/// A worker makes the plan, and each of the cases' processes gets it as an argument.
#[derive(Serialize, Deserialize)]
pub(in crate::cli) struct Plan {
    pub(super) device: String,
    pub(super) product: String,
    pub(super) route: String,
    is_forced: bool,
    pub(super) second_device: Option<String>,
    pub(super) binds_importer: bool,
    pub(super) test_hooks: TestHooks,
    has_events: bool,
}

/// The groups of `tensorlend_conformance.h` that a plug-in has.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct TestHooks {
    pub streams: bool,
    pub allocator: bool,
    pub gauge: bool,
}

impl Plan {
    /// Starts the device's driver.
    pub fn make(device: Device, forced: Option<String>) -> Result<Self> {
        let product = device.info()?.name.replace(char::is_control, " ");
        let (ours, others): (Vec<_>, Vec<_>) =
            backend::devices(device.backend())?.into_iter().partition(|it| it.device == device);
        let is_forced = forced.is_some();
        let route = choose_route(ours.first().context("the device has vanished")?, forced)?;
        #[cfg(feature = "privateuse")]
        let (binds_importer, test_hooks) = test_hooks::describe(device)?;
        #[cfg(not(feature = "privateuse"))]
        let (binds_importer, test_hooks) = (false, TestHooks::default());
        // Only work on a stream makes a connection use its events.
        let has_events = test_hooks.streams
            && route != STAGED_ROUTE
            && device.route(&route)?.create_event(device)?.is_some();
        let (device, second_device) =
            (device.to_string(), others.first().map(|it| it.device.to_string()));
        Ok(Self {
            device,
            product,
            route,
            is_forced,
            second_device,
            binds_importer,
            test_hooks,
            has_events,
        })
    }

    pub(super) fn enrolments(&self) -> Vec<Enrolment> {
        let with_events = || self.enrolment(&format!("{}+events", self.route)).device_events();
        [self.enrolment(&self.route)].into_iter().chain(self.has_events.then(with_events)).collect()
    }

    fn enrolment(&self, name: &str) -> Enrolment {
        let mut enrolment = Enrolment::new(name, &self.device, &self.route);
        if self.is_forced {
            let route = self.route.clone();
            enrolment = enrolment.options(move |options| options.route(&route));
        }
        if self.is_forced && self.route != STAGED_ROUTE {
            let route = self.route.clone();
            enrolment = enrolment.pool(move |pool| pool.route(&route));
        }
        if let Some(second) = &self.second_device {
            enrolment = enrolment.second_device(second);
        }
        #[cfg(feature = "privateuse")]
        let enrolment = test_hooks::enrol(enrolment, self.test_hooks);
        enrolment
    }
}

/// A back end that has routes is never tested on the staged copy unasked, which would let a broken
/// route pass.
fn choose_route(status: &DeviceStatus, forced: Option<String>) -> Result<String> {
    let DeviceStatus { device, routes, .. } = status;
    match forced {
        Some(name) if name == STAGED_ROUTE && !device.is_host() => Ok(name),
        Some(name) => device.route(&name)?.viable(*device).map(|_| name).map_err(Into::into),
        None if routes.is_empty() => Ok(STAGED_ROUTE.into()),
        None => {
            let mut reasons = String::new();
            for (name, viable) in routes {
                match viable {
                    Ok(()) => return Ok(name.clone()),
                    Err(error) => reasons += &format!("{name}: {error}; "),
                }
            }
            bail!(
                "no route of {device} is viable: {reasons}`--route {STAGED_ROUTE}` tests the rest"
            )
        }
    }
}
