//! Starts a role in namespaces of its own, yet as a direct child that can be stopped and measured.
//!
//! A launcher makes the namespaces, and clones two siblings into them: an idle process 1, so that
//! the role's children can outlive the role, and then the role.
#![allow(unsafe_code, reason = "calls clone and unshare")]

use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::{env, fs, io, thread};

use rustix::mount::{self, MountFlags, MountPropagationFlags};
use rustix::process::{Pid, getegid, geteuid};
use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::{role, skip_without_namespaces};

const LAUNCHER: &str = "TENSORLEND_TEST_LAUNCHER";

/// Starts `role`, a command that runs this binary. Skips the test where that is not permitted.
pub(crate) fn start(mut role: Command) -> Pid {
    let answer = role.env(LAUNCHER, "1").stderr(Stdio::inherit()).output().unwrap().stdout;
    let answer = String::from_utf8_lossy(&answer);
    let Ok(pid) = answer.trim().parse() else { skip_without_namespaces(answer) };
    for kind in ["user", "pid", "mnt", "ipc", "net"] {
        let theirs = fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
        // A process that has already ended has no namespaces to read.
        assert_ne!(theirs, Some(fs::read_link(format!("/proc/self/ns/{kind}")).unwrap()));
    }
    Pid::from_raw(pid).unwrap()
}

/// If this process is a launcher, starts the role, prints its process id and exits.
pub(crate) fn launch() {
    if env::var_os(LAUNCHER).is_none() {
        return;
    }
    match enter_namespaces().and_then(|()| sibling(idle)).and_then(|_| sibling(become_role)) {
        Ok(pid) => println!("{pid}"),
        Err(cause) => print!("{cause}"),
    }
    process::exit(0);
}

fn enter_namespaces() -> io::Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let kinds = UnshareFlags::NEWUSER
        | UnshareFlags::NEWPID
        | UnshareFlags::NEWNS
        | UnshareFlags::NEWIPC
        | UnshareFlags::NEWNET;
    // SAFETY: the descriptor table is not among the things that are unshared.
    unsafe { unshare_unsafe(kinds) }?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    fs::write("/proc/self/gid_map", format!("{group} {group} 1"))?;
    Ok(mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Runs `body` in a new child of this process's parent.
fn sibling(body: fn() -> !) -> io::Result<libc::c_long> {
    let flags = libc::c_long::from(libc::CLONE_PARENT | libc::SIGCHLD);
    // SAFETY: without a stack this is a fork, of a process with one thread. Neither body relies on
    // the thread id that the C library has cached.
    match unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) } {
        -1 => Err(io::Error::last_os_error()),
        0 => body(),
        pid => Ok(pid),
    }
}

fn idle() -> ! {
    role::die_with_parent();
    // SAFETY: nothing here uses the role's link or the launcher's output again. Ignoring SIGCHLD
    // has the kernel reap the orphans.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_IGN);
        libc::close(libc::STDIN_FILENO);
        libc::close(libc::STDOUT_FILENO);
    }
    loop {
        thread::park();
    }
}

fn become_role() -> ! {
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    mount::mount("proc", "/proc", "proc", flags, None).expect("mounting /proc");
    let cause = role::this_binary(&[]).env_remove(LAUNCHER).stdout(io::stderr()).exec();
    panic!("starting a role: {cause}");
}
