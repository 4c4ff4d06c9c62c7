//! The crates' own tests.

use anyhow::Result;

use crate::runner::Runner;
use crate::workspace::BENCH;

/// One command, so that everything is built once.
pub fn rust(runner: &mut Runner) -> Result<()> {
    runner.test(runner.workspace.cargo_as_tested("test --no-fail-fast"))
}

/// That the benchmark works, whatever it measures.
pub fn bench(runner: &mut Runner) -> Result<()> {
    runner.test(runner.workspace.cargo(&format!("test --no-fail-fast --package {BENCH}")))
}
