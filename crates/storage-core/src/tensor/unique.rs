//! A tensor that is still being filled.

use std::fmt;
use std::marker::PhantomData;

use smallvec::SmallVec;

use super::{Tensor, cast, does_not_fit, layout};
use crate::{Element, Error, Pool, Result, Sharing, StorageMut};

/// A contiguous tensor of `T` that nobody else can see yet, and so may be written in place.
/// Freezing it gives the [`Tensor`] to send.
///
/// ```
/// use storage_core::{Pool, TensorMut};
///
/// let mut scores = TensorMut::<f32>::zeros(&Pool::host(), &[2, 2])?;
/// scores.as_mut_slice()?[3] = 0.5;
/// assert_eq!(scores.freeze().as_slice::<f32>()?, [0.0, 0.0, 0.0, 0.5]);
/// # Ok::<(), storage_core::Error>(())
/// ```
pub struct TensorMut<T> {
    storage: StorageMut,
    /// It has been checked to fit in the storage.
    shape: SmallVec<[usize; 4]>,
    element: PhantomData<T>,
}

impl<T: Element> TensorMut<T> {
    /// Views `storage` from its first byte.
    pub fn new(storage: StorageMut, shape: &[usize]) -> Result<Self> {
        let strides = layout::row_major(shape);
        if layout::span(T::DTYPE, shape, &strides, 0).is_none_or(|span| span.end > storage.len()) {
            return Err(does_not_fit(storage.len(), T::DTYPE, shape, &strides, 0));
        }
        Ok(Self { storage, shape: shape.into(), element: PhantomData })
    }

    /// A tensor in `pool`. Its elements are whatever an earlier storage of that pool left there.
    pub fn allocate(pool: &Pool, shape: &[usize]) -> Result<Self> {
        Self::new(pool.allocate(T::DTYPE.size_of(shape)?)?, shape)
    }

    /// A tensor of zeros in `pool`, which may be on any device.
    pub fn zeros(pool: &Pool, shape: &[usize]) -> Result<Self> {
        const CHUNK: usize = 8 << 20;
        let mut tensor = Self::allocate(pool, shape)?;
        let (storage, len) = (&mut tensor.storage, T::DTYPE.size_of(shape)?);
        if storage.device().is_host() {
            storage.as_mut_slice()?.fill(0);
        } else {
            let zeros = vec![0; len.min(CHUNK)];
            let mut starts = (0..len).step_by(CHUNK);
            starts.try_for_each(|at| storage.write(at, &zeros[..CHUNK.min(len - at)]))?;
        }
        Ok(tensor)
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The storage, for its device, its addresses and its streams.
    pub fn storage(&self) -> &StorageMut {
        &self.storage
    }

    fn nbytes(&self) -> usize {
        self.shape.iter().product::<usize>() * size_of::<T>()
    }

    /// The elements of a host tensor, in row-major order.
    pub fn as_slice(&self) -> Result<&[T]> {
        cast(&self.storage.as_slice()?[..self.nbytes()])
    }

    /// The elements of a host tensor, to write. See [Soundness](crate#soundness).
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let len = self.nbytes();
        match &mut self.storage.as_mut_slice()?[..len] {
            [] => Ok(&mut []),
            all => bytemuck::try_cast_slice_mut(all).map_err(|why| Error::invalid("tensor", why)),
        }
    }

    /// Copies `values` to the elements from position `start` on, on any device.
    pub fn write(&mut self, start: usize, values: &[T]) -> Result<()> {
        let offset = start.saturating_mul(size_of::<T>());
        Error::check_bounds(offset, size_of_val(values), self.nbytes())?;
        self.storage.write(offset, bytemuck::cast_slice(values))
    }

    /// Shares the tensor read-only.
    pub fn freeze(self) -> Tensor {
        self.share(Sharing::Frozen)
    }

    /// Shares the tensor in the given way.
    pub fn share(self, sharing: Sharing) -> Tensor {
        Tensor::new(self.storage.share(sharing), T::DTYPE, &self.shape)
            .expect("`new` has checked that the shape fits")
    }
}

impl<T: Element> fmt::Debug for TensorMut<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "TensorMut({} {:?}, on {})", T::DTYPE, self.shape(), self.storage.device())
    }
}
