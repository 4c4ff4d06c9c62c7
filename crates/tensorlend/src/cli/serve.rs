//! `tensorlend serve`.

use std::io::{self, IsTerminal, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressStyle};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use storage_channel::Options;
use storage_checkpoint::{Checkpoint, Loader};
use storage_core::{DType, Device};

use super::attach_log::AttachLog;
use super::units::{count, size, time};
use crate::serving::internal::{raise_descriptor_limit, shorten_backlog, start_dedicated};

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A safetensors file, a sharded index or a model folder
    checkpoint: PathBuf,
    /// Where clients attach
    #[arg(long, value_name = "PATH")]
    socket: PathBuf,
    /// Where to load it; `tensorlend doctor` lists the devices
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: String,
    /// Convert floating-point tensors to this dtype, such as bfloat16
    #[arg(long, value_name = "T")]
    dtype: Option<DType>,
    /// Admit clients of this user too; may be repeated
    #[arg(long, value_name = "UID")]
    allow_user: Vec<u32>,
    /// Fail rather than load a device through host buffers, or give a client a copy
    #[arg(long)]
    strict: bool,
}

pub(super) fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<()> {
    let device: Device = arguments.device.parse()?;
    raise_descriptor_limit();
    // The flag ends a load. It is registered first, so that it is set before `signals` wakes.
    let is_ending = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, is_ending.clone())?;
    }
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGTERM])?;
    let had_terminal = has_terminal();

    // Listening comes before the load, so that a taken path fails at once and early clients wait.
    let options = Options::new().strict(arguments.strict);
    let options = arguments.allow_user.iter().copied().fold(options, Options::allow_user);
    let listener = options.listen(&arguments.socket)?;
    shorten_backlog(&listener);
    let started = Instant::now();
    let loader = Loader::new().device(device).sealed(true).strict(arguments.strict);
    let loader = arguments.dtype.into_iter().fold(loader, Loader::dtype);
    let bar = progress_bar()?;
    let checkpoint = watched(&loader, &bar, &is_ending).load(&arguments.checkpoint);
    bar.finish_and_clear();
    let checkpoint = checkpoint?;
    let line = format!(
        "ready: {}, {}, on {device} at {}; loaded in {}",
        count(checkpoint.tensors.len(), "tensor"),
        size(checkpoint.nbytes()),
        listener.path().display(),
        time(started.elapsed()),
    );
    let notes = notes(&checkpoint, device)?;
    let (_log, write_line) = AttachLog::start()?;
    let mut server = start_dedicated(listener, checkpoint, Some(Box::new(write_line)))?;
    // The output is one write, because a script may close the pipe once it has read `ready`.
    out.write_all(format!("{line}\n{notes}").as_bytes())?;
    out.flush()?;
    let loader = watched(&loader, &ProgressBar::hidden(), &is_ending);
    while !is_ending.load(Relaxed) && signals.forever().next() == Some(SIGHUP) {
        // A terminal that closes sends SIGHUP too, and must not leave a server behind.
        if had_terminal && !has_terminal() {
            break;
        }
        // The server logs the outcome, and a failure leaves it serving.
        let _ = server.reload(&loader);
    }
    Ok(())
}

/// Whether a standard stream is a terminal that is still open. Under `nohup`, none is.
fn has_terminal() -> bool {
    io::stdin().is_terminal() || io::stdout().is_terminal() || io::stderr().is_terminal()
}

/// A bar that shows if standard error is a terminal.
fn progress_bar() -> Result<ProgressBar> {
    // The bar has no estimate, because the allocation before the first byte would distort it.
    let template = "loading {wide_bar} {binary_bytes}/{binary_total_bytes} {elapsed}";
    Ok(ProgressBar::no_length().with_style(ProgressStyle::with_template(template)?))
}

/// A copy of `loader` that moves `bar`, and gives up once `is_ending` is set.
fn watched(loader: &Loader, bar: &ProgressBar, is_ending: &Arc<AtomicBool>) -> Loader {
    let (bar, is_ending) = (bar.clone(), is_ending.clone());
    loader.clone().progress(move |progress| {
        bar.set_length(progress.total as u64);
        bar.set_position(progress.done as u64);
        if is_ending.load(Relaxed) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })
}

/// Describes the I/O path that loaded a device, and any caveat of the device's route.
fn notes(checkpoint: &Checkpoint, device: Device) -> Result<String> {
    let mut notes = String::new();
    for transfer in checkpoint.transfers.iter().filter(|_| !device.is_host()) {
        let reason = transfer.reason.as_ref().map_or(String::new(), |why| format!(" ({why})"));
        notes += &format!("read {} by the {} path{reason}\n", size(transfer.nbytes), transfer.path);
    }
    let best = device.routes()?.into_iter().find(|route| route.viable(device).is_ok());
    match best.as_ref().map(|route| (route.name(), route.caveat())) {
        Some((name, Some(caveat))) => notes += &format!("the route is {name}: {caveat}\n"),
        Some(_) => {}
        None => notes += "no route works for this device, so each client gets a copy\n",
    }
    Ok(notes)
}
