//! Helpers that the sibling crates share.

use bytemuck::Zeroable;

use crate::{Error, Result};

/// A buffer of `len` zeroes. Its size often comes from a peer or a file, so failing to get it is no
/// reason to abort.
pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::os("allocating a buffer", std::io::ErrorKind::OutOfMemory))
}
