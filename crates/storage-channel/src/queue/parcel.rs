//! One message of a queue, as a packet.
//!
//! A body too long for the packet goes in a memfd, and descriptors too many for it go in a socket
//! of their own. So a consumer knows how many descriptors to have room for before it receives.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fs::File;
use std::mem;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::net::RecvFlags;
use storage_core::host::memfd;
use storage_core::transport::{Reader, SegmentId, WIRE_VERSION, Writer};
use storage_core::{Device, Error as CoreError, Handle, ImportCache, Pool, Tensor, Uuid};

use crate::{Copied, Error, Message, Receipt, Result, codec, socket};

const MAGIC: &[u8] = b"tlqueue";
const MAX_PACKET: usize = 32 << 10;
const MAX_INLINE_BODY: usize = MAX_PACKET - 64;
const MAX_DIRECT_DESCRIPTORS: usize = 8;

#[derive(Default)]
pub(super) struct Parcel {
    packet: Vec<u8>,
    descriptors: Vec<OwnedFd>,
    /// Descriptors that have yet to go into the annex, or have come out of it.
    annexed: Vec<OwnedFd>,
    /// At the sender, the annex's other end.
    annex_inlet: Option<OwnedFd>,
    /// At the receiver, a message whose device tensors are still on the host.
    opened: Option<(Message, Vec<(usize, Device)>)>,
}

impl Parcel {
    /// `copy_pool` gives the pool for tensors that cannot be lent, unless copying is forbidden.
    pub fn pack<'a>(
        message: &Message,
        copy_pool: impl Fn() -> Option<&'a Pool>,
    ) -> Result<(Self, Receipt)> {
        let export = |tensors: &[Tensor]| Handle::export(tensors.iter().map(Tensor::storage));
        let (mut tensors, mut receipt) = (Cow::Borrowed(&*message.tensors), Receipt::default());
        let handle = match export(&tensors) {
            Err(CoreError::NotLendable { reason }) => {
                let pool = copy_pool().ok_or(CoreError::NotLendable { reason })?;
                receipt.copies = copy_unlendable(tensors.to_mut(), pool)?;
                export(&tensors)
            }
            outcome => outcome,
        };
        let (handle_bytes, mut descriptors) = handle?.into_parts();
        for fd in &message.descriptors {
            descriptors.push(fd.try_clone().map_err(|cause| Error::os("dup", cause))?);
        }

        let mut head = Vec::new();
        head.put_bytes(&handle_bytes);
        head.put_size(message.descriptors.len());
        codec::write_start(message, &mut head);
        let mut copied = receipt.copies.iter().map(|copy| copy.tensor).peekable();
        for (position, tensor) in tensors.iter().enumerate() {
            codec::write_view(tensor, copied.next_if_eq(&position).is_some(), &mut head);
        }
        for copy in &receipt.copies {
            let device = message.tensors[copy.tensor].device();
            let uuid = if device.is_host() { Uuid::default() } else { device.info()?.uuid };
            head.put_bytes(device.backend().as_bytes());
            head.put_bytes(&uuid.0);
        }
        Ok((Self::wrap(&head, &message.payload, descriptors)?, receipt))
    }

    fn wrap(head: &[u8], payload: &[u8], descriptors: Vec<OwnedFd>) -> Result<Self> {
        let mut parcel = Self { packet: MAGIC.to_vec(), ..Self::default() };
        let overflows = head.len() + payload.len() > MAX_INLINE_BODY;
        let has_annex = descriptors.len() + usize::from(overflows) > MAX_DIRECT_DESCRIPTORS;
        parcel.packet.put(WIRE_VERSION.into());
        parcel.packet.put(u64::from(overflows) | u64::from(has_annex) << 1);
        parcel.packet.put_size(head.len());
        parcel.packet.put_size(payload.len());
        if overflows {
            let len = head.len() + payload.len();
            let file = File::from(memfd::create("tensorlend-message", len as u64)?);
            file.write_all_at(head, 0)
                .and_then(|()| file.write_all_at(payload, head.len() as u64))
                .map_err(|cause| Error::os("writing a large message", cause))?;
            parcel.descriptors.push(file.into());
        } else {
            parcel.packet.extend_from_slice(head);
            parcel.packet.extend_from_slice(payload);
        }
        if has_annex {
            let (inlet, annex) = socket::pair()?;
            parcel.descriptors.push(annex);
            (parcel.annexed, parcel.annex_inlet) = (descriptors, Some(inlet));
        } else {
            parcel.descriptors.extend(descriptors);
        }
        Ok(parcel)
    }

    /// After `Full` it can be called again.
    pub fn send(&mut self, queue: BorrowedFd<'_>) -> Result<()> {
        while let Some(inlet) = self.annex_inlet.as_ref().filter(|_| !self.annexed.is_empty()) {
            let count = self.annexed.len().min(socket::MAX_DESCRIPTORS);
            socket::send(inlet.as_fd(), &[0], &self.annexed[..count])?;
            self.annexed.drain(..count);
        }
        socket::send(queue, &self.packet, &self.descriptors)
    }

    pub fn receive(queue: BorrowedFd<'_>) -> Result<Option<Self>> {
        // A peek would not do: another consumer may take the packet that we peeked at.
        let spares = (0..MAX_DIRECT_DESCRIPTORS).map(|_| queue.try_clone_to_owned());
        let spares: Result<Vec<_>, _> = spares.collect();
        let mut bytes = [0; MAX_PACKET];
        drop(spares.map_err(|cause| Error::os("receiving descriptors", cause))?);
        let arrival = socket::receive(queue, &mut bytes, RecvFlags::empty())?;
        Ok(arrival.map(|(len, descriptors)| Self {
            packet: bytes[..len].to_vec(),
            descriptors,
            ..Self::default()
        }))
    }

    /// After an error about a local limit it can be called again.
    pub fn unpack(&mut self, imports: &ImportCache) -> Result<Message> {
        let (mut message, mut uploads) =
            self.opened.take().map_or_else(|| self.open(imports), Ok)?;
        while let Some(&(position, device)) = uploads.last() {
            let tensor = &mut message.tensors[position];
            match Pool::shared(device).and_then(|pool| tensor.copy_to(&pool)) {
                Ok(uploaded) => (*tensor, _) = (uploaded, uploads.pop()),
                Err(error) => {
                    self.opened = Some((message, uploads));
                    return Err(error.into());
                }
            }
        }
        Ok(message)
    }

    fn open(&mut self, imports: &ImportCache) -> Result<(Message, Vec<(usize, Device)>)> {
        let mut reader = Reader::new(&self.packet, "message");
        reader.expect_version(MAGIC)?;
        let (flags, head_len, payload_len): (u8, _, _) =
            (reader.get()?, reader.get()?, reader.get()?);
        let (overflows, has_annex) = (flags & 1 != 0, flags & 2 != 0);
        let first_lease = usize::from(overflows) + usize::from(has_annex);
        let is_in_range = head_len <= codec::MAX_HEAD && payload_len <= Message::MAX_PAYLOAD;
        if flags > 3 || !is_in_range || self.descriptors.len() < first_lease {
            return Err(reader.malformed("its header does not match its contents").into());
        }
        let (head, payload) = match reader.rest().split_at_checked(head_len) {
            _ if overflows => read_overflow(&self.descriptors[0], head_len, payload_len)?,
            Some((head, payload)) if payload.len() == payload_len => (head.into(), payload.into()),
            _ => return Err(reader.malformed("it is truncated").into()),
        };
        if has_annex {
            let annex = self.descriptors[first_lease - 1].as_fd();
            while let Some((_, descriptors)) = peek_until_closed(annex)? {
                self.annexed.extend(descriptors);
                socket::discard(annex);
            }
        }
        self.annexed.extend(self.descriptors.drain(first_lease..));

        let mut reader = Reader::new(&head, "message");
        let handle = Handle::from_parts(reader.get_bytes()?.to_vec(), mem::take(&mut self.annexed));
        let storages = imports.open(&handle);
        self.annexed = handle.into_parts().1;
        let mut storages = storages?.into_iter();
        let leases = self.annexed.len().checked_sub(reader.get()?);
        let leases = leases.ok_or_else(|| reader.malformed("a descriptor is missing"))?;
        let mut message = Message::default();
        codec::read_head(&mut reader, &mut message, |reader| {
            storages.next().ok_or_else(|| reader.malformed("a tensor has no storage"))
        })?;
        let mut uploads = Vec::new();
        for &position in &message.copied {
            let device = Device::from_uuid(reader.get_str()?, Uuid(reader.get_array()?))?;
            uploads.extend((!device.is_host()).then_some((position, device)));
        }
        reader.finish()?;
        message.payload = payload;
        message.descriptors = self.annexed.drain(leases..).map(Arc::new).collect();
        Ok((message, uploads))
    }
}

