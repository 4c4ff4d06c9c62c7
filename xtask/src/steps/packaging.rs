//! The crates as a user would get them from a registry.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Result, ensure};
use cargo_metadata::{Message, Package};

use super::dependencies::{is_device_crate, workspace_dependencies};
use crate::runner::{Runner, execute, output_of};
use crate::workspace::Workspace;

const OUTSIDE_MAIN: &str = r#"
fn main() -> storage_core::Result<()> {
    let storage = storage_core::Pool::host().allocate(5)?.freeze();
    assert_eq!(storage_core::Handle::export([&storage])?.open()?[0].id(), storage.id());
    Ok(())
}
"#;

/// Cargo builds each package from its archive, against the others' archives.
pub fn check(runner: &mut Runner) -> Result<()> {
    let workspace = runner.workspace;
    // Cargo caches an unpacked archive by the archive's path, and would build against an earlier
    // run's sources. A new symlink to the target directory gives each run a new path.
    let alias = workspace.scratch()?.join(format!("target-{}", UNIX_EPOCH.elapsed()?.as_millis()));
    fs::create_dir_all(workspace.target())?;
    symlink(workspace.target(), &alias)?;
    let mut command = workspace.cargo("package --allow-dirty --all-features --target-dir");
    command.arg(&alias);
    command.args(workspace.shipped().map(|package| format!("--package={}", package.name)));
    let outcome = execute(&mut command);
    fs::remove_file(alias)?;
    outcome?;
    for package in workspace.shipped() {
        runner.record(has_license_and_readme(&unpacked(workspace, package)));
        if package.name == "storage-core" {
            runner.record(core_builds_alone(workspace, package));
        }
    }
    Ok(())
}

/// The folder into which `cargo package` unpacks a crate's archive.
fn unpacked(workspace: &Workspace, package: &Package) -> PathBuf {
    workspace.target().join(format!("package/{}-{}", package.name, package.version))
}

fn has_license_and_readme(package: &Path) -> Result<()> {
    for name in ["LICENSE", "README.md"] {
        ensure!(package.join(name).is_file(), "{} lacks its {name}", package.display());
    }
    Ok(())
}

/// A project outside the workspace runs on the packaged `storage-core`, and builds no device crate.
fn core_builds_alone(workspace: &Workspace, package: &Package) -> Result<()> {
    let core = unpacked(workspace, package);
    let project = workspace.scratch()?.join("outside");
    fs::create_dir_all(project.join("src"))?;
    let mut manifest = format!(
        "[workspace]\n[package]\nname = \"outside\"\nedition = \"2024\"\n\
         [dependencies]\nstorage-core = {{ path = {core:?} }}\n[patch.crates-io]\n"
    );
    // The packaged core asks the registry for our other crates, which may not be published yet.
    for other in workspace.shipped() {
        if workspace_dependencies(package).any(|needed| other.name == needed.name) {
            manifest +=
                &format!("{} = {{ path = {:?} }}\n", other.name, unpacked(workspace, other));
        }
    }
    fs::write(project.join("Cargo.toml"), manifest)?;
    fs::write(project.join("src/main.rs"), OUTSIDE_MAIN)?;
    fs::copy(core.join("Cargo.lock"), project.join("Cargo.lock"))?;
    let mut run = workspace.cargo("run --message-format=json-render-diagnostics --target-dir");
    let output = output_of(run.arg(workspace.target()).current_dir(project))?;
    let built = Message::parse_stream(output.as_bytes()).filter_map(|message| match message {
        Ok(Message::CompilerArtifact(it)) => Some(it.target.name.replace('_', "-")),
        _ => None,
    });
    let built: Vec<_> = built.collect();
    ensure!(built.iter().any(|name| name == "storage-core"), "cargo reported only {built:?}");
    let devices: Vec<_> = built.iter().filter(|name| is_device_crate(name)).collect();
    ensure!(devices.is_empty(), "a project on storage-core alone builds {devices:?}");
    Ok(())
}
