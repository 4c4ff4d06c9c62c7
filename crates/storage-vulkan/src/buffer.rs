//! A buffer with memory of its own: allocated, exported or imported.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use ash::vk::{self, MemoryPropertyFlags as Property};
use storage_core::backend::Exported;

use crate::physical::{HANDLE_TYPE, USAGE};
use crate::{Context, Fallible, check};

const COHERENT: Property =
    Property::from_raw(Property::HOST_VISIBLE.as_raw() | Property::HOST_COHERENT.as_raw());
/// Reading an uncached mapping, as of a discrete GPU, is far slower than a copy by the device.
const CACHED: Property = Property::from_raw(COHERENT.as_raw() | Property::HOST_CACHED.as_raw());

pub(crate) struct Buffer {
    pub context: Arc<Context>,
    pub handle: vk::Buffer,
    memory: vk::DeviceMemory,
    len: usize,
    allocation_size: u64,
    memory_type: u32,
    mapping: Option<NonNull<u8>>,
}

// SAFETY: the mapping is plain memory, and only `drop` needs exclusive access to the handles.
unsafe impl Send for Buffer {}
// SAFETY: as for `Send`.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// Device memory, exportable if the device can share.
    pub fn allocate(context: &Arc<Context>, len: usize) -> Fallible<Self> {
        let mut buffer = Self::for_device(context, len)?;
        let mut export = vk::ExportMemoryAllocateInfo::default().handle_types(HANDLE_TYPE);
        buffer.allocate_memory(context.external.is_ok().then_some(&mut export))?;
        buffer.bind(buffer.is_worth_mapping()).map(|()| buffer)
    }

    /// Mapped host memory that the device can copy to and from.
    pub fn for_staging(context: &Arc<Context>, len: usize) -> Fallible<Self> {
        let mut buffer = Self::unbound(context, len, false, [CACHED, COHERENT])?;
        buffer.allocate_memory(None::<&mut vk::ExportMemoryAllocateInfo<'_>>)?;
        buffer.bind(true).map(|()| buffer)
    }

    pub fn import(
        context: &Arc<Context>,
        len: usize,
        description: &[u8],
        fd: BorrowedFd<'_>,
    ) -> Fallible<Self> {
        context.external.as_ref()?;
        let mut buffer = Self::for_device(context, len)?;
        // Drivers need not check that the memory matches, and a handle arrives with no negotiation.
        if description != buffer.description() {
            return Err("the memory is of another driver, type or size than ours would be".into());
        }
        hand_over(fd, |raw| {
            let mut import = vk::ImportMemoryFdInfoKHR::default().handle_type(HANDLE_TYPE).fd(raw);
            buffer.allocate_memory(Some(&mut import))
        })?;
        buffer.bind(buffer.is_worth_mapping()).map(|()| buffer)
    }

    pub fn export(&self) -> Fallible<Exported> {
        let wanted = vk::MemoryGetFdInfoKHR::default().memory(self.memory).handle_type(HANDLE_TYPE);
        // SAFETY: where the extension is on, device memory is allocated for this handle type.
        let raw = check("vkGetMemoryFdKHR", unsafe {
            self.context.external.as_ref()?.get_memory_fd(&wanted)
        })?;
        if raw < 0 {
            return Err("vkGetMemoryFdKHR gave no descriptor; is `ulimit -n` too low?".into());
        }
        // SAFETY: each call gives a new descriptor, which is ours.
        Ok(Exported::new(self.description(), vec![unsafe { OwnedFd::from_raw_fd(raw) }]))
    }

    /// The driver, memory type and size, which an import has to match.
    fn description(&self) -> Vec<u8> {
        let (memory_type, size) =
            (self.memory_type.to_le_bytes(), self.allocation_size.to_le_bytes());
        [&self.context.physical.driver[..], &memory_type, &size].concat()
    }

    fn for_device(context: &Arc<Context>, len: usize) -> Fallible<Self> {
        let choices = [Property::DEVICE_LOCAL | CACHED, Property::DEVICE_LOCAL];
        Self::unbound(context, len, context.external.is_ok(), choices)
    }

    /// A buffer with no memory yet. Its memory type is the first of `choices` that the device has.
    fn unbound(
        context: &Arc<Context>,
        len: usize,
        is_external: bool,
        choices: [Property; 2],
    ) -> Fallible<Self> {
        let (device, largest) = (&context.device, context.physical.largest_allocation);
        if len == 0 || len as u64 > largest {
            return Err(format!("an allocation has from 1 to {largest} bytes here, not {len}"));
        }
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HANDLE_TYPE);
        let mut wanted = vk::BufferCreateInfo::default().size(len as u64).usage(USAGE);
        if is_external {
            wanted = wanted.push_next(&mut external);
        }
        // SAFETY: the size is in range, and the device supports what `is_external` asks.
        let handle = check("vkCreateBuffer", unsafe { device.create_buffer(&wanted, None) })?;
        // SAFETY: the buffer is the device's.
        let needs = unsafe { device.get_buffer_memory_requirements(handle) };
        let mut buffer = Self {
            context: context.clone(),
            handle,
            memory: vk::DeviceMemory::null(),
            len,
            allocation_size: needs.size,
            memory_type: 0,
            mapping: None,
        };
        let with = |choice| {
            let mut types = (0..).zip(&context.physical.memory_types);
            types.find(|(index, has)| {
                needs.memory_type_bits >> index & 1 == 1 && has.contains(choice)
            })
        };
        buffer.memory_type = choices.into_iter().find_map(with).ok_or("no memory type fits")?.0;
        Ok(buffer)
    }

    fn allocate_memory(
        &mut self,
        extra: Option<&mut impl vk::ExtendsMemoryAllocateInfo>,
    ) -> Fallible {
        // Some drivers share only dedicated allocations, and all accept them.
        let mut dedicated = vk::MemoryDedicatedAllocateInfo::default().buffer(self.handle);
        let mut wanted = vk::MemoryAllocateInfo::default()
            .allocation_size(self.allocation_size)
            .memory_type_index(self.memory_type)
            .push_next(&mut dedicated);
        if let Some(extra) = extra {
            wanted = wanted.push_next(extra);
        }
        // SAFETY: the size and type are what the buffer requires.
        let memory = unsafe { self.context.device.allocate_memory(&wanted, None) };
        self.memory = check("vkAllocateMemory", memory)?;
        Ok(())
    }

    fn is_worth_mapping(&self) -> bool {
        let properties = self.context.physical.memory_types[self.memory_type as usize];
        self.context.may_map && properties.contains(CACHED)
    }

    fn bind(&mut self, map: bool) -> Fallible {
        let (device, flags) = (&self.context.device, vk::MemoryMapFlags::empty());
        // SAFETY: the memory was made for this buffer.
        check("vkBindBufferMemory", unsafe {
            device.bind_buffer_memory(self.handle, self.memory, 0)
        })?;
        if map {
            // SAFETY: the memory is host-visible and not yet mapped.
            let start = unsafe { device.map_memory(self.memory, 0, vk::WHOLE_SIZE, flags) };
            self.mapping = NonNull::new(check("vkMapMemory", start)?.cast());
        }
        Ok(())
    }

    pub fn is_mapped(&self) -> bool {
        self.mapping.is_some()
    }

    pub fn check_range(&self, offset: usize, len: usize) -> Fallible {
        storage_core::Error::check_bounds(offset, len, self.len).map_err(|error| error.to_string())
    }

    fn mapped(&self, offset: usize, len: usize) -> Fallible<*mut u8> {
        self.check_range(offset, len)?;
        Ok(self.mapping.ok_or("the memory is not mapped")?.as_ptr().wrapping_add(offset))
    }

    pub fn read_mapped(&self, offset: usize, into: &mut [u8]) -> Fallible {
        let from = self.mapped(offset, into.len())?;
        // SAFETY: the range is mapped, and no slice of it is ever made.
        unsafe { ptr::copy_nonoverlapping(from, into.as_mut_ptr(), into.len()) };
        Ok(())
    }

    pub fn write_mapped(&self, offset: usize, from: &[u8]) -> Fallible {
        let into = self.mapped(offset, from.len())?;
        // SAFETY: the range is mapped, and no slice of it is ever made.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), into, from.len()) };
        Ok(())
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: a segment is dropped only after the work on its storages' streams. Freeing
        // unmaps, and does nothing for a null handle.
        unsafe {
            self.context.device.destroy_buffer(self.handle, None);
            self.context.device.free_memory(self.memory, None);
        }
    }
}

