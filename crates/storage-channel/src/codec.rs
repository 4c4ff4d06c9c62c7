//! A message's head: its kind, and how each tensor views its storage.
//!
//! How the storages themselves are named is the carrier's business.

use smallvec::SmallVec;
use storage_core::transport::{Reader, Writer};
use storage_core::{DType, Result, Storage, Tensor};

use crate::{Kind, Message};

/// Room for the most tensors, each of the highest rank.
pub(crate) const MAX_HEAD: usize = 8 << 30;

const STRIDED: usize = 1;
const COPIED: usize = 2;
const RANK_SHIFT: u32 = 2;

#[inline]
pub(crate) fn write_start(message: &Message, bytes: &mut Vec<u8>) {
    bytes.put(message.kind.0.into());
    bytes.put_size(message.tensors.len());
}

#[inline]
pub(crate) fn write_view(tensor: &Tensor, was_copied: bool, bytes: &mut Vec<u8>) {
    // A copy is always contiguous.
    let strided = if was_copied || has_default_layout(tensor) { 0 } else { STRIDED };
    let copied = if was_copied { COPIED } else { 0 };
    bytes.put(tensor.dtype().code().into());
    bytes.put_size(tensor.shape().len() << RANK_SHIFT | copied | strided);
    tensor.shape().iter().for_each(|&extent| bytes.put_size(extent));
    if strided != 0 {
        tensor.strides().iter().for_each(|&stride| bytes.put_size(stride));
        bytes.put_size(tensor.offset());
    }
}

/// Whether `Tensor::new` gives the very same strides, those of dimensions of extent 1 too.
#[inline]
fn has_default_layout(tensor: &Tensor) -> bool {
    let mut dims = tensor.shape().iter().zip(tensor.strides()).rev();
    let next =
        |step, (&extent, &stride): (&usize, _)| (stride == step).then(|| step * extent.max(1));
    tensor.offset() == 0 && dims.try_fold(1, next).is_some()
}

/// Reads a head, taking each tensor's storage from `storage`. `message` starts empty.
#[inline]
pub(crate) fn read_head(
    reader: &mut Reader<'_>,
    message: &mut Message,
    mut storage: impl FnMut(&mut Reader<'_>) -> Result<Storage>,
) -> Result<()> {
    message.kind = Kind(reader.get()?);
    let count = reader.get_count()?;
    if count > Message::MAX_TENSORS {
        return Err(reader.malformed(format!("{count} tensors")));
    }
    message.tensors.reserve_exact(count);
    let mut dims = SmallVec::<[usize; 8]>::new();
    for position in 0..count {
        let storage = storage(reader)?;
        let code = reader.get()?;
        let dtype =
            DType::from_code(code).ok_or_else(|| reader.malformed(format!("dtype {code}")))?;
        let layout: usize = reader.get()?;
        let (rank, is_strided) = (layout >> RANK_SHIFT, layout & STRIDED != 0);
        if rank > Tensor::MAX_RANK {
            return Err(reader.malformed(format!("{rank} dimensions")));
        }
        dims.clear();
        for _ in 0..if is_strided { 2 * rank } else { rank } {
            dims.push(reader.get()?);
        }
        let tensor = match is_strided {
            true => Tensor::strided(storage, dtype, &dims[..rank], &dims[rank..], reader.get()?),
            false => Tensor::new(storage, dtype, &dims),
        };
        message.tensors.push(tensor.map_err(|cause| reader.malformed(cause))?);
        if layout & COPIED != 0 {
            message.copied.push(position);
        }
    }
    Ok(())
}
