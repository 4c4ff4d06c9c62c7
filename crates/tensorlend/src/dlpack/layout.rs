//! Another library's view of memory, which is either ours already or its own.
#![allow(unsafe_code, reason = "takes other libraries' word for their addresses")]

use std::ptr::{self, NonNull};

use smallvec::SmallVec;
use storage_core::backend::backend;
use storage_core::host::PrivateMemory;
use storage_core::{DType, Device, Error, Result, Storage, StorageMut, Tensor};

use super::exposure;

/// A shape, or its strides.
pub type Dims = SmallVec<[usize; 6]>;

/// Where the elements are. Strides count elements.
#[derive(Clone, PartialEq, Eq, Hash)]
#[allow(missing_docs, reason = "the names say what each field is")]
pub struct Layout {
    pub device: Device,
    pub address: usize,
    pub dtype: DType,
    pub shape: Dims,
    pub strides: Dims,
}

impl Layout {
    /// torch and DLPack count pairs of 4-bit numbers along the last dimension; we count each one.
    pub fn unpack_pairs(&mut self) -> Result<(), &'static str> {
        match (self.shape.last_mut(), self.strides.split_last_mut()) {
            (Some(extent), Some((last, outer))) if *last == 1 || *extent <= 1 => {
                (*extent, *last) = (extent.saturating_mul(2), 1);
                outer.iter_mut().for_each(|stride| *stride = stride.saturating_mul(2));
                Ok(())
            }
            _ => Err("a float4_e2m1fn_x2 tensor needs a contiguous last dimension"),
        }
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// The view as one of our tensors, if its memory is in an exposed storage.
    pub fn lent(&self) -> Option<Tensor> {
        let (storage, offset) = exposure::find(self.device, self.address)?;
        let (bits, width) = (offset * 8, self.dtype.bits());
        let offset = bits.is_multiple_of(width).then(|| bits / width)?;
        Tensor::strided(storage, self.dtype, &self.shape, &self.strides, offset).ok()
    }

    /// The view, starting at the first byte of `storage`.
    pub fn over(&self, storage: Storage) -> Result<Tensor> {
        Tensor::strided(storage, self.dtype, &self.shape, &self.strides, 0)
    }

    /// A storage of the bytes from the first element to the last. On the host it is private.
    ///
    /// # Safety
    ///
    /// `owner` must keep those bytes valid on the device, and others may write them only as the
    /// storage's sharing allows.
    pub unsafe fn adopt(&self, owner: Box<dyn Send + Sync>) -> Result<StorageMut> {
        let Self { device, address, .. } = *self;
        let start = NonNull::new(ptr::with_exposed_provenance_mut(address));
        let (Some(start), Some(len)) = (start, self.span_bytes()) else {
            return Err(Error::invalid("view", "the tensor has no memory behind it"));
        };
        // SAFETY: both calls ask for what the caller promises.
        unsafe {
            match device.is_host() {
                true => StorageMut::adopt(PrivateMemory::from_raw_parts(start, len, owner), device),
                false => backend(device.backend())?.adopt(device, address as u64, len, owner),
            }
        }
    }

    /// The number of bytes from the start of the first element to the end of the last.
    fn span_bytes(&self) -> Option<usize> {
        let mut dims = self.shape.iter().zip(&self.strides);
        let last = dims.try_fold(0usize, |last, (extent, stride)| {
            last.checked_add(extent.checked_sub(1)?.checked_mul(*stride)?)
        });
        Some(last?.checked_add(1)?.checked_mul(self.dtype.bits())?.div_ceil(8))
    }
}

/// The shape, strides and offset of a 4-bit tensor, counted in pairs.
pub fn in_pairs(tensor: &Tensor) -> Option<(Dims, Dims, usize)> {
    let halve = |count: &usize| count.is_multiple_of(2).then_some(count / 2);
    let (mut shape, (last, outer)) =
        (Dims::from_slice(tensor.shape()), tensor.strides().split_last()?);
    shape[outer.len()] = halve(&shape[outer.len()]).filter(|_| *last == 1)?;
    let strides = outer.iter().map(halve).chain([Some(1)]).collect::<Option<_>>()?;
    Some((shape, strides, halve(&tensor.offset())?))
}
