//! A publisher's list of the records that one subscriber has not claimed, so that it can take them
//! back.

use std::collections::VecDeque;

use storage_core::internal::{BlockDescriptor, SegmentId};

use crate::ring::{Claims, Progress};

/// One record in the ring.
pub(super) struct Offer {
    /// The message's number in the topic.
    pub number: u64,
    pub start: Progress,
    pub end: Progress,
    /// How many numbered packets precede the record.
    pub packets: u64,
    /// How many blocks it lends.
    pub blocks: usize,
    pub transfers: Vec<u64>,
}

#[derive(Default)]
pub(super) struct Unread {
    offers: VecDeque<Offer>,
    /// The blocks of `offers`, in order.
    pub blocks: VecDeque<(SegmentId, BlockDescriptor)>,
    /// The end of the last record that is known to be claimed, by either side.
    pub claimed: Progress,
    /// The number after that of the last message that the subscriber received.
    pub received: u64,
    pub taken_back: u64,
    /// How many packets precede the last record that was taken back. A subscriber that has not read
    /// them gets no new segment, since each descriptor in its socket keeps a segment's memory.
    pub owed_packets: u64,
}

impl Unread {
    #[inline]
    pub fn push(&mut self, offer: Offer) {
        self.offers.push_back(offer);
    }

    /// Takes back the next record, if its message is older than number `oldest`. The caller must
    /// remove its blocks and revoke them.
    #[inline]
    pub fn take_back(&mut self, claims: Claims<'_>, oldest: u64) -> Option<Offer> {
        loop {
            let offer = self.offers.pop_front_if(|offer| offer.number < oldest)?;
            if claims.claim(offer.start, offer.end) {
                (self.claimed, self.owed_packets) = (offer.end, offer.packets);
                self.taken_back += 1;
                return Some(offer);
            }
            self.note_received(&offer);
        }
    }

    /// Forgets the records that the subscriber has claimed.
    pub fn forget_received(&mut self, claims: Claims<'_>) {
        while let Some(offer) = self.offers.pop_front_if(|offer| claims.is_claimed(offer.start)) {
            self.note_received(&offer);
        }
    }

    #[inline]
    fn note_received(&mut self, offer: &Offer) {
        (self.claimed, self.received) = (offer.end, offer.number + 1);
        self.blocks.drain(..offer.blocks);
    }

    pub fn lends_from(&self, segment: SegmentId) -> bool {
        self.blocks.iter().any(|(lent, _)| *lent == segment)
    }
}
