//! The lock under which a listener replaces a dead one's socket, so that two successors cannot
//! remove each other's.
//!
//! A lock file would be left behind, so each name has a byte of its directory. A directory takes
//! only read locks: a process locks the byte, and has its turn if no other has locked it too.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;
use siphasher::sip::SipHasher24;
use storage_os::{Backoff, CloseOnFork, delay_fork};

const LONGEST_WAIT: Duration = Duration::from_secs(2);

/// Locks `path` until the result is dropped. `None` if its directory cannot be opened.
pub(crate) fn lock(path: &Path) -> Result<Option<CloseOnFork>, String> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(None) };
    let (deadline, mut pauses) = (Instant::now() + LONGEST_WAIT, Backoff::default());
    loop {
        let guard = delay_fork();
        let Ok(directory) = File::open(parent) else { return Ok(None) };
        let directory = CloseOnFork::new(directory.into());
        drop(guard);
        if directory.get().is_some_and(|directory| try_lock(directory, name)) {
            return Ok(Some(directory));
        }
        drop(directory);
        if !pauses.sleep(Some(deadline)) {
            return Err("another process keeps it or its directory locked".into());
        }
    }
}

/// Release 0.1.0 locks the whole directory, as this one does where its bytes cannot be locked.
fn try_lock(directory: BorrowedFd<'_>, name: &OsStr) -> bool {
    let whole = match is_sole_locker(directory, name) {
        Ok(false) => return false,
        Ok(true) => FlockOperation::NonBlockingLockShared,
        Err(_) => FlockOperation::NonBlockingLockExclusive,
    };
    flock(directory, whole) != Err(Errno::WOULDBLOCK)
}

fn is_sole_locker(directory: BorrowedFd<'_>, name: &OsStr) -> nix::Result<bool> {
    let l_start = (SipHasher24::new().hash(name.as_bytes()) >> 33) as _;
    let byte = |kind: i32| {
        let (l_type, l_whence) = (kind as _, libc::SEEK_SET as _);
        libc::flock { l_type, l_whence, l_start, l_len: 1, l_pid: 0 }
    };
    fcntl(directory, FcntlArg::F_OFD_SETLK(&byte(libc::F_RDLCK)))?;
    let mut other = byte(libc::F_WRLCK);
    fcntl(directory, FcntlArg::F_OFD_GETLK(&mut other))?;
    Ok(i32::from(other.l_type) == libc::F_UNLCK)
}
