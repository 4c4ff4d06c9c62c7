//! Copies that are made once, for receivers that come later.

use storage_core::internal::SegmentId;
use storage_core::{Device, Error as CoreError, Pool, Tensor};

use super::permit_copy;
use crate::{Copied, Options, Receipt, Result};

/// Replaces each of `tensors` that is in no segment by a copy on its own device, and waits for the
/// work on their streams. The result can be kept, and lent at any later time.
pub(crate) fn copy_private(
    tensors: &mut [Tensor],
    options: &Options,
    pool_for: impl Fn(Device) -> Result<Pool, CoreError>,
) -> Result<Receipt> {
    let mut receipt = Receipt::default();
    for (position, tensor) in tensors.iter_mut().enumerate() {
        match SegmentId::of(tensor.storage()) {
            Ok(_) => {}
            Err(CoreError::NotLendable { reason, .. }) => {
                permit_copy(options, None, &reason)?;
                receipt.copies.push(Copied::new(position, tensor, reason));
                *tensor = tensor.copy_to(&pool_for(tensor.device())?)?;
            }
            Err(error) => return Err(error.into()),
        }
        tensor.storage().synchronize()?;
    }
    Ok(receipt)
}
