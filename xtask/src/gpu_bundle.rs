//! `cargo xtask gpu-bundle`: a folder that tests and benchmarks on a GPU machine which has no
//! toolchain and no network.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cargo_metadata::Message;
use walkdir::WalkDir;

use crate::aarch64::Toolchain;
use crate::manylinux::Arch;
use crate::python::{Environment, Package};
use crate::runner::{execute, output_of};
use crate::wheels;
use crate::workspace::{FACADE, Workspace};

const MOST_BYTES: u64 = 50 << 20;

#[derive(clap::Args)]
pub struct Options {
    /// Builds for aarch64, such as a Jetson, on an x86-64 machine.
    #[arg(long)]
    pub aarch64: bool,
    /// Bundles the tests' debug builds. This is quicker, but the bundle's timings mean nothing.
    #[arg(long)]
    pub debug: bool,
}

/// The bundle's programs and its preloaded library, by their files' names in `bin`.
const BINARIES: [&str; 4] = [FACADE, "hardware", "round_trip", "libthread_stacks.so"];
const PACKAGES: &str = "-p tensorlend -p storage-cuda -p storage-gds -p thread-stacks";
const TARGETS: &str = "--bin tensorlend --test hardware --example round_trip";

/// Runs a cargo command that builds, and returns its programs and shared libraries by name.
fn binaries(mut cargo: Command) -> Result<HashMap<String, PathBuf>> {
    let output = output_of(cargo.arg("--message-format=json-render-diagnostics"))?;
    let named = Message::parse_stream(output.as_bytes()).filter_map(|message| {
        let Ok(Message::CompilerArtifact(artifact)) = message else { return None };
        if let Some(program) = artifact.executable {
            return Some((artifact.target.name, program.into()));
        }
        let library = artifact.filenames.into_iter().find(|it| it.extension() == Some("so"))?;
        Some((library.file_name()?.into(), library.into()))
    });
    Ok(named.collect())
}

fn take(binaries: &mut HashMap<String, PathBuf>, name: &str) -> Result<PathBuf> {
    binaries.remove(name).with_context(|| format!("cargo built nothing called {name}"))
}

/// One of the bundle's programs or `cuda-sim`, as the tests have built it.
pub fn tested_program(workspace: &Workspace, name: &str) -> Result<PathBuf> {
    let cargo = workspace.cargo_as_tested(&format!("build {TARGETS} --bin cuda-sim"));
    take(&mut binaries(cargo)?, name)
}

/// The command that builds the bundle's programs and its library.
pub fn cargo_build(workspace: &Workspace, profile: &str) -> Command {
    workspace.cargo(&format!("build --lib {TARGETS} {PACKAGES} --profile {profile}"))
}

pub fn build(workspace: &Workspace, options: &Options) -> Result<PathBuf> {
    let toolchain = options.aarch64.then(Toolchain::install).transpose()?;
    let profile = if options.debug { "dev" } else { "release" };
    let (scratch, suffix) = (workspace.scratch()?, if options.debug { "-debug" } else { "" });
    let folder = scratch.join(format!("gpu-bundle{suffix}"));
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    copy_scripts(workspace, &folder)?;

    let is_as_tested = options.debug && toolchain.is_none();
    let mut cargo = match is_as_tested {
        true => workspace.cargo_as_tested(&format!("build --lib {TARGETS}")),
        false => cargo_build(workspace, profile),
    };
    if let Some(toolchain) = &toolchain {
        cargo = toolchain.apply(workspace, cargo)?;
    }
    let mut built = binaries(cargo)?;
    fs::create_dir(folder.join("bin"))?;
    for name in BINARIES {
        let mut strip =
            Command::new(if options.aarch64 { "aarch64-linux-gnu-strip" } else { "strip" });
        // The symbols stay, for the stacks of a hang. A debug build's would not fit.
        strip.arg(if options.debug { "--strip-all" } else { "--strip-debug" });
        execute(strip.arg(take(&mut built, name)?).arg("-o").arg(folder.join("bin").join(name)))?;
    }
    let wheel = match toolchain {
        // This is the wheel that the Python tests have run on.
        None => Package::get(workspace)?.wheel.clone(),
        Some(_) => wheels::wheel(workspace, Arch::Aarch64, profile)?,
    };
    let mut unzip = Environment::newest(workspace)?.command(workspace, "python -m zipfile -e");
    execute(unzip.arg(wheel).arg(folder.join("python")))?;

    let bytes = size_of_tree(&folder)?;
    ensure!(bytes < MOST_BYTES, "the bundle has {bytes} bytes, and the limit is {MOST_BYTES}");
    println!(
        "{} has {} MiB; copy it, and run its run.sh",
        folder.display(),
        bytes.div_ceil(1 << 20)
    );
    Ok(folder)
}

/// Copies `ci/gpu-bundle` and its manual, and notes the commit for the report.
fn copy_scripts(workspace: &Workspace, folder: &Path) -> Result<()> {
    let source = workspace.root().join("ci/gpu-bundle");
    for entry in
        WalkDir::new(&source).into_iter().filter_entry(|it| it.file_name() != "__pycache__")
    {
        let entry = entry?;
        let target = folder.join(entry.path().strip_prefix(&source)?);
        match entry.file_type().is_dir() {
            true => fs::create_dir_all(target)?,
            false => drop(fs::copy(entry.path(), target)?),
        }
    }
    fs::copy(workspace.root().join("docs/development/gpu-bundle.md"), folder.join("README.md"))?;
    let mut git = Command::new("git");
    git.current_dir(workspace.root()).args(["describe", "--always", "--dirty"]);
    let commit = output_of(&mut git).unwrap_or_else(|_| "an unknown commit".into());
    Ok(fs::write(folder.join("commit.txt"), commit)?)
}

fn size_of_tree(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => fs::read_dir(path)?.map(|entry| size_of_tree(&entry?.path())).sum(),
        false => Ok(path.metadata()?.len()),
    }
}
