//! A publisher's end of its connection to one subscriber.

use std::sync::atomic::Ordering::Acquire;
use std::time::Duration;

use storage_core::internal::BlockDescriptor;
use storage_os::failpoints::is_planted;
use storage_os::{failpoint, lock};

use super::endpoint::Endpoint;
use super::outbound::{Outbound, PendingSend};
use super::packet::Packet;
use super::unread::Offer;
use super::{Connection, Receiver, Sender};
use crate::ring::{Progress, Role};
use crate::{Message, Peer, Result};

pub(crate) struct Feed {
    sender: Sender,
    receiver: Receiver,
}

/// A message's place in its topic.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    pub number: u64,
    /// Unread messages with a lower number than this are taken back.
    pub oldest: u64,
}

impl Feed {
    /// `connection` was accepted with a publisher's options.
    pub fn new(connection: Connection) -> Result<Self> {
        connection.split().map(|(sender, receiver)| Self { sender, receiver })
    }

    #[inline]
    fn endpoint(&self) -> &Endpoint {
        &self.sender.endpoint
    }

    /// Waits for the peer's first packet, and says whether it claims what it reads. Nothing may be
    /// taken back from a peer that does not.
    pub fn is_to_subscriber(&self) -> Result<bool> {
        self.receiver.wait_for_peer(Duration::MAX)?;
        let role = self.endpoint().in_ring.get().and_then(|ring| ring.get().claims().role());
        Ok(role == Some(Role::Subscriber))
    }

    /// Tells the subscriber that it gets or misses each message from now on.
    pub fn welcome(&self) {
        self.endpoint().out_ring.get().claims().set_joined();
        self.endpoint().post(&Packet::Wake, Vec::new());
    }

    /// Turns the peer away, with a `notice` that says why.
    pub fn refuse(&self, notice: &Message) {
        self.endpoint().out_ring.get().claims().set_refused();
        self.try_offer(notice, Turn { number: 0, oldest: 0 });
    }

    /// Writes `message` if that needs nothing of the subscriber, and no copy. Returns `None` if it
    /// did not, or else whether an older message was taken back.
    #[inline]
    pub fn try_offer(&self, message: &Message, turn: Turn) -> Option<bool> {
        let (endpoint, mut outbound) = (self.endpoint(), lock(&self.endpoint().outbound));
        let start = outbound.written;
        if !(message.copied.is_empty() && outbound.try_send_fast(endpoint, message)) {
            let pending = &mut PendingSend::new(message, &message.copied);
            return outbound.try_offer(endpoint, pending, turn).ok()?;
        }
        failpoint("record published");
        endpoint.wake_reader();
        let storages = message.tensors.iter().map(|tensor| tensor.storage());
        outbound.unread.blocks.extend(storages.filter_map(BlockDescriptor::naming));
        Some(outbound.note_offer(endpoint, start, turn, message.tensors.len(), Vec::new()))
    }

    /// Writes `message`, with the copies that this subscriber needs, which may wait for it. Returns
    /// false, having written nothing, if the message `is_outdated` once they are made.
    pub fn deliver(
        &self,
        message: &Message,
        turn: Turn,
        is_outdated: impl Fn() -> bool,
    ) -> Result<bool> {
        let (endpoint, mut pending) = (self.endpoint(), PendingSend::new(message, &message.copied));
        while lock(&endpoint.outbound).try_offer(endpoint, &mut pending, turn)?.is_none() {
            pending.copies.make(endpoint, message, &mut endpoint.deadline(Duration::MAX))?;
            if is_outdated() {
                return Ok(false);
            }
        }
        pending.copies.into_receipt();
        Ok(true)
    }

    /// Takes back the unread messages before number `oldest`.
    pub fn take_back(&self, oldest: u64) {
        lock(&self.endpoint().outbound).take_back(self.endpoint(), oldest);
    }

    /// Counts `messages` as missed, which were superseded before they could be written.
    pub fn skip(&self, messages: u64) {
        self.endpoint().out_ring.get().claims().add_skipped(messages);
    }

    /// While some wait to be written, says how many `messages` were published for the subscriber, so
    /// that it counts those as missed if the publisher ends first.
    pub fn set_due(&self, messages: Option<u64>) {
        self.endpoint().out_ring.get().claims().set_due(messages);
    }

    /// The number after that of the last message received, and how many have been missed.
    pub fn received_and_missed(&self) -> (u64, u64) {
        let claims = self.endpoint().out_ring.get().claims();
        let unread = &mut lock(&self.endpoint().outbound).unread;
        unread.forget_received(claims);
        (unread.received, unread.taken_back.saturating_add(claims.skipped()))
    }

    pub fn peer(&self) -> Option<Peer> {
        self.sender.peer().ok().flatten()
    }

    pub fn is_over(&self) -> bool {
        self.endpoint().is_output_over()
    }

    /// Read this before looking for work, and pass it to [`Feed::sleep`].
    pub fn wakeups(&self) -> u32 {
        self.endpoint().wakeups.load(Acquire)
    }

    /// Sleeps until a packet arrives, a negotiation ends, or [`Feed::wake`] is called.
    pub fn sleep(&self, wakeups: u32, longest: Duration) {
        let _ = self.endpoint().deadline(longest).sleep(&self.endpoint().wakeups, wakeups, longest);
    }

    pub fn wake(&self) {
        self.endpoint().wake_local();
    }

    /// Ends the stream. What has been written still arrives.
    pub fn close(&self) {
        self.sender.close();
        self.receiver.close();
    }
}

impl Outbound {
    /// Like `try_send`, for a topic. Returns `None` if fallback copies have to be made first.
    fn try_offer(
        &mut self,
        endpoint: &Endpoint,
        pending: &mut PendingSend<'_>,
        turn: Turn,
    ) -> Result<Option<bool>> {
        self.unread.forget_received(endpoint.out_ring.get().claims());
        let (start, earlier_blocks) = (self.written, self.unread.blocks.len());
        if !self.try_send(endpoint, pending)? {
            return Ok(None);
        }
        failpoint("record published");
        endpoint.wake_reader();
        let blocks = self.unread.blocks.len() - earlier_blocks;
        Ok(Some(self.note_offer(endpoint, start, turn, blocks, pending.copies.transfers())))
    }

    /// Lists the record just written, whose blocks are listed already. Older records are taken back
    /// only now, so that a publisher's death never leaves a subscriber with none.
    #[inline]
    fn note_offer(
        &mut self,
        endpoint: &Endpoint,
        start: Progress,
        Turn { number, oldest }: Turn,
        blocks: usize,
        transfers: Vec<u64>,
    ) -> bool {
        let (end, packets) = (self.written, endpoint.packets_sent());
        self.unread.push(Offer { number, start, end, packets, blocks, transfers });
        let has_taken_back = self.take_back(endpoint, oldest);
        endpoint.out_ring.get().claims().set_written(end);
        has_taken_back
    }

    #[inline]
    fn take_back(&mut self, endpoint: &Endpoint, oldest: u64) -> bool {
        let taken_before = self.unread.taken_back;
        while let Some(offer) = self.unread.take_back(endpoint.out_ring.get().claims(), oldest) {
            failpoint("topic's record taken back");
            self.blocks.extend(self.unread.blocks.drain(..offer.blocks));
            if is_planted("never-revoke") {
                self.blocks.clear();
            }
            self.revoke();
            failpoint("topic's grants revoked");
            for transfer in offer.transfers {
                endpoint.post(&Packet::Abort { transfer }, Vec::new());
            }
        }
        if self.has_stale_leases {
            self.maintain(endpoint);
        }
        self.unread.taken_back != taken_before
    }
}
