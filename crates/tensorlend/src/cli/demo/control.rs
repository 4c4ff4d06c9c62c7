//! JSON packets with at most one descriptor. Unlike a socket path, this leaves nothing behind.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, ReturnFlags, SendFlags};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SocketFlags, SocketType};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage};
use serde::Serialize;
use serde::de::DeserializeOwned;

const LONGEST_PACKET: usize = 64 << 10;
const DESCRIPTOR_SPACE: usize = rustix::cmsg_space!(ScmRights(1));

pub(super) struct Control(pub OwnedFd);

impl Control {
    pub fn pair() -> Result<(Self, Self)> {
        let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
        let (one, other) = net::socketpair(AddressFamily::UNIX, kind, flags, None)
            .map_err(|cause| storage_core::Error::os("socketpair", cause))?;
        Ok((Self(one), Self(other)))
    }

    /// Succeeds if the other end is gone too, which the next `receive` shows.
    pub fn send(&self, value: &impl Serialize, descriptor: Option<OwnedFd>) -> Result<()> {
        let (json, rights) = (serde_json::to_vec(value)?, descriptor.as_ref().map(AsFd::as_fd));
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut extra = SendAncillaryBuffer::new(&mut space);
        if rights.is_some() {
            extra.push(SendAncillaryMessage::ScmRights(rights.as_slice()));
        }
        let packet = [IoSlice::new(&json)];
        match retry_on_intr(|| net::sendmsg(&self.0, &packet, &mut extra, SendFlags::NOSIGNAL)) {
            Ok(_) | Err(Errno::PIPE | Errno::CONNRESET) => Ok(()),
            Err(cause) => Err(cause).context("cannot write to the demo's control socket"),
        }
    }

    /// `None` once the other end is gone.
    pub fn receive<T: DeserializeOwned>(&self) -> Result<Option<(T, Option<OwnedFd>)>> {
        let mut json = vec![0; LONGEST_PACKET];
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_SPACE];
        let mut extra = RecvAncillaryBuffer::new(&mut space);
        let (mut packet, flags) = ([IoSliceMut::new(&mut json)], RecvFlags::CMSG_CLOEXEC);
        let got = match retry_on_intr(|| net::recvmsg(&self.0, &mut packet, &mut extra, flags)) {
            Ok(got) if got.bytes > 0 => got,
            Ok(_) | Err(Errno::CONNRESET) => return Ok(None),
            Err(cause) => return Err(cause).context("cannot read the demo's control socket"),
        };
        ensure!(!got.flags.contains(ReturnFlags::CTRUNC), "too many open files; raise `ulimit -n`");
        let descriptor = extra.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
            _ => None,
        });
        Ok(Some((serde_json::from_slice(&json[..got.bytes])?, descriptor)))
    }
}
