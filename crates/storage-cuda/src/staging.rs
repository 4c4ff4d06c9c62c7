//! Copies between the host and a GPU, through pinned buffers and on streams of their own.
//!
//! Two lanes take turns, so the host copies one chunk while the other is on the bus. Neither is
//! ordered with the user's streams: the core waits for those that matter. Host memory that is
//! pinned already is copied directly.
#![allow(unsafe_code, reason = "queues copies to and from pinned buffers")]

use std::ptr;

use storage_core::Result;

use crate::Gpu;
use crate::lanes::{CHUNK, Lane};
use crate::listing::is_pinned;

/// # Safety
///
/// The device range must be valid.
pub(crate) unsafe fn read(gpu: &Gpu, from: u64, into: &mut [u8]) -> Result<()> {
    let total = into.len();
    gpu.lanes.with(gpu.context()?, |lanes| {
        if is_pinned(into) {
            // SAFETY: the slice stays borrowed until the copy has run.
            unsafe { lanes[0].stream.download(into.as_mut_ptr(), from, total) }?;
            return Ok(lanes[0].stream.synchronize()?);
        }
        let fetch = |index: usize| {
            let (Lane { stream, buffer }, offset) = (&lanes[index % 2], index * CHUNK);
            match total.saturating_sub(offset).min(CHUNK) {
                0 => Ok(()),
                // SAFETY: the lane's last chunk has been taken out, and the caller has the range.
                len => unsafe { stream.download(buffer.start.as_ptr(), from + offset as u64, len) },
            }
        };
        fetch(0)?;
        for (index, chunk) in into.chunks_mut(CHUNK).enumerate() {
            fetch(index + 1)?;
            let Lane { stream, buffer } = &lanes[index % 2];
            stream.synchronize()?;
            // SAFETY: the finished copy has filled this much of the buffer.
            unsafe { ptr::copy(buffer.start.as_ptr(), chunk.as_mut_ptr(), chunk.len()) };
        }
        Ok(())
    })
}

/// # Safety
///
/// The device range must be valid, and the caller's to write.
pub(crate) unsafe fn write(gpu: &Gpu, to: u64, from: &[u8]) -> Result<()> {
    gpu.lanes.with(gpu.context()?, |lanes| {
        if is_pinned(from) {
            // SAFETY: the slice stays borrowed until the copy has run.
            unsafe { lanes[0].stream.upload(to, from.as_ptr(), from.len()) }?;
            return Ok(lanes[0].stream.synchronize()?);
        }
        let chunks = from.chunks(CHUNK);
        let used = &lanes[..chunks.len().min(2)];
        for (index, chunk) in chunks.enumerate() {
            let Lane { stream, buffer } = &lanes[index % 2];
            if index >= 2 {
                stream.synchronize()?;
            }
            // SAFETY: the lane is idle, its buffer takes a chunk, and the caller has the range.
            unsafe {
                ptr::copy(chunk.as_ptr(), buffer.start.as_ptr(), chunk.len());
                stream.upload(to + (index * CHUNK) as u64, buffer.start.as_ptr(), chunk.len())?;
            }
        }
        Ok(used.iter().try_for_each(|lane| lane.stream.synchronize())?)
    })
}
