//! The command line on a system other than Linux.

use std::ffi::OsString;

/// Says that the command needs Linux, and returns the exit status 1.
pub fn run(
    _args: impl IntoIterator<Item = impl Into<OsString>>,
    _relaunch: impl IntoIterator<Item = impl Into<OsString>>,
) -> u8 {
    eprintln!("tensorlend: unsupported platform: it needs Linux, not {}", std::env::consts::OS);
    1
}
