//! Shapes and strides, and whether they fit.

use std::array;
use std::ops::Range;

use crate::{DType, Tensor};

const INLINE_RANK: usize = 4;

/// A shape and its strides. Tensors are made on the hot path, so the common ranks are kept in
/// place, and built so that the compiler can write them straight to their destination.
#[derive(Clone)]
pub(super) struct Dims {
    rank: usize,
    shape: [usize; INLINE_RANK],
    strides: [usize; INLINE_RANK],
    /// For higher ranks: the shape, then the strides.
    boxed: Option<Box<[usize]>>,
}

impl Dims {
    /// The slices have the same length.
    #[inline(always)]
    pub fn new(shape: &[usize], strides: &[usize]) -> Self {
        let first = |values: &[usize]| array::from_fn(|at| values.get(at).copied().unwrap_or(0));
        let boxed = (shape.len() > INLINE_RANK).then(|| [shape, strides].concat().into());
        Self { rank: shape.len(), shape: first(shape), strides: first(strides), boxed }
    }

    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.boxed.as_deref().unwrap_or(&self.shape)[..self.rank]
    }

    #[inline]
    pub fn strides(&self) -> &[usize] {
        self.boxed.as_ref().map_or_else(|| &self.strides[..self.rank], |all| &all[self.rank..])
    }
}

/// Fills `strides` for row-major order. Those that overflow saturate, and are refused by `span`.
#[inline]
pub(super) fn row_major(shape: &[usize], strides: &mut [usize]) {
    let mut step = 1usize;
    for (stride, &extent) in strides.iter_mut().zip(shape).rev() {
        *stride = step;
        step = step.saturating_mul(extent.max(1));
    }
}

/// The bytes from a view's first element to its last. `None` if any size would not fit in the
/// signed 64 bits that other libraries use.
#[inline]
pub(super) fn span(
    dtype: DType,
    shape: &[usize],
    strides: &[usize],
    offset: usize,
) -> Option<Range<usize>> {
    let (mut bits, mut last, mut all) = (dtype.bits(), offset, offset);
    let mut is_empty = false;
    for (&extent, &stride) in shape.iter().zip(strides) {
        is_empty |= extent == 0;
        bits = bits.checked_mul(extent.max(1))?;
        last = last.checked_add(extent.saturating_sub(1).checked_mul(stride)?)?;
        all |= stride;
    }
    all = all.checked_mul(dtype.bits())? | bits;
    if shape.len() > Tensor::MAX_RANK || isize::try_from(all).is_err() {
        return None;
    }
    let end = last.checked_add(1)?.checked_mul(dtype.bits())?.div_ceil(8);
    Some(if is_empty { 0..0 } else { offset * dtype.bits() / 8..end })
}
