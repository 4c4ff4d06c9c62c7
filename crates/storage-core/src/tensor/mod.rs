//! A typed, strided view of a storage.

#[cfg(feature = "ndarray")]
mod arrays;
#[cfg(feature = "serde")]
mod by_reference;
mod layout;
mod unique;
mod views;

use std::fmt;
use std::ops::Range;

use crate::backend::{Backend, backend};
use crate::internal::zeroed;
use crate::{DType, Device, Element, Error, Pool, Result, Storage, StorageMut};
#[cfg(feature = "serde")]
pub use by_reference::TensorTable;
pub use layout::CompactView;
use layout::{Dims, Strides};
pub use unique::TensorMut;

/// A [`Storage`] with a dtype, shape, strides and offset. Every element lies inside the storage.
///
/// Strides and the offset count elements, and are never negative.
///
/// ```
/// use storage_core::{DType, Pool, Tensor};
///
/// let matrix = Tensor::from_slice(&Pool::host(), &[1i32, 2, 3, 4, 5, 6], &[2, 3])?;
/// let column = Tensor::strided(matrix.storage().clone(), DType::I32, &[2], &[3], 1)?;
/// assert_eq!(column.to_vec::<i32>()?, [2, 5]);
/// # Ok::<(), storage_core::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    storage: Storage,
    dims: Dims,
    offset: usize,
    dtype: DType,
    /// Whether [`Tensor::new`] gives the very same strides and offset.
    is_row_major: bool,
}

impl Tensor {
    /// The most dimensions that a tensor can have.
    pub const MAX_RANK: usize = layout::MAX_RANK;

    /// A contiguous view that starts at the storage's first byte.
    #[inline(always)]
    pub fn new(storage: Storage, dtype: DType, shape: &[usize]) -> Result<Self> {
        let view = CompactView::new(dtype, shape);
        match view.fit(storage.len()) {
            Some(strides) => Ok(Self::fitted(storage, view, strides)),
            None => Self::strided(storage, dtype, shape, &layout::row_major(shape), 0),
        }
    }

    /// `strides` must come from [`CompactView::fit`], for this storage and view.
    #[inline(always)]
    pub(crate) fn fitted(storage: Storage, view: CompactView, strides: Strides) -> Self {
        let dims = Dims { rank: view.rank, shape: view.shape, strides, boxed: None };
        Self { storage, dims, offset: 0, dtype: view.dtype, is_row_major: true }
    }

    /// A view with any strides and offset.
    pub fn strided(
        storage: Storage,
        dtype: DType,
        shape: &[usize],
        strides: &[usize],
        offset: usize,
    ) -> Result<Self> {
        let span = layout::span(dtype, shape, strides, offset);
        if shape.len() != strides.len() || span.is_none_or(|span| span.end > storage.len()) {
            return Err(does_not_fit(storage.len(), dtype, shape, strides, offset));
        }
        let is_row_major = offset == 0 && *layout::row_major(shape) == *strides;
        Ok(Self { storage, dims: Dims::new(shape, strides), offset, dtype, is_row_major })
    }

    /// A frozen copy of `values` in `pool`.
    pub fn from_slice<T: Element>(pool: &Pool, values: &[T], shape: &[usize]) -> Result<Self> {
        if T::DTYPE.size_of(shape)? != size_of_val(values) {
            let reason = format!("{} values do not fill shape {shape:?}", values.len());
            return Err(Error::invalid("tensor", reason));
        }
        let mut storage = pool.allocate(size_of_val(values))?;
        storage.write(0, bytemuck::cast_slice(values))?;
        Self::new(storage.freeze(), T::DTYPE, shape)
    }

    /// The storage that the tensor views.
    #[inline]
    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    /// Freezes the storage in place. See [`Storage::try_freeze`].
    pub fn try_freeze(&mut self) -> Result<()> {
        self.storage.try_freeze()
    }

    /// The device that has the elements.
    #[inline]
    pub fn device(&self) -> Device {
        self.storage.device()
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.dims.shape()
    }

