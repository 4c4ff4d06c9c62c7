//! How much of some host memory other processes can have too, by the kernel's account.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use pyo3::prelude::*;

use crate::error::os_error;

/// The bits of a `pagemap` entry that say that the page is present or swapped, and that it is a
/// file's. A page that has been copied on write has one of the first two and not the third.
const IN_USE: u64 = 0b11 << 62;
const OF_A_FILE: u64 = 1 << 61;

/// A mapping of a file, which may be a memfd.
struct Mapping {
    addresses: Range<usize>,
    has_private_pages: bool,
}

/// Counts the bytes of `spans`, each a start and a length, that lie in a file's pages. Bytes that
/// are in several spans count once.
#[pyfunction]
pub fn count_shared(py: Python<'_>, spans: Vec<(usize, usize)>) -> PyResult<usize> {
    py.detach(|| count(spans))
        .map_err(|cause| os_error(&cause, format!("cannot read the memory map in /proc: {cause}")))
}

fn count(mut spans: Vec<(usize, usize)>) -> io::Result<usize> {
    spans.sort_unstable();
    let (mappings, mut shared, mut counted_to) = (file_mappings()?, 0, 0);
    for (start, len) in spans {
        let span = start.max(counted_to)..start.saturating_add(len);
        counted_to = counted_to.max(span.end);
        let first = mappings.partition_point(|it| it.addresses.end <= span.start);
        for mapping in mappings[first..].iter().take_while(|it| it.addresses.start < span.end) {
            let part = span.start.max(mapping.addresses.start)..span.end.min(mapping.addresses.end);
            shared += part.len();
            if mapping.has_private_pages && !part.is_empty() {
                shared -= private_bytes(part)?;
            }
        }
    }
    Ok(shared)
}

fn file_mappings() -> io::Result<Vec<Mapping>> {
    let (mut mappings, mut is_a_file) = (Vec::<Mapping>::new(), false);
    for line in String::from_utf8_lossy(&fs::read("/proc/self/smaps")?).lines() {
        let hex = |digits| usize::from_str_radix(digits, 16).ok();
        let mut words = line.split_whitespace();
        let first = words.next().unwrap_or_default();
        if let Some((start, end)) = first.split_once('-').and_then(|(a, b)| hex(a).zip(hex(b))) {
            is_a_file = words.nth(3).is_some_and(|inode| inode != "0");
            mappings.extend(
                is_a_file.then_some(Mapping { addresses: start..end, has_private_pages: false }),
            );
        } else if matches!(first, "Anonymous:" | "Swap:")
            && let Some(mapping) = mappings.last_mut().filter(|_| is_a_file)
        {
            mapping.has_private_pages |= words.next() != Some("0");
        }
    }
    Ok(mappings)
}

/// The bytes of `span` that lie in pages of which this process has made its own copies.
fn private_bytes(span: Range<usize>) -> io::Result<usize> {
    let size = rustix::param::page_size();
    let pages = span.start / size..span.end.div_ceil(size);
    let mut entries = vec![[0; 8]; pages.len()];
    let offset = pages.start as u64 * 8;
    File::open("/proc/self/pagemap")?.read_exact_at(entries.as_flattened_mut(), offset)?;
    let entries = pages.zip(entries.into_iter().map(u64::from_ne_bytes));
    let private = entries.filter(|(_, entry)| entry & IN_USE != 0 && entry & OF_A_FILE == 0);
    Ok(private.map(|(page, _)| span.end.min((page + 1) * size) - span.start.max(page * size)).sum())
}
