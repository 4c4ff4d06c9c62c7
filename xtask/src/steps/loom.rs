//! The loom models of the shipping ledger, ring and queue code.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::runner::Runner;
use crate::system::lock;
use crate::workspace::Workspace;

pub const CRATES: [&str; 2] = ["storage-core", "storage-channel"];

pub fn target_directory(workspace: &Workspace) -> Result<PathBuf> {
    Ok(workspace.scratch()?.join("loom"))
}

/// `cargo` on `packages` with loom's atomics. It has its own target directory, since `--cfg loom`
/// would rebuild everything in the shared one.
pub fn cargo(workspace: &Workspace, words: &str, packages: &[&str]) -> Result<Command> {
    let mut command = workspace.cargo(words);
    command.args(packages.iter().map(|package| format!("--package={package}")));
    command.env("RUSTFLAGS", "--cfg loom").env("CARGO_TARGET_DIR", target_directory(workspace)?);
    // loom itself is optimised, since the models spend their time there.
    command.arg("--config=profile.dev.package.loom.opt-level=2");
    Ok(command)
}

/// Runs each crate's models separately, so that a crate without models fails.
pub fn models(runner: &mut Runner) -> Result<()> {
    // The `weakening` step copies the directory, and may be running beside this one.
    let _turn = lock(&target_directory(runner.workspace)?)?;
    for package in CRATES {
        runner.test(cargo(runner.workspace, "test --lib models::", &[package])?)?;
    }
    Ok(())
}
