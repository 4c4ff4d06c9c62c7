//! What to take of one dimension of a tensor.

use std::ops::{Range, RangeFrom, RangeFull, RangeTo};

/// One subscript of a tensor, with the meaning that it has in Python. A range converts to it.
///
/// ```
/// use storage_checkpoint::Slice;
///
/// let rows = [Slice::from(64..128)]; // [64:128]
/// let columns = [Slice::ALL, (..64).into()]; // [:, :64]
/// let odd_tail = [Slice::ELLIPSIS, Slice::new(Some(-9), None, 2)]; // [..., -9::2]
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slice(Subscript);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Subscript {
    Range { start: Option<isize>, end: Option<isize>, step: isize },
    Index(isize),
    Ellipsis,
}

impl Slice {
    /// A whole dimension.
    pub const ALL: Self = Self::new(None, None, 1);
    /// The whole of every dimension that has no subscript of its own.
    pub const ELLIPSIS: Self = Self(Subscript::Ellipsis);

    /// Every `step`th position from `start` up to `end`. A negative bound counts from the end, and
    /// one beyond the dimension is clipped. The step must be positive.
    pub const fn new(start: Option<isize>, end: Option<isize>, step: isize) -> Self {
        Self(Subscript::Range { start, end, step })
    }

    /// One position, which must exist. The result does not have the dimension.
    pub const fn index(index: isize) -> Self {
        Self(Subscript::Index(index))
    }
}

fn bound(position: usize) -> Option<isize> {
    Some(position.try_into().unwrap_or(isize::MAX))
}

impl From<Range<usize>> for Slice {
    fn from(range: Range<usize>) -> Self {
        Self::new(bound(range.start), bound(range.end), 1)
    }
}

impl From<RangeFrom<usize>> for Slice {
    fn from(range: RangeFrom<usize>) -> Self {
        Self::new(bound(range.start), None, 1)
    }
}

impl From<RangeTo<usize>> for Slice {
    fn from(range: RangeTo<usize>) -> Self {
        Self::new(None, bound(range.end), 1)
    }
}

impl From<RangeFull> for Slice {
    fn from(_: RangeFull) -> Self {
        Self::ALL
    }
}

/// The positions that a subscript takes from its dimension.
pub(crate) struct Positions {
    pub first: usize,
    pub count: usize,
    pub step: usize,
    /// Whether the result has this dimension.
    pub is_kept: bool,
}

/// Gives the positions in each dimension of `shape`, or says what is wrong with `slices`.
pub(crate) fn resolve(slices: &[Slice], shape: &[usize]) -> Result<Vec<Positions>, String> {
    let mut sides = slices.split(|slice| *slice == Slice::ELLIPSIS);
    let (front, back) = (sides.next().unwrap_or(&[]), sides.next().unwrap_or(&[]));
    if sides.next().is_some() {
        return Err("it has more than one ellipsis".into());
    }
    let given = front.len() + back.len();
    let Some(missing) = shape.len().checked_sub(given) else {
        return Err(format!("it has {given} subscripts for {} dimensions", shape.len()));
    };
    let all = front.iter().chain(std::iter::repeat_n(&Slice::ALL, missing)).chain(back);
    all.zip(shape).map(|(slice, &extent)| positions(slice.0, extent)).collect()
}

fn positions(subscript: Subscript, extent: usize) -> Result<Positions, String> {
    let counted = |at: isize| usize::try_from(at).ok().or_else(|| extent.checked_add_signed(at));
    match subscript {
        Subscript::Index(index) => match counted(index).filter(|&first| first < extent) {
            Some(first) => Ok(Positions { first, count: 1, step: 1, is_kept: false }),
            None => Err(format!("the index {index} is outside a dimension of {extent}")),
        },
        Subscript::Range { start, end, step: step @ 1.. } => {
            let clipped = |at| counted(at).unwrap_or(0).min(extent);
            let (first, end) = (start.map_or(0, clipped), end.map_or(extent, clipped));
            let count = end.saturating_sub(first).div_ceil(step as usize);
            Ok(Positions { first, count, step: step as usize, is_kept: true })
        }
        Subscript::Range { step, .. } => Err(format!("its step is {step}, and must be positive")),
        Subscript::Ellipsis => positions(Slice::ALL.0, extent),
    }
}
