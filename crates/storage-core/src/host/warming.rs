//! Mapping the pages of borrowed memory ahead of their first use.
#![allow(unsafe_code, reason = "advises the kernel about mapped memory")]

use std::ops::Range;
use std::sync::Weak;
use std::{ptr, thread};

use rustix::mm::{self, Advice};
use rustix::param::page_size;

use crate::Storage;

/// Less is faulted in sooner than a thread starts.
const WORTH_A_THREAD: usize = 32 << 20;
/// Each step keeps other threads' `mmap` waiting.
const STEP: usize = 16 << 20;

/// Maps the pages of the host storages among `storages` on a thread of its own, which holds none of
/// them. They must have been written, or this would allocate memory. It needs Linux 5.14, and
/// changes nothing but speed.
pub fn map_ahead<'a>(storages: impl IntoIterator<Item = &'a Storage>) {
    let blocks = storages.into_iter().filter_map(|storage| storage.block().ok());
    let parts: Vec<_> = blocks
        .filter(|block| block.is_host && block.len >= STEP / 16)
        .map(|block| {
            let start = block.host_address + block.offset;
            (block.mapping(), start / page_size() * page_size()..start + block.len)
        })
        .collect();
    if parts.iter().map(|(_, range)| range.len()).sum::<usize>() >= WORTH_A_THREAD {
        let work = move || parts.into_iter().try_for_each(populate);
        let _ = thread::Builder::new().name("tensorlend-map".into()).spawn(work);
    }
}

fn populate((mapping, range): (Weak<dyn Send + Sync>, Range<usize>)) -> rustix::io::Result<()> {
    for start in range.clone().step_by(STEP) {
        let Some(_mapped) = mapping.upgrade() else { break };
        let (address, len) = (ptr::without_provenance_mut(start), STEP.min(range.end - start));
        // SAFETY: the range stays mapped during the call, which changes no contents.
        unsafe { mm::madvise(address, len, Advice::LinuxPopulateRead) }?;
    }
    Ok(())
}