    /// The distance between neighbours along each dimension.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        self.dims.strides()
    }

    /// The position of the first element in the storage.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of elements.
    pub fn numel(&self) -> usize {
        self.shape().iter().product()
    }

    /// The size in bytes that the elements would have if they were contiguous.
    pub fn nbytes(&self) -> usize {
        (self.numel() * self.dtype.bits()).div_ceil(8)
    }

    /// The bytes of the storage from the first element to the last.
    pub fn span(&self) -> Range<usize> {
        layout::span(self.dtype, self.shape(), self.strides(), self.offset).unwrap_or_default()
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_contiguous(&self) -> bool {
        self.numel() == 0 || self.contiguous_tail().0 == 0
    }

    /// The number of dimensions before the contiguous run at the end, and that run's length.
    fn contiguous_tail(&self) -> (usize, usize) {
        let mut run = 1;
        for (dim, (&extent, &stride)) in self.shape().iter().zip(self.strides()).enumerate().rev() {
            if extent != 1 && stride != run {
                return (dim + 1, run);
            }
            run *= extent;
        }
        (0, run)
    }

    /// The bytes of a contiguous, frozen host tensor. See [Soundness](crate#soundness).
    pub fn as_bytes(&self) -> Result<&[u8]> {
        if !is_plain_bytes(self) {
            return Err(Error::invalid("tensor", format!("{self:?} is not contiguous")));
        }
        Ok(&self.storage.as_slice()?[self.span()])
    }

    /// The elements of a contiguous, frozen host tensor. See [Soundness](crate#soundness).
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.expect::<T>()?;
        cast(self.as_bytes()?)
    }

    /// A row-major copy of the elements of any tensor.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.expect::<T>()?;
        let mut values = zeroed(self.numel())?;
        self.read(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }

    fn expect<T: Element>(&self) -> Result<()> {
        if T::DTYPE != self.dtype {
            let reason = format!("the tensor is {}, not {}", self.dtype, T::DTYPE);
            return Err(Error::invalid("dtype", reason));
        }
        Ok(())
    }

    /// Copies the elements to `into`, which has [`Tensor::nbytes`] bytes, in row-major order.
    pub fn read(&self, into: &mut [u8]) -> Result<()> {
        if into.len() != self.nbytes() {
            let reason = format!("it has {} bytes and the tensor {}", into.len(), self.nbytes());
            return Err(Error::invalid("buffer", reason));
        }
        let span = self.span();
        if is_plain_bytes(self) {
            return self.storage.read(span.start, into);
        }
        if !self.dtype.bits().is_multiple_of(8) {
            let reason = format!("a strided view of {} cannot be copied", self.dtype);
            return Err(Error::invalid("tensor", reason));
        }
        if self.device().is_host() {
            return self.gather(into, |at, run| self.storage.read(span.start + at, run));
        }
        // One transfer from the device costs far less than one for each run.
        let mut staged = zeroed::<u8>(span.len())?;
        self.storage.read(span.start, &mut staged)?;
        self.gather(into, |at, run| {
            run.copy_from_slice(&staged[at..][..run.len()]);
            Ok(())
        })
    }

    /// Has `fill` copy each contiguous run, given its byte position after the first element.
    fn gather(
        &self,
        into: &mut [u8],
        mut fill: impl FnMut(usize, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let width = self.dtype.bits() / 8;
        let (outer, run) = self.contiguous_tail();
        let (mut index, mut position) = ([0; Self::MAX_RANK], 0);
        for target in into.chunks_mut(run.max(1) * width) {
            fill(position * width, target)?;
            for dim in (0..outer).rev() {
                if index[dim] + 1 < self.shape()[dim] {
                    index[dim] += 1;
                    position += self.strides()[dim];
                    break;
                }
                position -= std::mem::take(&mut index[dim]) * self.strides()[dim];
            }
        }
        Ok(())
    }

    /// A contiguous copy in `pool`, which may be on another device, shared in the same way.
    ///
    /// A contiguous tensor is copied within its device if the back end can do so, as CUDA's does.
    /// Other copies from a device go through the host.
    pub fn copy_to(&self, pool: &Pool) -> Result<Self> {
        let mut copy = pool.allocate(self.nbytes())?;
        self.read_into(&mut copy)?;
        Self::new(copy.share(self.storage.sharing()), self.dtype, self.shape())
    }

    fn read_into(&self, copy: &mut StorageMut) -> Result<()> {
        const CHUNK: usize = 8 << 20;
        if copy.device().is_host() {
            return self.read(copy.as_mut_slice()?);
        }
        if copy.device() == self.device() && is_copied_on_device(self) {
            return copy.block()?.fill_on_device(self.storage.block()?, self.span().start);
        }
        if let Ok(bytes) = self.as_bytes() {
            return copy.write(0, bytes);
        }
        if !is_plain_bytes(self) {
            let mut staged = zeroed(copy.len())?;
            self.read(&mut staged)?;
            return copy.write(0, &staged);
        }
        let (len, start) = (copy.len(), self.span().start);
        let mut staged = zeroed(len.min(CHUNK))?;
        (0..len).step_by(CHUNK).try_for_each(|at| {
            let part = &mut staged[..CHUNK.min(len - at)];
            self.storage.read(start + at, part)?;
            copy.write(at, part)
        })
    }
}

