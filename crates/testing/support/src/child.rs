//! Starting, stopping and killing processes.
#![allow(unsafe_code, reason = "calls fork")]

use std::ops::Deref;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::Command;

use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process, waitpid};

use crate::census::Process;
use crate::restrictions::Restriction;
use crate::{Link, container, role, skip, skip_without_namespaces};

/// A process that this one started, and the link to it. Dropping it kills the process.
#[derive(Debug)]
pub struct Child {
    /// This is `None` once the process is reaped, when its id may belong to another process.
    pid: Option<Pid>,
    link: Link,
}

/// Runs `role`, which may be a closure that captures nothing, in a new run of this binary.
pub fn spawn(role: fn(Link)) -> Child {
    if !Restriction::Namespaces.applies() {
        return spawn_under(&[], role);
    }
    let (link, theirs) = Link::pair();
    Child { pid: Some(container::start(role::command(&[], role, theirs))), link }
}

/// Like [`spawn`], as process 1 of new user, PID, mount, IPC and network namespaces. Skips the test
/// where that is not permitted.
pub fn spawn_in_namespaces(role: fn(Link)) -> Child {
    let unshare =
        ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc", "--ipc", "--net"];
    match Command::new(unshare[0]).args(&unshare[1..]).arg("true").output() {
        Ok(output) if output.status.success() => spawn_under(&unshare, role),
        Ok(output) => skip_without_namespaces(String::from_utf8_lossy(&output.stderr)),
        Err(cause) => skip(&format!("needs `unshare` from util-linux: {cause}")),
    }
}

#[allow(clippy::zombie_processes, reason = "`Child` waits by id")]
fn spawn_under(wrapper: &[&str], role: fn(Link)) -> Child {
    let (link, theirs) = Link::pair();
    let process = role::command(wrapper, role, theirs).spawn().unwrap();
    Child { pid: Some(Pid::from_child(&process)), link }
}

/// Runs `body` in a forked child. The parent drops what `body` owns; the link takes two descriptors.
pub fn fork(body: impl FnOnce(Link)) -> Child {
    let (link, theirs) = Link::pair();
    // SAFETY: the only other threads are the library's, whose fork handlers are under test, and the
    // C library keeps its allocator usable in the child.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0, "fork failed");
    if pid == 0 {
        drop(link);
        let failed = catch_unwind(AssertUnwindSafe(|| body(theirs))).is_err();
        // SAFETY: it ends the process without running the parent's destructors.
        unsafe { libc::_exit(failed.into()) };
    }
    Child { pid: Pid::from_raw(pid), link }
}

impl Child {
    /// The child as `/proc` shows it, for counting its resources.
    pub fn process(&self) -> Process {
        Process(self.pid.unwrap())
    }

    /// Waits for the child to exit, which it must do without a failure.
    #[track_caller]
    pub fn join(&mut self) {
        let status = wait(self.pid.take().unwrap(), WaitOptions::empty());
        assert_eq!(status.exit_status(), Some(0), "the child failed: {status:?}");
    }

    /// Sends SIGKILL and waits for the child, which must not have ended in another way.
    #[track_caller]
    pub fn kill(&mut self) {
        self.signal(Signal::KILL);
        let status = wait(self.pid.take().unwrap(), WaitOptions::empty());
        assert_eq!(status.terminating_signal(), Some(libc::SIGKILL), "it had ended: {status:?}");
    }

    /// Sends SIGSTOP and waits until the child has stopped.
    #[track_caller]
    pub fn stop(&self) {
        self.signal(Signal::STOP);
        assert!(wait(self.pid.unwrap(), WaitOptions::UNTRACED).stopped());
    }

    /// Undoes [`Child::stop`].
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.pid.unwrap(), signal).unwrap();
    }
}

fn wait(pid: Pid, options: WaitOptions) -> WaitStatus {
    retry_on_intr(|| waitpid(Some(pid), options)).unwrap().unwrap().1
}

impl Deref for Child {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        if let Some(pid) = self.pid {
            let _ = kill_process(pid, Signal::KILL);
            let _ = waitpid(Some(pid), WaitOptions::empty());
        }
    }
}
