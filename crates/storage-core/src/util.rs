//! Helpers that the sibling crates share.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd};
use std::path::PathBuf;

use bytemuck::Zeroable;
use rustix::process::{Resource, getrlimit};

use crate::{Error, Result};

/// A buffer of `len` zeroes. Its size often comes from a peer or a file, so failing to get it is no
/// reason to abort.
pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::os("allocating a buffer", ErrorKind::OutOfMemory))
}

/// Says why a file cannot have `len` bytes. Trying it would end the process with SIGXFSZ.
pub fn check_file_size(len: u64) -> io::Result<()> {
    match getrlimit(Resource::Fsize).current {
        Some(limit) if limit < len => {
            let why =
                format!("it needs {len} bytes and RLIMIT_FSIZE is {limit}; raise `ulimit -f`");
            Err(io::Error::new(ErrorKind::FileTooLarge, why))
        }
        _ => Ok(()),
    }
}

/// A path that opens the file of `fd` again, whether or not it has a name.
pub fn descriptor_path(fd: &impl AsFd) -> PathBuf {
    // `/proc/self` lists no descriptors once the main thread has exited.
    format!("/proc/thread-self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// The words of the cause of `error`, if it has one. libloading keeps the dynamic loader's there.
pub fn reason_of(error: &dyn std::error::Error) -> String {
    error.source().unwrap_or(error).to_string()
}

/// Pushes what `make` returns. Unlike `push` it makes room first, so that a large value is built in
/// place: reading one back from the stack stalls on the stores that have just written it.
#[inline(always)]
#[allow(unsafe_code, reason = "initialises in place")]
pub(crate) fn push_with<T>(values: &mut Vec<T>, make: impl FnOnce() -> T) {
    values.reserve(1);
    values.spare_capacity_mut()[0].write(make());
    // SAFETY: the element after the last has just been written.
    unsafe { values.set_len(values.len() + 1) };
}
