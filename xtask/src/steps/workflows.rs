//! The hosted workflows, which no other step runs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::conda;
use crate::runner::Runner;

/// The folder of actionlint, and of the shellcheck that it calls on each `run`.
pub fn linters() -> Result<PathBuf> {
    Ok(conda::environment("actionlint", &["actionlint=1.7.12", "shellcheck=0.11.0"])?.join("bin"))
}

pub fn lint(runner: &mut Runner) -> Result<()> {
    let (tools, root) = (linters()?, runner.workspace.root());
    let mut actionlint = Command::new(tools.join("actionlint"));
    actionlint.current_dir(root).arg("-shellcheck").arg(tools.join("shellcheck"));
    // Left to find the files itself, actionlint needs a git checkout.
    for entry in root.join(".github/workflows").read_dir()? {
        actionlint.arg(entry?.path());
    }
    runner.check(&mut actionlint);
    Ok(())
}
