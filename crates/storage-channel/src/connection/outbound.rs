//! One attempt to send: count the peer's hold on each block, then publish a record in the ring.
//! An attempt that fails takes its holds back.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use storage_core::internal::{
    BlockDescriptor, CompactView, LeaseSender, Lendable, PrefetchHint, SegmentId, Window, Writer,
};
use storage_core::{Error as CoreError, Sharing, Storage, Tensor};
use storage_os::{delay_fork, failpoint};

use super::endpoint::Endpoint;
use super::fallback_copies::{FallbackCopies, FallbackCopy};
use super::held_bytes::HeldBytes;
use super::packet::Packet;
use super::record::{FLAG_BITS, HAS_DEVICE_PART, SPILLED, Signal};
use super::unread::Unread;
use crate::ring::{Progress, cells_for};
use crate::routes::export_host;
use crate::{Error, Limit, Message, Result, codec};

/// The fewest bytes that a tensor takes in a record.
const SHORTEST_ENTRY: usize = 6;
/// A longer record is likely to spill, so the fast path does not try it.
const LONGEST_FAST_RECORD: usize = 48 << 10;

/// One message, and what has been prepared for it.
pub(super) struct PendingSend<'a> {
    pub message: &'a Message,
    pub copies: FallbackCopies<'a>,
    pub signals: Vec<Signal>,
    /// The positions, in order, of the tensors that are copies already.
    copied_before: &'a [usize],
}

impl<'a> PendingSend<'a> {
    #[inline]
    pub fn new(message: &'a Message, copied_before: &'a [usize]) -> Self {
        Self { message, copies: FallbackCopies::default(), signals: Vec::new(), copied_before }
    }
}

#[derive(Default)]
pub(super) struct Outbound {
    pub written: Progress,
    /// The reader's progress when it was last read. Reading it costs a cache miss.
    consumed: Progress,
    has_sent_hello: bool,
    /// Each segment that the peer has: the number that it knows the segment by, and the lease.
    leases: BTreeMap<SegmentId, (u64, LeaseSender)>,
    /// The blocks of the attempt in progress.
    pub blocks: Vec<(SegmentId, BlockDescriptor)>,
    /// Kept only under a byte capacity.
    held_bytes: HeldBytes,
    record: Vec<u8>,
    /// Kept only by a publisher.
    pub unread: Unread,
    /// A stale lease is being kept for an unread record, whose grants may have to be revoked.
    pub has_stale_leases: bool,
}

impl Outbound {
    /// The fast path: sends a message that fits in the ring, and whose tensors are in host segments
    /// that the peer has. For any other message it does nothing, and returns false.
    #[inline(always)]
    pub fn try_send_fast(&mut self, endpoint: &Endpoint, message: &Message) -> bool {
        let Message { tensors, payload, .. } = message;
        if !self.has_sent_hello
            || payload.len() + tensors.len() * SHORTEST_ENTRY > LONGEST_FAST_RECORD
            || endpoint.options.byte_capacity.is_some()
            || endpoint.is_output_over()
            || endpoint.moves_host()
        {
            return false;
        }
        self.record.clear();
        self.record.put(endpoint.packets_sent() << FLAG_BITS);
        codec::write_start(message, &mut self.record);
        let lent =
            if tensors.is_empty() { 0 } else { self.lend_known(&endpoint.last_lent, tensors) };
        let cells = cells_for(self.record.len() + payload.len());
        if lent < tensors.len() || self.room(endpoint, cells) != Some(true) {
            self.revoke_known(&tensors[..lent]);
            return false;
        }
        if !payload.is_empty() {
            self.record.extend_from_slice(payload);
        }
        failpoint("record composed");
        self.written = endpoint.out_ring.get().write(self.written, &mut self.record);
        true
    }

    /// Lends `tensors` up to the first that is not in a host segment that the peer has, and returns
    /// how many that was.
    #[inline(never)]
    fn lend_known(&mut self, hint: &PrefetchHint, tensors: &[Tensor]) -> usize {
        let mut last: Option<(SegmentId, &mut (u64, LeaseSender))> = None;
        for (position, tensor) in tensors.iter().enumerate() {
            if !tensor.device().is_host() {
                return position;
            }
            let Some(storage) = Lendable::try_of(tensor.storage()) else { return position };
            let known = match last {
                Some((segment, known)) if segment == storage.segment() => known,
                _ => {
                    let Some(known) = self.leases.get_mut(&storage.segment()) else {
                        return position;
                    };
                    known.1.hint(storage.block(), hint);
                    known
                }
            };
            let Some(block) = known.1.try_lend(storage) else { return position };
            let view = CompactView::of(tensor);
            Window::append(&mut self.record, |window| {
                window.put(known.0 << 1);
                block.write(window);
                view.into_iter().for_each(|view| codec::write_compact(view, window));
            });
            if view.is_none() {
                codec::write_view(tensor, false, &mut self.record);
            }
            last = Some((storage.segment(), known));
        }
        tensors.len()
    }

