//! Host memory: sealed memfds, which need no `/dev/shm` and leave no name behind.

mod cgroup;
mod copy_on_write;
mod dma_buf;
pub(crate) mod kernel;
mod mapping;
mod overcommit;
pub(crate) mod prefault;
mod private_memory;
mod shared_memory;

use std::os::fd::AsFd;
use std::sync::Arc;

pub(crate) use cgroup::{Cgroups, Headroom};
pub use copy_on_write::copy_on_write;
pub(crate) use dma_buf::CpuAccess;
pub use private_memory::PrivateMemory;
pub use shared_memory::{SharedMemory, huge_pages};
use storage_os::memfd;

use crate::backend::{Backend, DeviceInfo, Exported, Memory, Route};
use crate::{Device, Error, Result, Stream, Uuid};

/// The name of the route that host memory takes.
pub const ROUTE: &str = "host-memfd";

pub(crate) struct HostBackend;

impl Backend for HostBackend {
    fn name(&self) -> &str {
        Device::HOST_NAME
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        let memory = Cgroups::of_this_process().usable_memory();
        let mut info = DeviceInfo::new("host memory", Uuid::default(), memory);
        info.granularity = rustix::param::page_size();
        Ok(vec![info])
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        vec![Arc::new(MemfdRoute)]
    }

    fn allocate(&self, _: Device, len: usize, _: Option<&str>) -> Result<Box<dyn Memory>> {
        Ok(Box::new(SharedMemory::create(len)?))
    }

    fn synchronize(&self, _: Device, _: Stream) -> Result<()> {
        Ok(())
    }
}

struct MemfdRoute;

impl Route for MemfdRoute {
    fn name(&self) -> &str {
        ROUTE
    }

    fn priority(&self) -> i32 {
        100
    }

    fn viable(&self, _: Device) -> Result<Vec<u8>> {
        memfd::reopen(memfd::create("tensorlend-self-test", 0)?.as_fd())?;
        Ok(Vec::new())
    }

    fn export(&self, memory: &dyn Memory, _: Option<&[u8]>) -> Result<Exported> {
        match memory.shared_memory() {
            Some(shared) => Ok(Exported::new(Vec::new(), vec![shared.descriptor()?])),
            None => Err(Error::not_lendable("it is private memory, not from a pool")),
        }
    }

    fn import(&self, _: Device, size: usize, exported: Exported) -> Result<Box<dyn Memory>> {
        let Ok([fd]) = <[_; 1]>::try_from(exported.descriptors) else {
            return Err(Error::malformed("segment", "host memory takes exactly one descriptor"));
        };
        Ok(Box::new(SharedMemory::from_fd(fd, size)?))
    }
}
