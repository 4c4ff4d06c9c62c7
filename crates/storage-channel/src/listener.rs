//! Connections by socket path.

use std::fs::{self, File, Permissions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use storage_core::faults::Step;
use storage_core::process::{Backoff, LocalFd, delay_fork};

use crate::connection::refuse;
use crate::wait::Patience;
use crate::{Connection, Error, Options, Result};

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
    socket: LocalFd,
    path: PathBuf,
    inode: u64,
    options: Options,
}

impl Options {
    /// Listens at `path`. A dead listener's socket file is taken over; a live listener's, or any
    /// other file, is an error.
    pub fn listen(&self, path: impl AsRef<Path>) -> Result<Listener> {
        self.check()?;
        let given = path.as_ref();
        let cannot = |reason: String| Error::CannotListen { path: given.to_owned(), reason };
        let path = path::absolute(given).map_err(|cause| cannot(cause.to_string()))?;
        let address = Address::of(&path).map_err(|cause| cannot(cause.to_string()))?;
        let socket = new_socket(SocketType::SEQPACKET)?;
        if net::bind(socket.get()?, &address.address).is_err() {
            take_over(socket.get()?, &path, &address).map_err(cannot)?;
        }
        let inode = fs::symlink_metadata(&path).map_err(|cause| cannot(cause.to_string()))?.ino();
        let listener = Listener { socket, path, inode, options: self.clone() };
        if self.admits_others() {
            fs::set_permissions(&listener.path, Permissions::from_mode(0o666))
                .map_err(|cause| cannot(cause.to_string()))?;
        }
        Step::SocketBound.reached();
        net::listen(listener.socket.get()?, 4096).map_err(|cause| Error::os("listen", cause))?;
        Ok(listener)
    }

    /// Connects to the listener at `path`, and fails at once if there is none. This does not wait
    /// for `accept`. The listener must be of this user, of root, or of an allowed user.
    pub fn connect(&self, path: impl AsRef<Path>) -> Result<Connection> {
        self.connect_until(path.as_ref(), Duration::MAX, false)
    }

    /// Like [`Options::connect`], but waits up to `timeout` for a listener to appear.
    pub fn connect_timeout(&self, path: impl AsRef<Path>, timeout: Duration) -> Result<Connection> {
        self.connect_until(path.as_ref(), timeout, true)
    }

    fn connect_until(&self, path: &Path, timeout: Duration, awaits: bool) -> Result<Connection> {
        self.check()?;
        let socket = new_socket(SocketType::SEQPACKET)?;
        let fd = socket.get()?;
        let mut patience = Patience::new(timeout, self.interruptible);
        let mut pauses = Backoff::default();
        while let Err(cause) = Address::of(path).and_then(|to| net::connect(fd, &to.address)) {
            let may_appear = awaits && matches!(cause, Errno::NOENT | Errno::CONNREFUSED);
            match patience.left() {
                Some(_) if may_appear || cause == Errno::AGAIN => patience.pause(pauses.step())?,
                None if cause == Errno::AGAIN => return Err(Error::Timeout),
                _ => return Err(Error::NoListener { path: path.to_owned(), cause: cause.into() }),
            }
        }
        match peer_user(fd)? {
            user if user == 0 || self.admits(user) => Connection::over(self, || Ok(socket)),
            user => Err(Error::Refused { user, by: "connecting end" }),
        }
    }
}

impl Listener {
    /// Waits for a connection.
    pub fn accept(&self) -> Result<Connection> {
        self.accept_timeout(Duration::MAX)
    }

    /// Waits up to `timeout` for a connection; zero only looks.
    pub fn accept_timeout(&self, timeout: Duration) -> Result<Connection> {
        let mut patience = Patience::new(timeout, self.options.interruptible);
        loop {
            if patience.poll(self.poll_fd()?, PollFlags::IN)? {
                match Connection::over(&self.options, || self.next_admitted()) {
                    Err(Error::Timeout) => {}
                    outcome => return outcome,
                }
            }
            patience.left().ok_or(Error::Timeout)?;
        }
    }

