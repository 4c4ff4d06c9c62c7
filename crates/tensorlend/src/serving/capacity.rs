//! Rations the server's descriptors, so that a crowd of clients waits and is not refused.

use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use storage_channel::{Error, Listener};
use storage_os::Backoff;

/// This many free descriptors are enough to accept one client and answer another.
const HEADROOM: usize = 8;
const LONGEST_BACKLOG: usize = 4096;
/// A shortage is waited out for longer than it takes to drop silent clients.
const SHORTAGE_TIMEOUT: Duration = Duration::from_secs(20);

fn limit() -> usize {
    getrlimit(Resource::Nofile).current.map_or(usize::MAX, |limit| limit as usize)
}

/// Takes all the descriptors that the process may have, since each attach in progress needs a few.
pub fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Caps the backlog, because each waiting client has a descriptor in flight. Over the limit on
/// those, the kernel would refuse the replies that let the backlog drain.
pub fn shorten_backlog(listener: &Listener) {
    if let Ok(socket) = listener.poll_fd() {
        let _ = rustix::net::listen(socket, (limit() / 4).min(LONGEST_BACKLOG) as i32);
    }
}

/// Whether one more connection would leave enough descriptors to answer the `open` ones. The
/// program may use many itself, so this finds out by duplicating `any`.
pub(super) fn has_room(open: usize, any: BorrowedFd<'_>) -> bool {
    let spares = || (0..HEADROOM).map(|_| any.try_clone_to_owned()).collect::<Result<Vec<_>, _>>();
    open == 0 || open < limit() / 2 && spares().is_ok()
}

/// Retries `call` while it lacks descriptors, which other attaches give back as they end.
pub(super) fn retry_on_shortage<T>(call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    let (mut deadline, mut pauses) = (None, Backoff::default());
    loop {
        match call() {
            Err(Error::Storage(storage_core::Error::DescriptorLimit { .. }))
                if pauses
                    .sleep(Some(*deadline.get_or_insert(Instant::now() + SHORTAGE_TIMEOUT))) => {}
            outcome => return outcome,
        }
    }
}
