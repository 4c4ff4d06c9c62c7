//! What each crate must not pull in.

use anyhow::{Result, ensure};

use crate::runner::{Runner, output_of};
use crate::workspace::Workspace;

const CPU_ONLY: [&str; 3] = ["storage-core", "storage-channel", "storage-checkpoint"];

pub fn is_device_crate(name: &str) -> bool {
    let is_neutral = CPU_ONLY.contains(&name) || name == "storage-conformance";
    (name.starts_with("storage-") && !is_neutral) || ["cudarc", "ash", "cuda-sim"].contains(&name)
}

fn is_benchmark_peer(name: &str) -> bool {
    name.starts_with("iceoryx2") || name == "ipc-channel"
}

pub fn check(runner: &mut Runner) -> Result<()> {
    let workspace = runner.workspace;
    for package in CPU_ONLY {
        runner.record(forbid(workspace, package, "a device crate", is_device_crate));
    }
    for package in workspace.shipped() {
        runner.record(forbid(workspace, &package.name, "a benchmark peer", is_benchmark_peer));
    }
    Ok(())
}

/// With every feature on, for every platform.
fn forbid(
    workspace: &Workspace,
    package: &str,
    kind: &str,
    is_of_kind: fn(&str) -> bool,
) -> Result<()> {
    let words = "tree --all-features --target all --edges no-dev --prefix none --package";
    let tree = output_of(workspace.cargo(words).arg(package))?;
    for name in tree.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(!is_of_kind(name), "{package} pulls in {name}, {kind}");
    }
    Ok(())
}
