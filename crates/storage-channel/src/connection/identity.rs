//! Who an end's peer is, and the events that tell how it went.
//!
//! Either end of a pair may have been passed on, so its peer is whoever sent the `Hello`.

use std::fmt;
use std::os::fd::BorrowedFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tracing::{debug, info};

use super::endpoint::Endpoint;
use super::maintenance::Thread;
use crate::peer::{self, Introduction, UNKNOWN_USER};
use crate::{Error, Peer, Result, socket};

const TARGET: &str = "tensorlend::connection";

pub(super) struct Identity {
    /// This is unset while the socket notes the senders of its packets.
    peer: OnceLock<Option<Peer>>,
    is_unchecked_listener: bool,
    is_end_reported: AtomicBool,
}

impl Identity {
    /// Call this before `Hello` is sent, so that the peer learns who sent it.
    pub fn new(socket: BorrowedFd<'_>, introduction: Introduction) -> Self {
        let is_unchecked_listener = matches!(introduction, Introduction::UncheckedListener);
        let peer = match introduction {
            Introduction::Known(peer) => Some(peer).into(),
            _ if peer::note_senders(socket) || is_unchecked_listener => OnceLock::new(),
            _ => None.into(),
        };
        Self { peer, is_unchecked_listener, is_end_reported: AtomicBool::new(false) }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.peer.get() {
            Some(Some(peer)) => peer.fmt(f),
            _ => f.write_str("the peer"),
        }
    }
}

impl Endpoint {
    /// Learns the peer from its first packet. The socket may be read once this has returned true.
    /// The caller holds the inbound lock.
    pub(super) fn learn_peer(&self, socket: BorrowedFd<'_>) -> Result<bool> {
        if self.identity.peer.get().is_some() {
            return Ok(true);
        }
        let found = match peer::first_sender(socket) {
            Err(Error::Timeout) => return Ok(false),
            found => found?,
        };
        let _ = self.identity.peer.set(found);
        let user = found.map_or(UNKNOWN_USER, |peer| peer.user);
        // A listener that hangs up without a packet has no user, and gives the end of the stream.
        let has_spoken = || found.is_some() || socket::has_packet(socket);
        if self.identity.is_unchecked_listener
            && !self.options.trusts_listener(user)
            && has_spoken()
        {
            return Err(self.fail(Error::Refused { user, by: "connecting end" }));
        }
        Ok(true)
    }

    pub(super) fn peer(&self) -> Result<Option<Peer>> {
        self.check_owner()?;
        if self.identity.peer.get().is_none() {
            // An error is either final and recorded, or comes again at the next `recv`.
            let _ = storage_os::lock(&self.inbound).read_and_follow_up(self, Thread::Own);
        }
        Ok(self.identity.peer.get().copied().flatten())
    }

    /// Call this once every packet has been read, and the socket has hung up.
    pub(super) fn report_hang_up(&self) {
        let peer = &self.identity;
        if peer.is_end_reported.swap(true, Relaxed) {
            return;
        }
        match self.in_ring.get().map(|ring| ring.get().reader_event().is_closed()) {
            Some(false) => info!(target: TARGET, "{peer} died, or exited with its end open"),
            Some(true) => debug!(target: TARGET, "{peer} closed its end"),
            None => debug!(target: TARGET, "{peer} never used its end"),
        }
    }

    pub(super) fn report_fault(&self, error: &Error) {
        self.identity.is_end_reported.store(true, Relaxed);
        info!(target: TARGET, "the connection to {} failed: {error}", self.identity);
    }
}
