//! Decides which bytes an allocation gets.
//!
//! A span is *live* while a local storage covers it, and *lent* while only others may hold it. It
//! then waits in a free list for the next request of its size, and merges into its segment's free
//! space when another size is needed. Fresh pages cost the most, so they are used last.

use std::collections::VecDeque;
use std::ops::{Range, RangeInclusive};

use storage_os::{failpoint, failpoints::is_planted};

use super::free_lists::FreeLists;
use super::refusals::Usage;
use super::segment_state::{CHUNK, SegmentState, Span};
use super::settings::Settings;
use super::sizing::SizeClass;
use crate::backend::Memory;
use crate::ledger::{MAX_SLOTS, Scanner};
use crate::segment::Backing;
use crate::{Error, Result};

/// After this many scans, a span moves from `recently_lent` to `long_lent`.
const RECENT_SCANS: u8 = 4;
/// An allocation checks this many of `long_lent` when `recently_lent` gave it nothing.
const LONG_LENT_BATCH: usize = 32;
/// Each batch that frees nothing halves the next, up to this often, since holders that keep
/// everything would otherwise cost each allocation a whole batch of cache misses.
const MOST_HALVINGS: u8 = 4;
/// Faulting in this many fresh bytes costs far more than checking one lent span.
const BYTES_PER_CHECK: usize = 256;

/// A pool's statistics. Sizes are rounded up to the pool's alignment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The limit on `reserved_bytes`.
    pub budget: usize,
    /// The number of segments.
    pub segments: usize,
    /// The size of the segments.
    pub reserved_bytes: usize,
    /// The part of `reserved_bytes` that has been used and not given back, in steps of 2 MiB.
    pub warm_bytes: usize,
    /// The number of storages that this process holds.
    pub live_storages: usize,
    /// The size of the live storages.
    pub live_bytes: usize,
    /// The number of storages that only other processes hold, or that are on their way to one.
    pub lent_storages: usize,
    /// The size of the lent storages.
    pub lent_bytes: usize,
    /// The number of allocations so far.
    pub allocations: u64,
}

/// A request for `size` contiguous bytes, to be carved into `spans` spans.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub size: usize,
    pub spans: usize,
    /// The request is part of a larger one that was split, so a new segment needs no spare room.
    pub is_part: bool,
    pub class: Option<SizeClass>,
}

/// Space that has been found for spans, but not yet carved.
pub(super) struct Placement {
    pub segment: u32,
    pub offset: usize,
    /// The range that must be prepared before use, because its pages are fresh or were discarded.
    pub cold: Option<Range<usize>>,
}

#[derive(Default)]
pub(super) struct Allocator {
    segments: Vec<Option<SegmentState>>,
    free_lists: FreeLists,
    /// Recently lent spans, with the number of scans that each has had. They are kept apart from
    /// `long_lent`, so that idle holders do not slow down busy ones.
    recently_lent: Vec<(Span, u8)>,
    long_lent: VecDeque<Span>,
    batch_halvings: u8,
    live_bytes: usize,
    allocations: u64,
    tick: u64,
    /// Segments to drop once the pool's lock is released.
    pub retired: Vec<SegmentState>,
}

impl Allocator {
    #[inline(always)]
    pub fn segment(&mut self, index: u32) -> &mut SegmentState {
        self.segments[index as usize].as_mut().expect("a segment outlives its spans")
    }

    pub fn segments(&self) -> impl Iterator<Item = (u32, &SegmentState)> {
        (0..).zip(&self.segments).filter_map(|(index, entry)| Some((index, entry.as_ref()?)))
    }

    pub fn reserved(&self) -> usize {
        self.segments().map(|(_, segment)| segment.backing().size).sum()
    }

    pub fn has_lent_spans(&self) -> bool {
        !self.recently_lent.is_empty() || !self.long_lent.is_empty()
    }

    pub fn warm_bytes(&self) -> usize {
        self.segments().map(|(_, segment)| segment.warm_bytes()).sum()
    }

    /// Takes a released span of exactly `size` bytes, without a system call.
    #[inline(always)]
    pub fn reuse(&mut self, size: usize) -> Option<Span> {
        if let Some(span) = self.free_lists.of_size(size).pop() {
            return Some(span);
        }
        self.check_recently_lent();
        self.free_lists.of_size(size).pop().or_else(|| {
            let lent = self.long_lent.len();
            self.check_long_lent(LONG_LENT_BATCH >> self.batch_halvings, false);
            let was_in_vain = lent > LONG_LENT_BATCH && self.long_lent.len() == lent;
            self.batch_halvings =
                if was_in_vain { MOST_HALVINGS.min(self.batch_halvings + 1) } else { 0 };
            self.free_lists.of_size(size).pop()
        })
    }

    #[inline(always)]
    pub fn mark_live(&mut self, span: Span) -> &mut SegmentState {
        self.live_bytes += span.size;
        self.allocations += 1;
        let segment = self.segment(span.segment);
        segment.live += 1;
        segment
    }

