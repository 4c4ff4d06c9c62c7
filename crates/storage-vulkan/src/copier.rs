//! Copies between the host and memory that it cannot map, through a staging buffer.

use std::sync::{Arc, Mutex};

use ash::vk;

use crate::buffer::Buffer;
use crate::context::{Context, lock};
use crate::fence::Fence;
use crate::outcome::Outcome;

const CHUNK: usize = 4 << 20;

/// One device's. Its stage is made at the first use.
#[derive(Default)]
pub(crate) struct Copier(Mutex<Option<Stage>>);

struct Stage {
    staging: Buffer,
    commands: vk::CommandBuffer,
    fence: Fence,
}

impl Copier {
    pub fn read(&self, from: &Buffer, offset: usize, into: &mut [u8]) -> Outcome {
        from.check_range(offset, into.len())?;
        (offset..).step_by(CHUNK).zip(into.chunks_mut(CHUNK)).try_for_each(|(at, part)| {
            self.with(&from.context, |stage| {
                stage.copy((from, at), (&stage.staging, 0), part.len())?;
                stage.staging.read_mapped(0, part)
            })
        })
    }

    pub fn write(&self, into: &Buffer, offset: usize, from: &[u8]) -> Outcome {
        into.check_range(offset, from.len())?;
        (offset..).step_by(CHUNK).zip(from.chunks(CHUNK)).try_for_each(|(at, part)| {
            self.with(&into.context, |stage| {
                stage.staging.write_mapped(0, part)?;
                stage.copy((&stage.staging, 0), (into, at), part.len())
            })
        })
    }

    /// Gives `work` sole use of the stage.
    fn with(&self, context: &Arc<Context>, work: impl FnOnce(&Stage) -> Outcome) -> Outcome {
        match &mut *lock(&self.0) {
            Some(stage) => work(stage),
            vacant => work(vacant.insert(Stage {
                staging: Buffer::for_staging(context, CHUNK)?,
                fence: Fence::new(context)?,
                commands: context.new_commands()?,
            })),
        }
    }
}

impl Stage {
    fn copy(&self, from: (&Buffer, usize), into: (&Buffer, usize), len: usize) -> Outcome {
        let (context, commands) = (&self.staging.context, self.commands);
        let region = vk::BufferCopy {
            src_offset: from.1 as u64,
            dst_offset: into.1 as u64,
            size: len as u64,
        };
        // SAFETY: both ranges have been checked. The stage is ours alone, and every use ends with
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
