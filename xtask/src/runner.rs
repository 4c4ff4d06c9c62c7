//! Runs the commands of a step, and counts their results.

use std::fs;
use std::io::{self, BufRead, BufReader};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use crate::steps::Step;
use crate::system::Needs;
use crate::tally::{Skip, Tally};
use crate::workspace::Workspace;
use crate::{junit, libtest};

/// Runs one step's commands and counts their results. A recorded failure does not end the step.
pub struct Runner<'a> {
    pub workspace: &'a Workspace,
    step: &'static str,
    tally: Tally,
}

impl<'a> Runner<'a> {
    pub fn run(workspace: &'a Workspace, step: &Step) -> Tally {
        println!("\n== {} ==", step.name);
        let started = Instant::now();
        let mut runner = Self { workspace, step: step.name, tally: Tally::default() };
        if let Err(error) = (step.run)(&mut runner) {
            runner.end_early(error);
        }
        let seconds = started.elapsed().as_secs();
        println!("== {} took {seconds} s ==", step.name);
        runner.tally.seconds.push((step.name.into(), seconds));
        runner.tally
    }

    fn end_early(&mut self, error: anyhow::Error) {
        let Some(skip) = as_skip(self.step, &error) else { return self.record(Err(error)) };
        println!("SKIPPED: {error:#}");
        self.tally.skips.push(skip);
    }

    /// Counts one check.
    pub fn record(&mut self, outcome: Result<()>) {
        match outcome {
            Ok(()) => self.tally.passed += 1,
            Err(error) => {
                println!("FAILED: {error:#}");
                self.tally.failures.push(format!("{}: {error:#}", self.step));
            }
        }
    }

    /// Counts a command as one check.
    pub fn check(&mut self, command: &mut Command) {
        self.record(execute(command));
    }

    /// Counts the tests that a `cargo test` command runs.
    pub fn test(&mut self, mut command: Command) -> Result<()> {
        // Otherwise libtest would hide the `SKIP` line of a test that it counts as passed.
        command.env("RUST_TEST_NOCAPTURE", "1");
        let (shown, mut reader) = (announce(&command), libtest::Reader::default());
        let status = each_line(command, |line| {
            println!("{line}");
            reader.read(line);
        })?;
        self.count(reader.finish(), status, &shown);
        Ok(())
    }

    /// Counts the tests that a pytest command runs.
    pub fn pytest(&mut self, mut command: Command) -> Result<()> {
        let report = self.workspace.reports()?.join(format!("{}-junit.xml", self.step));
        let _ = fs::remove_file(&report);
        let shown = announce(command.args(["--durations=20", "--junitxml"]).arg(&report));
        let status = command.status().with_context(|| format!("starting `{shown}`"))?;
        let xml = fs::read(report)
            .with_context(|| format!("`{shown}` ended with {status} and wrote no report"))?;
        self.count(junit::read(&xml)?, status, &shown);
        Ok(())
    }

    /// Adds a test command's results. A command that fails with no failed test, or that runs no
    /// test, counts as one failure.
    fn count(&mut self, tally: Tally, status: ExitStatus, shown: &str) {
        let (is_explained, ran_nothing) = (!tally.failures.is_empty(), tally.is_empty());
        self.tally.add(tally);
        if !status.success() && !is_explained {
            self.record(require(status, shown));
        } else if ran_nothing {
            self.record(Err(anyhow::anyhow!("`{shown}` ran no test")));
        }
    }
}

fn as_skip(step: &str, error: &anyhow::Error) -> Option<Skip> {
    let needs = error.downcast_ref::<Needs>()?;
    Some(Skip::new(&format!("the step {step}"), &needs.to_string()))
}

/// Runs a command that must succeed.
pub fn execute(command: &mut Command) -> Result<()> {
    let shown = announce(command);
    require(command.status().with_context(|| format!("starting `{shown}`"))?, &shown)
}

/// The standard output of a command that must succeed.
pub fn output_of(command: &mut Command) -> Result<String> {
    let shown = announce(command);
    let output = command.stderr(Stdio::inherit()).output();
    let output = output.with_context(|| format!("starting `{shown}`"))?;
    require(output.status, &shown)?;
    Ok(String::from_utf8(output.stdout)?)
}

/// Calls `visit` on each line of a command's stdout and stderr, in the order they were written.
fn each_line(mut command: Command, mut visit: impl FnMut(&str)) -> Result<ExitStatus> {
    let (reader, writer) = io::pipe()?;
    let child = command.stdout(writer.try_clone()?).stderr(writer).spawn();
    let mut child = child.with_context(|| format!("starting {:?}", command.get_program()))?;
    // `command` holds our copies of the write end, which would keep the pipe open.
    drop(command);
    for line in BufReader::new(reader).split(b'\n') {
        visit(&String::from_utf8_lossy(&line?));
    }
    Ok(child.wait()?)
}

fn announce(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let shown = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    println!("$ {shown}");
    shown
}

fn require(status: ExitStatus, shown: &str) -> Result<()> {
    ensure!(status.success(), "`{shown}` ended with {status}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn only_what_the_machine_lacks_makes_a_step_a_skip() {
        let lacking = anyhow!("no such file").context(Needs("a tool".into())).context("setting up");
        assert_eq!(as_skip("python", &lacking), Some(Skip::new("the step python", "needs a tool")));
        assert_eq!(as_skip("python", &anyhow!("needs a fix")), None);
    }
}
