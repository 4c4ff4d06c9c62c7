//! The Python package's tests and lints.

use std::process::Command;

use anyhow::Result;

use crate::python::{Environment, Package};
use crate::runner::{Runner, output_of};

/// pytest as the caller.
fn pytest(runner: &Runner, environment: &Environment, markers: &str) -> Result<Command> {
    let package = Package::get(runner.workspace)?;
    let mut command = package.python(runner.workspace, environment, "-m pytest -q -m");
    command.arg(markers).env("TENSORLEND_TEST_WHEEL", &package.wheel);
    Ok(command)
}

/// pytest as an ordinary user, who may be unable to run cargo. So what `builds` names in
/// `python/tests/built.py`, or else all of it, is built first.
fn pytest_as_user(
    runner: &Runner,
    environment: &Environment,
    markers: &str,
    builds: &str,
) -> Result<Command> {
    let (workspace, package) = (runner.workspace, Package::get(runner.workspace)?);
    let script = format!("python -B python/tests/built.py {builds}");
    let built = output_of(&mut environment.command(workspace, &script))?;
    let mut command = package.python_as_user(workspace, environment, "-m pytest -q -m")?;
    command.arg(format!("not root and {markers}")).env("TENSORLEND_TEST_BUILT", built);
    Ok(command)
}

pub fn newest(runner: &mut Runner) -> Result<()> {
    let newest = Environment::newest(runner.workspace)?;
    let mut command = pytest_as_user(runner, &newest, "not install", "")?;
    // Without the second environment, only the few tests that use both are skipped.
    if let Ok(oldest) = Environment::oldest(runner.workspace) {
        command.env("TENSORLEND_TEST_OLDEST_PYTHON", oldest.program("python"));
    }
    runner.pytest(command)?;
    runner.pytest(pytest(runner, &newest, "root")?)
}

pub fn oldest(runner: &mut Runner) -> Result<()> {
    older(runner, &Environment::oldest(runner.workspace)?)
}

pub fn torch_2_11(runner: &mut Runner) -> Result<()> {
    older(runner, &Environment::torch_2_11(runner.workspace)?)
}

fn older(runner: &mut Runner, environment: &Environment) -> Result<()> {
    runner.pytest(pytest_as_user(
        runner,
        environment,
        "not install and not newest",
        "cuda_stand_in",
    )?)
}

/// Tests `pip install` and `cargo install`, outside the checkout. They need the caller's toolchain.
pub fn install(runner: &mut Runner) -> Result<()> {
    runner.pytest(pytest(runner, &Environment::newest(runner.workspace)?, "install")?)
}

pub fn lints(runner: &mut Runner) -> Result<()> {
    let (workspace, tools) = (runner.workspace, Environment::newest(runner.workspace)?);
    runner.check(&mut tools.command(workspace, "ruff check --no-cache"));
    runner.check(&mut tools.command(workspace, "ruff format --no-cache --check"));
    runner
        .check(tools.command(workspace, "mypy --cache-dir").arg(workspace.scratch()?.join("mypy")));
    Ok(())
}
