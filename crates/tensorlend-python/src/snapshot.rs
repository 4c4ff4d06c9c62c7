//! The copy for which `save_async` stops its caller.

use std::num::NonZero;
use std::sync::Mutex;
use std::{iter, panic, thread};

use pyo3::prelude::*;
use storage_core::internal::is_plain_bytes;
use storage_core::{Result, StorageMut};
use storage_os::lock;

use crate::error::OrRaise;
use crate::pool::Pool;
use crate::source::{Source, expect_tensor};
use crate::streaming::read_past_cache;
use crate::tensor::Tensor;

/// The most bytes that a thread takes at once.
const PIECE: usize = 32 << 20;
/// More threads than this add little to the memory's bandwidth.
const MOST_THREADS: usize = 8;

/// Frozen, contiguous copies in a host pool of any library's tensors, on any devices, after the
/// work on their streams.
#[pyfunction]
pub fn snapshot(
    py: Python<'_>,
    sources: Vec<Bound<'_, PyAny>>,
    pool: &Pool,
) -> PyResult<Vec<Tensor>> {
    let sources = sources.iter().map(|it| expect_tensor(it).and_then(Source::into_tensor));
    let sources = sources.collect::<PyResult<Vec<_>>>()?;
    let copy = || {
        let storages = sources.iter().map(|source| pool.0.allocate(source.nbytes()));
        let mut storages = storages.collect::<Result<Vec<_>>>()?;
        fill(&sources, &mut storages)?;
        let copies = sources.iter().zip(storages).map(|(source, storage)| {
            storage_core::Tensor::new(storage.freeze(), source.dtype(), source.shape())
        });
        copies.map(|copy| copy.map(Tensor::from)).collect::<Result<_>>()
    };
    py.detach(copy).or_raise()
}

fn fill(sources: &[storage_core::Tensor], storages: &mut [StorageMut]) -> Result<()> {
    // A piece is a source, the offset in its storage unless it must be gathered, and a target.
    let mut pieces = Vec::new();
    for (source, storage) in sources.iter().zip(storages).filter(|(_, it)| !it.is_empty()) {
        let target = storage.as_mut_slice()?;
        if is_plain_bytes(source) {
            let parts = source.span().step_by(PIECE).zip(target.chunks_mut(PIECE));
            pieces.extend(parts.map(|(offset, part)| (source, Some(offset), part)));
        } else {
            pieces.push((source, None, target));
        }
    }
    let total: usize = pieces.iter().map(|(.., target)| target.len()).sum();
    let cores = thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
    let pieces = Mutex::new(pieces.into_iter());
    let drain = || {
        iter::from_fn(|| lock(&pieces).next()).try_for_each(|(source, offset, into)| match offset {
            Some(offset) => read_past_cache(source.storage(), offset, into),
            None => source.read(into),
        })
    };
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let spawn = |_| {
            thread::Builder::new().name("tensorlend-copy".into()).spawn_scoped(scope, drain).ok()
        };
        let helpers: Vec<_> = (1..cores.min(total.div_ceil(PIECE))).filter_map(spawn).collect();
        drain()?;
        helpers.into_iter().try_for_each(|it| it.join().unwrap_or_else(|p| panic::resume_unwind(p)))
    })
}
