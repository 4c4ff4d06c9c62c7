//! The routes, which of them work here, and which one a pool allocates for.

pub(crate) mod host_mapped;
mod in_process;
pub(crate) mod ipc;
pub(crate) mod trial;
mod vmm;

use std::env;

use once_cell::race::OnceBox;
use storage_core::backend::{Event, Exported, Memory, Route};
use storage_core::{Device, Error, Result};

use crate::events;
use crate::{Gpu, HOST_MAPPED_ROUTE, IN_PROCESS_ROUTE, IPC_ROUTE, ROUTE_VARIABLE, VMM_ROUTE};
use trial::{Outlook, ROUTE_COUNT, is_shortage};

/// The connection's last resort, which forcing leaves as the only way.
const STAGED_ROUTE: &str = "staged-copy";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Vmm,
    Ipc,
    HostMapped,
    InProcess,
}

fn forced() -> Option<&'static str> {
    static SETTING: OnceBox<String> = OnceBox::new();
    let read = || env::var_os(ROUTE_VARIABLE).unwrap_or_default().to_string_lossy().into_owned();
    Some(SETTING.get_or_init(|| Box::new(read())).as_str()).filter(|name| !name.is_empty())
}

pub(crate) fn check_setting() -> Result<()> {
    let known = [VMM_ROUTE, IPC_ROUTE, HOST_MAPPED_ROUTE, STAGED_ROUTE];
    match forced().filter(|name| !known.contains(name)) {
        Some(name) => {
            let reason = format!("{name:?} is not one of {}", known.join(", "));
            Err(Error::invalid(ROUTE_VARIABLE, reason))
        }
        None => Ok(()),
    }
}

/// Allocates for the named route, or for the best whose trial gave no cause for doubt. A pool
/// cannot change its segments later, when a peer refuses them.
pub(crate) fn allocate(
    gpu: &'static Gpu,
    len: usize,
    route: Option<&str>,
) -> Result<Box<dyn Memory>> {
    if let Some(name) = route {
        let kind = Kind::ALL.into_iter().find(|kind| kind.name() == name);
        let unknown = || Error::unavailable(format!("route {name:?}"), "CUDA has no such route");
        return kind.ok_or_else(unknown)?.allocate(gpu, len);
    }
    let mut doubtful = None;
    for kind in [Kind::Vmm, Kind::Ipc, Kind::HostMapped] {
        match kind.outlook(gpu) {
            Ok(Outlook::Good) => return kind.allocate(gpu, len),
            Ok(Outlook::Doubtful) => doubtful = doubtful.or(Some(kind)),
            Err(error) if is_shortage(&error) => return Err(error),
            Err(_) => {}
        }
    }
    doubtful.unwrap_or(Kind::InProcess).allocate(gpu, len)
}

impl Kind {
    /// Best first.
    pub const ALL: [Self; ROUTE_COUNT] = [Self::Vmm, Self::Ipc, Self::HostMapped, Self::InProcess];

    fn allocate(self, gpu: &'static Gpu, len: usize) -> Result<Box<dyn Memory>> {
        Ok(match self {
            Self::Vmm => Box::new(vmm::allocate(gpu, len)?),
            Self::Ipc | Self::InProcess => Box::new(ipc::allocate(gpu, len)?),
            Self::HostMapped => Box::new(host_mapped::allocate(gpu, len)?),
        })
    }

    /// Tries the route once, since attributes promise what some boards do not deliver.
    fn outlook(self, gpu: &'static Gpu) -> Result<Outlook> {
        if let Some(name) = forced().filter(|name| *name != self.name()) {
            let reason = format!("{ROUTE_VARIABLE} forces {name}");
            return Err(Error::unavailable(self.name(), reason));
        }
        let trial = || match self {
            Self::Vmm => vmm::trial(gpu),
            Self::Ipc => ipc::trial(gpu),
            Self::HostMapped => host_mapped::trial(gpu, forced().is_some()),
            Self::InProcess => Ok(Outlook::Good),
        };
        gpu.trials.verdict(self as usize, self.name(), trial)
    }
}

impl Route for Kind {
    fn name(&self) -> &str {
        match self {
            Self::Vmm => VMM_ROUTE,
            Self::Ipc => IPC_ROUTE,
            Self::HostMapped => HOST_MAPPED_ROUTE,
            Self::InProcess => IN_PROCESS_ROUTE,
        }
    }

    fn priority(&self) -> i32 {
        100 - 20 * *self as i32
    }

    fn caveat(&self) -> Option<&str> {
        match self {
            Self::Vmm | Self::HostMapped => None,
            Self::Ipc => Some("the memory is lost if the process that allocated it dies"),
            Self::InProcess => Some("only between two ends in one process"),
        }
    }

    fn viable(&self, device: Device) -> Result<Vec<u8>> {
        self.outlook(Gpu::of(device)?)?;
        Ok(if *self == Self::InProcess { in_process::identity().into() } else { Vec::new() })
    }

    fn compatible(&self, _: Device, peer_facts: &[u8]) -> Result<()> {
        if *self == Self::InProcess { in_process::check(Some(peer_facts)) } else { Ok(()) }
    }

    fn export(&self, memory: &dyn Memory, importer: Option<&[u8]>) -> Result<Exported> {
        match self {
            Self::Vmm => vmm::export(memory),
            Self::Ipc => ipc::export(memory),
            Self::HostMapped => host_mapped::export(memory),
            Self::InProcess => in_process::export(memory, importer),
        }
    }

    fn import(&self, device: Device, size: usize, exported: Exported) -> Result<Box<dyn Memory>> {
        let gpu = Gpu::of(device)?;
        if *self == Self::InProcess {
            return Err(Error::malformed("segment", "it is not one of this process's own"));
        }
        let Ok([fd]) = <[_; 1]>::try_from(exported.descriptors) else {
            return Err(Error::malformed("segment", "CUDA memory takes exactly one descriptor"));
        };
        Ok(match self {
            Self::Vmm => Box::new(vmm::import(gpu, size, fd)?),
            Self::Ipc => Box::new(ipc::import(gpu, size, &exported.bytes, fd)?),
            _ => Box::new(host_mapped::import(gpu, size, fd)?),
        })
    }

    fn create_event(&self, device: Device) -> Result<Option<Box<dyn Event>>> {
        Ok(events::create(Gpu::of(device)?)?.map(|event| Box::new(event) as _))
    }

    fn import_event(&self, device: Device, exported: Exported) -> Result<Box<dyn Event>> {
        Ok(Box::new(events::import(Gpu::of(device)?, exported)?))
    }
}
