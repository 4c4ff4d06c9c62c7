//! A server's threads. Each connection has one, so a stalled client holds up no other.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use storage_channel::{Connection, Error, Listener, Message, Receipt};
use storage_checkpoint::Checkpoint;
use storage_core::Tensor;
use storage_os::lock;

use super::Status;
use super::capacity::{has_room, retry_on_shortage};
use super::protocol::{Refusal, Reply, Request, encode};
use super::snapshot::distinct;
use crate::Result;

/// The pause after `accept` has failed or descriptors have run short.
const RETRY_PAUSE: Duration = Duration::from_millis(20);

/// Without timeouts, stalled clients would pile up until no descriptor is left for the others.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// A reply gets long enough for a staged copy of a large model.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

/// Takes a line for each attach and each reload.
pub(super) type Log = Box<dyn Fn(&str) + Send + Sync>;

/// What a server shares with its threads.
pub(super) struct Service {
    log: Option<Log>,
    /// A request takes the checkpoint once, so no client gets a mix of two versions.
    checkpoint: Mutex<Arc<Checkpoint>>,
    attaches: AtomicU64,
    /// An eventfd, readable once the server is dropped.
    stop: OwnedFd,
}

fn spawn(body: impl FnOnce() + Send + 'static) -> storage_core::Result<JoinHandle<()>> {
    let builder = thread::Builder::new().name("tensorlend-serve".into());
    builder.spawn(body).map_err(|cause| storage_core::Error::os("starting a thread", cause))
}

impl Service {
    /// Starts the thread that accepts clients.
    pub fn start(
        listener: Listener,
        checkpoint: Arc<Checkpoint>,
        log: Option<Log>,
    ) -> Result<(Arc<Self>, JoinHandle<()>)> {
        let stop = eventfd(0, EventfdFlags::CLOEXEC)
            .map_err(|cause| storage_core::Error::os("eventfd", cause))?;
        let (checkpoint, attaches) = (Mutex::new(checkpoint), AtomicU64::new(0));
        let service = Arc::new(Self { log, checkpoint, attaches, stop });
        let theirs = service.clone();
        Ok((service, spawn(move || theirs.accept_all(&listener))?))
    }

    /// Tells the accepting thread to end, and returns whether it will.
    pub fn stop(&self) -> bool {
        rustix::io::write(&self.stop, &1u64.to_ne_bytes()).is_ok()
    }

    pub fn replace(&self, checkpoint: Arc<Checkpoint>) {
        *lock(&self.checkpoint) = checkpoint;
    }

    pub fn attaches(&self) -> u64 {
        self.attaches.load(Relaxed)
    }

    pub fn log(&self, line: impl Fn() -> String) {
        tracing::info!(target: "tensorlend::serve", "{}", line());
        if let Some(log) = &self.log {
            log(&line());
        }
    }

    fn checkpoint(&self) -> Arc<Checkpoint> {
        lock(&self.checkpoint).clone()
    }

    fn status(&self) -> Status {
        Status::of(&self.checkpoint(), self.attaches())
    }

    fn accept_all(self: Arc<Self>, listener: &Listener) {
        let mut open: Vec<Weak<Connection>> = Vec::new();
        while self.wait_for_client(listener) {
            open.retain(|earlier| earlier.strong_count() > 0);
            if !has_room(open.len(), self.stop.as_fd()) {
                thread::sleep(RETRY_PAUSE);
                continue;
            }
            let connection = match listener.accept_timeout(Duration::ZERO) {
                Ok(connection) => Arc::new(connection),
                Err(Error::Timeout) => continue,
                Err(_) => {
                    thread::sleep(RETRY_PAUSE);
                    continue;
                }
            };
            open.push(Arc::downgrade(&connection));
            let (service, theirs) = (self.clone(), connection.clone());
            let work = move || service.answer(&theirs).unwrap_or_else(|why| refuse(&theirs, why));
            if let Err(cause) = spawn(work) {
                refuse(&connection, cause.to_string().into());
            }
        }
        open.iter().filter_map(Weak::upgrade).for_each(|connection| connection.close());
    }

    /// Returns false once the server is dropped.
    fn wait_for_client(&self, listener: &Listener) -> bool {
        let Ok(socket) = listener.poll_fd() else { return false };
        let mut both =
            [PollFd::new(&self.stop, PollFlags::IN), PollFd::new(&socket, PollFlags::IN)];
        let _ = poll(&mut both, None);
        both[0].revents().is_empty()
    }

    /// Serves one request. The caller sends any error to the client.
    fn answer(&self, connection: &Connection) -> Result<(), Refusal> {
        let request = retry_on_shortage(|| connection.recv_timeout(REQUEST_TIMEOUT))
            .map_err(|cause| format!("it got no request: {cause}"))?;
        let request = serde_json::from_slice(&request.payload)
            .map_err(|cause| format!("it does not know the request: {cause}"))?;
        let send = |message: &Message| {
            retry_on_shortage(|| connection.send_timeout(message, REPLY_TIMEOUT))
        };
        let say = |reply| send(&encode(&reply, Vec::new())?).map(drop);
        let names = match request {
            Request::Status {} => return Ok(say(Reply::Status(self.status()))?),
            Request::Attach { names } => names,
        };
        let sent = self.weights(names).and_then(|weights| Ok((send(&weights)?, weights)));
        self.report(connection, &sent);
        let (receipt, _) = sent?;
        self.attaches.fetch_add(1, Relaxed);
        let Some(copy) = receipt.copies.into_iter().next() else { return Ok(()) };
        Ok(say(Reply::Copied { reason: copy.reason })?)
    }

    fn report(&self, connection: &Connection, sent: &Result<(Receipt, Message), Refusal>) {
        let line = || {
            let client = connection.peer().ok().flatten();
            let client = client.map_or("a client".into(), |peer| peer.to_string());
            let (receipt, Message { tensors, .. }) = match sent {
                Ok(sent) => sent,
                Err(refusal) => return format!("{client} could not attach: {}", refusal.reason),
            };
            let bytes: usize = distinct(tensors).0.into_iter().map(Tensor::nbytes).sum();
            let (count, copies) = (tensors.len(), receipt.copies.len());
            format!("{client} attached: tensors={count} bytes={bytes} copies={copies}")
        };
        self.log(line);
    }

    fn weights(&self, names: Option<Vec<String>>) -> Result<Message, Refusal> {
        let Checkpoint { tensors, metadata, .. } = &*self.checkpoint();
        let names = names.unwrap_or_else(|| tensors.keys().cloned().collect());
        let find = |name: &String| {
            tensors.get(name).cloned().ok_or_else(|| Refusal {
                reason: format!("it has no tensor {name:?}"),
                missing: Some(name.clone()),
            })
        };
        let chosen = names.iter().map(find).collect::<Result<_, _>>()?;
        let reply = Reply::Weights { names, metadata: metadata.clone() };
        Ok(encode(&reply, chosen)?)
    }
}

/// Tells the client why it is refused. A failure is ignored, since the client may be gone.
fn refuse(connection: &Connection, refusal: Refusal) {
    let _ = encode(&Reply::Error(refusal), Vec::new()).and_then(|it| connection.try_send(&it));
}
