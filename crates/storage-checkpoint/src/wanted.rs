//! A tensor as a load is to give it: a slice of an entry, in a dtype.

use std::ops::Range;

use storage_core::DType;

use crate::convert::Conversion;
use crate::job::PIECE;
use crate::selection::Selection;
use crate::{Entry, Error, Result, Slice, slice};

/// The size of the buffers for converting and gathering, which stay in the processor's cache.
const WINDOW: usize = 128 << 10;

pub(crate) struct Wanted {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// The size of the result in bytes.
    pub nbytes: usize,
    selection: Selection,
    conversion: Option<Conversion>,
}

impl Wanted {
    pub fn new(entry: Entry, slices: Option<&[Slice]>, dtype: Option<DType>) -> Result<Self> {
        let failed = |cause| Error::Storage { path: entry.file.to_path_buf(), cause };
        let (selection, shape) = match slices {
            None => (Selection::whole(&entry), entry.shape),
            Some(slices) => cut(&entry, slices).map_err(|fault| {
                let Entry { name, dtype, shape, .. } = &entry;
                let reason = format!("{fault}; tensor {name:?} is {dtype} {shape:?}");
                failed(storage_core::Error::invalid("slice", reason))
            })?,
        };
        let conversion = dtype.and_then(|to| Conversion::new(entry.dtype, to));
        let dtype = conversion.and(dtype).unwrap_or(entry.dtype);
        let nbytes = conversion.map_or(selection.len(), |it| it.result_len(selection.len()));
        Ok(Self { name: entry.name, dtype, shape, nbytes, selection, conversion })
    }

    /// The offset in the file of the result, which is not empty, or why it does not lie there whole.
    pub fn verbatim(&self) -> Result<u64, &'static str> {
        match (self.conversion, self.selection.is_contiguous()) {
            (Some(_), _) => Err("a dtype is converted on the host"),
            (None, false) => Err("a slice that is not contiguous is gathered on the host"),
            (None, true) => Ok(self.selection.offset(0)),
        }
    }

    /// Cuts the result into ranges of at most [`PIECE`] bytes, which each take about that much of
    /// the file or less, unless the file's gaps between them are not worth fetching.
    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let (nbytes, len) = (self.nbytes, self.piece_len());
        (0..nbytes).step_by(len).map(move |at| at..nbytes.min(at + len))
    }

    pub fn piece_len(&self) -> usize {
        const SHORTEST: usize = 4096;
        let span = (self.nbytes > 0).then(|| self.stream(0..self.nbytes)).flatten();
        let spread = span.map_or(1, |span| (span.end - span.start) as usize / self.nbytes);
        (PIECE / spread.max(1).next_power_of_two()).max(SHORTEST)
    }

    /// The part of the file to fetch as one stream for `piece`. It is `None` where a disk would
    /// sooner skip the gaps than read them.
    pub fn stream(&self, piece: Range<usize>) -> Option<Range<u64>> {
        const LONGEST_GAP_FETCHED: usize = 256 << 10;
        let positions = self.source_len(piece.start)..self.source_len(piece.end);
        (self.selection.longest_gap() <= LONGEST_GAP_FETCHED)
            .then(|| self.selection.span(positions))
    }

    fn source_len(&self, len: usize) -> usize {
        self.conversion.map_or(len, |conversion| conversion.source_len(len))
    }

    /// The bytes of scratch space that [`Wanted::fill`] needs.
    pub fn scratch_len(&self) -> usize {
        WINDOW
            * (usize::from(self.conversion.is_some())
                + usize::from(!self.selection.is_contiguous()))
    }

    /// Fills `into` with the result's bytes from `at` on.
    pub fn fill(
        &self,
        at: usize,
        into: &mut [u8],
        scratch: &mut [u8],
        read: impl Fn(u64, &mut [u8]) -> Result<()>,
    ) -> Result<()> {
        let Some(conversion) = self.conversion else {
            return self.selection.gather(at, into, scratch, read);
        };
        let ((source, window), len) = (scratch.split_at_mut(WINDOW), conversion.result_len(WINDOW));
        for (at, into) in (at..).step_by(len).zip(into.chunks_mut(len)) {
            let source = &mut source[..conversion.source_len(into.len())];
            self.selection.gather(conversion.source_len(at), source, window, &read)?;
            conversion.apply(source, into);
        }
        Ok(())
    }
}

fn cut(entry: &Entry, slices: &[Slice]) -> Result<(Selection, Vec<usize>), String> {
    let positions = slice::resolve(slices, &entry.shape)?;
    let selection = Selection::new(entry, &positions).ok_or("it cuts through a byte")?;
    Ok((selection, positions.iter().filter(|it| it.is_kept).map(|it| it.count).collect()))
}
