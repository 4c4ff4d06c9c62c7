//! Vulkan as the hooks of `storage-privateuse`.

use std::sync::Arc;

use ash::vk::{self, Handle};
use once_cell::sync::OnceCell;
use storage_core::backend::{DeviceInfo, Exported};
use storage_core::{Stream, Uuid};
use storage_privateuse::{Events, HookResult, Hooks, Ipc};

use crate::Context;
use crate::buffer::Buffer;
use crate::copier::Copier;
use crate::fence::Fence;
use crate::outcome::Outcome;
use crate::physical::{self, Physical};

#[derive(Default)]
pub(crate) struct Vulkan(OnceCell<Vec<Slot>>);

/// A physical device, with its logical one once that is needed.
struct Slot {
    physical: Physical,
    context: OnceCell<Arc<Context>>,
    copier: Copier,
}

impl Vulkan {
    fn slot(&self, device: u32) -> Outcome<&Slot> {
        Ok(self.0.get().and_then(|slots| slots.get(device as usize)).ok_or("no such device")?)
    }

    pub fn context(&self, device: u32) -> Outcome<&Arc<Context>> {
        let Slot { physical, context, .. } = self.slot(device)?;
        context.get_or_try_init(|| Context::create(physical).map(Arc::new))
    }

    pub fn set_context(&self, device: u32, make: impl FnOnce() -> Outcome<Context>) -> Outcome {
        let mut outcome =
            Err("the device is in use already; call this before its first use".into());
        self.slot(device)?.context.get_or_try_init(|| {
            outcome = Ok(());
            make().map(Arc::new)
        })?;
        outcome
    }

    /// The device as the driver in use sees it, which the application's own `VkDevice` may change.
    fn physical(&self, device: u32) -> Outcome<&Physical> {
        let Slot { physical, context, .. } = self.slot(device)?;
        Ok(context.get().map_or(physical, |context| &context.physical))
    }

    fn copier(&self, buffer: &Buffer) -> Outcome<&Copier> {
        let has_it =
            |it: &&Slot| it.context.get().is_some_and(|it| Arc::ptr_eq(it, &buffer.context));
        Ok(&self.0.get().into_iter().flatten().find(has_it).ok_or("no such device")?.copier)
    }
}

impl Hooks for Vulkan {
    type Allocation = Buffer;

    fn devices(&self) -> HookResult<Vec<DeviceInfo>> {
        let slot =
            |physical| Slot { physical, context: OnceCell::new(), copier: Copier::default() };
        let slots = |found: Vec<_>| found.into_iter().map(slot).collect();
        let slots = self.0.get_or_try_init(|| physical::enumerate().map(slots))?;
        Ok(slots.iter().map(|slot| slot.physical.info.clone()).collect())
    }

    fn allocate(&self, device: u32, len: usize) -> HookResult<Buffer> {
        Ok(Buffer::allocate(self.context(device)?, len)?)
    }

    fn free(&self, _: u32, _: Buffer) {}

    fn read(&self, from: &Buffer, offset: usize, into: &mut [u8]) -> HookResult {
        match from.is_mapped() {
            true => Ok(from.read_mapped(offset, into)?),
            false => Ok(self.copier(from)?.read(from, offset, into)?),
        }
    }

    fn write(&self, into: &Buffer, offset: usize, from: &[u8]) -> HookResult {
        match into.is_mapped() {
            true => Ok(into.write_mapped(offset, from)?),
            false => Ok(self.copier(into)?.write(into, offset, from)?),
        }
    }

    fn synchronize(&self, device: u32, stream: Stream) -> HookResult {
        // Not `vkQueueWaitIdle`, which would keep the queue locked for the whole wait.
        let fence = self.create_event(device)?;
        self.record_event(&fence, stream)?;
        Ok(fence.wait()?)
    }
}

impl Ipc for Vulkan {
    fn outlives_exporter(&self) -> bool {
        true
    }

    fn identity(&self, device: u32) -> HookResult<Vec<u8>> {
        let Slot { physical, context, .. } = self.slot(device)?;
        match context.get() {
            Some(context) => context.external.as_ref().map(drop)?,
            None => physical.sharing.clone()?,
        }
        Ok(self.physical(device)?.driver.clone())
    }

    fn compatible(&self, device: u32, peer: &[u8]) -> HookResult {
        let ours = &self.physical(device)?.driver;
        if peer == ours {
            return Ok(());
        }
        let describe = |driver: &[u8]| {
            let (uuid, version) = driver.split_first_chunk()?;
            Some(format!(
                "{} version {:#x}",
                Uuid(*uuid),
                u32::from_le_bytes(version.try_into().ok()?)
            ))
        };
        let [ours, peer] = [ours, peer].map(|it| describe(it).unwrap_or("unknown".into()));
        Err(format!("this process has driver {ours}, and the peer {peer}").into())
    }

    fn export(&self, buffer: &Buffer, _: Option<&[u8]>) -> HookResult<Exported> {
        Ok(buffer.export()?)
    }

    fn import(&self, device: u32, len: usize, exported: Exported) -> HookResult<Buffer> {
        Ok(Buffer::import(self.context(device)?, len, exported)?)
    }

    fn close(&self, _: u32, _: Buffer) {}
}

impl Events for Vulkan {
    type Event = Fence;

    fn create_event(&self, device: u32) -> HookResult<Fence> {
        Ok(Fence::new(self.context(device)?)?)
    }

    fn destroy_event(&self, _: u32, _: Fence) {}

    fn record_event(&self, fence: &Fence, stream: Stream) -> HookResult {
        let queue = match stream {
            Stream::DEFAULT => fence.context.queue(),
            other => vk::Queue::from_raw(other.as_raw()),
        };
        // SAFETY: whoever made the stream promised that it is such a queue, and an event is
        // recorded again only once it is done.
        Ok(unsafe { fence.mark(queue) }?)
    }

    fn query_event(&self, fence: &Fence) -> HookResult<bool> {
        Ok(fence.is_done()?)
    }
}
