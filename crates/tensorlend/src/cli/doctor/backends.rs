//! Every registered back end, with its devices and routes. A back end's errors carry its remedies.

use std::fmt;

use serde::Serialize;
use storage_channel::STAGED_ROUTE;
use storage_core::backend::{self, DeviceStatus};

use super::row::row;
use crate::cli::units::size;

#[derive(Serialize)]
pub(super) struct Backend {
    name: String,
    error: Option<String>,
    devices: Vec<Device>,
}

#[derive(Serialize)]
struct Device {
    device: String,
    name: String,
    uuid: String,
    memory: usize,
    /// Best first.
    routes: Vec<Route>,
}

#[derive(Serialize)]
struct Route {
    name: String,
    error: Option<String>,
    caveat: Option<String>,
}

pub(super) fn survey() -> Vec<Backend> {
    backend::backends().map(Backend::examine).collect()
}

impl Backend {
    fn examine(backend: &dyn backend::Backend) -> Self {
        let (name, routes) = (backend.name(), backend.routes());
        let route = |(name, outcome): (String, storage_core::Result<()>)| {
            let caveat = routes.iter().find(|route| route.name() == name).and_then(|r| r.caveat());
            let error = outcome.err().map(|error| error.to_string());
            Route { name, error, caveat: caveat.map(Into::into) }
        };
        let device = |status: DeviceStatus| Device {
            device: status.device.to_string(),
            name: status.info.name,
            uuid: status.info.uuid.to_string(),
            memory: status.info.memory,
            routes: status.routes.into_iter().map(route).collect(),
        };
        let (error, devices) = match backend::devices(name) {
            Ok(found) if found.is_empty() => (Some("it finds no device".into()), found),
            Ok(found) => (None, found),
            Err(error) => (Some(error.to_string()), Vec::new()),
        };
        Self { name: name.into(), error, devices: devices.into_iter().map(device).collect() }
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(error) = &self.error {
            return row(f, "no", &self.name, error);
        }
        for Device { device, name, memory, routes, .. } in &self.devices {
            row(f, "ok", device, &format!("{name}, {}", size(*memory)))?;
            for Route { name, error, caveat } in routes {
                let (mark, text) = match (error, caveat) {
                    (Some(error), _) => ("no", error.clone()),
                    (None, Some(caveat)) => ("warn", format!("lends without a copy; {caveat}")),
                    (None, None) => ("ok", "lends without a copy".into()),
                };
                row(f, mark, &format!("  {name}"), &text)?;
            }
            // A route within one process lends to nobody else.
            if routes.iter().all(|it| it.error.is_some() || it.name.ends_with("-in-process")) {
                row(f, "warn", "", "no route works, so it cannot lend without a copy")?;
            }
            if self.name != storage_core::Device::CPU.backend() {
                row(
                    f,
                    "ok",
                    &format!("  {STAGED_ROUTE}"),
                    "the last resort: a copy through the host",
                )?;
            }
        }
        Ok(())
    }
}
