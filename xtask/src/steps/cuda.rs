//! CUDA checks beyond the crate's own tests: NVIDIA's stub driver, and aarch64 for Jetson.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::aarch64::Toolchain;
use crate::conda;
use crate::gpu_bundle::tested_program;
use crate::runner::{Runner, execute, output_of};
use crate::workspace::{FACADE, Workspace};

const LIBRARY_VARIABLE: &str = "TENSORLEND_CUDA_LIBRARY";

/// The folder of the toolkit's stub libraries.
pub fn stubs() -> Result<PathBuf> {
    let toolkit = conda::environment("cuda-stub", &["--no-deps", "cuda-driver-dev_linux-64"])?;
    Ok(toolkit.join("targets/x86_64-linux/lib/stubs"))
}

/// With NVIDIA's own stub, and with no library, `doctor` says so and the demo shares host memory.
pub fn without_a_driver(runner: &mut Runner) -> Result<()> {
    let stubs = stubs()?;
    let program = tested_program(runner.workspace, FACADE)?;
    // The library is named by its path, since a search would find an installed driver first.
    let cases = [("libcuda.so", "the library is a stub"), ("absent.so", "no driver library")];
    for (library, words) in cases {
        let run = |arguments: &[&str]| {
            let mut command = Command::new(&program);
            command.args(arguments).env(LIBRARY_VARIABLE, stubs.join(library));
            command
        };
        let report = output_of(&mut run(&["doctor", "--json"]));
        runner.record(report.and_then(|report| expect_reason(&report, words)));
        runner.check(&mut run(&["demo"]));
    }
    Ok(())
}

fn expect_reason(report: &str, words: &str) -> Result<()> {
    let report: Value = serde_json::from_str(report)?;
    let backends = report["backends"].as_array().context("doctor lists no back ends")?;
    let cuda = backends.iter().find(|it| it["name"] == "cuda").context("doctor omits CUDA")?;
    let reason = cuda["error"].as_str().unwrap_or_default();
    println!("{reason}");
    ensure!(reason.contains(words), "doctor should say {words:?} of CUDA: {cuda}");
    Ok(())
}

/// Every command selects the same packages, so that their dependencies are built once.
const PACKAGES: &str = "-p storage-core -p storage-channel -p storage-cuda";

fn cargo_for_aarch64(workspace: &Workspace, words: &str) -> Result<Command> {
    Toolchain::install()?.apply(workspace, workspace.cargo(words))
}

fn check_for_aarch64(workspace: &Workspace) -> Result<Command> {
    cargo_for_aarch64(workspace, &format!("check --all-features --package {FACADE}"))
}

/// Tests of the core, the channel and the Jetson profiles under QEMU, built by the oldest Rust.
pub fn aarch64(runner: &mut Runner) -> Result<()> {
    runner.check(&mut check_for_aarch64(runner.workspace)?);
    for (target, filter) in EMULATED {
        let words = format!("test {PACKAGES} --test {target} -- {filter}");
        runner.test(cargo_for_aarch64(runner.workspace, &words)?)?;
    }
    Ok(())
}

/// Builds what [`aarch64`] runs.
pub fn build_for_aarch64(workspace: &Workspace) -> Result<()> {
    execute(&mut check_for_aarch64(workspace)?)?;
    let mut cargo = cargo_for_aarch64(workspace, &format!("test --no-run {PACKAGES}"))?;
    execute(cargo.args(EMULATED.iter().map(|(target, _)| format!("--test={target}"))))
}

/// The test targets and filters that run under QEMU. Only these run, since QEMU's user mode starts
/// processes slowly, has no seccomp filters and ignores `MADV_REMOVE`.
const EMULATED: &[(&str, &str)] = &[
    ("storage", "adoption::"),
    ("channel", "crashes::"),
    ("channel", "at_the_descriptor_limit_a_receive"),
    ("conformance", "tensors_cross_both_ways"),
    ("cuda", "routes::an_"),
    ("cuda", "costs::a_steady_hand_off_by_mapped_host_memory"),
];
