//! A socket's place in the file system: taking it, opening it to others, and reaching it.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use storage_os::{Backoff, CloseOnFork, Generation, delay_fork, descriptor_path, failpoint};

use crate::{Error, Result, takeover};

/// The mode that marks a file as about to be opened to other users. `bind` applies the umask, so
/// that takes a second step, and a client that comes in between must not think itself shut out.
const UNOPENED: u32 = 0o200;
const OPEN: u32 = 0o666;
/// How long a socket may be bound without listening, where a dead one looks the same.
const TIME_TO_LISTEN: Duration = Duration::from_millis(200);

/// The file of a bound socket, which is removed when the process that made it drops this.
#[derive(Debug)]
pub(crate) struct SocketFile {
    path: PathBuf,
    inode: u64,
    generation: Generation,
    is_removed: AtomicBool,
}

impl SocketFile {
    /// Binds `socket` at `path`, in place of a dead one if need be, or says why not.
    pub fn bind(socket: BorrowedFd<'_>, path: &Path, is_for_others: bool) -> Result<Self, String> {
        let path = path::absolute(path).map_err(|cause| cause.to_string())?;
        let address = Address::of(&path).map_err(|cause| cause.to_string())?;
        if is_for_others {
            // The file takes its mode from the socket. Without the mark, listening still works.
            let _ = rustix::fs::fchmod(socket, Mode::from_raw_mode(UNOPENED));
        }
        if net::bind(socket, &address.address).is_err() {
            take_over(socket, &path, &address)?;
        }
        let inode = fs::symlink_metadata(&path).map_err(|cause| cause.to_string())?.ino();
        let file =
            Self { path, inode, generation: Generation::current(), is_removed: false.into() };
        failpoint("socket bound");
        if is_for_others {
            file.open_to_all().map_err(|cause| cause.to_string())?;
        }
        Ok(file)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Only the first call counts, since a later file at the path may have the same inode number.
    pub fn remove(&self) {
        let is_first = !self.is_removed.swap(true, Ordering::Relaxed);
        let is_ours = || fs::symlink_metadata(&self.path).is_ok_and(|found| self.is(&found));
        if is_first && self.generation.is_current() && is_ours() {
            let _ = fs::remove_file(&self.path);
        }
    }

    fn is(&self, found: &fs::Metadata) -> bool {
        found.ino() == self.inode && found.file_type().is_socket()
    }

    /// Works by descriptor: whoever can write the directory could put a link at the path.
    fn open_to_all(&self) -> io::Result<()> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let found = File::from(rustix::fs::open(&self.path, flags, Mode::empty())?);
        if !self.is(&found.metadata()?) {
            return Err(io::Error::other("another file has taken its place"));
        }
        fs::set_permissions(descriptor_path(&found), Permissions::from_mode(OPEN))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        self.remove();
    }
}

/// Connects to `path`. A file that is about to be opened to others counts as not yet listening.
pub(crate) fn connect(socket: BorrowedFd<'_>, path: &Path) -> Result<(), Errno> {
    let to = Address::of(path)?;
    let attempt = || match net::connect(socket, &to.address) {
        Err(Errno::ACCESS) => Err(match rustix::fs::stat(path) {
            Ok(file) if file.st_mode & 0o777 == UNOPENED => Errno::CONNREFUSED,
            // A new listener has just removed the file.
            Err(Errno::NOENT) => Errno::NOENT,
            _ => Errno::ACCESS,
        }),
        outcome => outcome,
    };
    match attempt() {
        // The file may have been opened between the denial and the look at its mode.
        Err(Errno::ACCESS) => attempt(),
        outcome => outcome,
    }
}

/// Connects to `path`, and returns the user that owns its file. It works by descriptor, so that no
/// other file can take the path in between.
pub(crate) fn connect_and_find_owner(socket: BorrowedFd<'_>, path: &Path) -> Result<u32, Errno> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    connect(socket, &descriptor_path(&file))?;
    Ok(rustix::fs::fstat(&file)?.st_uid)
}

/// Whether no listener could bind at `path`, even once its directory exists. `socket` stands for
/// the descriptor by which a listener would reach that directory.
pub(crate) fn has_too_long_a_name(socket: BorrowedFd<'_>, path: &Path) -> bool {
    let is_too_long =
        |path| matches!(SocketAddrUnix::new::<PathBuf>(path), Err(Errno::NAMETOOLONG));
    path::absolute(path).is_ok_and(is_too_long)
        && path.file_name().is_some_and(|name| is_too_long(descriptor_path(&socket).join(name)))
}

pub(crate) fn new_socket(kind: SocketType) -> Result<CloseOnFork> {
    let _guard = delay_fork();
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = net::socket_with(AddressFamily::UNIX, kind, flags, None);
    Ok(CloseOnFork::new(socket.map_err(|cause| Error::os("socket", cause))?))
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
                let flags = OFlags::PATH | OFlags::CLOEXEC;
                let directory = rustix::fs::open(parent, flags, Mode::empty())?;
                let address = SocketAddrUnix::new(descriptor_path(&directory).join(name))?;
                Ok(Self { address, _directory: Some(directory) })
            }
            (address, _) => Ok(Self { address: address?, _directory: None }),
        }
    }
}

/// Binds in place of a dead listener, or says why not.
fn take_over(socket: BorrowedFd<'_>, path: &Path, address: &Address) -> Result<(), String> {
    let _turn = takeover::lock(path)?;
    remove_if_dead(path)?;
    failpoint("dead socket file removed");
    net::bind(socket, &address.address).map_err(|cause| match cause {
        Errno::ADDRINUSE => "a live listener is there".into(),
        _ => cause.to_string(),
    })
}

/// Removes the socket file at `path`, if there is one and nothing is bound to it, or says why not.
pub(crate) fn remove_if_dead(path: &Path) -> Result<(), String> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    if !file.file_type().is_socket() {
        return Err("it exists and is not a socket".into());
    }
    let address = Address::of(path).map_err(|cause| cause.to_string())?;
    let probe = |kind| {
        let probe = new_socket(kind).map_err(|error| error.to_string())?;
        Ok::<_, String>(net::connect(
            probe.get().ok_or("the process has forked")?,
            &address.address,
        ))
    };
    // A datagram socket learns whether anything is bound there without connecting to it.
    let mut answer = probe(SocketType::DGRAM)?;
    // gVisor refuses it even then, and tells a stream socket of the wrong type even if nothing is.
    // Only a real client learns more, once a listener that has just bound has had time to listen.
    if answer == Err(Errno::CONNREFUSED) {
        answer = probe(SocketType::STREAM)?;
        let (deadline, mut pauses) = (Instant::now() + TIME_TO_LISTEN, Backoff::default());
        if answer == Err(Errno::PROTOTYPE) {
            answer = Err(Errno::CONNREFUSED);
            while answer == Err(Errno::CONNREFUSED) && pauses.sleep(Some(deadline)) {
                answer = probe(SocketType::SEQPACKET)?;
            }
        }
    }
    match answer {
        Err(Errno::CONNREFUSED) => fs::remove_file(path).map_err(|cause| cause.to_string()),
        Ok(()) | Err(Errno::PROTOTYPE | Errno::AGAIN) => Err("a live listener is there".into()),
        Err(Errno::NOENT) => Ok(()),
        Err(cause) => Err(cause.to_string()),
    }
}
