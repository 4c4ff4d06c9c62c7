//! The `tensorlend` command.

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let this = env::current_exe().unwrap_or_else(|_| "tensorlend".into());
    tensorlend::cli::run(env::args_os(), [this]).into()
}
