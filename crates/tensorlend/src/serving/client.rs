//! The client of a checkpoint server.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use storage_channel::{Connection, Error as ChannelError, Message, Options};
use storage_core::{Sharing, Tensor, host};

use super::Status;
use super::protocol::{Refusal, Reply, Request, encode};
use crate::{Error, Result};

/// A server's weights. They outlive the server, unless their route's caveat says otherwise.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attached {
    /// The tensors by name.
    pub tensors: BTreeMap<String, Tensor>,
    /// The checkpoint's `__metadata__`.
    pub metadata: BTreeMap<String, String>,
    /// The names of the tensors that could not be lent, and were copied.
    pub copied: Vec<String>,
    /// Why the first tensor in `copied` was copied.
    pub copy_reason: Option<String>,
}

/// Borrows the weights of the [`Server`](super::Server) at `socket`, and waits if it is still
/// loading. [`Attacher`] has the options.
pub fn attach(socket: impl AsRef<Path>) -> Result<Attached> {
    Attacher::new().attach(socket)
}

/// Options for attaching to a server, or asking for its status.
///
/// ```no_run
/// use std::time::Duration;
///
/// let attacher = tensorlend::Attacher::new().timeout(Duration::from_secs(30));
/// let embeddings = attacher.names(["wte.weight"]).attach("/run/gpt2.sock")?.tensors;
/// # Ok::<(), tensorlend::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Attacher {
    options: Options,
    timeout: Option<Duration>,
    names: Option<Vec<String>>,
    is_copy_on_write: bool,
    is_strict: bool,
}

impl Attacher {
    /// Returns the default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the connection's options, such as the users whose servers are trusted.
    pub fn options(mut self, options: Options) -> Self {
        self.options = options;
        self
    }

    /// Waits this long, and no longer, for the server to appear and to answer. By default a
    /// missing server is an error at once, and a live one is waited for.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Borrows only these tensors, each of which must exist: see [`Error::NoTensor`].
    pub fn names(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.names = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Makes frozen host tensors writable. A page is copied at its first write, which no other
    /// attach sees. Tensors on other devices stay frozen.
    pub fn copy_on_write(mut self, enabled: bool) -> Self {
        self.is_copy_on_write = enabled;
        self
    }

    /// Fails if a tensor arrives as a copy.
    pub fn strict(mut self, strict: bool) -> Self {
        self.is_strict = strict;
        self
    }

    /// Borrows the weights of the server at `socket`.
    pub fn attach(&self, socket: impl AsRef<Path>) -> Result<Attached> {
        let call =
            Call::start(self, socket.as_ref(), &Request::Attach { names: self.names.clone() })?;
        let ahead = storage_core::internal::MapAhead::start();
        let (Reply::Weights { names, metadata }, Message { mut tensors, copied, .. }) =
            call.reply()?
        else {
            return Err(call.unexpected_reply());
        };
        if names.len() != tensors.len() {
            return Err(call.unexpected_reply());
        }
        let copy_reason = (!copied.is_empty()).then(|| match call.reply() {
            Ok((Reply::Copied { reason }, _)) => reason,
            _ => "the server did not say".into(),
        });
        if let Some(reason) = copy_reason.as_ref().filter(|_| self.is_strict) {
            return Err(call.failure(format!("strict mode refuses its copies: {reason}")));
        }
        if self.is_copy_on_write {
            make_private(&mut tensors)?;
        }
        // The connection closes first, because unmapping its rings would wait for `ahead`.
        drop(call);
        ahead.map(tensors.iter().map(Tensor::storage));
        let copied = copied.into_iter().filter_map(|at| names.get(at).cloned()).collect();
        let tensors = names.into_iter().zip(tensors).collect();
        Ok(Attached { tensors, metadata, copied, copy_reason })
    }

    /// Asks the server at `socket` for its tensors, clients and memory, and borrows nothing.
    pub fn status(&self, socket: impl AsRef<Path>) -> Result<Status> {
        let call = Call::start(self, socket.as_ref(), &Request::Status {})?;
        match call.reply()? {
            (Reply::Status(status), _) => Ok(status),
            _ => Err(call.unexpected_reply()),
        }
    }
}

/// Replaces each frozen host tensor by a writable view, whose writes no other view sees.
pub fn make_private(tensors: &mut [Tensor]) -> storage_core::Result<()> {
    let is_frozen_host =
        |it: &&mut Tensor| it.device().is_host() && it.storage().sharing() == Sharing::Frozen;
    let chosen: Vec<_> = tensors.iter_mut().filter(is_frozen_host).collect();
    let views = host::copy_on_write(chosen.iter().map(|tensor| tensor.storage()))?;
    for (tensor, view) in chosen.into_iter().zip(views) {
        let (shape, strides) = (tensor.shape(), tensor.strides());
        *tensor = Tensor::strided(view, tensor.dtype(), shape, strides, tensor.offset())?;
    }
    Ok(())
}

/// One request in progress.
struct Call<'a> {
    connection: Connection,
    socket: &'a Path,
    deadline: Option<Instant>,
}

impl<'a> Call<'a> {
    fn start(attacher: &Attacher, socket: &'a Path, request: &Request) -> Result<Self> {
        let deadline = attacher.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        let connection = match attacher.timeout {
            Some(timeout) => attacher.options.connect_timeout(socket, timeout)?,
            None => attacher.options.connect(socket)?,
        };
        let call = Self { connection, socket, deadline };
        match call.connection.send_timeout(&encode(request, Vec::new())?, call.time_left()) {
            // A server that hung up may have said why first.
            Ok(_) | Err(ChannelError::Closed) => Ok(call),
            Err(error) => Err(error.into()),
        }
    }

    fn time_left(&self) -> Duration {
        self.deadline.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()))
    }

    fn reply(&self) -> Result<(Reply, Message)> {
        let message = match self.connection.recv_timeout(self.time_left()) {
            Err(ChannelError::Closed) => {
                return Err(self.failure("it closed or exited before it answered".into()));
            }
            outcome => outcome?,
        };
        match serde_json::from_slice(&message.payload) {
            Ok(Reply::Error(Refusal { missing: Some(tensor), .. })) => {
                Err(Error::NoTensor { path: self.socket.into(), tensor })
            }
            Ok(Reply::Error(Refusal { reason, .. })) => Err(self.failure(reason)),
            Ok(reply) => Ok((reply, message)),
            Err(_) => Err(self.unexpected_reply()),
        }
    }

    fn failure(&self, reason: String) -> Error {
        Error::Server { path: self.socket.into(), reason }
    }

    fn unexpected_reply(&self) -> Error {
        self.failure("its answer is not a checkpoint server's".into())
    }
}
