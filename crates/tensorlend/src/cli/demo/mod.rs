//! `tensorlend demo`. The lender is a worker too, so that it can exit before the demo ends.

pub(super) mod consumer;
pub(super) mod lender;
pub(super) mod memory;
mod sample;
mod script;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use storage_core::Device;

use script::Script;

const CONSUMERS: u8 = 4;
/// The widths of the generated model: 64 MiB to show, and 1 MiB for `doctor`, which may run in a
/// small container beside a service.
const WIDTH: usize = 384;
const REHEARSAL_WIDTH: usize = 16;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// A safetensors file, a sharded index or a model folder [default: a small generated model]
    file: Option<PathBuf>,
    /// Where to load it; `tensorlend doctor` lists the devices
    #[arg(long, value_name = "D", default_value = "cpu")]
    device: String,
    /// How many processes borrow it: one to be killed, and at least one to survive
    #[arg(long, value_name = "N", default_value_t = CONSUMERS)]
    #[arg(value_parser = clap::value_parser!(u8).range(2..=64))]
    consumers: u8,
    /// Fail rather than give a consumer a copy
    #[arg(long)]
    strict: bool,
}

/// Runs a small demo without its output, for `doctor`.
pub(super) fn rehearse(relaunch: &[OsString]) -> Result<()> {
    let arguments =
        Arguments { file: None, device: Device::CPU.to_string(), consumers: 2, strict: true };
    run_with(&arguments, REHEARSAL_WIDTH, relaunch, &mut io::sink())
}

pub(super) fn run(arguments: &Arguments, relaunch: &[OsString], out: &mut dyn Write) -> Result<()> {
    run_with(arguments, WIDTH, relaunch, out)
}

fn run_with(
    arguments: &Arguments,
    width: usize,
    relaunch: &[OsString],
    out: &mut dyn Write,
) -> Result<()> {
    let device: Device = arguments.device.parse()?;
    let (_memfd, file, title) = match &arguments.file {
        Some(file) => (None, file.clone(), file.display().to_string()),
        None => sample::generate(width)
            .map(|(fd, path)| (Some(fd), path, "a generated model".into()))?,
    };
    let contents = storage_checkpoint::inspect(&file)?;
    let bytes = contents.entries.iter().map(|entry| entry.nbytes()).sum();
    let (tensors, consumers) = (contents.entries.len(), arguments.consumers.into());
    let is_strict = arguments.strict;
    Script { file: &file, title, tensors, bytes, device, consumers, is_strict, relaunch, out }.run()
}
