//! The project's tests, checks and benchmarks, as `cargo xtask`.

mod aarch64;
mod asan;
mod bench;
mod c_sdk;
mod chart;
mod clues;
mod conda;
mod fuzz;
mod gpu_bundle;
mod junit;
mod libtest;
mod manylinux;
mod python;
mod runner;
mod sanitizer;
mod steps;
mod system;
mod tally;
mod wheels;
mod workspace;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;

use runner::Runner;
use steps::{BY_NAME, CHECKS, STATIC_CHECKS, Step, TESTS};
use tally::{Skips, Tally};
use workspace::Workspace;

/// The project's tests, checks and benchmarks.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Fetches what the tests need, runs all that this machine can, and lists the skipped ones.
    Test {
        /// Runs only these steps.
        #[arg(value_parser = steps::names(TESTS.iter().chain(BY_NAME)))]
        steps: Vec<String>,
    },
    /// Runs the checks and the tests. A skip fails, unless it is for a GPU or a real cgroup.
    Ci {
        /// Runs only these steps.
        #[arg(value_parser = steps::names(steps::all()))]
        steps: Vec<String>,
        /// Runs only what may run while `cargo xtask test` does, in another process.
        #[arg(long, conflicts_with_all = ["steps", "after_test"])]
        beside_test: bool,
        /// Judges the results of `cargo xtask test` and of `--beside-test`, and runs the rest.
        #[arg(long, conflicts_with = "steps")]
        after_test: bool,
    },
    /// Prints the steps of `ci` as a JSON list.
    Matrix,
    /// Installs the steps' Python environments and toolchains ahead of time.
    Fetch,
    /// Records the public API in ci/api, and refuses to record a break.
    Api(steps::api::Options),
    /// Times tensorlend beside its peers, in one run.
    Bench(bench::Options),
    /// Builds the C library, and packs it with its headers, build files and examples.
    CSdk(c_sdk::Options),
    /// Redraws the README's chart.
    Chart {
        /// The file that `bench --json` wrote.
        results: PathBuf,
    },
    /// Kills processes at random under load.
    Chaos {
        /// `--kills N`, `--seed S`, `--device D`, `--stand-in [PROFILE]`, `--plant FAULT`,
        /// `--privileged`.
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        arguments: Vec<String>,
    },
    /// Feeds each decoder bad input under libFuzzer. Needs a C++ compiler.
    Fuzz(fuzz::Options),
    /// Runs the core crates' tests under AddressSanitizer.
    Asan,
    /// Makes a folder that tests and benchmarks on a GPU machine with no toolchain or network.
    GpuBundle(gpu_bundle::Options),
    /// Builds manylinux wheels for x86-64 and aarch64, and an sdist. Needs micromamba.
    Wheels(wheels::Options),
    /// Builds the Python package for aarch64, such as a Jetson, on an x86-64 machine.
    Aarch64Wheel,
    /// Runs a cargo command, such as `test -p storage-cuda`, for aarch64 and under QEMU.
    Aarch64 {
        #[arg(required = true, trailing_var_arg = true, allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let workspace = Workspace::load()?;
    let record = workspace.scratch()?.join("test-results.json");
    let side_record = record.with_file_name("beside-test-results.json");
    match task {
        Task::Test { steps } => {
            system::provide_packages(&workspace)?;
            let _ = fs::remove_file(&record);
            let named = BY_NAME.iter().filter(|_| !steps.is_empty());
            let tally = run(&workspace, TESTS.iter().chain(named), &steps, Tally::default());
            if steps.is_empty() {
                fs::write(&record, serde_json::to_vec(&tally)?)?;
            }
            conclude(&tally, Skips::Any)
        }
        Task::Ci { beside_test: true, .. } => {
            let _ = fs::remove_file(&side_record);
            let tally = steps::beside_the_tests(&workspace)?;
            fs::write(&side_record, serde_json::to_vec(&tally)?)?;
            conclude(&tally, Skips::OnlySpecial)
        }
        Task::Ci { steps, after_test: false, .. } => {
            conclude(&run(&workspace, steps::all(), &steps, Tally::default()), Skips::OnlySpecial)
        }
        Task::Ci { after_test: true, .. } => {
            let mut tally = take(&record).context("run a whole `cargo xtask test` first")?;
            let run_them_now = |_| run(&workspace, STATIC_CHECKS, &[], Tally::default());
            tally.add(take(&side_record).unwrap_or_else(run_them_now));
            conclude(&run(&workspace, CHECKS, &[], tally), Skips::OnlySpecial)
        }
        Task::Matrix => {
            println!("{}", serde_json::to_string(&steps::names(steps::all()))?);
            Ok(())
        }
        Task::Fetch => steps::fetch(&workspace),
        Task::Api(options) => steps::api::record(&workspace, &options),
        Task::Bench(options) => bench::run(&workspace, &options),
        Task::CSdk(options) => c_sdk::run(&workspace, &options),
        Task::Chart { results } => chart::draw(&workspace, &results),
        Task::Chaos { arguments } => {
            let mut chaos = workspace.cargo("run --release --package tensorlend-chaos");
            // Only planted faults need the feature. Other runs test the library as it ships.
            if arguments.iter().any(|argument| argument.starts_with("--plant")) {
                chaos.arg("--features=fault-injection");
            }
            runner::execute(chaos.arg("--").args(arguments))
        }
        Task::Fuzz(options) => fuzz::run(&workspace, &options),
        Task::Asan => conclude(&asan::run(&workspace), Skips::Any),
        Task::GpuBundle(options) => gpu_bundle::build(&workspace, &options).map(drop),
        Task::Wheels(options) => wheels::run(&workspace, &options),
        Task::Aarch64 { arguments } => aarch64::cargo(&workspace, &arguments),
        Task::Aarch64Wheel => aarch64::release_wheel(&workspace),
    }
}

/// Reads a run's results and removes them, so that old results cannot vouch for new code.
fn take(record: &Path) -> Result<Tally> {
    let bytes = fs::read(record)?;
    fs::remove_file(record)?;
    Ok(serde_json::from_slice(&bytes)?)
}

/// Runs the `chosen` steps, or all if none is chosen. A failed step does not stop the others.
fn run(
    workspace: &Workspace,
    steps: impl IntoIterator<Item = &'static Step>,
    chosen: &[String],
    mut tally: Tally,
) -> Tally {
    for step in steps {
        if chosen.is_empty() || chosen.iter().any(|name| name == step.name) {
            tally.add(Runner::run(workspace, step));
        }
    }
    tally
}

fn conclude(tally: &Tally, allowed: Skips) -> Result<()> {
    let (summary, is_green) = tally.summary(allowed);
    let times: Vec<_> = tally.seconds.iter().map(|(step, time)| format!("{step} {time}")).collect();
    println!("\nseconds: {}\n{summary}", times.join(", "));
    if !is_green {
        // Returning an `Err` would print its message after the summary, which must come last.
        std::process::exit(1);
    }
    Ok(())
}
