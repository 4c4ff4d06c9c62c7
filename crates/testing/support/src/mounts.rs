//! Makes every file system answer as a mount of an object store would, in the calling thread and
//! what it starts.

use libc::{EINVAL, ENOSYS, ENOTSUP, EPERM};
use seccompiler::SeccompCmpOp::MaskedEq;

use crate::os::{refuse, refuse_each, when};

fn refuse_all(calls: &[i64], errno: i32) {
    refuse_each(calls.iter().map(|&call| (call, Vec::new())).collect(), errno);
}

/// Fails `ftruncate` and `fallocate`. No pool can grow afterwards.
pub fn refuse_resizing() {
    refuse_all(&[libc::SYS_ftruncate, libc::SYS_fallocate], EPERM);
}

/// Fails every write to a given offset.
pub fn refuse_positioned_writes() {
    refuse_all(&[libc::SYS_pwrite64, libc::SYS_pwritev, libc::SYS_pwritev2], EINVAL);
}

/// Fails every rename.
pub fn refuse_renames() {
    refuse_all(&[libc::SYS_renameat2], ENOSYS);
    #[cfg(target_arch = "x86_64")]
    refuse_all(&[libc::SYS_rename, libc::SYS_renameat], ENOSYS);
    // The `libc` crate has no name for `renameat` there.
    #[cfg(target_arch = "aarch64")]
    refuse_all(&[38], ENOSYS);
}

/// Fails hard links.
pub fn refuse_links() {
    refuse_all(&[libc::SYS_linkat], EPERM);
}

/// Fails `O_TMPFILE`.
pub fn refuse_nameless_files() {
    let flag = libc::O_TMPFILE;
    refuse(libc::SYS_openat, when(&[(2, MaskedEq(flag as u64), flag)]), ENOTSUP);
}

/// Fails `flock`.
pub fn refuse_locks() {
    refuse_all(&[libc::SYS_flock], ENOSYS);
}
