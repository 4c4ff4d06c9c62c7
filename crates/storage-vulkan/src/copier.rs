//! Copies between the host and memory that it cannot map, through a staging buffer.

use std::sync::Arc;

use ash::vk;
use storage_core::process::lock;

use crate::buffer::Buffer;
use crate::context::Fence;
use crate::{Context, Outcome};

const CHUNK: usize = 4 << 20;

pub(crate) struct Copier {
    staging: Buffer,
    commands: vk::CommandBuffer,
    fence: Fence,
}

impl Copier {
    pub fn read(from: &Buffer, offset: usize, into: &mut [u8]) -> Outcome {
        from.check_range(offset, into.len())?;
        (offset..).step_by(CHUNK).zip(into.chunks_mut(CHUNK)).try_for_each(|(at, part)| {
            Self::with(&from.context, |copier| {
                copier.copy((from, at), (&copier.staging, 0), part.len())?;
                copier.staging.read_mapped(0, part)
            })
        })
    }

    pub fn write(into: &Buffer, offset: usize, from: &[u8]) -> Outcome {
        into.check_range(offset, from.len())?;
        (offset..).step_by(CHUNK).zip(from.chunks(CHUNK)).try_for_each(|(at, part)| {
            Self::with(&into.context, |copier| {
                copier.staging.write_mapped(0, part)?;
                copier.copy((&copier.staging, 0), (into, at), part.len())
            })
        })
    }

    /// Gives `work` sole use of the context's copier.
    fn with(context: &Arc<Context>, work: impl FnOnce(&Self) -> Outcome) -> Outcome {
        match &mut *lock(&context.copier) {
            Some(copier) => work(copier),
            vacant => work(vacant.insert(Self {
                staging: Buffer::for_staging(context, CHUNK)?,
                fence: Fence::new(context)?,
                commands: context.new_commands()?,
            })),
        }
    }

    fn copy(&self, from: (&Buffer, usize), into: (&Buffer, usize), len: usize) -> Outcome {
        let (context, commands) = (&self.staging.context, self.commands);
        let region = vk::BufferCopy {
            src_offset: from.1 as u64,
            dst_offset: into.1 as u64,
            size: len as u64,
        };
        // SAFETY: both ranges have been checked. The copier is ours alone, and every use ends with
        // the wait below, so neither its commands nor its fence are pending.
        unsafe {
            context.record(commands, vk::CommandBufferUsageFlags::ONE_TIME_SUBMIT, || {
                context.device.cmd_copy_buffer(commands, from.0.handle, into.0.handle, &[region]);
            })?;
            self.fence.submit(context.queue(), commands)?;
        }
        self.fence.wait()
    }
}
