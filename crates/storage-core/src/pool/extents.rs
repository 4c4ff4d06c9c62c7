//! Free ranges, merged with their neighbours and found by size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Extents {
    len_at: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
}

impl Extents {
    pub fn insert(&mut self, mut range: Range<usize>) {
        if let Some((&start, &len)) = self.len_at.range(..range.start).next_back()
            && start + len == range.start
        {
            self.remove(start);
            range.start = start;
        }
        range.end += self.remove(range.end);
        self.add(range);
    }

    /// The smallest range of at least `len`.
    pub fn best_fit(&self, len: usize) -> Option<Range<usize>> {
        self.by_len.range((len, 0)..).next().map(|&(len, start)| start..start + len)
    }

    /// Takes `len` from the front of the range that begins at `start`.
    pub fn take(&mut self, start: usize, len: usize) {
        let whole = self.remove(start);
        self.add(start + len..start + whole);
    }

    /// The free parts of `window`.
    pub fn within(&self, window: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let clip = move |(&start, &len): (&usize, &usize)| {
            start.max(window.start)..(start + len).min(window.end)
        };
        self.len_at.range(..window.end).rev().map(clip).take_while(|part| !part.is_empty())
    }

    fn add(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.len_at.insert(range.start, range.len());
            self.by_len.insert((range.len(), range.start));
        }
    }

    fn remove(&mut self, start: usize) -> usize {
        let len = self.len_at.remove(&start).unwrap_or(0);
        self.by_len.remove(&(len, start));
        len
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_merge_and_the_tightest_fit_wins() {
        let mut free = Extents::default();
        for range in [0..10, 20..30, 50..55, 10..20] {
            free.insert(range);
        }
        assert_eq!(free.best_fit(5), Some(50..55));
        assert_eq!(free.best_fit(30), Some(0..30));
        assert_eq!(free.best_fit(31), None);
        free.take(0, 26);
        assert_eq!(free.within(28..52).collect::<Vec<_>>(), [50..52, 28..30]);
    }
}
