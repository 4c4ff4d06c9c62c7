//! The crates' own tests.

use anyhow::Result;

use crate::runner::Runner;
use crate::workspace::BENCH;

/// One command, so that everything is built once. The benchmark's peers are slow to build.
pub fn rust(runner: &mut Runner) -> Result<()> {
    let mut command = runner.workspace.cargo_everywhere("test --no-fail-fast");
    command.args(["--exclude", BENCH]);
    runner.test(command)
}

/// That the benchmark works, whatever it measures.
pub fn bench(runner: &mut Runner) -> Result<()> {
    runner.test(runner.workspace.cargo(&format!("test --no-fail-fast --package {BENCH}")))
}
