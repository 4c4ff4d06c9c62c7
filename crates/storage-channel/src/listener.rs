//! Connections by socket path.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use storage_core::internal::LongWait;
use storage_os::{Backoff, CloseOnFork, delay_fork};

use crate::connection::refuse;
use crate::peer::{self, Introduction, UNKNOWN_USER};
use crate::socket_file::{self, SocketFile, new_socket};
use crate::wait::Deadline;
use crate::{Connection, Error, Options, Peer, Result, socket};

/// How long a listener waits for the first packet of a client whose user it can learn only from that.
/// A client sends it straight after connecting.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
/// How many clients may wait to be accepted.
const BACKLOG: i32 = 4096;

/// Listens at `path` with the default [`Options`].
///
/// ```
/// use storage_channel::{Message, connect, listen};
///
/// let path = std::env::temp_dir().join(format!("frames-{}.sock", std::process::id()));
/// let listener = listen(&path)?;
///
/// // In another program:
/// connect(&path)?.send(&Message::new("hello", []))?;
///
/// assert_eq!(listener.accept()?.recv()?.payload, b"hello");
/// # Ok::<(), storage_channel::Error>(())
/// ```
pub fn listen(path: impl AsRef<Path>) -> Result<Listener> {
    Options::new().listen(path)
}

/// Connects to the listener at `path` with the default [`Options`]. [`listen`] has an example.
pub fn connect(path: impl AsRef<Path>) -> Result<Connection> {
    Options::new().connect(path)
}

/// Accepts connections at a socket path, which it removes when dropped.
///
/// It admits only its own user unless told otherwise, and does not work in a forked child.
#[derive(Debug)]
pub struct Listener {
    /// The file is dropped first: once the socket is closed, the path may be another listener's.
    file: Option<SocketFile>,
    socket: CloseOnFork,
    options: Options,
    kernel_names_peers: bool,
    is_closed: AtomicBool,
}

/// Where a listener is.
#[derive(Clone, Copy)]
pub(crate) enum Place<'a> {
    File(&'a Path),
    Abstract(&'a str),
}

impl<'a> Place<'a> {
    fn connect(self, socket: BorrowedFd<'_>) -> Result<(), Errno> {
        match self {
            Self::File(path) => socket_file::connect(socket, path),
            Self::Abstract(name) => {
                net::connect(socket, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)
            }
        }
    }

    /// The place, for messages.
    fn as_path(self) -> &'a Path {
        match self {
            Self::File(path) => path,
            Self::Abstract(name) => Path::new(name),
        }
    }
}

impl Options {
    /// Listens at `path`. A dead listener's socket file is taken over; a live listener's, or any
    /// other file, is an error.
    pub fn listen(&self, path: impl AsRef<Path>) -> Result<Listener> {
        self.check()?;
        let (path, socket) = (path.as_ref(), new_socket(SocketType::SEQPACKET)?);
        let file = SocketFile::bind(socket.fd()?, path, self.admits_others())
            .map_err(|reason| Error::CannotListen { path: path.to_owned(), reason })?;
        self.listen_on(socket, Some(file))
    }

    /// Listens at a name in the abstract namespace. Every user can reach it, to be admitted or not.
    pub(crate) fn listen_abstract(&self, name: &str) -> Result<Listener> {
        let socket = new_socket(SocketType::SEQPACKET)?;
        let fd = socket.fd()?;
        SocketAddrUnix::new_abstract_name(name.as_bytes())
            .and_then(|address| net::bind(fd, &address))
            .map_err(|cause| Error::os("bind", cause))?;
        self.listen_on(socket, None)
    }

    fn listen_on(&self, socket: CloseOnFork, file: Option<SocketFile>) -> Result<Listener> {
        let kernel_names_peers = peer::kernel_names_peers(socket.fd()?);
        net::listen(socket.fd()?, BACKLOG).map_err(|cause| Error::os("listen", cause))?;
        Ok(Listener {
            file,
            socket,
            options: self.clone(),
            kernel_names_peers,
            is_closed: false.into(),
        })
    }