    #[cold]
    fn revoke_known(&mut self, tensors: &[Tensor]) {
        self.blocks
            .extend(tensors.iter().filter_map(|tensor| BlockDescriptor::naming(tensor.storage())));
        self.revoke();
    }

    /// Sends the whole message, or nothing of it, without waiting for the peer. Returns false if
    /// fallback copies have to be made first.
    #[inline]
    pub fn try_send(&mut self, endpoint: &Endpoint, pending: &mut PendingSend<'_>) -> Result<bool> {
        if endpoint.is_output_over() {
            return Err(endpoint.last_error());
        }
        if !self.has_sent_hello {
            endpoint.flush()?;
            self.has_sent_hello = true;
        }
        if self.room(endpoint, 1).is_none() {
            return Err(Error::Full(Limit::Messages(endpoint.options.capacity)));
        }
        let mut record = mem::take(&mut self.record);
        let is_whole =
            self.compose(endpoint, pending, &mut record).inspect_err(|_| self.revoke())?;
        match is_whole {
            true => self.written = endpoint.out_ring.get().write(self.written, &mut record),
            false => self.revoke(),
        }
        if endpoint.is_publisher() {
            self.unread.blocks.extend(&self.blocks);
        }
        self.blocks.clear();
        self.record = record;
        Ok(is_whole)
    }

    /// The reader's progress, if the connection is at its capacity.
    pub fn progress_if_full(&self, endpoint: &Endpoint) -> Option<Progress> {
        (self.written.ahead_of(self.consumed).0 >= endpoint.options.capacity)
            .then_some(self.consumed)
    }

    /// Whether `cells` fit in the ring, or `None` at the capacity. One cell is set aside for every
    /// message that the capacity still allows, so large records never lower the capacity.
    #[inline(always)]
    fn room(&mut self, endpoint: &Endpoint, cells: usize) -> Option<bool> {
        let ring = endpoint.out_ring.get();
        let fits = |consumed| {
            let (unread, used) = self.written.ahead_of(consumed);
            let to_come = endpoint.options.capacity.checked_sub(unread + 1)?;
            Some(used + cells + to_come <= ring.cell_count())
        };
        if fits(self.consumed) == Some(true) {
            return Some(true);
        }
        self.consumed = if endpoint.is_publisher() { self.unread.claimed } else { ring.consumed() };
        fits(self.consumed)
    }

    /// Builds the record. Returns false if fallback copies are wanted.
    #[inline]
    fn compose(
        &mut self,
        endpoint: &Endpoint,
        pending: &mut PendingSend<'_>,
        record: &mut Vec<u8>,
    ) -> Result<bool> {
        let has_device_part = !pending.signals.is_empty() || pending.copies.any_staged();
        let flags = if has_device_part { HAS_DEVICE_PART } else { 0 };
        let announced = endpoint.packets_sent();
        record.clear();
        record.put(announced << FLAG_BITS | flags);
        let mut head = record.len();
        if has_device_part {
            Signal::write_all(&pending.signals, record);
        }
        self.write_head(endpoint, pending, record)?;
        if !pending.copies.wanted.is_empty() {
            return Ok(false);
        }
        let packets = endpoint.packets_sent();
        if packets != announced {
            let mut start = Vec::new();
            start.put(packets << FLAG_BITS | flags);
            record.splice(..head, start.iter().copied());
            head = start.len();
        }
        let payload = &pending.message.payload;
        if self.room(endpoint, cells_for(record.len() + payload.len())) == Some(true) {
            self.check_byte_capacity(endpoint)?;
            record.extend_from_slice(payload);
        } else {
            *record = self.spill(endpoint, flags, &record[head..], payload)?;
        }
        failpoint("record composed");
        Ok(true)
    }

    #[inline]
    fn write_head(
        &mut self,
        endpoint: &Endpoint,
        pending: &mut PendingSend<'_>,
        record: &mut Vec<u8>,
    ) -> Result<()> {
        let PendingSend { message, copies, copied_before, .. } = pending;
        let moves_host = endpoint.moves_host();
        codec::write_start(message, record);
        copies.wanted.clear();
        for (position, tensor) in message.tensors.iter().enumerate() {
            match copies.get(position) {
                None if moves_host && tensor.device().is_host() => {
                    copies.wanted.push((position, "cpu is mapped to another device".into()));
                }
                None => match self.lend(endpoint, tensor.storage(), record) {
                    Ok(()) => {
                        let was_copied = copied_before.binary_search(&position).is_ok();
                        codec::write_view(tensor, was_copied, record);
                    }
                    Err(Error::Storage(CoreError::NotLendable { reason, .. })) => {
                        copies.wanted.push((position, reason));
                    }
                    Err(error) => return Err(error),
                },
                Some(FallbackCopy::Lent(copy)) => {
                    self.lend(endpoint, copy.storage(), record)?;
                    codec::write_view(copy, true, record);
                }
                Some(FallbackCopy::Staged(transfer)) => {
                    let is_writable = tensor.storage().sharing() == Sharing::Writable;
                    record.put(transfer.id << 1 | 1);
                    record.put(is_writable.into());
                    codec::write_view(tensor, true, record);
                }
            }
        }
        Ok(())
    }

