//! Puts the calling process or thread under a restriction.
#![allow(
    unsafe_code,
    reason = "installs signal handlers, ends a thread, and sets the user and malloc"
)]

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::fs::File;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{iter, mem, ptr, thread};

pub use rustix::process::Resource;
use rustix::process::{Rlimit, geteuid, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};

use crate::{SHORT, skip};

/// Sets a soft limit, which children inherit.
pub fn set_limit(resource: Resource, limit: u64) {
    setrlimit(resource, Rlimit { current: Some(limit), ..getrlimit(resource) }).unwrap();
}

/// Lowers the descriptor limit to 256 and opens files until only `spare` more can be.
#[must_use]
pub fn use_up_descriptors(spare: usize) -> Vec<File> {
    set_limit(Resource::Nofile, 256);
    leave_descriptors(spare)
}

/// Opens files until only `spare` more can be, under the limit as it is.
#[must_use]
pub fn leave_descriptors(spare: usize) -> Vec<File> {
    let mut files: Vec<_> = iter::from_fn(|| File::open("/dev/null").ok()).collect();
    files.truncate(files.len() - spare);
    files
}

/// Limits the address space to what is in use and `spare` bytes.
pub fn leave_address_space(spare: usize) {
    // A thread that starts later would reserve 64 MiB for a heap of its own, at a time of its own.
    // SAFETY: it takes two numbers, and any thread may call it.
    assert_eq!(unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) }, 1);
    let sizes = std::fs::read_to_string("/proc/self/statm").unwrap();
    let pages: usize = sizes.split(' ').next().unwrap().parse().unwrap();
    set_limit(Resource::As, (pages * rustix::param::page_size() + spare) as u64);
}

/// Skips the test unless it can start processes of another user.
pub fn require_root() {
    if !geteuid().is_root() {
        crate::harness::ask_for_root();
    }
}

/// Lets every user enter the test's working directory and make files there.
pub fn open_home_to_all() {
    for folder in [".", ".."] {
        std::fs::set_permissions(folder, PermissionsExt::from_mode(0o777)).unwrap();
    }
}

/// Skips the test unless it can start processes of other users, and lets them into its directory.
pub fn prepare_for_other_users() {
    require_root();
    open_home_to_all();
}

/// Gives up root for good, if this process has it.
pub fn become_user(uid: u32) {
    // SAFETY: `setuid` takes only an integer.
    assert!(!geteuid().is_root() || unsafe { libc::setuid(uid) } == 0);
}

/// Ends the main thread, which must be the caller, and then the process with `body`'s outcome.
pub fn without_the_main_thread(body: fn()) -> ! {
    assert_eq!(rustix::thread::gettid(), rustix::process::getpid());
    thread::spawn(move || {
        let passed = std::panic::catch_unwind(|| {
            let is_gone = || std::fs::read_link("/proc/self/fd/1").is_err();
            crate::eventually("the main thread has ended", is_gone);
            body();
        });
        std::process::exit(passed.is_err().into())
    });
    // SAFETY: the main thread's stack stays mapped, so whatever borrows from it stays valid.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!("the thread has ended")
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

/// The page faults that the calling thread has had.
pub fn page_faults() -> i64 {
    // SAFETY: zeros are a valid `rusage`, and the call writes only that.
    let usage = unsafe {
        let mut usage: libc::rusage = mem::zeroed();
        assert_eq!(libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage), 0);
        usage
    };
    usage.ru_minflt + usage.ru_majflt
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
        // Background threads may still hold locks from the set-up, and waiting for one is a system
        // call.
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

fn forbid_system_calls() -> Result<(), seccompiler::Error> {
    // The vDSO makes a real `clock_gettime` call where user space cannot read the clock.
    let allowed = [libc::SYS_exit, libc::SYS_clock_gettime].map(|call| (call, Vec::new()));
    filter(allowed.into(), SeccompAction::Allow, SeccompAction::KillProcess)
}

/// Makes `MADV_COLLAPSE` fail as it does before Linux 6.1, in this thread and what it starts.
pub fn refuse_huge_pages() {
    const MADV_COLLAPSE: i32 = 25;
    refuse(libc::SYS_madvise, when(&[(2, SeccompCmpOp::Eq, MADV_COLLAPSE)]), libc::EINVAL);
    let reason = storage_core::host::huge_pages().unwrap_err().to_string();
    assert!(reason.contains("Invalid argument"), "the filter is not in force: {reason}");
}

/// Makes `send` on a socket fail for lack of kernel memory, in this thread and what it starts.
pub fn refuse_sends() {
    refuse(libc::SYS_sendto, Vec::new(), libc::ENOBUFS);
}

/// Makes `DMA_BUF_IOCTL_SYNC` fail, in this thread and what it starts.
pub fn refuse_dma_buf_sync() {
    let request = rustix::ioctl::opcode::write::<u64>(b'b', 0).cast_signed();
    refuse(libc::SYS_ioctl, when(&[(1, SeccompCmpOp::Eq, request)]), libc::EIO);
}

/// A rule that matches when each numbered argument compares so with its value.
pub(crate) fn when(arguments: &[(u8, SeccompCmpOp, i32)]) -> Vec<SeccompRule> {
    let condition = |(index, comparison, value): &(u8, SeccompCmpOp, i32)| {
        let value = value.unsigned_abs().into();
        SeccompCondition::new(*index, SeccompCmpArgLen::Dword, comparison.clone(), value).unwrap()
    };
    vec![SeccompRule::new(arguments.iter().map(condition).collect()).unwrap()]
}

/// Makes a system call fail with `errno` where one of `rules` matches, or always if there is none.
/// With an `errno` of zero the call succeeds, and does nothing.
pub(crate) fn refuse(call: i64, rules: Vec<SeccompRule>, errno: i32) {
    refuse_each([(call, rules)].into(), errno);
}

pub(crate) fn refuse_each(rules: BTreeMap<i64, Vec<SeccompRule>>, errno: i32) {
    let refusal = SeccompAction::Errno(errno.unsigned_abs());
    if let Err(cause) = filter(rules, refusal, SeccompAction::Allow) {
        skip(&format!("needs seccomp filters: {cause}"));
    }
}

fn filter(
    rules: BTreeMap<i64, Vec<SeccompRule>>,
    on_match: SeccompAction,
    otherwise: SeccompAction,
) -> Result<(), seccompiler::Error> {
    let filter = SeccompFilter::new(rules, otherwise, on_match, ARCH.try_into()?)?;
    // The filter is never freed, since freeing could make a system call.
    seccompiler::apply_filter(BpfProgram::try_from(filter)?.leak())
}
