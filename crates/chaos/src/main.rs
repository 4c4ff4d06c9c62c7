//! Real processes allocate, fill, send, forward, fork, hold and drop, while they are killed,
//! stopped and restarted at random. It exits 0 only with no wrong byte, lost message, leak or hang.
//!
//! The seed fixes every choice, but not the timing, so a failure may take a few runs to come again.

mod board;
mod cargo;
mod supervisor;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, ValueEnum};

/// Kills processes at random while they lend to each other.
#[derive(Clone, Parser)]
struct Settings {
    /// How many processes to kill.
    #[arg(long, default_value_t = 1000)]
    kills: u64,
    /// Fixes the random choices.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Where the tensors are.
    #[arg(long, default_value = "cpu")]
    device: String,
    /// Misbehaves on purpose, to show that the checks can fail.
    #[arg(long)]
    plant: Option<Fault>,
    /// Runs as the worker with this number.
    #[arg(long, hide = true, requires = "directory")]
    worker: Option<u64>,
    #[arg(long, hide = true)]
    directory: Option<PathBuf>,
    #[arg(long, hide = true, default_value_t = 0)]
    seat: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Fault {
    /// An owner writes to storage that it has lent.
    EarlyReuse,
    /// A borrower never releases a hold.
    Leak,
    /// A receiver drops the last message of a stream.
    LostMessage,
}

/// How many workers run at once. The one in seat 0 is never killed, so its leaks add up.
const SEATS: u64 = 5;

fn main() -> ExitCode {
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
