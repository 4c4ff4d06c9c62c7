//! An application's own Vulkan device, and work on its queue.

use std::thread;

use ash::{khr, vk};
use storage_conformance::{Outcome, Streams};
use storage_core::{Device, Storage, Stream};
use storage_vulkan::VulkanStorage;

/// Makes a device with timeline semaphores, as an application would, and has tensorlend adopt it.
pub fn bring_a_device(can_share: bool) -> Outcome<Device> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_2);
    let instance = vk::InstanceCreateInfo::default().application_info(&application);
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let extensions = [khr::external_memory_fd::NAME.as_ptr()];
    let mut features = vk::PhysicalDeviceVulkan12Features::default().timeline_semaphore(true);
    let device = vk::DeviceCreateInfo::default()
        .queue_create_infos(&queues)
        .enabled_extension_names(&extensions[..can_share.into()])
        .push_next(&mut features);
    // SAFETY: nothing is ever destroyed, and the queue is used only under its lock.
    unsafe {
        let entry = std::mem::ManuallyDrop::new(ash::Entry::load()?);
        let instance = entry.create_instance(&instance, None)?;
        let mut all = instance.enumerate_physical_devices()?;
        let kind = |it| instance.get_physical_device_properties(it).device_type;
        all.sort_by_key(|&it| kind(it) == vk::PhysicalDeviceType::CPU);
        let physical = *all.first().ok_or("no Vulkan device")?;
        let device = instance.create_device(physical, &device, None)?;
        let queue = device.get_device_queue(0, 0);
        Ok(storage_vulkan::use_device(&instance, physical, &device, 0, queue)?)
    }
}

/// Submits what `body` records, after `gate` has reached 1.
fn submit(
    device: Device,
    gate: &[vk::Semaphore],
    body: impl FnOnce(&ash::Device, vk::CommandBuffer),
) -> Outcome {
    let context = storage_vulkan::context(device)?;
    let (device, stage) = (context.device(), vk::PipelineStageFlags::ALL_COMMANDS);
    let pool = vk::CommandPoolCreateInfo::default().queue_family_index(context.queue_family());
    // SAFETY: the pool is new and never destroyed, and the queue is locked.
    unsafe {
        let pool = device.create_command_pool(&pool, None)?;
        let one =
            vk::CommandBufferAllocateInfo::default().command_pool(pool).command_buffer_count(1);
        let commands = device.allocate_command_buffers(&one)?;
        device.begin_command_buffer(commands[0], &Default::default())?;
        device.cmd_pipeline_barrier(commands[0], stage, stage, Default::default(), &[], &[], &[]);
        body(device, commands[0]);
        device.end_command_buffer(commands[0])?;
        let (stages, values) = (vec![stage; gate.len()], vec![1; gate.len()]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().wait_semaphore_values(&values);
        let batch = vk::SubmitInfo::default()
            .wait_semaphores(gate)
            .wait_dst_stage_mask(&stages)
            .command_buffers(&commands)
            .push_next(&mut values);
        let _turn = context.lock_queues();
        Ok(device.queue_submit(context.queue(), &[batch], vk::Fence::null())?)
    }
}

/// Needs [`bring_a_device`].
pub struct Queue;

impl Streams for Queue {
    fn create(&self, device: Device) -> Outcome<Stream> {
        // SAFETY: it is the context's queue, and `submit` takes the lock.
        Ok(unsafe { storage_vulkan::stream(storage_vulkan::context(device)?.queue()) })
    }

    fn block(&self, device: Device, _: Stream, wait: Box<dyn FnOnce() + Send>) -> Outcome {
        let context = storage_vulkan::context(device)?;
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let wanted = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: the device has timeline semaphores.
        let gate = unsafe { context.device().create_semaphore(&wanted, None) }?;
        submit(device, &[gate], |_, _| ())?;
        thread::spawn(move || {
            wait();
            let open = vk::SemaphoreSignalInfo::default().semaphore(gate).value(1);
            // SAFETY: the semaphore is never destroyed, and is at 0.
            unsafe { context.device().signal_semaphore(&open) }.unwrap();
        });
        Ok(())
    }

    fn fill(&self, storage: &Storage, _: Stream, byte: u8) -> Outcome {
        let ((buffer, offset), word) = (storage.vulkan_buffer()?, u32::from_ne_bytes([byte; 4]));
        // SAFETY: the range is the storage's, and aligned to 4.
        submit(storage.device(), &[], |device, commands| unsafe {
            device.cmd_fill_buffer(commands, buffer, offset, storage.len() as u64, word);
        })
    }
}
