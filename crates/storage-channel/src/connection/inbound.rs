//! One attempt to receive: control packets from the socket, then a record from the ring.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use storage_core::process::delay_fork;
use storage_core::transport::{Intake, Loan, Reader};
use storage_core::{Error as CoreError, Storage};

use super::end::{End, ring, wake_threads};
use super::packet::{self, Packet};
use crate::ring::{MappedRing, Progress, Sleepers};
use crate::{Error, Message, Result, codec, socket};

#[derive(Default)]
pub(super) struct Inbound {
    pub read: Progress,
    /// By the sender's number for the segment.
    intakes: BTreeMap<u64, Intake>,
    segments_seen: u64,
    /// Segments to forget, each after so many records.
    forgets: Vec<(u64, u32)>,
    record: Vec<u8>,
}

impl Inbound {
    /// The next message, if it has arrived. After a local error, such as the descriptor limit, the
    /// message is still there.
    #[inline]
    pub fn try_recv(&mut self, end: &Arc<End>) -> Result<Option<Message>> {
        // Before looking at the ring: all that was sent before the end is then in view.
        let is_over = end.is_input_over();
        if is_over && (end.has_fault() || end.receiver_closed.load(Acquire)) {
            return Err(end.last_error());
        }
        if end.in_ring.get().is_none() {
            self.pump(end)?;
        }
        let message = match end.in_ring.get() {
            Some(ring) => self.take_record(end, ring)?,
            None => None,
        };
        if is_over || !self.forgets.is_empty() {
            self.drop_unneeded(end);
        }
        if end.bell.get().is_some() {
            self.update_bell(end);
        }
        if is_over && message.is_none() { Err(end.last_error()) } else { Ok(message) }
    }

    #[inline]
    fn take_record(&mut self, end: &Arc<End>, ring: &MappedRing) -> Result<Option<Message>> {
        let ring = ring.get();
        match ring.peek(self.read, &mut self.record) {
            Ok(true) => {}
            Ok(false) => return Ok(None),
            Err(overlong) => {
                let reason = format!("a record of {} bytes", overlong.0);
                return Err(end.fail(CoreError::malformed("ring", reason).into()));
            }
        }
        let mut start = Reader::new(&self.record, "message");
        if start.get::<u64>().is_ok_and(|start| start >> 1 > self.segments_seen) {
            self.pump(end)?;
        }
        let message = self.decode().map_err(|error| give_up_unless_local(end, error.into()))?;
        self.read = ring.consume(self.read, self.record.len());
        wake_threads(ring.writer_bed());
        Ok(Some(message))
    }

    #[inline]
    fn decode(&self) -> Result<Message, CoreError> {
        let mut reader = Reader::new(&self.record, "message");
        let is_spilled = reader.get::<u64>()? & 1 != 0;
        if is_spilled {
            return self.decode_spilled(&mut reader);
        }
        let mut message = codec::read_head(&mut reader, |reader| self.accept(reader))?;
        message.payload = reader.rest().to_vec();
        Ok(message)
    }

    /// The head and payload are in a block, and are copied out before they are looked at.
    #[cold]
    fn decode_spilled(&self, reader: &mut Reader<'_>) -> Result<Message, CoreError> {
        let (head_len, payload_len): (usize, usize) = (reader.get()?, reader.get()?);
        let (intake, loan) = self.find(reader)?;
        reader.finish()?;
        let is_in_range = head_len <= codec::MAX_HEAD && payload_len <= Message::MAX_PAYLOAD;
        if !is_in_range || head_len + payload_len != loan.size() || !intake.device().is_host() {
            return Err(reader.malformed("its block does not match its lengths"));
        }
        let (mut head, mut payload) = (codec::buffer(head_len)?, codec::buffer(payload_len)?);
        let block = intake.accept(loan)?;
        block.read(0, &mut head)?;
        block.read(head_len, &mut payload)?;
        let mut reader = Reader::new(&head, "message");
        let mut message = codec::read_head(&mut reader, |reader| self.accept(reader))?;
        reader.finish()?;
        message.payload = payload;
        Ok(message)
    }

    #[inline]
    fn find(&self, reader: &mut Reader<'_>) -> Result<(&Intake, Loan), CoreError> {
        let intake = self.intakes.get(&reader.get()?);
        let intake = intake.ok_or_else(|| reader.malformed("it names an unknown segment"))?;
        Ok((intake, Loan::read(reader)?))
    }

    #[inline]
    fn accept(&self, reader: &mut Reader<'_>) -> Result<Storage, CoreError> {
        let (intake, loan) = self.find(reader)?;
        intake.accept(loan)
    }