/// Replaces the tensors that cannot be lent by copies on the host.
fn copy_unlendable(tensors: &mut [Tensor], pool: &Pool) -> Result<Vec<Copied>> {
    let mut obstacles = BTreeMap::new();
    let mut copies = Vec::new();
    for (position, tensor) in tensors.iter_mut().enumerate() {
        let try_export = || match Handle::export([tensor.storage()]) {
            Err(CoreError::NotLendable { reason }) => Some(reason),
            _ => None,
        };
        let obstacle = match SegmentId::of(tensor.storage()) {
            Ok(segment) => obstacles.entry(segment).or_insert_with(try_export).clone(),
            Err(_) => try_export(),
        };
        if let Some(reason) = obstacle {
            *tensor = tensor.copy_to(pool)?;
            copies.push(Copied { tensor: position, bytes: tensor.nbytes(), reason });
        }
    }
    Ok(copies)
}

fn peek_until_closed(annex: BorrowedFd<'_>) -> Result<Option<socket::Arrival>> {
    socket::check(annex, "annex")?;
    match socket::peek(annex, &mut [0]) {
        Err(Error::Closed) => Ok(None),
        outcome => outcome,
    }
}

fn read_overflow(fd: &OwnedFd, head_len: usize, payload_len: usize) -> Result<(Vec<u8>, Vec<u8>)> {
    memfd::check(fd.as_fd(), (head_len + payload_len) as u64, "message")?;
    let file = File::from(fd.try_clone().map_err(|cause| Error::os("dup", cause))?);
    let (mut head, mut payload) = (codec::buffer(head_len)?, codec::buffer(payload_len)?);
    file.read_exact_at(&mut head, 0)
        .and_then(|()| file.read_exact_at(&mut payload, head_len as u64))
        .map_err(|cause| CoreError::malformed("message", cause))?;
    Ok((head, payload))
}
