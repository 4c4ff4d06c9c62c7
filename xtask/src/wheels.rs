//! `cargo xtask wheels`: the Python package for people who have no compiler.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::aarch64::{self, Toolchain};
use crate::manylinux::{self, Arch, Sysroot};
use crate::python::Environment;
use crate::runner::execute;
use crate::steps::wheels::check_each;
use crate::system::{lock, runs};
use crate::workspace::Workspace;

#[derive(clap::Args)]
pub struct Options {
    /// The folder for the files. Others in it are left alone.
    #[arg(long, value_name = "DIR")]
    pub out: PathBuf,
    /// Then installs and runs each file, as the `wheels` step does.
    #[arg(long)]
    pub check: bool,
    /// Builds without optimisation, to try out a change to the packaging.
    #[arg(long)]
    pub debug: bool,
}

/// The files of one release.
pub struct Distributions {
    pub wheels: Vec<(Arch, PathBuf)>,
    pub sdist: PathBuf,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let out = &options.out;
    fs::create_dir_all(out).with_context(|| format!("creating {}", out.display()))?;
    let built = build(workspace, if options.debug { "dev" } else { "release" })?;
    if options.check {
        check_each(workspace, &built).collect::<Result<()>>()?;
    }
    for file in built.wheels.iter().map(|(_, wheel)| wheel).chain([&built.sdist]) {
        let copy = out.join(file.file_name().context("maturin made a file with no name")?);
        fs::copy(file, &copy).with_context(|| format!("writing {}", copy.display()))?;
        println!("{}", copy.display());
    }
    Ok(())
}

pub fn build(workspace: &Workspace, profile: &str) -> Result<Distributions> {
    let sdist = maturin(workspace, "sdist", "sdist", Ok)?;
    let wheels = Arch::ALL.into_iter().map(|arch| Ok((arch, wheel(workspace, arch, profile)?)));
    Ok(Distributions { wheels: wheels.collect::<Result<_>>()?, sdist })
}

/// Builds one manylinux wheel. maturin refuses it if it needs a newer glibc or another library.
pub fn wheel(workspace: &Workspace, arch: Arch, profile: &str) -> Result<PathBuf> {
    wheel_in(workspace, arch.name(), arch, profile)
}

fn wheel_in(workspace: &Workspace, folder: &str, arch: Arch, profile: &str) -> Result<PathBuf> {
    let (sysroot, tag) = (Sysroot::install(arch)?, manylinux::tag());
    let words = format!("build --profile {profile} --compatibility {tag} --auditwheel check");
    maturin(workspace, folder, &words, |mut command| {
        if arch == Arch::Aarch64 {
            command.args(["--target", aarch64::TARGET]);
            command = Toolchain::install()?.apply(workspace, command)?;
        }
        command.arg("--").args(sysroot.rustc_arguments());
        Ok(command)
    })
}

/// Builds the wheel that ships wherever that one can be built, and else one that needs this
/// machine's glibc. `folder` is emptied first.
pub fn for_the_tests(workspace: &Workspace, folder: &str) -> Result<PathBuf> {
    match cfg!(target_arch = "x86_64") && runs("micromamba") {
        true => wheel_in(workspace, folder, Arch::X86_64, "release"),
        false => maturin(workspace, folder, "build --release", Ok),
    }
}

/// Runs maturin with a fresh output folder called `name`, and returns the file that it makes.
fn maturin(
    workspace: &Workspace,
    name: &str,
    words: &str,
    finish: impl FnOnce(Command) -> Result<Command>,
) -> Result<PathBuf> {
    // maturin handles the library after cargo has unlocked the target directory.
    let _turn = lock(&workspace.scratch()?.join("wheels"))?;
    let folder = fresh_folder(workspace, Path::new("wheels").join(name))?;
    let mut command = Environment::packaging(workspace)?.command(workspace, "maturin");
    command.args(words.split_whitespace()).arg("--out").arg(&folder);
    execute(&mut finish(command)?)?;
    Ok(fs::read_dir(folder)?.next().context("maturin made no file")??.path())
}

/// An empty folder in the scratch directory.
pub fn fresh_folder(workspace: &Workspace, name: impl AsRef<Path>) -> Result<PathBuf> {
    let folder = workspace.scratch()?.join(name);
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}