    /// Moves the head and the payload to a block, and returns a record that names it.
    #[cold]
    fn spill(
        &mut self,
        endpoint: &Endpoint,
        flags: u64,
        head: &[u8],
        payload: &[u8],
    ) -> Result<Vec<u8>> {
        let block = endpoint.pool().allocate(head.len() + payload.len())?.share_writable();
        let (mut lent, mut record) = (Vec::new(), Vec::new());
        self.lend(endpoint, &block, &mut lent)?;
        self.check_byte_capacity(endpoint)?;
        block.write(0, head)?;
        block.write(head.len(), payload)?;
        record.put(endpoint.packets_sent() << FLAG_BITS | flags | SPILLED);
        record.put_size(head.len());
        record.put_size(payload.len());
        record.extend(lent);
        Ok(record)
    }

    /// Counts the peer's hold on `storage`, and appends its segment's number and block descriptor.
    #[inline]
    fn lend(&mut self, endpoint: &Endpoint, storage: &Storage, record: &mut Vec<u8>) -> Result<()> {
        let segment = SegmentId::of(storage)?;
        let (number, lease) = match self.leases.get_mut(&segment) {
            Some(known) => known,
            None => self.lend_segment(endpoint, segment, storage)?,
        };
        let block = lease.lend(storage)?;
        record.put(*number << 1);
        block.write(record);
        self.blocks.push((segment, block));
        Ok(())
    }

    /// Sends the peer a lease on a segment that it has not had, by the best route that takes it.
    #[cold]
    fn lend_segment(
        &mut self,
        endpoint: &Endpoint,
        id: SegmentId,
        storage: &Storage,
    ) -> Result<&mut (u64, LeaseSender)> {
        if endpoint.out_ring.get().claims().packets_read() < self.unread.owed_packets {
            return Err(Error::Full(Limit::Socket));
        }
        let device = storage.device();
        let destination = (!device.is_host()).then(|| endpoint.destination(device, Some(storage)));
        let destination = destination.transpose()?;
        let _guard = delay_fork();
        let export = match destination {
            Some(destination) => destination.routes.export(storage, false)?,
            None => export_host(storage)?,
        };
        let (mut bytes, mut descriptors) = (Vec::new(), Vec::new());
        let on_stale = Arc::downgrade(&endpoint.on_stale);
        let lease = LeaseSender::open(storage, export, on_stale, &mut bytes, &mut descriptors)?;
        failpoint("lease opened for the peer");
        let sent = endpoint.send_numbered(&Packet::Segment { descriptor: &bytes }, &descriptors);
        let number = sent.inspect_err(|_| lease.withdraw(storage))?;
        failpoint("segment descriptor sent");
        if lease.is_stale() {
            endpoint.maintenance.request();
        }
        Ok(self.leases.entry(id).or_insert((number, lease)))
    }

    pub fn revoke(&mut self) {
        for (segment, block) in self.blocks.drain(..) {
            if let Some((_, lease)) = self.leases.get_mut(&segment) {
                lease.revoke(block);
            }
        }
    }

    #[inline]
    fn check_byte_capacity(&mut self, endpoint: &Endpoint) -> Result<()> {
        let Some(limit) = endpoint.options.byte_capacity else { return Ok(()) };
        let blocks = self.blocks.iter().map(|(segment, block)| (self.leases[segment].0, *block));
        self.held_bytes.admit(blocks, limit, self.leases.values())
    }

    /// Has the peer forget the segments that this process is done with.
    pub fn maintain(&mut self, endpoint: &Endpoint) {
        if endpoint.is_output_over() {
            (self.leases, self.held_bytes, self.unread) = Default::default();
            self.has_stale_leases = false;
            endpoint.drop_pool();
            return;
        }
        self.unread.forget_received(endpoint.out_ring.get().claims());
        let after =
            if endpoint.is_publisher() { self.unread.claimed } else { self.written }.records;
        let is_spare = |id: &SegmentId, (_, lease): &mut (_, LeaseSender)| {
            lease.is_stale() && !self.unread.lends_from(*id)
        };
        for (_, (segment, lease)) in self.leases.extract_if(.., is_spare) {
            endpoint.post(&Packet::Forget { segment, after }, Vec::new());
            self.held_bytes.retire(segment, lease);
        }
        self.has_stale_leases = self.leases.values().any(|(_, lease)| lease.is_stale());
        self.held_bytes.recount(self.leases.values());
    }
}
