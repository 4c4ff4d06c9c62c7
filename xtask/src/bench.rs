//! `cargo xtask bench`: runs the criterion benches and the other benchmarks, and prints one table.

use std::env;
use std::fs;
use std::path::{self, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::c_sdk;
use crate::python::{self, Environment, Package};
use crate::runner::execute;
use crate::system::install_once;
use crate::workspace::{BENCH, Workspace};

/// Sets up a benchmark outside `crates/testing/bench`, and returns its command. The command is run
/// with `--json FILE [--quick] [FILTER...]`, and writes a list of rows, which may be empty.
type Program = fn(&Workspace) -> Result<Command>;

const PROGRAMS: &[Program] = &[python_benchmark];

#[derive(clap::Args)]
pub struct Options {
    /// Runs only the cases whose name contains one of these, and no criterion bench.
    filters: Vec<String>,
    /// Takes 3 runs of each case, not 11.
    #[arg(long)]
    quick: bool,
    /// Writes the results to this file.
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let quick = options.quick.then_some("--quick");
    if options.filters.is_empty() {
        let mut criterion = workspace.cargo("bench --bench in_process --package");
        execute(criterion.args([BENCH, "--"]).args(quick))?;
    }

    let mut table = workspace.cargo("run --release --package");
    table.args([BENCH, "--"]).args(quick);
    // The SDK is a release build of its own, so a filter must ask for its cases by name.
    if options.filters.is_empty() || options.filters.iter().any(|it| it.starts_with("C round")) {
        let sdk = workspace.scratch()?.join("bench-c-sdk");
        c_sdk::pack(workspace, &c_sdk::build(workspace)?, &sdk)?;
        table.env("TENSORLEND_BENCH_C_SDK", sdk);
    }
    if let Some(path) = &options.json {
        table.arg("--json").arg(path::absolute(path)?);
    }
    for (index, program) in PROGRAMS.iter().enumerate() {
        let rows = workspace.scratch()?.join(format!("bench-{index}.json"));
        let _ = fs::remove_file(&rows);
        execute(program(workspace)?.arg("--json").arg(&rows).args(quick).args(&options.filters))?;
        table.arg("--merge").arg(rows);
    }
    execute(table.args(&options.filters))
}

fn python_benchmark(workspace: &Workspace) -> Result<Command> {
    let mut command = python::benchmark(workspace)?;
    let sites = [&Package::get(workspace)?.site, &benchmark_packages(workspace)?];
    command.env("PYTHONPATH", env::join_paths(sites)?);
    Ok(command)
}

/// Installs the Python packages that only the benchmark needs, and returns their folder. They stay
/// out of the tests' environment, since transformers behaves differently when it finds torchvision.
fn benchmark_packages(workspace: &Workspace) -> Result<PathBuf> {
    let list = workspace.root().join("python/requirements/benchmark.txt");
    let (wanted, site) = (fs::read(&list)?, python::cache()?.join("benchmark"));
    let install = || {
        let _ = fs::remove_dir_all(&site);
        let mut pip = Environment::newest(workspace)?.command(workspace, "pip install --quiet");
        execute(pip.args(["--no-deps", "--target"]).arg(&site).arg("-r").arg(list))
    };
    install_once(&site, python::STAMP, &wanted, || true, install)?;
    Ok(site)
}
