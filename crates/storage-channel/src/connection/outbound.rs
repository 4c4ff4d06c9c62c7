//! One attempt to send: count the peer's holds, then publish a record, or undo it all.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;

use storage_core::process::delay_fork;
use storage_core::transport::{Grant, Loan, SegmentId, Writer};
use storage_core::{Error as CoreError, Pool, Storage, Tensor};

use super::end::End;
use super::packet::Packet;
use crate::ring::{Progress, cells_for};
use crate::{Copied, Error, Limit, Message, Result, codec, socket};

/// The copies made for one message. They are kept from one attempt to the next.
#[derive(Default)]
pub(super) struct Substitutes {
    pub reports: Vec<Copied>,
    tensors: Vec<Tensor>,
}

#[derive(Default)]
pub(super) struct Outbound {
    written: Progress,
    /// The reader's progress when it was last looked at, which costs a cache miss.
    pub consumed: Progress,
    has_greeted: bool,
    /// With the number by which the peer knows the segment.
    grants: BTreeMap<SegmentId, (u64, Grant)>,
    segments_sent: u64,
    /// The loans of the attempt in progress.
    loans: Vec<(SegmentId, Loan)>,
    /// Sizes of the slots that the peer may hold. Kept only under a byte capacity.
    held: BTreeMap<(SegmentId, u32), usize>,
    held_bytes: usize,
    record: Vec<u8>,
    pool: Option<Pool>,
}

impl Outbound {
    /// Sends the whole message, or nothing of it. Never waits for the peer.
    #[inline]
    pub fn try_send(
        &mut self,
        end: &End,
        message: &Message,
        copies: &mut Substitutes,
    ) -> Result<()> {
        if end.is_output_over() {
            return Err(end.last_error());
        }
        if !self.has_greeted {
            end.flush()?;
            self.has_greeted = true;
        }
        if self.room(end, 1).is_none() {
            return Err(Error::Full(Limit::Messages(end.options.capacity)));
        }
        let mut record = mem::take(&mut self.record);
        let outcome = self.compose(end, message, copies, &mut record);
        match outcome {
            Ok(start) => self.written = end.out_ring.get().write(self.written, &record[start..]),
            Err(_) => self.revoke(),
        }
        self.loans.clear();
        self.record = record;
        outcome.map(drop)
    }

    /// `None` at the capacity; otherwise whether `cells` fit. One cell is set aside for every
    /// message that the capacity still allows, so large records never lower it.
    #[inline]
    fn room(&mut self, end: &End, cells: usize) -> Option<bool> {
        let ring = end.out_ring.get();
        let judge = |consumed| {
            let (unread, used) = self.written.ahead_of(consumed);
            let to_come = end.options.capacity.checked_sub(unread + 1)?;
            Some(used + cells + to_come <= ring.cell_count())
        };
        if judge(self.consumed) != Some(true) {
            self.consumed = ring.consumed();
        }
        judge(self.consumed)
    }

    /// Builds the record, and returns where in `record` it starts.
    #[inline]
    fn compose(
        &mut self,
        end: &End,
        message: &Message,
        copies: &mut Substitutes,
        record: &mut Vec<u8>,
    ) -> Result<usize> {
        let announced = self.segments_sent;
        record.clear();
        record.put(announced << 1);
        let mut head = record.len();
        self.write_head(end, message, copies, record)?;
        if self.segments_sent != announced {
            let mut start = Vec::new();
            start.put(self.segments_sent << 1);
            record.splice(..head, start.iter().copied());
            head = start.len();
        }
        if self.room(end, cells_for(record.len() + message.payload.len())) == Some(true) {
            self.check_byte_capacity(end)?;
            record.extend_from_slice(&message.payload);
            return Ok(0);
        }
        self.spill(end, &message.payload, record, head)
    }

    #[inline]
    fn write_head(
        &mut self,
        end: &End,
        message: &Message,
        copies: &mut Substitutes,
        record: &mut Vec<u8>,
    ) -> Result<()> {
        codec::write_start(message, record);
        let mut next_copy = 0;
        for (position, tensor) in message.tensors.iter().enumerate() {
            if copies.reports.get(next_copy).is_none_or(|copy| copy.tensor != position) {
                match self.lend(end, tensor.storage(), record) {
                    Ok(()) => {
                        codec::write_view(tensor, false, record);
                        continue;
                    }
                    Err(Error::Storage(CoreError::NotLendable { reason }))
                        if !end.options.strict && tensor.device().is_host() =>
                    {
                        let report = Copied { tensor: position, bytes: tensor.nbytes(), reason };
                        copies.tensors.insert(next_copy, tensor.copy_to(self.pool(end))?);
                        copies.reports.insert(next_copy, report);
                    }
                    Err(error) => return Err(error),
                }
            }
            let copy = &copies.tensors[next_copy];
            next_copy += 1;
            self.lend(end, copy.storage(), record)?;
            codec::write_view(copy, true, record);
        }
        Ok(())
    }

