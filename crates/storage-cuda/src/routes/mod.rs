//! The routes, which of them work here, and which one a pool allocates for.

pub(crate) mod host_mapped;
mod in_process;
pub(crate) mod ipc;
mod vmm;

use std::env;

use once_cell::race::OnceBox;
use once_cell::sync::OnceCell;
use storage_core::backend::{Event, Exported, Memory, Route};
use storage_core::{Device, Error, Result};

use crate::events;
use crate::{Gpu, HOST_MAPPED_ROUTE, IN_PROCESS_ROUTE, IPC_ROUTE, ROUTE_VARIABLE, VMM_ROUTE};

/// The channel's fallback copy. Forcing it turns off every route of this crate.
const STAGED_ROUTE: &str = "staged-copy";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum CudaRoute {
    Vmm,
    Ipc,
    HostMapped,
    InProcess,
}

/// What a route's self-test in this process says about its chances with a peer.
#[derive(Clone, Copy)]
pub(crate) enum SelfTestResult {
    Passed,
    /// Export works, but import will probably fail. Only a probe with a peer can tell for sure.
    Doubtful,
}

/// One GPU's self-test results by route, with the reason for each failure.
pub(crate) type SelfTests = [OnceCell<Result<SelfTestResult, String>>; CudaRoute::ALL.len()];

/// Whether memory or descriptors ran out, which says nothing about whether a route works.
fn is_shortage(error: &Error) -> bool {
    error.is_out_of_memory() || matches!(error, Error::DescriptorLimit { .. })
}

/// The message of `error`, for a report that already names the back end and the route.
fn reason_of(error: Error) -> String {
    match error {
        Error::Unavailable { reason, .. } | Error::NotLendable { reason, .. } => reason,
        Error::Backend { call, reason, .. } => format!("{call} failed: {reason}"),
        other => other.to_string(),
    }
}

fn other_route() -> Error {
    Error::not_lendable("the memory was not allocated for this route")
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

/// Allocates for the named route, or else for the best route that passed its self-test. A doubtful
/// route is a last choice, since a pool cannot change its segments when a peer refuses them.
pub(crate) fn allocate(
    gpu: &'static Gpu,
    len: usize,
    route: Option<&str>,
) -> Result<Box<dyn Memory>> {
    if let Some(name) = route {
        let route = CudaRoute::ALL.into_iter().find(|route| route.name() == name);
        let unknown = || Error::unavailable(format!("route {name:?}"), "CUDA has no such route");
        return route.ok_or_else(unknown)?.allocate(gpu, len);
    }
    let mut doubtful = None;
    for route in [CudaRoute::Vmm, CudaRoute::Ipc, CudaRoute::HostMapped] {
        match route.self_test(gpu) {
            Ok(SelfTestResult::Passed) => return route.allocate(gpu, len),
            Ok(SelfTestResult::Doubtful) => doubtful = doubtful.or(Some(route)),
            Err(error) if is_shortage(&error) => return Err(error),
            Err(_) => {}
        }
    }
    doubtful.unwrap_or(CudaRoute::InProcess).allocate(gpu, len)
}

impl CudaRoute {
    /// Every route, best first.
    pub const ALL: [Self; 4] = [Self::Vmm, Self::Ipc, Self::HostMapped, Self::InProcess];

    fn allocate(self, gpu: &'static Gpu, len: usize) -> Result<Box<dyn Memory>> {
        Ok(match self {
            Self::Vmm => Box::new(vmm::allocate(gpu, len)?),
            Self::Ipc | Self::InProcess => Box::new(ipc::allocate(gpu, len)?),
            Self::HostMapped => Box::new(host_mapped::allocate(gpu, len)?),
        })
    }

    /// Runs the route's self-test once, since device attributes promise what some boards do not
    /// deliver. A test that ran out of memory or descriptors is run again at the next call.
    fn self_test(self, gpu: &'static Gpu) -> Result<SelfTestResult> {
        if let Some(name) = forced().filter(|name| *name != self.name()) {
            let reason = format!("{ROUTE_VARIABLE} forces {name}");
            return Err(Error::unavailable(self.name(), reason));
        }
        let run = || match self {
            Self::Vmm => vmm::self_test(gpu),
            Self::Ipc => ipc::self_test(gpu),
            Self::HostMapped => host_mapped::self_test(gpu, forced().is_some()),
            Self::InProcess => Ok(SelfTestResult::Passed),
        };
        let result = gpu.self_tests[self as usize].get_or_try_init(|| match run() {
            Err(error) if is_shortage(&error) => Err(error),
            result => Ok(result.map_err(reason_of)),
        })?;
        result.clone().map_err(|reason| Error::unavailable(self.name(), reason))
    }
}

impl Route for CudaRoute {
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
        self.self_test(Gpu::of(device)?)?;
        Ok(if *self == Self::InProcess { in_process::identity().into() } else { Vec::new() })
    }

    fn compatible(&self, _: Device, peer_identity: &[u8]) -> Result<()> {
        if *self == Self::InProcess { in_process::check(Some(peer_identity)) } else { Ok(()) }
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
            Self::Ipc => Box::new(ipc::import(gpu, size, exported.bytes, fd)?),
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
