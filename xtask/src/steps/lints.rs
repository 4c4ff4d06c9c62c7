//! Formatting, lints and documentation, with warnings denied.

use std::process::Command;

use anyhow::Result;

use super::loom;
use crate::runner::Runner;
use crate::workspace::{BENCH, FACADE};

pub fn rustfmt(runner: &mut Runner) -> Result<()> {
    runner.check(&mut runner.workspace.cargo("fmt --all --check"));
    Ok(())
}

/// Every clippy run has the same flags, so that none undoes another's cache.
fn deny_warnings(runner: &mut Runner, mut clippy: Command) {
    runner.check(clippy.args(["--", "--deny", "warnings"]));
}

pub fn clippy(runner: &mut Runner) -> Result<()> {
    deny_warnings(runner, runner.workspace.cargo_everywhere("clippy --all-targets"));
    deny_warnings(
        runner,
        loom::cargo(runner.workspace, "clippy --lib --profile test", &loom::CRATES)?,
    );
    Ok(())
}

/// Lints each crate alone, since the dependencies of tests or other crates could hide a missing
/// feature.
pub fn each_crate(runner: &mut Runner) -> Result<()> {
    // The benchmark is left out: it is slow to build, and the `bench` step builds it alone anyway.
    for package in runner.workspace.packages().iter().filter(|package| package.name != BENCH) {
        deny_warnings(
            runner,
            runner.workspace.cargo(&format!("clippy --package {}", package.name)),
        );
    }
    Ok(())
}

pub fn each_feature(runner: &mut Runner) -> Result<()> {
    let mut alone = Vec::new();
    for feature in runner.workspace.facade_features() {
        // Linting that one crate spares a build of the facade's tests and of every crate between.
        match runner.workspace.forwarded_feature(feature) {
            Some((package, theirs)) => {
                let words = format!("clippy --package {package} --features {theirs}");
                deny_warnings(runner, runner.workspace.cargo(&words));
            }
            None => alone.push(feature),
        }
    }
    let alone =
        alone.into_iter().map(|feature| format!("--no-default-features --features {feature}"));
    for features in
        ["--no-default-features", "--all-features"].map(String::from).into_iter().chain(alone)
    {
        let words = format!("clippy --all-targets --package {FACADE} {features}");
        deny_warnings(runner, runner.workspace.cargo(&words));
    }
    Ok(())
}

pub fn rustdoc(runner: &mut Runner) -> Result<()> {
    let mut command = runner.workspace.cargo_as_tested("doc --no-deps");
    runner.check(command.env("RUSTDOCFLAGS", "--deny warnings"));
    Ok(())
}
