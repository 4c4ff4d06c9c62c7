//! The wheels and the sdist as a user would get them.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::conda;
use crate::manylinux::{Arch, GLIBC, Sysroot};
use crate::python::Environment;
use crate::runner::{Runner, execute, output_of};
use crate::wheels::{self, Distributions, fresh_folder};
use crate::workspace::Workspace;

/// QEMU 7.2 aborts when a process that had threads forks and the child starts one.
const WITHOUT_FORK: &str =
    "import multiprocessing; multiprocessing.set_start_method('spawn', force=True)\n";

/// The x86-64 wheel, which is the one that the Python tests have built.
pub fn native(runner: &mut Runner) -> Result<()> {
    let wheel = wheels::wheel(runner.workspace, Arch::X86_64, "release")?;
    runner.record(runs_here(runner.workspace, &wheel));
    runner.record(runs_on_the_old_glibc(runner.workspace, Arch::X86_64, &wheel));
    Ok(())
}

/// Installs what [`native`] needs.
pub fn fetch(workspace: &Workspace) -> Result<()> {
    Environment::packaging(workspace)?;
    Sysroot::install(Arch::X86_64)?;
    oldest_python(Arch::X86_64).map(drop)
}

/// Both wheels and the sdist. It takes a second release build, so it runs only by name.
pub fn all(runner: &mut Runner) -> Result<()> {
    let workspace = runner.workspace;
    let built = wheels::build(workspace, "release")?;
    check_each(workspace, &built).for_each(|outcome| runner.record(outcome));
    Ok(())
}

pub fn check_each(
    workspace: &Workspace,
    built: &Distributions,
) -> impl Iterator<Item = Result<()>> {
    let wheels = built.wheels.iter().map(|(arch, it)| runs_on_the_old_glibc(workspace, *arch, it));
    let native = built.wheels.iter().filter(|(arch, _)| *arch == Arch::X86_64);
    let native = native.map(|(_, wheel)| runs_here(workspace, wheel));
    native.chain(wheels).chain(std::iter::once_with(|| builds_and_runs(workspace, &built.sdist)))
}

fn runs_here(workspace: &Workspace, wheel: &Path) -> Result<()> {
    let venv = fresh_folder(workspace, "wheels/venv-native")?;
    execute(Command::new("python3").args(["-m", "venv", "--without-pip"]).arg(&venv))?;
    install(workspace, &venv, wheel)?;
    use_the_package(workspace, &venv, "")
}

fn install(workspace: &Workspace, venv: &Path, wheel: &Path) -> Result<()> {
    let mut pip = Environment::packaging(workspace)?.command(workspace, "pip --python");
    pip.arg(venv.join("bin/python")).args(["install", "--quiet", "--no-index", "--no-compile"]);
    execute(pip.arg(wheel))
}

/// Installs a wheel for the oldest supported Python, and runs it under QEMU on the glibc that its
/// tag names. The tag alone proves too little: a function that is missing from that glibc stays an
/// undefined symbol, like Python's own, and fails only at the import.
fn runs_on_the_old_glibc(workspace: &Workspace, arch: Arch, wheel: &Path) -> Result<()> {
    let venv = emulated_environment(workspace, arch)?;
    let mut version = from(&venv, "python");
    version.args(["-c", "import os; print(os.uname().machine, os.confstr('CS_GNU_LIBC_VERSION'))"]);
    let found = output_of(&mut version)?;
    ensure!(found.trim() == format!("{} glibc {GLIBC}", arch.name()), "Python runs on {found}");
    install(workspace, &venv, wheel)?;
    use_the_package(workspace, &venv, WITHOUT_FORK)
}

/// The folder of the interpreter.
fn oldest_python(arch: Arch) -> Result<PathBuf> {
    let words = ["--platform", arch.conda_platform(), "--no-pyc", "python=3.10"];
    Ok(conda::environment(&format!("python-3.10-{}", arch.name()), &words)?.join("bin"))
}

/// A virtual environment whose interpreter is a script that starts QEMU. The script is also
/// `sys.executable`, so the command can start its workers with no help from the kernel.
fn emulated_environment(workspace: &Workspace, arch: Arch) -> Result<PathBuf> {
    let (name, sysroot) = (arch.name(), Sysroot::install(arch)?.path);
    let home = oldest_python(arch)?;
    let qemu = output_of(Command::new("sh").arg("-c").arg(format!("command -v qemu-{name}")))
        .context("running the wheels needs QEMU's user mode, which ci/setup.sh installs")?;
    let venv = fresh_folder(workspace, format!("wheels/venv-{name}"))?;
    fs::write(venv.join("pyvenv.cfg"), format!("home = {}\n", home.display()))?;
    fs::create_dir(venv.join("bin"))?;
    // QEMU looks for /lib64 in the sysroot. Without the variable, the old loader would follow this
    // machine's cache to this machine's glibc.
    let script = format!(
        "#!/bin/sh\nexec {:?} -L {sysroot:?} -E LD_LIBRARY_PATH=/lib64 -0 \"$0\" {:?} \"$@\"\n",
        qemu.trim(),
        home.join("python3.10"),
    );
    let python = venv.join("bin/python");
    fs::write(&python, script)?;
    fs::set_permissions(python, fs::Permissions::from_mode(0o755))?;
    Ok(venv)
}

/// pip builds the sdist away from the checkout, whose files would hide one that the archive lacks.
fn builds_and_runs(workspace: &Workspace, sdist: &Path) -> Result<()> {
    let venv = fresh_folder(workspace, "wheels/venv-sdist")?;
    execute(Command::new("python3").args(["-m", "venv"]).arg(&venv))?;
    let mut pip = Command::new(venv.join("bin/pip"));
    pip.args(["install", "--quiet", "--no-cache-dir"]).arg(sdist).env_remove("PYTHONPATH");
    // `cargo xtask` has this from the checkout, and a user must get it from the archive.
    pip.env_remove("CUDARC_CUDA_VERSION");
    // The archive's files have an old date, so cargo would take any earlier build for theirs.
    pip.env_remove("CARGO_TARGET_DIR");
    // Optimising takes most of a build, and the wheels have been through it.
    pip.envs([("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0"), ("CARGO_PROFILE_RELEASE_LTO", "off")]);
    execute(&mut pip)?;
    use_the_package(workspace, &venv, "")
}

/// Runs the README's example, after the lines of `prelude`, and the command.
fn use_the_package(workspace: &Workspace, venv: &Path, prelude: &str) -> Result<()> {
    let readme = fs::read_to_string(workspace.root().join("README.md"))?;
    let example = readme.split("```").find_map(|block| block.strip_prefix("python\n"));
    let example = example.context("the README has no Python example")?;
    fs::write(venv.join("example.py"), [prelude, example].concat())?;
    execute(from(venv, "python").arg("example.py"))?;
    execute(from(venv, "tensorlend").args(["demo", "--strict", "--consumers", "2"]))?;
    execute(from(venv, "tensorlend").args(["conformance", "--device", "cpu", "cross_both_ways"]))
}

/// One of the environment's programs, with nothing else on the path, and so no toolchain.
fn from(venv: &Path, program: &str) -> Command {
    let mut command = Command::new(venv.join("bin").join(program));
    command.current_dir(venv).env_clear().env("PATH", venv.join("bin"));
    command
}
