//! Tools from conda-forge, kept in the user's cache.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::python::cache;
use crate::runner::execute;
use crate::system::{Needs, install_once, lock};

/// Returns the cached environment `name`, and first installs it if needed. `words` are the
/// arguments for `micromamba create`.
pub fn environment(name: &str, words: &[&str]) -> Result<PathBuf> {
    let directory = cache()?.with_file_name(name);
    let needs = || Needs(format!("micromamba and a network, to install {name}"));
    let (wanted, create) = (words.join("\n"), || install(&directory, words).with_context(needs));
    install_once(&directory, "tensorlend-packages.txt", wanted.as_bytes(), || true, create)?;
    Ok(directory)
}

/// Creates the environment in `directory`, or adds to it.
pub fn install(directory: &Path, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
    // All environments share micromamba's downloads.
    let _turn = lock(&cache()?.with_file_name("micromamba"))?;
    let verb = if directory.join("conda-meta").exists() { "install" } else { "create" };
    let mut command = Command::new("micromamba");
    command.args([verb, "--quiet", "--yes", "--channel", "conda-forge", "--prefix"]);
    execute(command.arg(directory).args(words))
}
