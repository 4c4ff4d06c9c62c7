//! GPUDirect Storage against NVIDIA's own library, and on the systems that lack it.

use anyhow::{Context, Result};

use crate::aarch64::Toolchain;
use crate::python::Environment;
use crate::runner::{Runner, execute};
use crate::system::Needs;
use crate::workspace::FACADE;

/// This release of cuFile can read and write host memory on a machine with no GPU.
const CUFILE: &str = "nvidia-cufile==1.20.1.14";
pub const OTHER_TARGETS: [&str; 2] = ["x86_64-pc-windows-msvc", "aarch64-apple-darwin"];

pub fn real_cufile(runner: &mut Runner) -> Result<()> {
    let workspace = runner.workspace;
    let site = workspace.scratch()?.join(CUFILE.replace("==", "-"));
    let library = site.join("nvidia/cu13/lib/libcufile.so.0");
    if !library.exists() {
        let words = format!("pip install --quiet --no-deps --upgrade {CUFILE} --target");
        execute(Environment::packaging(workspace)?.command(workspace, &words).arg(&site))
            .context(Needs(format!("a network, to install {CUFILE}")))?;
    }
    let mut command = workspace.cargo_as_tested("test --test real_cufile");
    command.env("TENSORLEND_CUFILE_LIBRARY", library);
    runner.test(command)
}

/// `cargo check` needs each target's standard library, but no linker for it.
pub fn other_systems(runner: &mut Runner) -> Result<()> {
    let toolchain = Toolchain::install_for(&OTHER_TARGETS)?;
    for package in ["storage-gds", FACADE] {
        let mut command =
            runner.workspace.cargo(&format!("check --all-features --package {package}"));
        command
            .args(OTHER_TARGETS.map(|target| format!("--target={target}")))
            .env("RUSTC", toolchain.program("rustc"))
            .env("RUSTFLAGS", "--deny warnings")
            .env("CARGO_TARGET_DIR", Toolchain::target_directory(runner.workspace)?)
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc");
        runner.check(&mut command);
    }
    Ok(())
}
