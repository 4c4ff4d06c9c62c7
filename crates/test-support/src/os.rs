//! Putting the calling process or thread under a restriction.
#![allow(unsafe_code, reason = "installs signal handlers and seccomp filters, and changes user")]

use std::fs::File;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, iter, mem, ptr, thread};

pub use rustix::process::Resource;
use rustix::process::{Rlimit, geteuid, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity, set_no_new_privs};
use rustix::time::{ClockId, clock_gettime};

use crate::{SHORT, skip};

/// Sets a soft limit, which children inherit.
pub fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
}

/// Lowers the descriptor limit to 256 and opens files until only `spare` more can be.
#[must_use]
pub fn use_up_descriptors(spare: usize) -> Vec<File> {
    set_limit(Resource::Nofile, 256);
    let mut files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

/// Skips the test unless it can start processes of another user.
pub fn require_root() {
    if !geteuid().is_root() {
        skip("needs root, to run a process as another user");
    }
}

/// Gives up root for good, if this process has it.
pub fn become_user(uid: u32) {
    // SAFETY: it takes a plain number.
    assert!(!geteuid().is_root() || unsafe { libc::setuid(uid) } == 0);
}

/// Confines the calling thread, and what it starts from now on, to the core that it is on.
pub fn stay_on_this_core() {
    let mut cores = CpuSet::new();
    cores.set(rustix::thread::sched_getcpu());
    sched_setaffinity(None, &cores).unwrap();
}

/// The processor time that this process has used.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}

/// Runs `body` while its thread is sent signal after signal, with a handler that does nothing.
pub fn under_signals<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    extern "C" fn ignore(_: libc::c_int) {}
    // SAFETY: zeros are an action without flags, and the handler does nothing.
    let target = unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        action.sa_sigaction = ignore as *const () as usize;
        libc::sigaction(libc::SIGUSR1, &raw const action, ptr::null_mut());
        libc::pthread_self() as usize
    };
    let (running, finished) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let _running = running;
        scope.spawn(move || {
            while finished.recv_timeout(SHORT / 10) == Err(mpsc::RecvTimeoutError::Timeout) {
                // SAFETY: the scope keeps the target thread alive.
                unsafe { libc::pthread_kill(target as libc::pthread_t, libc::SIGUSR1) };
            }
        });
        body()
    })
}

/// Runs `step` on a new thread: `warm_up` times, and then `rounds` times during which any system
/// call of that thread kills the process with SIGSYS. `step` is never dropped.
pub fn repeat_without_system_calls(
    (warm_up, rounds): (usize, usize),
    mut step: impl FnMut() + Send + 'static,
) {
    let is_done = Arc::new(AtomicBool::new(false));
    let flag = is_done.clone();
    let worker = thread::spawn(move || {
        (0..warm_up).for_each(|_| step());
        // Background threads may still have the locks that set-up gave them work under.
        crate::census::this_process().wait_until_asleep();
        if let Err(cause) = forbid_system_calls() {
            skip(&format!("needs seccomp filters: {cause}"));
        }
        (0..rounds).for_each(|_| step());
        flag.store(true, SeqCst);
        // SAFETY: it ends this thread only. Nothing borrows from its stack, and nobody joins it.
        unsafe { libc::syscall(libc::SYS_exit, 0) };
    });
    while !is_done.load(SeqCst) {
        assert!(!worker.is_finished(), "the thread failed");
        thread::sleep(SHORT);
    }
}

fn forbid_system_calls() -> io::Result<()> {
    let op = |code: u32, k, jt| libc::sock_filter { code: code as u16, jt, jf: 0, k };
    let is = |call: libc::c_long, jump| op(libc::BPF_JMP | libc::BPF_JEQ, call as u32, jump);
    let mut filter = [
        op(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        is(libc::SYS_exit, 2),
        // The vDSO passes this on where the machine's clock cannot be read from user space.
        is(libc::SYS_clock_gettime, 1),
        op(libc::BPF_RET, libc::SECCOMP_RET_KILL_PROCESS, 0),
        op(libc::BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    set_no_new_privs(true)?;
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: `program` points to a valid filter, which the kernel copies.
    match unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