    /// Connects to the listener at `path`, and fails at once if there is none. This does not wait
    /// for `accept`. The listener must be of this user, of root, or of an allowed user.
    pub fn connect(&self, path: impl AsRef<Path>) -> Result<Connection> {
        self.connect_until(Place::File(path.as_ref()), Duration::MAX, false)
    }

    /// Like [`Options::connect`], but waits up to `timeout` for a listener to appear.
    pub fn connect_timeout(&self, path: impl AsRef<Path>, timeout: Duration) -> Result<Connection> {
        self.connect_until(Place::File(path.as_ref()), timeout, true)
    }

    pub(crate) fn connect_until(
        &self,
        place: Place<'_>,
        timeout: Duration,
        awaits: bool,
    ) -> Result<Connection> {
        self.check()?;
        let socket = new_socket(SocketType::SEQPACKET)?;
        let (fd, path) = (socket.fd()?, place.as_path());
        let mut deadline = Deadline::new(timeout, self.interruptible);
        let (mut pauses, mut wait) = (Backoff::default(), LongWait::default());
        let kernel_names_peers = peer::kernel_names_peers(fd);
        if !kernel_names_peers {
            // The listener may accept and greet this client before it has started.
            peer::note_senders(fd);
        }
        let mut file_owner = None;
        let mut connect = || match place {
            Place::File(path) if !kernel_names_peers => {
                socket_file::connect_and_find_owner(fd, path).map(|user| file_owner = Some(user))
            }
            _ => place.connect(fd),
        };
        while let Err(mut cause) = connect() {
            if cause == Errno::NOENT && socket_file::has_too_long_a_name(fd, path) {
                cause = Errno::NAMETOOLONG;
            }
            let may_appear = awaits && matches!(cause, Errno::NOENT | Errno::CONNREFUSED);
            match deadline.left() {
                Some(_) if may_appear || cause == Errno::AGAIN => {
                    wait.note(format_args!("no listener takes a client at {}", path.display()));
                    deadline.pause(pauses.step())?;
                }
                None if cause == Errno::AGAIN => return Err(Error::Timeout),
                _ if cause == Errno::MFILE => return Err(Error::os("connect", cause)),
                _ => return Err(Error::NoListener { path: path.to_owned(), cause: cause.into() }),
            }
        }
        // An abstract name has no owner. Its only clients are redeemers, which lend nothing.
        let (user, introduction) = match kernel_names_peers {
            true => Peer::of_connected(fd).map(|it| (Some(it.user), Introduction::Known(it)))?,
            false => (file_owner, Introduction::UncheckedListener),
        };
        match user.filter(|&user| !self.trusts_listener(user)) {
            Some(user) => Err(Error::Refused { user, by: "connecting end" }),
            None => Connection::over(self, || Ok((socket, introduction))),
        }
    }
}