    /// Takes back a span that no local storage covers. Returns true if its segment has no other.
    #[inline(always)]
    pub fn release(&mut self, span: Span) -> bool {
        self.live_bytes -= span.size;
        let segment = self.segment(span.segment);
        segment.live -= 1;
        let was_last = segment.live == 0;
        if segment.lease.ledger().row(span.slot).was_never_lent() {
            self.free_lists.of_size(span.size).push(span);
        } else {
            self.recently_lent.push((span, 0));
        }
        was_last
    }

    /// Moves a lent span to its free list if nobody holds it, and returns whether it did.
    #[inline(always)]
    fn reclaim(&mut self, span: Span, ask_kernel: bool) -> bool {
        let SegmentState { lease, scanner, .. } = self.segment(span.segment);
        let is_held = match ask_kernel {
            true => scanner.is_held_by_live_process(lease.ledger(), span.slot, None),
            false => scanner.is_held(lease.ledger(), span.slot),
        };
        let is_held = is_held && !is_planted("reuse-early");
        if !is_held {
            lease.ledger().row(span.slot).reset();
            self.free_lists.of_size(span.size).push(span);
        }
        !is_held
    }

    #[inline(always)]
    fn check_recently_lent(&mut self) {
        // Going from the back makes the oldest span the first to be reused.
        for index in (0..self.recently_lent.len()).rev() {
            let (span, scans) = self.recently_lent[index];
            if !self.reclaim(span, false) {
                if scans + 1 < RECENT_SCANS {
                    self.recently_lent[index].1 += 1;
                    continue;
                }
                self.long_lent.push_back(span);
            }
            self.recently_lent.swap_remove(index);
        }
    }

    /// Checks up to `limit` of `long_lent` in rotation, so that every span gets its turn.
    fn check_long_lent(&mut self, limit: usize, ask_kernel: bool) {
        for _ in 0..limit.min(self.long_lent.len()) {
            if let Some(span) = self.long_lent.pop_front()
                && !self.reclaim(span, ask_kernel)
            {
                self.long_lent.push_back(span);
            }
        }
    }

    /// Checks up to `limit` lent spans, also for dead holders, and merges the free lists.
    pub fn sweep(&mut self, limit: usize) {
        self.segments.iter_mut().flatten().for_each(|segment| segment.scanner.forget_liveness());
        for (span, _) in self.recently_lent.drain(..).rev() {
            self.long_lent.push_front(span);
        }
        self.check_long_lent(limit, true);
        self.merge_free_lists();
    }

    /// Checks every lent span, and also frees the dead columns that hold none.
    pub fn sweep_with_dead_columns(&mut self) {
        self.segments().for_each(|(_, segment)| Scanner::reap_delayed(segment.lease.ledger()));
        self.sweep(usize::MAX);
    }

    fn merge_free_lists(&mut self) {
        let now = self.tick;
        for span in self.free_lists.take_all() {
            self.segment(span.segment).merge_free(span, now);
        }
    }

    /// The free range that needs the fewest fresh pages, and among those the tightest.
    fn best_placement(
        &self,
        size: usize,
        spans: usize,
        class: Option<SizeClass>,
    ) -> Option<Placement> {
        let candidates =
            self.segments().filter(|it| it.1.takes(class)).filter_map(|(index, segment)| {
                let free = segment.best_fit(size, spans)?;
                let cold = segment.cold_part(free.start..free.start + size);
                let rank = (cold.as_ref().map_or(0, Range::len), free.len());
                Some((rank, Placement { segment: index, offset: free.start, cold }))
            });
        candidates.min_by_key(|(rank, _)| *rank).map(|(_, placement)| placement)
    }

    /// Finds contiguous bytes and slots, unless the pool has to grow. Reclaims before it takes fresh
    /// pages.
    pub fn find_placement(&mut self, request: Request) -> Option<Placement> {
        let Request { size, spans, class, .. } = request;
        self.merge_free_lists();
        let mut placement = self.best_placement(size, spans, class);
        let lent = self.recently_lent.len() + self.long_lent.len();
        let mut batch = size.max(CHUNK) / BYTES_PER_CHECK;
        // Check all lent spans before growing, but in batches: a dead holder can leave millions.
        let mut unchecked = if placement.is_some() { lent.min(batch) } else { lent };
        while unchecked > 0 && placement.as_ref().is_none_or(|placement| placement.cold.is_some()) {
            self.sweep(batch.min(unchecked));
            (unchecked, batch) = (unchecked.saturating_sub(batch), batch.saturating_mul(2));
            placement = self.best_placement(size, spans, class);
        }
        placement
    }

