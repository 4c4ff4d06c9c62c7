//! Order between our work and another library's.

use pyo3::intern;
use pyo3::prelude::*;
use storage_core::backend::backend;
use storage_core::{Device, Storage, Stream};
use tensorlend::cuda::{Gpu, NAME as CUDA};

use crate::error::{InvalidError, OrRaise, UnsupportedError, type_name};
use crate::exposure;

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. The legacy stream is ordered with every thread's
/// own, so it stands for both, and means the same on whichever thread we use it.
const CUDA_DEFAULT_STREAMS: [u64; 2] = [1, 2];

/// A stream from its handle, or from the object that torch, CuPy or cuda-python has for it.
#[allow(unsafe_code, reason = "takes the caller's word for a stream")]
pub fn parse(device: Device, stream: &Bound<'_, PyAny>) -> PyResult<Stream> {
    let py = stream.py();
    let handle = if let Some(handle) = stream.getattr_opt(intern!(py, "cuda_stream"))? {
        handle
    } else if let Some(protocol) = stream.getattr_opt(intern!(py, "__cuda_stream__"))? {
        protocol.call0()?.get_item(1)?
    } else {
        stream.clone()
    };
    let raw = handle.extract::<u64>().map_err(|_| match handle.extract::<i128>() {
        Ok(number) => InvalidError::new_err(format!("{number} is not a stream")),
        Err(_) => UnsupportedError::new_err(format!("a {} is not a stream", type_name(stream))),
    })?;
    if device.backend() == CUDA && CUDA_DEFAULT_STREAMS.contains(&raw) {
        return Ok(Stream::DEFAULT);
    }
    // SAFETY: the documentation asks callers for a stream that outlives the tensor. As with an
    // address, nothing can be checked.
    Ok(unsafe { Stream::from_raw(raw) })
}

/// The consumer's stream in a call of `__dlpack__`. With -1 it orders its work itself.
pub fn of_consumer(device: Device, stream: Option<&Bound<'_, PyAny>>) -> PyResult<Option<Stream>> {
    match stream {
        _ if device.is_host() => Ok(None),
        None => Ok(Some(Stream::DEFAULT)),
        Some(stream) if stream.extract::<i64>().is_ok_and(|number| number == -1) => Ok(None),
        Some(stream) => parse(device, stream).map(Some),
    }
}

/// Memory that has arrived twice is two storages, and other libraries' views hold the first.
fn first_arrival(storage: &Storage) -> Option<Storage> {
    let (first, _) =
        exposure::find(storage.device(), storage.device_address().ok()??.try_into().ok()?)?;
    (first.id() == storage.id()).then_some(first)
}

/// Puts sends, copies and reuse after the work that `stream` has or will have on `storage`.
pub fn record(storage: &Storage, stream: Stream) {
    storage.record_stream(stream);
    if let Some(first) = first_arrival(storage) {
        first.record_stream(stream);
    }
}

/// Makes `storage` ready for work on `stream`, and records that. If other streams have been
/// recorded, a CUDA stream waits for them; on any other device the host does.
pub fn hand_to(py: Python<'_>, storage: &Storage, stream: Stream) -> PyResult<()> {
    let (device, mut others) = (storage.device(), storage.streams().or_raise()?);
    others.retain(|other| *other != stream);
    if !others.is_empty() {
        let wait = |other| match device.backend() {
            CUDA => Gpu::of(device)?.order(other, stream),
            name => backend(name)?.synchronize(device, other),
        };
        py.detach(|| others.into_iter().try_for_each(wait)).or_raise()?;
    }
    record(storage, stream);
    Ok(())
}