impl Listener {
    /// Waits for a connection.
    pub fn accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::MAX)
    }

    /// Waits up to `timeout` for a connection; zero only looks. Under a gVisor that does not tell
    /// who a client is, a silent one can make this return up to 2 s late.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        let mut deadline = Deadline::new(timeout, self.options.interruptible);
        while !self.is_closed.load(SeqCst) {
            if deadline.poll(self.poll_fd()?, PollFlags::IN)? {
                if self.is_closed.load(SeqCst) {
                    break;
                }
                match Connection::over(&self.options, || self.next_admitted()) {
                    Err(Error::Timeout) => {}
                    outcome => return outcome,
                }
            }
            deadline.left().ok_or(Error::Timeout)?;
        }
        Err(Error::Closed)
    }

    /// Fails with `Timeout` if no client is waiting, or the next one is refused.
    fn next_admitted(&self) -> Result<(CloseOnFork, Introduction)> {
        // gVisor takes the client off the backlog before it finds that there is no descriptor for it.
        if socket::may_lose_descriptors(self.poll_fd()?) {
            return Err(Error::os("accept", Errno::MFILE));
        }
        let guard = delay_fork();
        let socket = match net::accept_with(self.poll_fd()?, SocketFlags::CLOEXEC) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Err(Error::Timeout),
            outcome => CloseOnFork::new(outcome.map_err(|cause| Error::os("accept", cause))?),
        };
        drop(guard);
        let peer = match self.kernel_names_peers {
            true => Some(Peer::of_connected(socket.fd()?)?),
            false if self.options.admits(UNKNOWN_USER) => {
                return Ok((socket, Introduction::Anyone));
            }
            false => await_greeting(socket.fd()?)?,
        };
        match peer {
            Some(peer) if self.options.admits(peer.user) => Ok((socket, Introduction::Known(peer))),
            _ => {
                let who = peer.map_or("a client of no known user".into(), |peer| peer.to_string());
                tracing::info!(target: "tensorlend::connection", "{who} is not admitted");
                refuse(socket.fd()?, peer.map_or(UNKNOWN_USER, |peer| peer.user));
                Err(Error::Timeout)
            }
        }
    }

    /// A descriptor that is readable while a connection is waiting. A copy of it also becomes
    /// readable when the listener is dropped.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.socket.fd().map_err(|_| storage_core::Error::inherited("listener").into())
    }

    /// The absolute path of the socket.
    pub fn path(&self) -> &Path {
        self.file.as_ref().map_or(Path::new(""), SocketFile::path)
    }

    /// Removes the path and turns away the clients that wait, as dropping does. Every accept then
    /// fails with [`Error::Closed`], on any thread. Connections that were accepted go on.
    pub fn close(&self) {
        let Ok(socket) = self.socket.fd() else { return };
        if self.is_closed.swap(true, SeqCst) {
            return;
        }
        // No client may join the backlog after it has been emptied.
        let _ = net::shutdown(socket, net::Shutdown::Both);
        let _ = (0..=BACKLOG).try_for_each(|_| {
            let _guard = delay_fork();
            net::accept_with(socket, SocketFlags::CLOEXEC).map(drop)
        });
        self.wake_pollers();
        self.file.iter().for_each(SocketFile::remove);
    }

    /// Makes the socket readable for good, and returns whether it has.
    pub(crate) fn wake_pollers(&self) -> bool {
        let Ok(socket) = self.socket.fd() else { return false };
        // gVisor cannot shut a listening socket down, so there a last client wakes them.
        let call = || {
            let client = new_socket(SocketType::SEQPACKET).ok()?;
            let connected = match &self.file {
                Some(file) => socket_file::connect(client.get()?, file.path()),
                None => net::connect(client.get()?, &net::getsockname(socket).ok()?),
            };
            Some(matches!(connected, Ok(()) | Err(Errno::AGAIN)))
        };
        net::shutdown(socket, net::Shutdown::Both).is_ok() || call() == Some(true)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // The path of a closed listener may be another's by now.
        if !*self.is_closed.get_mut() {
            self.wake_pollers();
        }
    }
}

/// The sender of a new client's first packet, if that comes in time and names one.
fn await_greeting(socket: BorrowedFd<'_>) -> Result<Option<Peer>> {
    peer::note_senders(socket);
    let mut deadline = Deadline::new(GREETING_TIMEOUT, false);
    loop {
        match peer::first_sender(socket) {
            Err(Error::Timeout) if deadline.left().is_none() => return Ok(None),
            Err(Error::Timeout) => _ = deadline.poll(socket, PollFlags::IN)?,
            found => return found,
        }
    }
}

/// How many connections a process keeps at one end, so that they take at most one in `share` of
/// its descriptors.
pub(crate) fn connection_limit(share: u64) -> usize {
    (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / share).clamp(1, 1024) as usize
}
