//! `tensorlend doctor`: one report, printed as text or as JSON.

pub(super) mod backends;
pub(super) mod engines;
pub(super) mod patience;
pub(super) mod probe;
mod system;
pub(super) mod trials;

use std::ffi::OsString;
use std::fmt;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use serde::Serialize;
use storage_channel::{Error, Options};
use storage_core::WIRE_VERSION;
use storage_core::backend::backends;

use backends::Backend;
use engines::Engine;
use system::Fact;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Also check that a live listener of this wire version is at PATH
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    wire_version: u32,
    system: Vec<Fact>,
    backends: Vec<Backend>,
    engines: Vec<Engine>,
    socket: Option<Socket>,
}

#[derive(Serialize)]
struct Socket {
    path: String,
    error: Option<String>,
}

pub(super) fn run(arguments: &Arguments, relaunch: &[OsString], out: &mut dyn Write) -> Result<()> {
    let socket = arguments.socket.as_deref().map(|path| Socket {
        path: path.display().to_string(),
        error: handshake(path).err().map(|error| error.to_string()),
    });
    let socket_error = socket.as_ref().and_then(|socket| socket.error.clone());
    if let (Some(error), false) = (&socket_error, arguments.json) {
        bail!("{error}");
    }
    let backends: Vec<_> = backends().map(|it| Backend::examine(it.name(), relaunch)).collect();
    let devices: Vec<_> = backends.iter().flat_map(Backend::device_names).collect();
    let report = Report {
        version: env!("CARGO_PKG_VERSION"),
        wire_version: WIRE_VERSION,
        system: system::facts(relaunch),
        backends,
        engines: engines::survey(&devices, relaunch),
        socket,
    };
    match arguments.json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&report)?)?,
        false => write!(out, "{report}")?,
    }
    match report.system.iter().find_map(Fact::failure).or(socket_error) {
        Some(error) => bail!("{error}"),
        None => Ok(()),
    }
}

/// Shakes hands with the listener at `path`, which sees a client that sends nothing.
fn handshake(path: &Path) -> Result<()> {
    let (place, seconds) = (path.display(), ANSWER_TIMEOUT.as_secs());
    // No memory is lent, so any user's listener is safe to ask. A timeout of zero keeps a full
    // backlog from blocking the connect.
    let connection = Options::new().allow_any_user().connect_timeout(path, Duration::ZERO);
    let outcome = connection.and_then(|connection| connection.wait_for_peer(ANSWER_TIMEOUT));
    outcome.map_err(|error| match error {
        Error::NoListener { .. } => error.into(),
        Error::Timeout => anyhow!(
            "the listener at {place} did not answer within {seconds} s; it is stopped, not \
             accepting, or another program's"
        ),
        error => anyhow!("cannot use the listener at {place}: {error}"),
    })
}

fn row(f: &mut fmt::Formatter<'_>, mark: &str, name: &str, text: &str) -> fmt::Result {
    writeln!(f, "  {mark:<4}  {name:<17} {text}")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "tensorlend {}, wire version {}", self.version, self.wire_version)?;
        writeln!(f, "\nSystem")?;
        self.system.iter().try_for_each(|fact| fact.fmt(f))?;
        writeln!(f, "\nDevices")?;
        self.backends.iter().try_for_each(|backend| backend.fmt(f))?;
        if !self.engines.is_empty() {
            writeln!(f, "\nI/O engines")?;
        }
        self.engines.iter().try_for_each(|engine| engine.fmt(f))?;
        let Some(Socket { path, .. }) = &self.socket else { return Ok(()) };
        writeln!(f, "\nSocket")?;
        row(f, "ok", path, "a live listener of this wire version")
    }
}
