//! Moves a file's bytes into storages, on several threads.

use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use storage_core::StorageMut;
use storage_core::process::lock;

use crate::contents::Source;
use crate::{Entry, Result};

/// The most that one read takes, and so the size of a staging buffer.
const PIECE: usize = 4 << 20;
const MOST_THREADS: usize = 8;

/// Fills each of `storages`, which are on one device, with the bytes of its entry.
pub(crate) fn fill(
    source: &Source,
    entries: &[Entry],
    storages: &mut [StorageMut],
    threads: Option<NonZero<usize>>,
) -> Result<()> {
    let cores = || thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let total: usize = entries.iter().map(Entry::nbytes).sum();
    let threads = threads.map_or_else(cores, NonZero::get).min(total.div_ceil(PIECE));
    if storages.iter().all(|storage| storage.device().is_host()) {
        read_in_place(source, entries, storages, threads)
    } else {
        read_staged(source, entries, storages, threads)
    }
}

fn read_in_place(
    source: &Source,
    entries: &[Entry],
    storages: &mut [StorageMut],
    threads: usize,
) -> Result<()> {
    let targets = storages.iter_mut().map(StorageMut::as_mut_slice).collect::<Result<Vec<_>, _>>();
    let targets = targets.map_err(|cause| source.storage_error(cause))?;
    let pieces = entries.iter().zip(targets).flat_map(|(entry, target)| {
        entry.range.clone().step_by(PIECE).zip(target.chunks_mut(PIECE))
    });
    share_out(pieces, threads, |(offset, target), _| source.read(offset, target))
}

/// One thread's read overlaps another's copy to the device.
fn read_staged(
    source: &Source,
    entries: &[Entry],
    storages: &mut [StorageMut],
    threads: usize,
) -> Result<()> {
    let targets: Vec<_> = storages.iter_mut().map(Mutex::new).collect();
    let pieces = entries.iter().zip(&targets).flat_map(|(entry, target)| {
        (0..entry.nbytes()).step_by(PIECE).map(move |at| (entry, target, at))
    });
    share_out(pieces, threads, |(entry, target, at), staging| {
        let len = PIECE.min(entry.nbytes() - at);
        if staging.len() < len {
            *staging = vec![0; len];
        }
        source.read(entry.range.start + at as u64, &mut staging[..len])?;
        lock(target).write(at, &staging[..len]).map_err(|cause| source.storage_error(cause))
    })
}

/// Runs `work` on each piece, with a buffer that belongs to its thread, until the first error.
/// Pieces are taken in order, so the kernel's read-ahead sees one forward stream.
fn share_out<P>(
    pieces: impl Iterator<Item = P> + Send,
    threads: usize,
    work: impl Fn(P, &mut Vec<u8>) -> Result<()> + Sync,
) -> Result<()> {
    let queue = Mutex::new(Ok(pieces));
    let take = || lock(&queue).as_mut().ok()?.next();
    let drain = || {
        let mut buffer = Vec::new();
        while let Some(piece) = take() {
            if let Err(error) = work(piece, &mut buffer) {
                *lock(&queue) = Err(error);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..threads {
            // A thread that cannot start leaves its share to the others.
            let _ =
                thread::Builder::new().name("tensorlend-load".into()).spawn_scoped(scope, drain);
        }
        drain();
    });
    queue.into_inner().unwrap_or_else(|poisoned| poisoned.into_inner()).map(drop)
}
