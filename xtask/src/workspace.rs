//! The workspace's crates and features, from `cargo metadata`, so that xtask need not list them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use cargo_metadata::{Metadata, MetadataCommand, Package};

pub const FACADE: &str = "tensorlend";
pub const BENCH: &str = "tensorlend-bench";

#[derive(Clone)]
pub struct Workspace {
    metadata: Metadata,
    /// Where cargo builds, if not in the usual target directory.
    other_target: Option<PathBuf>,
}

impl Workspace {
    pub fn load() -> Result<Self> {
        let metadata = MetadataCommand::new().no_deps().exec().context("reading the workspace")?;
        Ok(Self { metadata, other_target: None })
    }

    /// The same workspace with a target directory of its own, so that a build neither locks nor
    /// replaces the files of tests that are running. [`Workspace::scratch`] stays the same.
    pub fn apart(&self) -> Result<Self> {
        Ok(Self { other_target: Some(self.scratch()?.join("apart")), ..self.clone() })
    }

    pub fn root(&self) -> &Path {
        self.metadata.workspace_root.as_std_path()
    }

    pub fn target(&self) -> &Path {
        self.other_target.as_deref().unwrap_or(self.metadata.target_directory.as_std_path())
    }

    /// A directory under `target` for what the tasks make.
    pub fn scratch(&self) -> Result<PathBuf> {
        let path = self.metadata.target_directory.as_std_path().join("xtask");
        fs::create_dir_all(&path).with_context(|| format!("creating {}", path.display()))?;
        Ok(path)
    }

    /// A directory for the reports of test runners.
    pub fn reports(&self) -> Result<PathBuf> {
        let path = self.scratch()?.join("reports");
        fs::create_dir_all(&path).with_context(|| format!("creating {}", path.display()))?;
        Ok(path)
    }

    pub fn packages(&self) -> &[Package] {
        &self.metadata.packages
    }

    /// The crates that users get.
    pub fn shipped(&self) -> impl Iterator<Item = &Package> {
        self.packages().iter().filter(|package| is_shipped(package))
    }

    /// The facade's features, without `default`.
    pub fn facade_features(&self) -> Vec<&str> {
        let facade = self.packages().iter().filter(|package| package.name == FACADE);
        let features = facade.flat_map(|package| package.features.keys().map(String::as_str));
        features.filter(|&feature| feature != "default").collect()
    }

    /// The crate and feature that the facade's `feature` turns on, if it does nothing else.
    pub fn forwarded_feature(&self, feature: &str) -> Option<(&str, &str)> {
        let facade = self.packages().iter().find(|package| package.name == FACADE)?;
        let [only] = facade.features.get(feature)?.as_slice() else { return None };
        only.split_once('/')
    }

    /// `cargo` in the root, with `words` split at spaces.
    pub fn cargo(&self, words: &str) -> Command {
        let mut command = Command::new("cargo");
        command.current_dir(self.root()).args(words.split_whitespace());
        command.envs(self.other_target.iter().map(|target| ("CARGO_TARGET_DIR", target)));
        command
    }

    /// [`Workspace::cargo`] on every crate, with all of the facade's features.
    pub fn cargo_everywhere(&self, words: &str) -> Command {
        let mut command = self.cargo(words);
        command.arg("--workspace");
        for feature in self.facade_features() {
            command.arg(format!("--features={FACADE}/{feature}"));
        }
        command
    }

    /// [`Workspace::cargo`] on the crates and features that the tests are built with. Any other
    /// selection changes the dependencies' features, and so builds them again.
    pub fn cargo_as_tested(&self, words: &str) -> Command {
        let mut command = self.cargo_everywhere(words);
        // The libraries that the benchmark compares against are slow to build.
        command.args(["--exclude", BENCH]);
        command
    }
}

/// Whether users get the crate.
pub fn is_shipped(package: &Package) -> bool {
    package.publish.as_ref().is_none_or(|registries| !registries.is_empty())
}
