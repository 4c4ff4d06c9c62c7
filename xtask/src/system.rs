//! What the tests need of the machine, and the error for what it lacks.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::{env, fmt};

use anyhow::{Context, Result};

use crate::workspace::Workspace;

/// `ci/with-packages.sh` sets this to the folder in which it unpacks packages.
pub const UNPACKED: &str = "TENSORLEND_TEST_UNPACKED";

/// The context of an error that is the machine's and not the code's. It makes the step a skip,
/// which `cargo xtask ci` refuses. The text follows the word "needs", and names the remedy.
#[derive(Debug)]
pub struct Needs(pub String);

impl fmt::Display for Needs {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "needs {}", self.0)
    }
}

/// Starts this program anew under `ci/with-packages.sh`, unless it runs there already.
pub fn provide_packages(workspace: &Workspace) -> Result<()> {
    if env::var_os(UNPACKED).is_some() {
        return Ok(());
    }
    let mut script = Command::new(workspace.root().join("ci/with-packages.sh"));
    let error = script.arg(env::current_exe()?).args(env::args_os().skip(1)).exec();
    Err(error).context("starting ci/with-packages.sh")
}

/// Whether a command starts and succeeds. Its output is discarded.
pub fn succeeds(command: &mut Command) -> bool {
    let status = command.stdout(Stdio::null()).stderr(Stdio::null()).status();
    status.is_ok_and(|status| status.success())
}

pub fn runs(program: impl AsRef<Path>) -> bool {
    succeeds(Command::new(program.as_ref()).arg("--version"))
}

/// Keeps every other xtask process from `folder` until the result is dropped.
pub fn lock(folder: &Path) -> Result<File> {
    let file = File::create(folder.with_added_extension("lock"))?;
    file.lock()?;
    Ok(file)
}

/// Calls `install` for `folder`, unless the file `stamp` in it says that `wanted` has been installed
/// there, and the folder `is_intact`.
pub fn install_once(
    folder: &Path,
    stamp: &str,
    wanted: &[u8],
    is_intact: impl FnOnce() -> bool,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let (_turn, stamp) = (lock(folder)?, folder.join(stamp));
    if fs::read(&stamp).ok().as_deref() != Some(wanted) || !is_intact() {
        install()?;
        fs::write(stamp, wanted)?;
    }
    Ok(())
}
