//! Runs each test in a process group of its own.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use crate::restrictions::{self, Demoter};
use crate::{LONG, role};

const TEST: &str = "TENSORLEND_TEST_NAME";
const REPORT: &str = "this test ran ";
const SKIPPED: i32 = 77;
const NEEDS_ROOT: i32 = 78;

/// A test function, as [`tests!`](crate::tests) lists it.
#[derive(Clone, Copy)]
pub struct Test {
    /// The test's path, starting with the crate's name.
    pub path: &'static str,
    /// The test itself, which panics to fail.
    pub body: fn(),
}

/// The `main` of a test binary.
pub fn run(modules: &[&[Test]]) {
    role::play();
    let tests = modules.concat();
    if let Ok(path) = env::var(TEST) {
        role::die_with_parent();
        restrictions::enter();
        return (tests.iter().find(|test| test.path == path).unwrap().body)();
    }
    let demoter = Demoter::new().map(Arc::new);
    let trial = |test: Test| {
        let name = test.path.split_once("::").map_or(test.path, |(_, name)| name);
        let demoter = demoter.clone();
        Trial::ignorable_test(name, move || supervise(name, test.path, demoter.as_deref()))
    };
    let mut arguments = Arguments::from_args();
    if restrictions::tests_share_a_user() {
        arguments.test_threads = Some(1);
    }
    let conclusion = libtest_mimic::run(&arguments, tests.into_iter().map(trial).collect());
    drop(demoter);
    conclusion.exit();
}

/// Ends the test, which cannot run here, and has it reported as ignored.
pub fn skip(reason: &str) -> ! {
    println!("{reason}");
    process::exit(SKIPPED)
}

/// Like [`skip`], where the test may not make or use namespaces.
pub fn skip_without_namespaces(cause: impl Display) -> ! {
    let remedy = "on Ubuntu, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; \
        in Docker, add `--privileged`";
    skip(&format!("needs user namespaces ({}): {remedy}", cause.to_string().trim()))
}

/// Says how a test ran that can run in several ways. It is printed even if the test passes.
pub fn report(how: &str) {
    println!("{REPORT}{how}");
}

/// Like [`skip`], unless the harness took root away and can start the test again with it.
pub(crate) fn ask_for_root() -> ! {
    println!("needs root, to run a process as another user");
    process::exit(NEEDS_ROOT)
}

fn supervise(name: &str, path: &str, demoter: Option<&Demoter>) -> Result<Completion, Failed> {
    let mut ending = attempt(path, |scratch, home| match demoter {
        Some(demoter) => demoter.command(scratch, home),
        None => Ok(role::this_binary(&[])),
    })?;
    if demoter.is_some() && ending.status.code() == Some(NEEDS_ROOT) {
        ending = attempt(path, |_, _| Ok(restrictions::as_root()))?;
    }
    let Ending { status, output, is_late } = ending;
    for how in output.lines().filter_map(|line| line.strip_prefix(REPORT)) {
        println!("\nNOTE {name} ran {how}");
    }
    match status.code() {
        // A panic on one of the library's threads changes no exit status.
        Some(0) if !output.contains("thread 'tensorlend") => Ok(Completion::Completed),
        Some(SKIPPED | NEEDS_ROOT) => {
            let reason = output.lines().last().unwrap_or_default();
            println!("\nSKIP {name}: {reason}");
            Ok(Completion::ignored_with(reason))
        }
        None if is_late => Err(format!("it hung\n{output}").into()),
        _ => Err(format!("{status}\n{output}").into()),
    }
}

struct Ending {
    status: ExitStatus,
    output: String,
    is_late: bool,
}

/// `command` gets the test's scratch folder, and its working directory within that.
fn attempt(
    path: &str,
    command: impl FnOnce(&Path, &Path) -> io::Result<Command>,
) -> io::Result<Ending> {
    let scratch = tempfile::tempdir()?;
    let (home, log_path) = (scratch.path().join("home"), scratch.path().join("log"));
    fs::create_dir(&home)?;
    let log = File::create(&log_path)?;
    let mut command = command(scratch.path(), &home)?;
    command.env(TEST, path).current_dir(home).process_group(0).stdin(process::Stdio::null());
    let mut leader = command.stdout(log.try_clone()?).stderr(log).spawn()?;

    // The leader is reaped last, so that the group's id cannot pass to another process.
    let (pid, deadline) = (Pid::from_child(&leader), Instant::now() + 2 * LONG);
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while matches!(waitid(WaitId::Pid(pid), look), Ok(None)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let _ = kill_process_group(pid, Signal::KILL);
    let status = leader.wait()?;

    let output = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
    Ok(Ending { status, output, is_late: Instant::now() >= deadline })
}