    /// The shortest new segment that `request` fits in, and the length that is wanted for it.
    pub fn plan_growth(
        &mut self,
        request: Request,
        settings: &Settings,
    ) -> Result<RangeInclusive<usize>> {
        let Settings { granularity, budget, .. } = *settings;
        let Request { size, spans, is_part, class } = request;
        let needed = size.next_multiple_of(granularity);
        let warm = self.segments().filter(|it| it.1.takes(class)).map(|it| it.1.warm_bytes()).sum();
        // No empty segment could take the request, and such segments pile up as sizes grow.
        let is_short = needed > budget.saturating_sub(self.reserved());
        self.retire(|it| it.is_empty() && (is_short || it.takes(class)));
        self.retired.drain(..).for_each(|mut segment| segment.discard_idle(u64::MAX));
        let room = budget.saturating_sub(self.reserved());
        if needed > room {
            return Err(self.over_budget(size, settings));
        }
        let len = if is_part { needed } else { settings.segment_len(size, spans, warm, room) };
        Ok(needed..=len)
    }

    /// Makes `memory` a segment, and places `request` at its start.
    pub fn grow(
        &mut self,
        memory: Box<dyn Memory>,
        Request { size, spans, class, .. }: Request,
        settings: &Settings,
    ) -> Result<Placement> {
        let slots = (memory.size() / settings.alignment).clamp(spans, MAX_SLOTS as usize) as u32;
        let backing = Backing::new(memory, settings.device, false);
        failpoint("segment memory allocated");
        let mut segment = SegmentState::new(backing, slots, settings)?;
        segment.class = class;
        super::events::report_growth(settings, &segment, self);
        let segment = self.add_segment(segment);
        Ok(Placement { segment, offset: 0, cold: self.segment(segment).cold_part(0..size) })
    }

    /// Gives back as much warm free space as a request needs `fresh` bytes, since that space was in
    /// pieces too small for it. Memory then follows the most that was held at once, whatever the sizes.
    pub fn make_up_for(&mut self, fresh: usize) {
        let segments = self.segments.iter_mut().flatten().filter(|it| !it.backing().adopted);
        segments.fold(fresh / CHUNK, |left, segment| left - segment.discard_free_chunks(left));
    }

    pub fn carve(&mut self, segment: u32, offset: usize, size: usize) -> Span {
        Span { segment, slot: self.segment(segment).carve(offset, size), offset, size }
    }

    pub fn over_budget(&self, requested: usize, settings: &Settings) -> Error {
        let mut usage = Usage::default();
        for (_, segment) in self.segments() {
            usage.reserved += segment.backing().size;
            usage.held += segment.carved_bytes;
            usage.spans += segment.carved();
        }
        settings.over_budget(requested, usage)
    }

    /// Takes back spans whose pages could not be prepared. The trim keeps them out of the free
    /// lists, from which they would be handed out unprepared.
    pub fn undo(&mut self, spans: impl Iterator<Item = Span>) {
        for span in spans {
            self.segment(span.segment).lease.release(span.slot);
            self.release(span);
            self.allocations -= 1;
        }
        self.trim();
    }

    pub fn add_segment(&mut self, segment: SegmentState) -> u32 {
        let index = self.segments.iter().position(Option::is_none).unwrap_or_else(|| {
            self.segments.push(None);
            self.segments.len() - 1
        });
        self.segments[index] = Some(segment);
        index as u32
    }

    /// Removes the chosen segments and forgets their lent spans. The free lists must be empty.
    pub fn retire(&mut self, chosen: impl Fn(&SegmentState) -> bool) {
        let before = self.retired.len();
        let gone = self.segments.iter_mut().filter_map(|entry| entry.take_if(|it| chosen(it)));
        self.retired.extend(gone);
        if self.retired.len() > before {
            let is_kept = |span: &Span| self.segments[span.segment as usize].is_some();
            self.recently_lent.retain(|(span, _)| is_kept(span));
            self.long_lent.retain(is_kept);
        }
    }

    /// Gives back what has been idle since before tick `before`.
    fn release_idle(&mut self, before: u64) {
        self.sweep_with_dead_columns();
        let is_unused = |it: &SegmentState| it.is_empty() && !it.has_idle_memory(before);
        // Discard first: a stopped receiver's mapping would keep a retired segment's pages.
        self.segments.iter_mut().flatten().for_each(|segment| segment.discard_idle(before));
        failpoint("idle pages discarded");
        self.retire(is_unused);
    }

    pub fn trim(&mut self) {
        self.release_idle(u64::MAX);
    }

    /// Runs one step of the idle timer, twice per timeout. Returns true if another is needed.
    pub fn tick(&mut self) -> bool {
        self.tick += 1;
        self.release_idle(self.tick - 1);
        !self.long_lent.is_empty() || self.segments().any(|(_, it)| it.has_idle_memory(0))
    }

    pub fn stats(&mut self, budget: usize) -> PoolStats {
        self.sweep(usize::MAX);
        PoolStats {
            budget,
            segments: self.segments().count(),
            reserved_bytes: self.reserved(),
            warm_bytes: self.warm_bytes(),
            live_storages: self.segments().map(|(_, segment)| segment.live).sum(),
            live_bytes: self.live_bytes,
            lent_storages: self.long_lent.len(),
            lent_bytes: self.long_lent.iter().map(|span| span.size).sum(),
            allocations: self.allocations,
        }
    }
}
