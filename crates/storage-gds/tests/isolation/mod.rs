//! A view of the system in which cuFile can be tried with and without `/proc/modules`.
#![allow(unsafe_code, reason = "mounts in a private namespace")]

use std::ffi::CStr;
use std::os::unix::fs::symlink;
use std::{env, fs, io, ptr};

use test_support::skip_without_namespaces;

fn mount(source: &CStr, target: &CStr, flags: libc::c_ulong) {
    // SAFETY: the strings are C strings.
    let result = unsafe {
        libc::mount(source.as_ptr(), target.as_ptr(), c"tmpfs".as_ptr(), flags, ptr::null())
    };
    assert_eq!(result, 0, "mounting {target:?}: {}", io::Error::last_os_error());
}

/// For this process alone, makes the working directory a tmpfs, since cuFile takes no other file
/// system without udev, and leaves `modules` out of `/proc`.
pub fn isolate() {
    let (user, group) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    // SAFETY: it changes only which mounts this process sees.
    if unsafe { libc::unshare(libc::CLONE_NEWUSER | libc::CLONE_NEWNS) } != 0 {
        skip_without_namespaces(io::Error::last_os_error());
    }
    // Ubuntu lets anyone make the namespace, and then refuses its use.
    fs::write("/proc/self/setgroups", "deny")
        .and_then(|()| fs::write("/proc/self/uid_map", format!("0 {user} 1")))
        .and_then(|()| fs::write("/proc/self/gid_map", format!("0 {group} 1")))
        .unwrap_or_else(|cause| skip_without_namespaces(cause));
    mount(c"none", c"/", libc::MS_REC | libc::MS_PRIVATE);
    for folder in ["proc", "files"] {
        fs::create_dir(folder).unwrap();
    }
    mount(c"/proc", c"proc", libc::MS_BIND | libc::MS_REC);
    mount(c"none", c"/proc", 0);
    mount(c"none", c"files", 0);
    for entry in fs::read_dir(env::current_dir().unwrap().join("proc")).unwrap().flatten() {
        if entry.file_name() != "modules" {
            symlink(entry.path(), std::path::Path::new("/proc").join(entry.file_name())).unwrap();
        }
    }
    env::set_current_dir("files").unwrap();
}