    /// `Timeout` if no client is waiting, or the next one is refused.
    fn next_admitted(&self) -> Result<LocalFd> {
        let _delay = delay_fork();
        let socket = match net::accept_with(self.poll_fd()?, SocketFlags::CLOEXEC) {
            Err(Errno::AGAIN | Errno::CONNABORTED) => return Err(Error::Timeout),
            outcome => outcome.map_err(|cause| Error::os("accept", cause))?,
        };
        let user = peer_user(socket.as_fd())?;
        if !self.options.admits(user) {
            refuse(socket.as_fd(), user);
            return Err(Error::Timeout);
        }
        Ok(LocalFd::new(socket))
    }

    /// A descriptor that is readable while a connection is waiting.
    pub fn poll_fd(&self) -> Result<BorrowedFd<'_>> {
        self.socket.get().map_err(|_| storage_core::Error::inherited("listener").into())
    }

    /// The absolute path of the socket.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let is_ours =
            || fs::symlink_metadata(&self.path).is_ok_and(|file| file.ino() == self.inode);
        if self.socket.get().is_ok() && is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn new_socket(kind: SocketType) -> Result<LocalFd> {
    let _delay = delay_fork();
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, kind, flags, None);
    Ok(LocalFd::new(socket.map_err(|cause| Error::os("socket", cause))?))
}

fn peer_user(socket: BorrowedFd<'_>) -> Result<u32> {
    // rustix's `UCred` insists on a process id, which a peer in another PID namespace lacks.
    let credentials =
        nix::sys::socket::getsockopt(&socket, nix::sys::socket::sockopt::PeerCredentials);
    Ok(credentials.map_err(|cause| Error::os("SO_PEERCRED", cause))?.uid())
}

/// A socket address for a path of any length.
struct Address {
    address: SocketAddrUnix,
    _directory: Option<OwnedFd>,
}

impl Address {
    fn of(path: &Path) -> Result<Self, Errno> {
        match (SocketAddrUnix::new(path), path.parent().zip(path.file_name())) {
            (Err(Errno::NAMETOOLONG), Some((parent, name))) => {
                let flags = rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC;
                let directory = rustix::fs::open(parent, flags, rustix::fs::Mode::empty())?;
                let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
                let address = SocketAddrUnix::new(short.join(name))?;
                Ok(Self { address, _directory: Some(directory) })
            }
            (address, _) => Ok(Self { address: address?, _directory: None }),
        }
    }
}

/// Binds in place of a dead listener, or says why not.
fn take_over(socket: BorrowedFd<'_>, path: &Path, address: &Address) -> Result<(), String> {
    let _turn = lock_directory(path)?;
    if let Ok(file) = fs::symlink_metadata(path) {
        if !file.file_type().is_socket() {
            return Err("it exists and is not a socket".into());
        }
        // A datagram socket learns whether anything is bound there without connecting to it.
        let probe = new_socket(SocketType::DGRAM).map_err(|error| error.to_string())?;
        let probe = probe.get().map_err(|error| error.to_string())?;
        match net::connect(probe.as_fd(), &address.address) {
            Err(Errno::CONNREFUSED) => fs::remove_file(path).map_err(|cause| cause.to_string())?,
            Ok(()) | Err(Errno::PROTOTYPE) => return Err("a live listener is there".into()),
            Err(Errno::NOENT) => {}
            Err(cause) => return Err(cause.to_string()),
        }
    }
    Step::SocketRemoved.reached();
    net::bind(socket, &address.address).map_err(|cause| match cause {
        Errno::ADDRINUSE => "a live listener is there".into(),
        _ => cause.to_string(),
    })
}

/// Keeps two successors from removing each other's socket. A lock file would be left behind.
fn lock_directory(path: &Path) -> Result<Option<DirectoryLock>, String> {
    let Some(directory) = path.parent().and_then(|parent| File::open(parent).ok()) else {
        return Ok(None);
    };
    let (deadline, mut pauses) = (Instant::now() + Duration::from_secs(2), Backoff::default());
    while let Err(fs::TryLockError::WouldBlock) = directory.try_lock() {
        if !pauses.sleep(Some(deadline)) {
            return Err("another process keeps its directory locked".into());
        }
    }
    Ok(Some(DirectoryLock(directory)))
}

/// Unlocks by name, since a forked child's copy of the descriptor would keep the lock.
struct DirectoryLock(File);

impl Drop for DirectoryLock {
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}