/// An empty slice need not be aligned.
fn cast<T: Element>(bytes: &[u8]) -> Result<&[T]> {
    match bytes {
        [] => Ok(&[]),
        bytes => bytemuck::try_cast_slice(bytes).map_err(|why| Error::invalid("tensor", why)),
    }
}

/// Whether the elements of `tensor` are exactly the bytes of its [`Tensor::span`], in order.
pub fn is_plain_bytes(tensor: &Tensor) -> bool {
    tensor.is_contiguous() && (tensor.offset * tensor.dtype.bits()).is_multiple_of(8)
}

/// Copies the elements of `tensor` to a storage of their size, on any device.
pub fn read_into(tensor: &Tensor, copy: &mut StorageMut) -> Result<()> {
    tensor.read_into(copy)
}

/// Whether a copy of `tensor` to its own device moves no byte through the host.
pub fn is_copied_on_device(tensor: &Tensor) -> bool {
    is_plain_bytes(tensor) && backend(tensor.device().backend()).is_ok_and(Backend::can_copy)
}

impl CompactView {
    /// The view of `tensor`, if it is compact.
    #[inline(always)]
    pub fn of(tensor: &Tensor) -> Option<Self> {
        let Dims { rank, shape, .. } = tensor.dims;
        let view = Self { dtype: tensor.dtype, rank, shape };
        (tensor.is_row_major && rank <= Self::MAX_RANK).then_some(view)
    }
}

#[cold]
fn does_not_fit(
    size: usize,
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
    offset: usize,
) -> Error {
    let reason = if shape.len() > Tensor::MAX_RANK {
        format!("{} dimensions, over {}", shape.len(), Tensor::MAX_RANK)
    } else if shape.len() != strides.len() {
        format!("shape {shape:?} and strides {strides:?} differ in length")
    } else {
        format!(
            "{dtype} {shape:?} with strides {strides:?} and offset {offset} does not fit in its \
             storage of {size} bytes"
        )
    };
    Error::invalid("tensor", reason)
}

impl From<Storage> for Tensor {
    /// Views the whole storage as bytes.
    #[inline]
    fn from(storage: Storage) -> Self {
        let view = CompactView::new(DType::U8, &[storage.len()]);
        Self::fitted(storage, view, [1; CompactView::MAX_RANK])
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, offset, .. } = self;
        let (shape, strides, device) = (self.shape(), self.strides(), self.device());
        write!(f, "Tensor({dtype} {shape:?}, strides {strides:?}, offset {offset}, on {device})")
    }
}
