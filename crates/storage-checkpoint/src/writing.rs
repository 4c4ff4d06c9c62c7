//! Writes one safetensors file.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry::Vacant;
use std::fs::Metadata;
use std::path::Path;

use storage_core::internal::is_plain_bytes;
use storage_core::{DType, Tensor};

use crate::job::{Job, Method, PIECE, staging};
use crate::layout::{Layout, Placed};
use crate::mount::Mount;
use crate::temp_file::TempFile;
use crate::{Error, IoPath, Result, Transfer};

/// Saves `layout` as `path`, with the owner and mode of the file that it replaces or else of `like`.
pub(crate) fn save(
    job: &Job<'_>,
    mount: &Mount,
    path: &Path,
    like: Option<&Metadata>,
    layout: &Layout,
) -> Result<()> {
    let temp = TempFile::new(mount, path, like, &layout.header, layout.file_size());
    let temp = temp.map_err(Error::writing(path))?;
    write(job, &temp, path, &layout.tensors)?;
    temp.publish().map_err(Error::writing(path))
}

fn write(job: &Job<'_>, temp: &TempFile, path: &Path, tensors: &[Placed]) -> Result<()> {
    let unsaved = |placed: &Placed, cause| Error::Unsaved {
        path: path.into(),
        tensor: placed.name.clone(),
        cause,
    };
    let tensors = || tensors.iter().filter(|placed| placed.tensor.nbytes() > 0);
    let mut methods = BTreeMap::new();
    for device in tensors().map(|placed| placed.tensor.device()) {
        if let Vacant(slot) = methods.entry(device) {
            slot.insert(match temp.is_sequential {
                false => job.method(&temp.file, path, device, true)?,
                true if device.is_host() => Method::Plain(Transfer::new(IoPath::Host, 0)),
                true => job.without_engine(device, "the file is written from start to end")?,
            });
        }
    }
    let gathered = Transfer::new(IoPath::Fallback, 0)
        .because("a view that is not contiguous is gathered on the host");
    let (mut by_engine, mut plain) = (Vec::new(), Vec::new());
    for placed in tensors() {
        let (tensor, mut offset) = (&placed.tensor, placed.offset);
        let how = match &methods[&tensor.device()] {
            Method::Engine(file) if is_plain_bytes(tensor) => {
                by_engine.push((placed, file));
                continue;
            }
            Method::Engine(_) => &gathered,
            Method::Plain(how) => how,
        };
        job.check_strict(tensor.device(), how)?;
        let mut parts = Vec::new();
        split(tensor.clone(), &mut parts).map_err(|cause| unsaved(placed, cause))?;
        for part in parts {
            let len = part.nbytes() as u64;
            plain.push((placed, offset, part, how));
            offset += len;
        }
    }
    // Engines write first: one may rewrite a whole page, which would undo a write next to its own.
    job.share_out(by_engine.into_iter(), |(placed, file), _| {
        let Placed { tensor, offset, .. } = placed;
        let how = file.save(*offset, tensor.storage(), tensor.span());
        job.count(tensor.device(), &how.map_err(|cause| unsaved(placed, cause))?, tensor.nbytes())
    })?;
    let write_part = |(placed, offset, part, how): (_, _, Tensor, _), buffer: &mut Vec<u8>| {
        let bytes = bytes_of(&part, buffer).map_err(|cause| unsaved(placed, cause))?;
        temp.write(offset, bytes).map_err(Error::writing(path))?;
        job.count(part.device(), how, part.nbytes())
    };
    if temp.is_sequential {
        let mut buffer = Vec::new();
        return plain.into_iter().try_for_each(|part| write_part(part, &mut buffer));
    }
    job.share_out(plain.into_iter(), write_part)
}

fn bytes_of<'a>(part: &'a Tensor, buffer: &'a mut Vec<u8>) -> storage_core::Result<&'a [u8]> {
    if let Ok(bytes) = part.as_bytes() {
        return Ok(bytes);
    }
    let bytes = staging(buffer, part.nbytes())?;
    part.read(bytes)?;
    Ok(bytes)
}

/// Cuts `tensor` into views that stage at most [`PIECE`] bytes, in row-major order.
fn split(mut tensor: Tensor, parts: &mut Vec<Tensor>) -> storage_core::Result<()> {
    if tensor.nbytes() > PIECE && is_plain_bytes(&tensor) {
        let (storage, span) = (tensor.storage().clone(), tensor.span());
        tensor = Tensor::strided(storage, DType::U8, &[span.len()], &[1], span.start)?;
    }
    let (shape, strides) = (tensor.shape(), tensor.strides());
    // A device's view is fetched from its first byte to its last. Rows that interleave, as a
    // transpose's do, are not cut apart, because each would fetch nearly the whole view.
    let can_cut = |&dim: &usize| {
        let inner = shape.iter().zip(strides).skip(dim + 1);
        let is_outermost =
            inner.filter(|(extent, _)| **extent > 1).all(|(_, it)| *it <= strides[dim]);
        tensor.device().is_host() || is_outermost || strides[dim] == 0
    };
    let dim = shape.iter().position(|&extent| extent > 1).filter(can_cut);
    // Cutting a broadcast saves no fetching, since each of its rows spans the whole view.
    let saves_fetching = !tensor.device().is_host() && dim.is_some_and(|dim| strides[dim] > 0);
    let fetched = if saves_fetching { tensor.span().len() } else { 0 };
    let staged = tensor.nbytes().max(fetched);
    // A view of sub-byte elements is not cut, since its rows may end within a byte.
    let has_whole_bytes = tensor.dtype().bits().is_multiple_of(8);
    let Some(dim) = dim.filter(|_| staged > PIECE && has_whole_bytes) else {
        parts.push(tensor);
        return Ok(());
    };
    let rows = (PIECE / staged.div_ceil(shape[dim])).max(1);
    let mut part_shape = shape.to_vec();
    for row in (0..shape[dim]).step_by(rows) {
        part_shape[dim] = rows.min(shape[dim] - row);
        let (storage, offset) = (tensor.storage().clone(), tensor.offset() + row * strides[dim]);
        split(Tensor::strided(storage, tensor.dtype(), &part_shape, strides, offset)?, parts)?;
    }
    Ok(())
}
