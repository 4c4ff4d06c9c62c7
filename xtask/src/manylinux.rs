//! Linking against an old glibc on an x86-64 machine, and running programs on that glibc.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use crate::conda;

/// The newest glibc that conda-forge has and that is no newer than JetPack 5's, which is 2.31.
pub const GLIBC: &str = "2.28";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Arch {
    X86_64,
    Aarch64,
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::X86_64, Self::Aarch64];

    /// The name in wheels' tags, in target triples and in QEMU's programs.
    pub fn name(self) -> &'static str {
        match self {
            Self::X86_64 => "x86_64",
            Self::Aarch64 => "aarch64",
        }
    }

    pub fn conda_platform(self) -> &'static str {
        match self {
            Self::X86_64 => "linux-64",
            Self::Aarch64 => "linux-aarch64",
        }
    }
}

/// The platform tag, without the architecture.
pub fn tag() -> String {
    format!("manylinux_{}", GLIBC.replace('.', "_"))
}

/// The libraries of [`GLIBC`] for one architecture. The distribution's compiler links against them,
/// since conda-forge's would write its own folder into the library's rpath.
pub struct Sysroot {
    pub path: PathBuf,
}

impl Sysroot {
    pub fn install(arch: Arch) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "manylinux builds need an x86-64 machine");
        let (name, platform) = (arch.name(), arch.conda_platform());
        let sysroot = format!("sysroot_{platform}={GLIBC}");
        let prefix = conda::environment(&format!("glibc-{GLIBC}-{name}"), &[&sysroot])?;
        Ok(Self { path: prefix.join(format!("{name}-conda-linux-gnu/sysroot")) })
    }

    /// rustc's arguments for linking a shared library. Given after `cargo rustc --`, they reach
    /// only the last crate, so the dependencies are shared with other builds.
    pub fn rustc_arguments(&self) -> Vec<String> {
        let root = self.path.display();
        vec![
            format!("-Clink-arg=--sysroot={root}"),
            // A distribution's compiler looks in its own folders first, whatever the sysroot.
            format!("-Clink-arg=-B{root}/usr/lib64"),
            format!("-Clink-arg=-L{root}/usr/lib64"),
        ]
    }
}
