//! The Python environments, and the package built for them.
//!
//! The environments are large, so they live in the user's cache and serve every checkout. The
//! package is never installed into them: it is found through `PYTHONPATH`.

use std::env;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use crate::runner::execute;
use crate::system::{Needs, UNPACKED, install_once, runs, succeeds};
use crate::workspace::Workspace;
use crate::{conda, wheels};

/// The file in which a folder of packages keeps the requirements that it was installed from.
pub const STAMP: &str = "tensorlend-requirements.txt";

/// The minor versions of Python 3 for which an environment's packages have wheels.
type Versions = RangeInclusive<u32>;

/// A directory with `bin/python` and the packages of one file in `python/requirements`.
pub struct Environment(PathBuf);

impl Environment {
    /// The newest supported torch, the frameworks, and the tools.
    pub fn newest(workspace: &Workspace) -> Result<Self> {
        Self::prepare(workspace, "newest", |directory, list| with_pip(11..=14, directory, list))
    }

    /// The oldest supported Python and torch. conda-forge is preferred, since its torch comes
    /// without gigabytes of CUDA libraries.
    pub fn oldest(workspace: &Workspace) -> Result<Self> {
        Self::prepare(workspace, "oldest", |directory, list| match runs("micromamba") {
            true => with_micromamba(directory, list),
            false => with_pip(10..=12, directory, list),
        })
    }

    /// torch 2.11, from pip, since conda-forge lacks it.
    pub fn torch_2_11(workspace: &Workspace) -> Result<Self> {
        Self::prepare(workspace, "torch-2.11", |directory, list| with_pip(10..=14, directory, list))
    }

    /// maturin alone.
    pub fn packaging(workspace: &Workspace) -> Result<Self> {
        Self::prepare(workspace, "packaging", |directory, list| with_pip(10..=14, directory, list))
    }

    /// Calls `install` unless it has succeeded before with the same requirements.
    fn prepare(
        workspace: &Workspace,
        name: &str,
        install: impl FnOnce(&Path, &Path) -> Result<()>,
    ) -> Result<Self> {
        let list = workspace.root().join(format!("python/requirements/{name}.txt"));
        let (wanted, directory) = (fs::read(&list)?, cache()?.join(name));
        let has_python = || runs(directory.join("bin/python"));
        install_once(&directory, STAMP, &wanted, has_python, || {
            install(&directory, &list).with_context(|| format!("setting up the {name} environment"))
        })?;
        Ok(Self(directory))
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.0.join("bin").join(name)
    }

    /// A command that runs in the workspace's root. `words` is one of the environment's programs
    /// and its arguments, split at spaces.
    pub fn command(&self, workspace: &Workspace, words: &str) -> Command {
        let mut words = words.split_whitespace();
        let mut command = Command::new(self.program(words.next().unwrap_or("python")));
        command.current_dir(workspace.root()).args(words);
        command
    }
}

pub fn cache() -> Result<PathBuf> {
    let home = env::var_os("XDG_CACHE_HOME").filter(|path| !path.is_empty()).map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    let path = home.join("tensorlend/python");
    fs::create_dir_all(&path).with_context(|| format!("creating {}", path.display()))?;
    Ok(path)
}

/// A Python of one of `versions`: the machine's own if it has one, and else conda-forge's.
fn interpreter(versions: Versions) -> Result<PathBuf> {
    let (first, last) = (versions.start(), versions.end());
    let fits = format!("import sys, venv; assert {first} <= sys.version_info.minor <= {last}");
    let numbered = versions.clone().map(|minor| format!("python3.{minor}"));
    let mut names = ["python3".to_owned()].into_iter().chain(numbered);
    if let Some(name) = names.find(|name| succeeds(Command::new(name).args(["-c", &fits]))) {
        return Ok(name.into());
    }
    let prefix = conda::environment(&format!("python-3.{first}"), &[&format!("python=3.{first}")]);
    let needs = Needs(format!("Python 3.{first} to 3.{last} on the PATH, or micromamba to get it"));
    Ok(prefix.context(needs)?.join("bin/python"))
}

