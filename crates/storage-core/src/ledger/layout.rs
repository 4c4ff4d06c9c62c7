//! Where each word lies in the ledger file. docs/reference/wire-format.md has the picture.
#![allow(unsafe_code, reason = "views shared mappings as atomics")]

use std::os::fd::{AsFd, BorrowedFd};

use memmap2::{MmapOptions, MmapRaw};

use super::counts::{AtomicU32, AtomicU64, Cell, ColumnState, Row};
use super::{ExtentTable, Ledger};
use crate::{Error, Result};

pub(crate) const MAX_COLUMNS: u32 = 4096;
pub(crate) const MAX_SLOTS: u32 = 1 << 18;

/// The largest page size of any supported kernel.
const PAGE: usize = 64 << 10;
pub(super) const STATES: usize = 128;
pub(super) const ROWS: usize = PAGE;
pub(super) const ROW_LEN: usize = 16;
pub(super) const EXTENT_LEN: usize = 16;

#[repr(C)]
pub(super) struct Counters {
    /// One more than the highest column ever claimed.
    pub columns: AtomicU32,
    /// One more than the highest slot whose extent is recorded, or zero if the owner records none.
    pub extents: AtomicU32,
    /// Not zero if holders may free pages after the owner has gone.
    pub allows_freeing: AtomicU32,
    /// This padding keeps claims from writing to the cache line that scans read.
    _padding: [AtomicU32; 13],
    /// The next column in use that a claim will try, so that dead columns are found in rotation.
    pub cursor: AtomicU32,
}

/// The sizes that follow from a slot count.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub slots: u32,
}

impl Layout {
    pub fn header_len(self) -> usize {
        ROWS + (self.slots as usize * ROW_LEN).next_multiple_of(PAGE)
    }

    /// The offset is rounded to a pair of cache lines, to keep the two sides' words apart.
    pub fn granted_offset(self) -> usize {
        (self.slots as usize * 8).next_multiple_of(128)
    }

    pub fn column_len(self) -> usize {
        (self.granted_offset() + self.slots as usize * 4).next_multiple_of(PAGE)
    }

    pub fn column_offset(self, column: u32) -> u64 {
        self.header_len() as u64 + u64::from(column) * self.column_len() as u64
    }

    /// The end of the columns. A ledger without extents may end here.
    pub fn extents_offset(self) -> u64 {
        self.column_offset(MAX_COLUMNS)
    }

    pub fn extents_len(self) -> usize {
        (self.slots as usize * EXTENT_LEN).next_multiple_of(PAGE)
    }
}

pub(super) fn map(fd: BorrowedFd<'_>, offset: u64, len: usize) -> Result<MmapRaw> {
    let mapped = MmapOptions::new().offset(offset).len(len).map_raw(&fd);
    mapped.map_err(|cause| Error::os("mapping a ledger (see `ulimit -v`, vm.max_map_count)", cause))
}

/// Element `index` of the array of `T` that starts at `offset`.
///
/// # Safety
///
/// `T` must consist of atomics, for which any bits and any concurrent writer are fine, and
/// `offset` must be aligned for it.
#[inline]
unsafe fn element<T>(map: &MmapRaw, offset: usize, index: u32) -> &T {
    let start = offset + index as usize * size_of::<T>();
    assert!(start + size_of::<T>() <= map.len(), "ledger indices are validated on arrival");
    // SAFETY: the element is in a mapping whose file cannot shrink. The caller vouches for `T`.
    unsafe { &*map.as_ptr().add(start).cast() }
}

impl Ledger {
    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        // SAFETY: `Counters` consists of atomics, and starts a page.
        unsafe { element(&self.header, 0, 0) }
    }

    #[inline]
    pub fn state(&self, column: u32) -> &ColumnState {
        // SAFETY: `ColumnState` is an atomic, and `STATES` is aligned for it.
        unsafe { element(&self.header, STATES, column) }
    }

    #[inline]
    pub fn row(&self, slot: u32) -> &Row {
        // SAFETY: `Row` consists of atomics, and `ROWS` is aligned for it.
        unsafe { element(&self.header, ROWS, slot) }
    }

    /// Whether `column` has a grant for each of `slots`. One read costs less than a mapping.
    pub fn are_granted(&self, column: u32, slots: impl Iterator<Item = u32>) -> Result<bool> {
        let slots: Vec<_> = slots.map(|slot| slot as usize).collect();
        let (first, last) = (slots.iter().min().unwrap_or(&0), slots.iter().max().unwrap_or(&0));
        let mut grants = vec![0u32; last - first + 1];
        let start = (self.layout.granted_offset() + first * 4) as u64;
        let buffer = bytemuck::cast_slice_mut::<_, u8>(&mut grants);
        rustix::io::pread(self.fd()?, buffer, self.layout.column_offset(column) + start)
            .map_err(|cause| Error::os("reading a ledger", cause))?;
        Ok(slots.iter().all(|slot| grants[slot - first] != 0))
    }

    pub fn map_column(&self, through: impl AsFd, column: u32) -> Result<ColumnCounts> {
        self.map_counts(through.as_fd(), column, 0)
    }

    /// Maps the column of a lease that this process takes, with the mark that shows it in `/proc`.
    pub fn map_own_column(&self, lease: BorrowedFd<'_>, column: u32) -> Result<ColumnCounts> {
        self.map_counts(lease, column, super::snapshot::HOLDERS_MARK)
    }

    fn map_counts(
        &self,
        through: BorrowedFd<'_>,
        column: u32,
        extra: usize,
    ) -> Result<ColumnCounts> {
        let layout = self.layout;
        let map = map(through, layout.column_offset(column), layout.column_len() + extra)?;
        Ok(ColumnCounts { map, slots: layout.slots, granted_offset: layout.granted_offset() })
    }
}

impl ExtentTable {
    /// The start and the end of `slot` in its segment.
    pub(super) fn entry(&self, slot: u32) -> &[AtomicU64; 2] {
        // SAFETY: the entry consists of atomics, and the table starts a page.
        unsafe { element(&self.0, 0, slot) }
    }
}

/// One column's counts. The mapping keeps the locks of the file description that it came from.
pub(crate) struct ColumnCounts {
    map: MmapRaw,
    slots: u32,
    granted_offset: usize,
}

impl ColumnCounts {
    #[inline(always)]
    pub fn cell(&self, slot: u32) -> Cell<'_> {
        assert!(slot < self.slots, "slots are validated on arrival");
        let (start, slot) = (self.map.as_ptr(), slot as usize);
        // SAFETY: the mapping has both arrays, aligned and `slots` long, and its file cannot shrink.
        // For atomics, any bits and any concurrent writer are fine.
        unsafe {
            Cell {
                held: &*start.cast::<AtomicU64>().add(slot),
                granted: &*start.add(self.granted_offset).cast::<AtomicU32>().add(slot),
            }
        }
    }
}
