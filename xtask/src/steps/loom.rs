//! The loom models of the shipping ledger and ring code.

use std::process::Command;

use anyhow::Result;

use crate::runner::Runner;
use crate::workspace::Workspace;

pub const CRATES: [&str; 2] = ["storage-core", "storage-channel"];

/// `cargo` on `packages` with loom's atomics. The flag would rebuild a shared target directory.
pub fn cargo(workspace: &Workspace, words: &str, packages: &[&str]) -> Result<Command> {
    let mut command = workspace.cargo(words);
    command.args(packages.iter().map(|package| format!("--package={package}")));
    command
        .env("RUSTFLAGS", "--cfg loom")
        .env("CARGO_TARGET_DIR", workspace.scratch()?.join("loom"));
    // The models spend their time in loom itself.
    command.arg("--config=profile.dev.package.loom.opt-level=2");
    Ok(command)
}

/// Crate by crate, so that one without models fails.
pub fn models(runner: &mut Runner) -> Result<()> {
    for package in CRATES {
        runner.test(cargo(runner.workspace, "test --lib models::", &[package])?)?;
    }
    Ok(())
}