/// Gives a copy of `fd` to an import, which owns the copy if it succeeds. By the specification a
/// failed import leaves it to us, but some Mesa releases close it, and its number may be reused.
fn hand_over(fd: BorrowedFd<'_>, import: impl FnOnce(i32) -> Fallible) -> Fallible {
    let identify = |raw: i32| {
        let file = rustix::fs::stat(format!("/proc/thread-self/fd/{raw}")).ok()?;
        Some((file.st_dev, file.st_ino))
    };
    // The driver takes the copy, so only delaying `fork` keeps it from a child.
    let _guard = storage_core::backend::delay_fork();
    // While the original is open, no new file can take over its identity.
    let copy =
        private_copy(fd).map_err(|cause| format!("copying a descriptor: {cause}"))?.into_raw_fd();
    import(copy).inspect_err(|_| {
        if identify(copy).is_some_and(|file| Some(file) == identify(fd.as_raw_fd())) {
            // SAFETY: the driver has left the descriptor to us.
            drop(unsafe { OwnedFd::from_raw_fd(copy) });
        }
    })
}

/// Mesa's software driver seeks in a memfd and then reads it, so importers must not share an offset.
/// Only a memfd has seals, and other descriptors may not survive being opened again.
fn private_copy(fd: BorrowedFd<'_>) -> std::io::Result<OwnedFd> {
    if rustix::fs::fcntl_get_seals(fd).is_err() {
        return fd.try_clone_to_owned();
    }
    let path = format!("/proc/thread-self/fd/{}", fd.as_raw_fd());
    Ok(File::options().read(true).write(true).open(path)?.into())
}
