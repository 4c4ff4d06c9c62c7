//! Building for Jetson on an x86-64 machine. The toolchain is the oldest supported Rust, so these
//! builds check that too.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::manylinux::Arch;
use crate::runner::execute;
use crate::wheels;
use crate::workspace::Workspace;

pub const TARGET: &str = "aarch64-unknown-linux-gnu";
const RUST: &str = concat!(env!("CARGO_PKG_RUST_VERSION"), ".0");
const EMULATOR: &str = "qemu-aarch64 -L /usr/aarch64-linux-gnu";

pub struct Toolchain(PathBuf);

impl Toolchain {
    pub fn install() -> Result<Self> {
        Self::install_for(&[TARGET])
    }

    /// Installs the toolchain with the standard libraries of `targets`.
    pub fn install_for(targets: &[&str]) -> Result<Self> {
        let mut packages = vec![format!("rust={RUST}")];
        packages.extend(targets.iter().map(|target| format!("rust-std-{target}={RUST}")));
        let packages: Vec<_> = packages.iter().map(String::as_str).collect();
        conda::environment(&format!("rust-{RUST}-{}", targets.join("-")), &packages).map(Self)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    /// This toolchain's own target directory. Two compilers that shared one would each rebuild the
    /// other's build scripts.
    pub fn target_directory(workspace: &Workspace) -> Result<PathBuf> {
        Ok(workspace.scratch()?.join("oldest-rust"))
    }

    /// Sets `command`'s environment so that cargo builds for aarch64 and runs tests under QEMU.
    pub fn apply(&self, workspace: &Workspace, mut command: Command) -> Result<Command> {
        command
            .env("RUSTC", self.program("rustc"))
            .env("RUSTDOC", self.program("rustdoc"))
            .env("CARGO_BUILD_TARGET", TARGET)
            .env("CARGO_TARGET_DIR", Self::target_directory(workspace)?)
            .env("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_LINKER", "cc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc")
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", EMULATOR)
            .env("TENSORLEND_TEST_RUNNER", EMULATOR);
        Ok(command)
    }
}

/// `cargo xtask aarch64`.
pub fn cargo(workspace: &Workspace, arguments: &[String]) -> Result<()> {
    execute(Toolchain::install()?.apply(workspace, workspace.cargo(""))?.args(arguments))
}

/// `cargo xtask aarch64-wheel`.
pub fn release_wheel(workspace: &Workspace) -> Result<()> {
    println!("{}", wheels::wheel(workspace, Arch::Aarch64, "release")?.display());
    Ok(())
}
