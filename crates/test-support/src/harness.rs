//! Runs each test in a process group of its own.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::time::{Duration, Instant};
use std::{env, process, thread};

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use crate::{LONG, role};

const TEST: &str = "TENSORLEND_TEST_NAME";
const SKIPPED: i32 = 77;

/// A test function, as [`tests!`](crate::tests) lists it.
#[derive(Clone, Copy)]
pub struct Test {
    /// Its path, from the crate's name on.
    pub path: &'static str,
    /// Panics to fail.
    pub body: fn(),
}

/// The `main` of a test binary.
pub fn run(modules: &[&[Test]]) {
    role::play();
    let tests = modules.concat();
    if let Ok(path) = env::var(TEST) {
        role::die_with_parent();
        return (tests.iter().find(|test| test.path == path).unwrap().body)();
    }
    let trial = |test: Test| {
        let name = test.path.split_once("::").map_or(test.path, |(_, name)| name);
        Trial::ignorable_test(name, move || supervise(name, test.path))
    };
    libtest_mimic::run(&Arguments::from_args(), tests.into_iter().map(trial).collect()).exit();
}

/// Ends the test, which cannot run here, and has it reported as ignored.
pub fn skip(reason: &str) -> ! {
    println!("{reason}");
    process::exit(SKIPPED)
}

fn supervise(name: &str, path: &str) -> Result<Completion, Failed> {
    let scratch = tempfile::tempdir()?;
    let (home, log_path) = (scratch.path().join("home"), scratch.path().join("log"));
    fs::create_dir(&home)?;
    let log = File::create(&log_path)?;
    let mut command = role::this_binary(&[]);
    command.env(TEST, path).current_dir(home).process_group(0).stdin(process::Stdio::null());
    let mut leader = command.stdout(log.try_clone()?).stderr(log).spawn()?;

    // The leader is reaped last, so that the group's id cannot pass to a stranger.
    let (pid, deadline) = (Pid::from_child(&leader), Instant::now() + 2 * LONG);
    let look = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while matches!(waitid(WaitId::Pid(pid), look), Ok(None)) && Instant::now() < deadline {
        thread::sleep(Duration::from_millis(5));
    }
    let _ = kill_process_group(pid, Signal::KILL);
    let status = leader.wait()?;

    let output = String::from_utf8_lossy(&fs::read(log_path)?).into_owned();
    match status.code() {
        // A panic on one of the library's threads changes no exit status.
        Some(0) if !output.contains("thread 'tensorlend") => Ok(Completion::Completed),
        Some(SKIPPED) => {
            let reason = output.lines().last().unwrap_or_default();
            println!("\nSKIP {name}: {reason}");
            Ok(Completion::ignored_with(reason))
        }
        None if Instant::now() >= deadline => Err(format!("it hung\n{output}").into()),
        _ => Err(format!("{status}\n{output}").into()),
    }
}
