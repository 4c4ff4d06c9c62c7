//! The bytes of a file that a slice of a tensor takes, and how to read them with few calls.

use std::ops::Range;

use crate::slice::Positions;
use crate::{Entry, Result};

/// Copying this many bytes from the page cache costs about as much as one more call.
const LONGEST_STRIDE_READ: usize = 16 << 10;

/// Equally long runs of bytes at the points of a grid. Joined in order, they are the slice's
/// elements in row-major order, and a position counts bytes of that sequence.
pub(crate) struct Selection {
    start: u64,
    run: usize,
    /// The innermost axis comes first, and each has at least two points.
    axes: Vec<Axis>,
}

#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    stride: usize,
}

impl Selection {
    pub fn whole(entry: &Entry) -> Self {
        Self { start: entry.range.start, run: entry.nbytes(), axes: Vec::new() }
    }

    /// Selects `positions`, one for each dimension. It is `None` if they cut through a byte.
    pub fn new(entry: &Entry, positions: &[Positions]) -> Option<Self> {
        if positions.iter().any(|taken| taken.count == 0) {
            return Some(Self { run: 0, ..Self::whole(entry) });
        }
        // Sizes are in bits here, for the dtypes that are narrower than a byte.
        let (mut start, mut run, mut pitch) = (0, entry.dtype.bits(), entry.dtype.bits());
        let mut axes = Vec::<Axis>::new();
        for (&Positions { first, count, step, .. }, extent) in
            positions.iter().zip(&entry.shape).rev()
        {
            if count > 1 {
                let stride = step * pitch;
                match axes.last_mut() {
                    None if stride == run => run *= count,
                    Some(inner) if stride == inner.count * inner.stride => inner.count *= count,
                    _ => axes.push(Axis { count, stride }),
                }
            }
            start += first * pitch;
            pitch *= extent;
        }
        let bytes = |bits: usize| bits.is_multiple_of(8).then_some(bits / 8);
        for axis in &mut axes {
            axis.stride = bytes(axis.stride)?;
        }
        Some(Self { start: entry.range.start + bytes(start)? as u64, run: bytes(run)?, axes })
    }

    pub fn len(&self) -> usize {
        self.axes.iter().fold(self.run, |len, axis| len * axis.count)
    }

    pub fn is_contiguous(&self) -> bool {
        self.axes.is_empty()
    }

    /// The longest distance in the file between one run's end and the next run's start.
    pub fn longest_gap(&self) -> usize {
        let (mut covered, mut longest) = (self.run, 0);
        for axis in &self.axes {
            longest = longest.max(axis.stride - covered);
            covered += (axis.count - 1) * axis.stride;
        }
        longest
    }

    /// The offset in the file of the byte at `position`.
    pub fn offset(&self, position: usize) -> u64 {
        let (mut runs, mut offset) = (position / self.run, position % self.run);
        for axis in &self.axes {
            offset += runs % axis.count * axis.stride;
            runs /= axis.count;
        }
        self.start + offset as u64
    }

    /// The part of the file from the first to the last of `positions`, which is not empty.
    pub fn span(&self, positions: Range<usize>) -> Range<u64> {
        self.offset(positions.start)..self.offset(positions.end - 1) + 1
    }

    /// Fills `into` with the bytes from `position` on. Runs that lie close together are read into
    /// `window` in one call, with their gaps.
    pub fn gather(
        &self,
        mut position: usize,
        mut into: &mut [u8],
        window: &mut [u8],
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        while !into.is_empty() {
            let (offset, done) = (self.offset(position), position % self.run);
            let len = match self.close_runs(position, into.len(), window.len()) {
                Some(Axis { count, stride }) => {
                    let window = &mut window[..(count - 1) * stride + self.run];
                    read(offset, window)?;
                    for (to, from) in into.chunks_exact_mut(self.run).zip(window.chunks(stride)) {
                        to.copy_from_slice(&from[..self.run]);
                    }
                    count * self.run
                }
                None => {
                    let len = into.len().min(self.run - done);
                    read(offset, &mut into[..len]).map(|()| len)?
                }
            };
            position += len;
            into = &mut into[len..];
        }
        Ok(())
    }

    /// The whole runs from `position` on that one call should read, if there are several.
    fn close_runs(&self, position: usize, wanted: usize, window: usize) -> Option<Axis> {
        let &Axis { count, stride } = self.axes.first()?;
        let left = count - position / self.run % count;
        let count = left.min(wanted / self.run).min(window / stride);
        // Each run is copied once more this way, so its own length counts as the gap does.
        let is_worth_it = stride <= LONGEST_STRIDE_READ && count > 1;
        (is_worth_it && position.is_multiple_of(self.run)).then_some(Axis { count, stride })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::Path;

    use storage_core::DType;

    use super::*;
    use crate::{Slice, slice};

    /// The calls and the bytes that it takes to read the first quarter of 64 rows of `row` bytes.
    fn cost_of_columns(row: usize) -> (usize, usize) {
        let entry = Entry::at("w".into(), DType::U8, vec![64, row], Path::new("file"), 0).unwrap();
        let positions = slice::resolve(&[Slice::ALL, (..row / 4).into()], &entry.shape).unwrap();
        let (selection, cost) = (Selection::new(&entry, &positions).unwrap(), Cell::new((0, 0)));
        let count = |_, into: &mut [u8]| {
            cost.update(|(calls, bytes)| (calls + 1, bytes + into.len()));
            Ok(())
        };
        selection.gather(0, &mut vec![0; selection.len()], &mut vec![0; 128 << 10], count).unwrap();
        cost.get()
    }

    #[test]
    fn short_rows_share_a_call_and_long_rows_skip_their_gaps() {
        assert_eq!(cost_of_columns(4 << 10).0, 2);
        assert_eq!(cost_of_columns(64 << 10), (64, 1 << 20));
    }
}
