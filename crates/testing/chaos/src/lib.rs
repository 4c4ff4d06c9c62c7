//! Real processes allocate, fill, send, forward, export, redeem, publish, fork, hold and drop, while
//! they are killed, stopped and restarted at random. It exits 0 only with no wrong byte, lost
//! message, leak or hang.
//!
//! The seed fixes the random numbers, but not the timing, so a failure may take a few runs to come
//! again.

mod board;
mod messages;
mod plant;
mod queues;
mod supervisor;
mod target;
mod worker;

use std::num::ParseIntError;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;

/// Kills processes at random while they lend to each other.
#[derive(Clone, Parser)]
#[command(bin_name = "cargo xtask chaos")]
struct Settings {
    /// How many processes to kill.
    #[arg(long, default_value_t = 1000)]
    kills: u64,
    /// Fixes the random numbers.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Where the tensors are: `cpu` by default, or `cuda:0` with the stand-in.
    #[arg(long)]
    device: Option<String>,
    /// Uses the stand-in for NVIDIA's driver, as a GPU or a board such as `orin` or `xavier`.
    #[arg(long, value_name = "PROFILE", num_args = 0..=1, default_missing_value = "discrete")]
    stand_in: Option<String>,
    /// Misbehaves on purpose, to show that the checks can fail.
    #[arg(long)]
    plant: Option<plant::Fault>,
    /// Keeps the caller's user, capabilities and descriptor limit.
    #[arg(long)]
    privileged: bool,
    /// A worker that makes no progress for this long has hung.
    #[arg(long, value_name = "SECONDS", default_value = "90", value_parser = seconds)]
    hang_after: Duration,
    /// Memory that is not back, or a message that has not come, after this long is lost.
    #[arg(long, value_name = "SECONDS", default_value = "45", value_parser = seconds)]
    lost_after: Duration,
    /// Runs as the worker with this number.
    #[arg(long, hide = true, requires = "directory")]
    worker: Option<u32>,
    #[arg(long, hide = true)]
    directory: Option<PathBuf>,
    #[arg(long, hide = true, default_value_t = 0)]
    rank: usize,
    /// The descriptors of both ends of each shared queue, in order.
    #[arg(long, hide = true)]
    queue_descriptors: Vec<RawFd>,
}

fn seconds(text: &str) -> Result<Duration, ParseIntError> {
    text.parse().map(Duration::from_secs)
}

/// How many workers run at once. Each has a rank below this, which its replacement takes over. The
/// worker of rank 0 is never killed, so its leaks add up.
const WORKERS: usize = 5;

/// The name of the pools that workers make.
const POOL_NAME: &str = "chaos";

/// Runs the supervisor or one of its workers, as the arguments say.
pub fn main() -> ExitCode {
    let settings = Settings::parse();
    let outcome = match (settings.worker, &settings.directory) {
        (Some(number), Some(directory)) => worker::run(&settings, number, directory),
        _ => supervisor::run(&settings),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("chaos: {error:#}");
            ExitCode::FAILURE
        }
    }
}
