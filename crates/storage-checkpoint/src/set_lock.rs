//! Makes the saves of one sharded checkpoint take turns, since each removes the files of others.
//!
//! The lock is on a file, because NFS does not share a lock on a folder between machines.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use storage_os::{CloseOnFork, delay_fork};

use crate::temp_names::has_name;

pub(crate) struct SetLock {
    path: PathBuf,
    /// A forked child's copy would keep the lock after this process is killed.
    _held: CloseOnFork,
}

impl SetLock {
    /// Takes the lock at `path`, unless another save has it. A killed save's file is taken over.
    pub fn try_take(path: &Path) -> io::Result<Option<Self>> {
        let mut options = File::options();
        options.read(true).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
        let _no_fork = delay_fork();
        let file = match options.clone().write(true).create(true).open(path) {
            // The file may be another user's.
            Err(cause) if cause.kind() == ErrorKind::PermissionDenied => {
                options.open(path).map_err(|_| cause)?
            }
            outcome => outcome?,
        };
        // Any other error means that the file system has no locks, and must not stop every save.
        let is_taken = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
        // The last holder may have removed the file after it was opened here.
        let is_ours = !is_taken && has_name(&file, path);
        Ok(is_ours.then(|| Self { path: path.into(), _held: CloseOnFork::new(file.into()) }))
    }
}

impl Drop for SetLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
