//! `tensorlend ps`: the segments and servers that this user can see, as a table or as JSON.

use std::cmp::Reverse;
use std::io::{BufWriter, Write};

use anyhow::Result;
use serde::Serialize;
use storage_core::internal::{ProcessReport, SegmentReport, survey};

use super::table::{self, printable};
use super::units::{self, count};
use crate::serving::notice::Notice;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Print the listing as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Listing {
    segments: Vec<Segment>,
    servers: Vec<Server>,
}

#[derive(Serialize)]
struct Server {
    pid: u32,
    command: String,
    socket: String,
    checkpoint: Option<String>,
    tensors: usize,
    bytes: usize,
    stop: Option<String>,
    reload_error: Option<String>,
}

#[derive(Serialize)]
struct Segment {
    id: u64,
    device: String,
    uuid: Option<String>,
    pool: Option<String>,
    size: u64,
    resident_bytes: u64,
    resident_is_exact: bool,
    held_bytes: Option<u64>,
    owner: Option<u32>,
    owner_is_gone: Option<bool>,
    creator: Option<u32>,
    holders: Vec<u32>,
    processes: Vec<Process>,
}

#[derive(Serialize)]
struct Process {
    pid: u32,
    command: String,
    held_bytes: Option<u64>,
}

pub(super) fn run(Arguments { json }: &Arguments, out: &mut dyn Write) -> Result<()> {
    let mut segments: Vec<_> = survey()?.into_iter().map(Segment::from).collect();
    segments.sort_by_key(|it| (Reverse(it.resident_bytes), it.id));
    let servers = Notice::find_all()?.into_iter().map(Server::from).collect();
    let (listing, mut out) = (Listing { segments, servers }, BufWriter::new(out));
    match json {
        true => writeln!(out, "{}", serde_json::to_string_pretty(&listing)?)?,
        false => listing.print(&mut out)?,
    }
    Ok(out.flush()?)
}

impl From<SegmentReport> for Segment {
    fn from(found: SegmentReport) -> Self {
        let process =
            |ProcessReport { pid, command, held_bytes }| Process { pid, command, held_bytes };
        let processes: Vec<_> = found.processes.into_iter().map(process).collect();
        Self {
            id: found.id,
            device: found.device,
            uuid: found.uuid,
            pool: found.pool,
            size: found.bytes,
            resident_bytes: found.resident_bytes,
            resident_is_exact: found.is_resident_exact,
            held_bytes: found.held_bytes,
            owner: found.owner,
            owner_is_gone: found.is_owned.map(|is_owned| !is_owned),
            creator: found.creator,
            holders: processes.iter().filter(|it| it.may_hold()).map(|it| it.pid).collect(),
            processes,
        }
    }
}

impl From<(u32, String, Notice)> for Server {
    fn from((pid, command, notice): (u32, String, Notice)) -> Self {
        let Notice { socket, checkpoint, tensors, bytes, is_dedicated, reload_error } = notice;
        let stop = is_dedicated.then(|| format!("kill {pid}"));
        Self { pid, command, socket, checkpoint, tensors, bytes, stop, reload_error }
    }
}

impl Listing {
    fn print(&self, out: &mut impl Write) -> Result<()> {
        let titles = ["SEGMENT", "DEVICE", "POOL", "SIZE", "RESIDENT", "HELD", "OWNER", "HOLDERS"];
        let mut lines = vec![titles.map(String::from)];
        lines.extend(self.segments.iter().map(Segment::cells));
        table::print(&lines, out)?;
        let total = |figure: fn(&Segment) -> Option<u64>, is_exact: fn(&Segment) -> bool| {
            let sum = self.segments.iter().filter_map(figure).fold(0, u64::saturating_add);
            at_least(sum, self.segments.iter().all(is_exact))
        };
        let resident = total(|it| Some(it.resident_bytes), |it| it.resident_is_exact);
        let held = total(|it| it.held_bytes, |it| it.held_bytes.is_some());
        let segments = count(self.segments.len(), "segment");
        writeln!(out, "\n{segments}, {resident} resident, {held} held")?;
        self.print_servers(out)
    }

    fn print_servers(&self, out: &mut impl Write) -> Result<()> {
        if self.servers.is_empty() {
            return Ok(());
        }
        let mut lines = vec![["SERVER", "SOCKET", "WEIGHTS", "SIZE", "TO STOP"].map(String::from)];
        lines.extend(self.servers.iter().map(Server::cells));
        writeln!(out)?;
        table::print(&lines, out)?;
        for Server { pid, reload_error, .. } in &self.servers {
            if let Some(why) = reload_error {
                writeln!(out, "server {pid} could not reload: {}", printable(why))?;
            }
        }
        Ok(())
    }
}

impl Server {
    fn cells(&self) -> [String; 5] {
        [
            &format!("{} {}", self.pid, self.command),
            &self.socket,
            self.checkpoint.as_deref().unwrap_or("(from memory)"),
            &units::size(self.bytes),
            self.stop.as_deref().unwrap_or("close it in its program"),
        ]
        .map(printable)
    }
}

impl Segment {
    fn cells(&self) -> [String; 8] {
        let owner = match (self.owner, self.creator, self.owner_is_gone) {
            (Some(pid), ..) => pid.to_string(),
            (None, Some(pid), Some(true)) => format!("{pid} (gone)"),
            (None, None, Some(true)) => "gone".into(),
            (None, Some(pid), _) => format!("{pid} (unseen)"),
            (None, None, _) => "?".into(),
        };
        let holders: Vec<_> = self.processes.iter().filter_map(Process::cell).collect();
        let cells = [
            self.id.to_string(),
            self.device.clone(),
            self.pool.clone().unwrap_or("-".into()),
            size(self.size),
            at_least(self.resident_bytes, self.resident_is_exact),
            self.held_bytes.map_or("?".into(), size),
            owner,
            if holders.is_empty() { "-".into() } else { holders.join(", ") },
        ];
        cells.map(|cell| printable(&cell))
    }
}

impl Process {
    fn may_hold(&self) -> bool {
        self.held_bytes != Some(0)
    }

    fn cell(&self) -> Option<String> {
        let held = self.held_bytes.map_or_else(String::new, |bytes| format!(" ({})", size(bytes)));
        self.may_hold().then(|| format!("{} {}{held}", self.pid, self.command))
    }
}

fn size(bytes: u64) -> String {
    units::size(bytes.try_into().unwrap_or(usize::MAX))
}

fn at_least(bytes: u64, is_exact: bool) -> String {
    format!("{}{}", if is_exact { "" } else { ">= " }, size(bytes))
}