    /// Handles every packet in the socket. One that fails for a local reason stays there.
    #[cold]
    pub fn pump(&mut self, end: &Arc<End>) -> Result<()> {
        let socket = end.socket.get()?;
        let mut bytes = [0; packet::MAX_LEN];
        while !end.has_fault() {
            let _delay = delay_fork();
            let handled = match socket::peek(socket, &mut bytes) {
                Ok(Some((len, descriptors))) => self.handle(end, &bytes[..len], descriptors),
                Ok(None) => return Ok(()),
                Err(Error::Closed) => {
                    end.mark_peer_gone();
                    end.wake_local();
                    return Ok(());
                }
                Err(error) => Err(error),
            };
            handled.map_err(|error| give_up_unless_local(end, error))?;
            socket::discard(socket);
        }
        Err(end.last_error())
    }

    fn handle(&mut self, end: &Arc<End>, bytes: &[u8], descriptors: Vec<OwnedFd>) -> Result<()> {
        let only = |descriptors: Vec<OwnedFd>| match <[_; 1]>::try_from(descriptors) {
            Ok([fd]) => Ok(fd),
            Err(all) => Err(CoreError::malformed("packet", format!("{} descriptors", all.len()))),
        };
        match Packet::read(bytes, end.in_ring.get().is_none())? {
            Some(Packet::Hello { cells }) => {
                let ring = MappedRing::open(only(descriptors)?.as_fd(), cells)?;
                end.in_ring.get_or_init(|| ring);
                self.update_bell(end);
                self.ring_if_ready(end);
                end.wake_local();
            }
            Some(Packet::Refused { user }) => return Err(Error::Refused { user, by: "listener" }),
            Some(Packet::Segment { ticket }) => {
                if !end.receiver_closed.load(Acquire) {
                    self.intakes.insert(self.segments_seen, Intake::open(ticket, &descriptors)?);
                }
                self.segments_seen += 1;
            }
            Some(Packet::Forget { segment, after }) => self.forgets.push((segment, after)),
            Some(Packet::Bell) => drop(end.peer_bell.set(only(descriptors)?)),
            Some(Packet::Propose { id, proposal }) => {
                let end = end.clone();
                let reply =
                    move |answer: &[u8]| end.post(&Packet::Answer { id, answer }, Vec::new());
                super::routing::answer(proposal, reply)?;
            }
            Some(Packet::Answer { id, answer }) => {
                end.routing.settle(id, answer)?;
                end.wake_local();
            }
            Some(Packet::Nudge) => self.ring_if_ready(end),
            None => {}
        }
        Ok(())
    }

    fn has_record(&self, end: &End) -> bool {
        end.in_ring.get().is_some_and(|ring| ring.get().record_len(self.read.cells).is_some())
    }

    /// Whether `try_recv` would return at once, with a message or an error.
    pub fn is_ready(&self, end: &End) -> bool {
        end.is_input_over() || self.has_record(end)
    }

    /// Lets go of the segments that no record can name any more.
    #[cold]
    fn drop_unneeded(&mut self, end: &End) {
        let records = self.read.records;
        let is_due =
            |&mut (_, after): &mut (u64, u32)| records.wrapping_sub(after).cast_signed() >= 0;
        for (segment, _) in self.forgets.extract_if(.., is_due) {
            self.intakes.remove(&segment);
        }
        let is_unwanted = end.has_fault() || end.receiver_closed.load(Acquire);
        if is_unwanted || (end.is_input_over() && !self.has_record(end)) {
            self.intakes.clear();
            self.forgets.clear();
        }
    }

    /// Leaves the bell readable exactly while `try_recv` has something to say.
    #[cold]
    pub fn update_bell(&self, end: &End) {
        let Some(bell) = end.bell.get() else { return };
        if !self.is_ready(end) {
            // Bounded, since a broken peer could ring for ever.
            (0..1024).take_while(|_| socket::discard(bell.heard.as_fd())).for_each(drop);
            if let Some(ring) = end.in_ring.get() {
                ring.get().reader_bed().lie_down(Sleepers::POLLER);
            }
            if self.is_ready(end) {
                ring(&bell.rung);
            }
        }
    }

    fn ring_if_ready(&self, end: &End) {
        if let Some(bell) = end.bell.get().filter(|_| self.is_ready(end)) {
            ring(&bell.rung);
        }
    }

    /// The upkeep of an end that nobody may be calling.
    pub fn tend(&mut self, end: &Arc<End>) {
        // An error is either final and recorded, or comes again at the next `recv`.
        let is_stuck = self.pump(end).is_err() && end.in_ring.get().is_none();
        self.drop_unneeded(end);
        if let Some(ring) = end.in_ring.get().filter(|_| end.receiver_closed.load(Acquire)) {
            ring.get().writer_bed().close();
            wake_threads(ring.get().writer_bed());
        }
        self.update_bell(end);
        if let Some(bell) = end.bell.get().filter(|_| is_stuck || self.is_ready(end)) {
            ring(&bell.rung);
        }
    }
}

/// A lack of descriptors or memory here may pass. Anything else is the peer's doing, and final.
#[cold]
fn give_up_unless_local(end: &End, error: Error) -> Error {
    if error.is_local_limit() { error } else { end.fail(error) }
}