    /// Moves the head and the payload to a block, and appends a record that names it.
    #[cold]
    fn spill(
        &mut self,
        end: &End,
        payload: &[u8],
        record: &mut Vec<u8>,
        head: usize,
    ) -> Result<usize> {
        let head_len = record.len() - head;
        let block = self.pool(end).allocate(head_len + payload.len())?.share_writable();
        let mut name = Vec::new();
        self.lend(end, &block, &mut name)?;
        self.check_byte_capacity(end)?;
        block.write(0, &record[head..])?;
        block.write(head_len, payload)?;
        let start = record.len();
        record.put(self.segments_sent << 1 | 1);
        record.put_size(head_len);
        record.put_size(payload.len());
        record.extend(name);
        Ok(start)
    }

    fn pool(&mut self, end: &End) -> &Pool {
        self.pool.get_or_insert_with(|| end.options.pool.clone().unwrap_or_else(Pool::host))
    }

    /// Counts the peer's hold on `storage`, and appends its name.
    #[inline]
    fn lend(&mut self, end: &End, storage: &Storage, record: &mut Vec<u8>) -> Result<()> {
        let segment = SegmentId::of(storage)?;
        let (number, grant) = match self.grants.get_mut(&segment) {
            Some(known) => known,
            None => self.introduce(end, segment, storage)?,
        };
        let loan = grant.lend(storage)?;
        record.put(*number);
        loan.write(record);
        self.loans.push((segment, loan));
        Ok(())
    }

    /// Sends the peer a lease on a segment that it has not had, by the best route that takes it.
    #[cold]
    fn introduce(
        &mut self,
        end: &End,
        id: SegmentId,
        storage: &Storage,
    ) -> Result<&mut (u64, Grant)> {
        let post = |packet: &Packet<'_>| end.post(packet, Vec::new());
        let agreement = end.routing.agreement(storage.device(), post)?;
        end.flush()?;
        let _delay = delay_fork();
        let (mut ticket, mut descriptors) = (Vec::new(), Vec::new());
        let grant = agreement.first_that_works(|route, importer| {
            let on_stale = Arc::downgrade(&end.request_upkeep);
            Grant::open(storage, route, importer, on_stale, (&mut ticket, &mut descriptors))
        })?;
        let packet = Packet::Segment { ticket: &ticket };
        socket::send(end.socket.get()?, &packet.to_bytes(), &descriptors)?;
        if grant.is_stale() {
            (end.request_upkeep)();
        }
        self.segments_sent += 1;
        Ok(self.grants.entry(id).or_insert((self.segments_sent - 1, grant)))
    }

    #[cold]
    fn revoke(&mut self) {
        for (segment, loan) in self.loans.drain(..) {
            if let Some((_, grant)) = self.grants.get_mut(&segment) {
                grant.revoke(loan);
            }
        }
    }

    #[inline]
    fn check_byte_capacity(&mut self, end: &End) -> Result<()> {
        end.options.byte_capacity.map_or(Ok(()), |limit| self.count_bytes(limit))
    }

    fn count_bytes(&mut self, limit: usize) -> Result<()> {
        let sizes =
            || self.loans.iter().map(|(segment, loan)| ((*segment, loan.slot()), loan.size()));
        for (slot, size) in sizes() {
            self.held_bytes += size;
            self.held_bytes -= self.held.insert(slot, size).unwrap_or(0);
        }
        if self.held_bytes > limit {
            let is_held = |(segment, slot): &(SegmentId, u32)| {
                self.grants.get(segment).is_some_and(|(_, grant)| grant.is_held(*slot))
            };
            self.held.retain(|slot, _| is_held(slot));
            self.held_bytes = self.held.values().sum();
        }
        if self.held_bytes <= limit {
            return Ok(());
        }
        match sizes().collect::<BTreeMap<_, _>>().values().sum() {
            size if size > limit => Err(Error::TooLarge { what: "bytes of storage", size, limit }),
            _ => Err(Error::Full(Limit::Bytes(limit))),
        }
    }

    /// Has the peer forget the segments that this process is done with.
    pub fn tend(&mut self, end: &End) {
        if end.is_output_over() {
            self.grants.clear();
            self.held.clear();
            self.held_bytes = 0;
            self.pool = None;
            return;
        }
        for (_, (segment, _)) in self.grants.extract_if(.., |_, (_, grant)| grant.is_stale()) {
            end.post(&Packet::Forget { segment, after: self.written.records }, Vec::new());
        }
    }
}