/// Makes a virtual environment that has pip.
fn create(python: &Path, directory: &Path) -> Result<()> {
    let mut venv = Command::new(python);
    venv.args(["-m", "venv", "--clear"]).arg(directory);
    if succeeds(Command::new(python).args(["-c", "import ensurepip"])) {
        return execute(&mut venv);
    }
    // Debian's Python comes without `ensurepip`, but pip can install itself from its wheel.
    let wheel = unpacked_pip().context(Needs("python3-venv, which ci/setup.sh installs".into()))?;
    execute(venv.arg("--without-pip"))?;
    let mut pip = Command::new(directory.join("bin/python"));
    execute(pip.arg(wheel.join("pip")).args(["install", "--quiet", "--no-index"]).arg(wheel))
}

fn unpacked_pip() -> Option<PathBuf> {
    let folders = [PathBuf::from(env::var_os(UNPACKED)?), "/".into()];
    let folders = folders.iter().flat_map(|it| it.join("usr/share/python-wheels").read_dir());
    let mut files = folders.flatten().flatten();
    Some(files.find(|file| file.file_name().to_string_lossy().starts_with("pip-"))?.path())
}

fn with_pip(versions: Versions, directory: &Path, list: &Path) -> Result<()> {
    if !runs(directory.join("bin/pip")) {
        create(&interpreter(versions)?, directory)?;
    }
    // pip compiles nothing, since most modules are never imported, and caches nothing, since a
    // second copy of the wheels would take gigabytes.
    let mut pip = Command::new(directory.join("bin/pip"));
    pip.args(["install", "--quiet", "--no-compile", "--no-cache-dir", "-r"]).arg(list);
    execute(&mut pip).with_context(|| needs_packages(list))
}

fn needs_packages(list: &Path) -> Needs {
    Needs(format!("a network and disk space, to install the packages of {}", list.display()))
}

fn with_micromamba(directory: &Path, list: &Path) -> Result<()> {
    let text = fs::read_to_string(list)?;
    let packages = text.lines().filter(|line| !line.starts_with('#')).map(|line| {
        line.strip_prefix("torch==").map_or(line.into(), |v| format!("pytorch={v}=cpu_generic*"))
    });
    conda::install(directory, packages.chain(["python=3.10".into()]))
        .with_context(|| needs_packages(list))
}

/// The release wheel, and a directory that it is installed in.
pub struct Package {
    pub wheel: PathBuf,
    pub site: PathBuf,
}

impl Package {
    /// Builds the package, unless an earlier step of this run has.
    pub fn get(workspace: &Workspace) -> Result<&'static Self> {
        static BUILT: OnceLock<Package> = OnceLock::new();
        match BUILT.get() {
            Some(package) => Ok(package),
            None => Self::build(workspace).map(|package| BUILT.get_or_init(|| package)),
        }
    }

    fn build(workspace: &Workspace) -> Result<Self> {
        let tools = Environment::packaging(workspace)?;
        let site = wheels::fresh_folder(workspace, "python/site")?;
        let wheel = wheels::for_the_tests(workspace, "tested")?;
        let mut install = tools.command(workspace, "pip install --quiet --no-index --target");
        execute(install.arg(&site).arg(&wheel))?;
        Ok(Self { wheel, site })
    }

    /// `environment`'s interpreter with this package, and `words` split at spaces.
    pub fn python(&self, workspace: &Workspace, environment: &Environment, words: &str) -> Command {
        self.imported_by(environment.command(workspace, &format!("python {words}")))
    }

    /// Like [`Package::python`], but without privilege and at the usual descriptor limit. The
    /// command may write to [`Workspace::reports`].
    pub fn python_as_user(
        &self,
        workspace: &Workspace,
        environment: &Environment,
        words: &str,
    ) -> Result<Command> {
        let mut command = Command::new(workspace.root().join("ci/as-user.sh"));
        command.current_dir(workspace.root()).arg("--read").arg(workspace.target());
        command.arg("--write").arg(workspace.reports()?);
        command.arg(environment.program("python")).args(words.split_whitespace());
        Ok(self.imported_by(command))
    }

    fn imported_by(&self, mut command: Command) -> Command {
        // Without cached bytecode, each import of torch would take several times as long.
        command.env("PYTHONPATH", &self.site).env_remove("PYTHONDONTWRITEBYTECODE");
        command
    }
}

pub fn benchmark(workspace: &Workspace) -> Result<Command> {
    let package = Package::get(workspace)?;
    Ok(package.python(workspace, &Environment::newest(workspace)?, "python/benchmarks/run.py"))
}
