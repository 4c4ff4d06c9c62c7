//! The checkpoint server, as its program sees it: starting, reloading and stopping.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;
use std::{fmt, mem};

use storage_channel::Listener;
use storage_checkpoint::{Checkpoint, Loader};
use storage_os::{CloseOnFork, Generation};

use super::Status;
use super::capacity::shorten_backlog;
use super::notice::Notice;
use super::service::{Log, Service};
use super::status::weight_bytes;
use crate::Result;

/// Loads `checkpoint` into sealed host memory and serves it at `socket`. For another device or
/// other options, and for tensors [from memory](super::snapshot()), use [`Server::start`].
pub fn serve(checkpoint: impl AsRef<Path>, socket: impl AsRef<Path>) -> Result<Server> {
    // Listening comes before the load, so that a taken path fails at once and early clients wait.
    let listener = storage_channel::listen(socket)?;
    shorten_backlog(&listener);
    Server::start(listener, Loader::new().sealed(true).load(checkpoint)?)
}

/// Like [`Server::start`], for a process that only serves, and ends in good order on SIGTERM. Such a
/// process may have a `log` of its own, since its `tracing` subscriber is its host's.
pub fn start_dedicated(
    listener: Listener,
    checkpoint: Checkpoint,
    log: Option<Log>,
) -> Result<Server> {
    Server::launch(listener, checkpoint, log, true)
}

/// Lends a checkpoint to every process that [attaches](crate::attach), from background threads.
///
/// Dropping it removes the socket and ends the attaches in progress. Clients keep what they have.
#[must_use = "dropping it stops the server"]
pub struct Server {
    checkpoint: Arc<Checkpoint>,
    /// What a reload reads. It is absolute, because the program may change its directory.
    source: Option<PathBuf>,
    service: Arc<Service>,
    acceptor: Option<JoinHandle<()>>,
    generation: Generation,
    notice: Notice,
    _posted: CloseOnFork,
}

impl Server {
    /// Serves `checkpoint` to whoever `listener` admits. Load it [sealed](Loader::sealed) or make it
    /// by [`snapshot`](super::snapshot()), unless the clients may be trusted not to write it.
    pub fn start(listener: Listener, checkpoint: Checkpoint) -> Result<Self> {
        Self::launch(listener, checkpoint, None, false)
    }

    fn launch(
        listener: Listener,
        checkpoint: Checkpoint,
        log: Option<Log>,
        is_dedicated: bool,
    ) -> Result<Self> {
        shorten_backlog(&listener);
        let source = path::absolute(&checkpoint.path).ok();
        let notice = Notice {
            socket: listener.path().display().to_string(),
            checkpoint: source.as_ref().map(|it| it.display().to_string()),
            tensors: checkpoint.tensors.len(),
            bytes: weight_bytes(&checkpoint),
            is_dedicated,
            reload_error: None,
        };
        let (_posted, checkpoint) = (notice.post()?, Arc::new(checkpoint));
        let (service, acceptor) = Service::start(listener, checkpoint.clone(), log)?;
        let (acceptor, generation) = (Some(acceptor), Generation::current());
        Ok(Self { checkpoint, source, service, acceptor, generation, notice, _posted })
    }

    /// The checkpoint that is being served.
    pub fn checkpoint(&self) -> &Checkpoint {
        &self.checkpoint
    }

    /// Reports the server's tensors, clients and memory.
    pub fn status(&self) -> Status {
        Status::of(&self.checkpoint, self.service.attaches())
    }

    /// Has `loader` read the checkpoint's path again, and gives the result to later attaches.
    ///
    /// The old weights are served during the load, and stay if it fails. Clients keep what they
    /// have, and the old weights are freed when the last of them lets go.
    pub fn reload(&mut self, loader: &Loader) -> Result<()> {
        if !self.generation.is_current() {
            return Err(storage_core::Error::inherited("server").into());
        }
        let outcome = self.load_again(loader).map(|checkpoint| {
            (self.notice.tensors, self.notice.bytes) =
                (checkpoint.tensors.len(), weight_bytes(&checkpoint));
            let checkpoint = Arc::new(checkpoint);
            self.service.replace(checkpoint.clone());
            self.checkpoint = checkpoint;
        });
        self.notice.reload_error = outcome.as_ref().err().map(ToString::to_string);
        // Without a descriptor for a new notice, `ps` shows the old one.
        if let Ok(posted) = self.notice.post() {
            self._posted = posted;
        }
        self.service.log(|| match &self.notice {
            Notice { reload_error: Some(why), .. } => {
                format!("could not reload, so the old weights stay: {why}")
            }
            Notice { tensors, bytes, .. } => format!("reloaded: tensors={tensors} bytes={bytes}"),
        });
        outcome
    }

    fn load_again(&self, loader: &Loader) -> Result<Checkpoint> {
        let Some(source) = &self.source else {
            let reason = "its tensors came from memory, not from a file";
            return Err(storage_core::Error::invalid("checkpoint", reason).into());
        };
        Ok(loader.load(source)?)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let Some(acceptor) = self.acceptor.take() else { return };
        // A forked child has no acceptor thread, and must not stop its parent's.
        if !self.generation.is_current() {
            return mem::forget(acceptor);
        }
        if self.service.stop() {
            let _ = acceptor.join();
        }
    }
}

impl fmt::Debug for Server {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Server({})", self.checkpoint.path.display())
    }
}
