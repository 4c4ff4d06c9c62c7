//! The command line, callable from any program.

mod attach_log;
mod conformance;
mod demo;
mod doctor;
mod inspect;
#[cfg(feature = "privateuse")]
mod plugins;
mod ps;
mod serve;
mod table;
mod units;
mod worker;

use std::ffi::OsString;
use std::io::{self, Write};

use clap::{Parser, Subcommand};

/// Lends tensor storage between processes on one Linux host, without a copy
#[derive(Parser)]
#[command(name = "tensorlend", bin_name = "tensorlend", version)]
#[command(after_help = "The Python package adds `python -m tensorlend run -- COMMAND`.")]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    #[cfg(feature = "privateuse")]
    #[command(flatten)]
    plugins: plugins::Plugins,
}

#[derive(Subcommand)]
enum Command {
    /// Load a model once, lend it to other processes, and kill one of them
    Demo(demo::Arguments),
    /// Report what works on this machine, and what to do about the rest
    Doctor(doctor::Arguments),
    /// Load a checkpoint once, and lend it to every process that attaches; SIGHUP reloads it
    Serve(serve::Arguments),
    /// List a checkpoint's tensors, or a running server's with its clients and memory
    Inspect(inspect::Arguments),
    /// List the segments that this user can see, with their sizes, owners and holders, and the servers
    Ps(ps::Arguments),
    /// Run the conformance suite on a device, such as a plug-in's
    Conformance(conformance::Arguments),
    #[command(name = worker::SUBCOMMAND, hide = true)]
    Worker,
}

/// Runs the `tensorlend` command and returns its exit status: 0, 1 after a failure, or 2 after
/// wrong usage. It prints to the standard streams, and never ends the process.
///
/// `args` starts with the program's name, as [`std::env::args_os`] does. `relaunch` is the program
/// and leading arguments that reach this function in a new process, such as `["python3", "-m",
/// "tensorlend"]`. `demo`, `doctor` and `conformance` start their processes that way. `serve` takes
/// over SIGHUP, SIGINT and SIGTERM, and returns after either of the last two or when its terminal
/// closes.
pub fn run(
    args: impl IntoIterator<Item = impl Into<OsString>>,
    relaunch: impl IntoIterator<Item = impl Into<OsString>>,
) -> u8 {
    let relaunch: Vec<OsString> = relaunch.into_iter().map(Into::into).collect();
    let status = match Arguments::try_parse_from(args.into_iter().map(Into::<OsString>::into)) {
        Ok(arguments) => execute(arguments, &relaunch).map_or_else(report, |()| 0),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { 2 } else { 0 }
        }
    };
    // A host program that is not Rust does not flush Rust's buffer when it exits.
    let _ = io::stdout().flush();
    status
}

fn execute(arguments: Arguments, relaunch: &[OsString]) -> anyhow::Result<()> {
    // One case needs a process without the back end, so the suite says when to register.
    if let Command::Conformance(conformance::Arguments { plan: Some(plan), .. }) =
        &arguments.command
    {
        #[cfg(feature = "privateuse")]
        let plugins = arguments.plugins;
        return conformance::serve(plan, move || {
            crate::register_backends()?;
            #[cfg(feature = "privateuse")]
            plugins.load()?;
            Ok(())
        });
    }
    let built_in: Vec<_> = storage_core::backend::backends().map(|it| it.name()).collect();
    crate::register_backends()?;
    #[cfg(feature = "privateuse")]
    let relaunch = &[relaunch, &arguments.plugins.load()?].concat();
    match arguments.command {
        Command::Demo(arguments) => demo::run(&arguments, relaunch, &mut io::stdout()),
        Command::Doctor(arguments) => doctor::run(&arguments, relaunch, &mut io::stdout()),
        Command::Serve(arguments) => serve::run(&arguments, &mut io::stdout()),
        Command::Inspect(arguments) => inspect::run(&arguments, &mut io::stdout()),
        Command::Ps(arguments) => ps::run(&arguments, &mut io::stdout()),
        Command::Conformance(arguments) => {
            conformance::run(&arguments, &built_in, relaunch, &mut io::stdout())
        }
        Command::Worker => worker::run(),
    }
}

fn report(error: anyhow::Error) -> u8 {
    // A reader that has closed our output, as `head` does, needs no error message.
    let is_broken_pipe = error.chain().len() == 1
        && error.downcast_ref().is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe);
    if !is_broken_pipe {
        let line = format!("{error:#}").replace(char::is_control, " ");
        let _ = writeln!(io::stderr(), "tensorlend: {line}");
    }
    1
}
