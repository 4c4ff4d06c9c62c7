//! Other views of a tensor's elements, which share its storage.

use smallvec::SmallVec;

use super::{Tensor, layout};
use crate::{Error, Result};

impl Tensor {
    /// The `len` entries of dimension `dim` from `start` on. Nothing is copied, so the view holds
    /// and lends the whole storage.
    ///
    /// ```
    /// use storage_core::{Pool, Tensor};
    ///
    /// let matrix = Tensor::from_slice(&Pool::host(), &[1i32, 2, 3, 4, 5, 6], &[2, 3])?;
    /// assert_eq!(matrix.narrow(1, 1, 2)?.to_vec::<i32>()?, [2, 3, 5, 6]);
    /// assert_eq!(matrix.reshape(&[3, 2])?.narrow(0, 2, 1)?.as_slice::<i32>()?, [5, 6]);
    /// # Ok::<(), storage_core::Error>(())
    /// ```
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let mut shape = SmallVec::<[usize; 8]>::from_slice(self.shape());
        let Some(extent) = shape.get_mut(dim) else {
            let reason = format!("shape {:?} has no dimension {dim}", self.shape());
            return Err(Error::invalid("dimension", reason));
        };
        if start.checked_add(len).is_none_or(|end| end > *extent) {
            let reason = format!("{len} from {start} pass the {extent} entries of dimension {dim}");
            return Err(Error::invalid("range", reason));
        }
        *extent = len;
        // An empty view has no first element, and its start may lie past the storage.
        let skipped = if shape.contains(&0) { 0 } else { start * self.strides()[dim] };
        self.with_layout(&shape, self.strides(), self.offset + skipped)
    }

    /// The same elements in row-major order under another shape. It never copies: where no strides
    /// can describe the result it fails, and [`Tensor::copy_to`] gives a tensor that works.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let product = shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent));
        if (if shape.contains(&0) { Some(0) } else { product }) != Some(self.numel()) {
            let (numel, old) = (self.numel(), self.shape());
            let reason = format!("{shape:?} does not have the {numel} elements of {old:?}");
            return Err(Error::invalid("shape", reason));
        }
        if self.is_contiguous() {
            return self.with_layout(shape, &layout::row_major(shape), self.offset);
        }
        let Some(strides) = self.strides_for(shape) else {
            let reason = format!("{self:?} has no view as {shape:?}; copy it first with `copy_to`");
            return Err(Error::invalid("shape", reason));
        };
        self.with_layout(shape, &strides, self.offset)
    }

    fn with_layout(&self, shape: &[usize], strides: &[usize], offset: usize) -> Result<Self> {
        Self::strided(self.storage.clone(), self.dtype, shape, strides, offset)
    }

    /// Deals the elements out to `shape`, which has as many and at least one, from the innermost
    /// dimension on. A new dimension must lie within one run of evenly spaced elements.
    fn strides_for(&self, shape: &[usize]) -> Option<Vec<usize>> {
        let old = self.shape().iter().zip(self.strides());
        let mut old = old.filter(|&(&extent, _)| extent != 1).rev();
        let mut strides = vec![0; shape.len()];
        // What is left of the current run: its length, and the distance between its entries.
        let (mut left, mut step) = (1usize, 1usize);
        for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
            while !left.is_multiple_of(extent) {
                let (&more, &distance) = old.next()?;
                if left == 1 {
                    step = distance;
                } else if step.checked_mul(left) != Some(distance) {
                    return None;
                }
                left *= more;
            }
            *stride = step;
            left /= extent;
            if left > 1 {
                step *= extent;
            }
        }
        Some(strides)
    }
}
