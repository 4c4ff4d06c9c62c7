//! Where the storages that a record names come from, and turning a record into a message.

use std::collections::BTreeMap;

use storage_core::transport::{Hint, Intake, Loan, Reader};
use storage_core::util::zeroed;
use storage_core::{Result, Sharing, Storage};

use super::devices::signals::Signal;
use super::devices::worker::Worker;
use super::outbound::{HAS_DEVICE_PART, SPILLED};
use crate::{Message, codec};

#[derive(Default)]
pub(super) struct Sources {
    /// By the number of the packet that brought the segment.
    pub intakes: BTreeMap<u64, Intake>,
    /// Has the staged copies.
    pub worker: Option<Worker>,
}

impl Sources {
    /// Any error about a local limit comes before the first loan is accepted.
    #[inline]
    pub fn decode(
        &self,
        hint: &Hint,
        record: &[u8],
        message: &mut Message,
        signals: &mut Vec<Signal>,
    ) -> Result<()> {
        let mut reader = Reader::new(record, "message");
        let start: u64 = reader.get()?;
        if start & SPILLED != 0 {
            return self.decode_spilled(hint, &mut reader, start, message, signals);
        }
        self.read_head(hint, &mut reader, start, message, signals)?;
        message.payload.extend_from_slice(reader.rest());
        Ok(())
    }

    /// The head and payload are in a block, and are copied out before they are looked at.
    #[cold]
    fn decode_spilled(
        &self,
        hint: &Hint,
        reader: &mut Reader<'_>,
        start: u64,
        message: &mut Message,
        signals: &mut Vec<Signal>,
    ) -> Result<()> {
        let (head_len, payload_len): (usize, usize) = (reader.get()?, reader.get()?);
        let name = reader.get()?;
        let (intake, loan) = self.find(name, reader)?;
        reader.finish()?;
        let is_in_range = head_len <= codec::MAX_HEAD && payload_len <= Message::MAX_PAYLOAD;
        if !is_in_range || head_len + payload_len != loan.size() || !intake.device().is_host() {
            return Err(reader.malformed("its block does not match its lengths"));
        }
        let (mut head, mut payload) = (zeroed(head_len)?, zeroed(payload_len)?);
        let block = intake.accept(loan)?;
        block.read(0, &mut head)?;
        block.read(head_len, &mut payload)?;
        let mut reader = Reader::new(&head, "message");
        self.read_head(hint, &mut reader, start, message, signals)?;
        reader.finish()?;
        message.payload = payload;
        Ok(())
    }

    #[inline]
    fn read_head(
        &self,
        hint: &Hint,
        reader: &mut Reader<'_>,
        start: u64,
        message: &mut Message,
        signals: &mut Vec<Signal>,
    ) -> Result<()> {
        if start & HAS_DEVICE_PART != 0 {
            *signals = Signal::read_all(reader)?;
        }
        codec::read_head(reader, message, |reader| match reader.get::<u64>()? {
            name if name & 1 != 0 => self.take_staged(name >> 1, reader),
            name => self.find(name, reader).and_then(|(intake, loan)| {
                intake.hint(loan, hint);
                intake.accept(loan)
            }),
        })
    }

    #[inline]
    fn find(&self, name: u64, reader: &mut Reader<'_>) -> Result<(&Intake, Loan)> {
        let intake = self.intakes.get(&(name >> 1));
        let intake = intake.ok_or_else(|| reader.malformed("it names an unknown segment"))?;
        Ok((intake, Loan::read(reader)?))
    }

    #[cold]
    fn take_staged(&self, transfer: u64, reader: &mut Reader<'_>) -> Result<Storage> {
        let sharing = if reader.get::<u8>()? == 0 { Sharing::Frozen } else { Sharing::Writable };
        let storage = self.worker.as_ref().and_then(|worker| worker.take(transfer));
        Ok(storage.ok_or_else(|| reader.malformed("it names an unknown transfer"))?.share(sharing))
    }
}
