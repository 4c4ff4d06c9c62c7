//! The steps of `test` and `ci`. To add a step, write a function and list it here, which also
//! makes it a job on GitHub. System packages that a step needs go in `ci/setup.sh`.

pub mod api;
mod bundle;
mod cuda;
mod dependencies;
mod gds;
mod kernels;
mod lints;
mod loom;
mod packaging;
mod python;
mod restricted;
mod tests;
mod weakening;
pub mod wheels;
mod workflows;

use anyhow::Result;

use crate::aarch64::Toolchain;
use crate::gpu_bundle;
use crate::python::Environment;
use crate::runner::{Runner, execute};
use crate::tally::Tally;
use crate::workspace::Workspace;

/// Run by `cargo xtask test` and by `cargo xtask ci`.
pub const TESTS: &[Step] = &[
    step("rust", tests::rust),
    step("restricted", restricted::suites),
    step("kernels", kernels::imitated),
    step("loom", loom::models),
    step("cufile", gds::real_cufile),
    step("python", python::newest),
    step("python-oldest", python::oldest),
    step("install", python::install),
];

/// Run only when `cargo xtask test` names them, since each takes a large download or build.
pub const BY_NAME: &[Step] = &[
    step("python-2.11", python::torch_2_11),
    step("qemu", kernels::under_qemu),
    step("wheels", wheels::all),
];

/// Run by `cargo xtask ci` alone. These have no deadline, so they may run beside the tests,
/// however slowly.
pub const STATIC_CHECKS: &[Step] = &[
    step("rustfmt", lints::rustfmt),
    step("workflows", workflows::lint),
    step("dependencies", dependencies::check),
    step("clippy", lints::clippy),
    step("crates", lints::each_crate),
    step("features", lints::each_feature),
    step("rustdoc", lints::rustdoc),
    step("python-lints", python::lints),
    step("other-systems", gds::other_systems),
    step("api", api::check),
    step("package", packaging::check),
    step("weakening", weakening::check),
];

/// Run by `cargo xtask ci` alone, and never beside the tests.
pub const CHECKS: &[Step] = &[
    step("bench", tests::bench),
    step("cuda-stub", cuda::without_a_driver),
    step("gpu-bundle", bundle::check),
    step("aarch64", cuda::aarch64),
    step("wheel", wheels::native),
];

pub struct Step {
    pub name: &'static str,
    /// An error that this function returns counts as one failure, or as one skip if its context
    /// is [`Needs`](crate::system::Needs).
    pub run: fn(&mut Runner) -> Result<()>,
}

const fn step(name: &'static str, run: fn(&mut Runner) -> Result<()>) -> Step {
    Step { name, run }
}

pub fn all() -> impl Iterator<Item = &'static Step> {
    STATIC_CHECKS.iter().chain(CHECKS).chain(TESTS)
}

pub fn names(steps: impl IntoIterator<Item = &'static Step>) -> Vec<&'static str> {
    steps.into_iter().map(|step| step.name).collect()
}

/// `cargo xtask fetch`: installs the steps' environments and toolchains ahead of time.
pub fn fetch(workspace: &Workspace) -> Result<()> {
    Environment::newest(workspace)?;
    Environment::oldest(workspace)?;
    cuda::stubs()?;
    workflows::linters()?;
    wheels::fetch(workspace)?;
    Toolchain::install_for(&gds::OTHER_TARGETS)?;
    Toolchain::install().map(drop)
}

/// `cargo xtask ci --beside-test`: runs the static checks, and builds what other steps will need.
pub fn beside_the_tests(workspace: &Workspace) -> Result<Tally> {
    // The step that needs one of these builds repeats its command, and reports any error then.
    let _ = crate::wheels::for_the_tests(workspace, "ahead");
    let (apart, mut tally) = (workspace.apart()?, Tally::default());
    STATIC_CHECKS.iter().for_each(|step| tally.add(Runner::run(&apart, step)));
    let _ = cuda::build_for_aarch64(workspace);
    let _ = execute(&mut gpu_bundle::cargo_build(workspace, "release"));
    Ok(tally)
}
