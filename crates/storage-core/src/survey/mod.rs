//! The segments of all the processes that this user can see, from outside: `tensorlend ps`.
//!
//! No process is asked, signalled or traced, so a stopped one is seen like any other.

mod holdings;
mod label;
mod processes;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use holdings::Holdings;
pub(crate) use label::{Label, checked_pool_name};
use processes::{FileId, Process};

use crate::ledger::{ColumnFinder, OWNER_COLUMN, Snapshot};
use crate::{Device, Error, Result};

/// The name of a host segment's memfd.
const MEMORY: &str = "tensorlend";

/// One segment. Process ids are those that this process's `/proc` shows.
#[derive(Debug, Default)]
pub struct SegmentReport {
    /// The inode number of its ledger or, for a segment of the first release, of its memory.
    pub id: u64,
    /// The device, as the owner numbered it.
    pub device: String,
    /// The device's UUID. The host has none.
    pub uuid: Option<String>,
    /// The name of its pool.
    pub pool: Option<String>,
    /// Its size.
    pub bytes: u64,
    /// The memory that it takes.
    pub resident_bytes: u64,
    /// This is false if `resident_bytes` is only a lower bound, because no descriptor is left.
    pub is_resident_exact: bool,
    /// The size of the storages that are held or on their way, if the ledger can be read.
    pub held_bytes: Option<u64>,
    /// The owner, while it has the segment and can be seen.
    pub owner: Option<u32>,
    /// Whether the owner still has the segment, if that can be told.
    pub is_owned: Option<bool>,
    /// The id that the owner had, if it was in this PID namespace.
    pub creator: Option<u32>,
    /// The processes that have the segment mapped or open.
    pub processes: Vec<ProcessReport>,
}

/// One process that has a segment mapped or open.
#[derive(Debug)]
pub struct ProcessReport {
    /// Its id.
    pub pid: u32,
    /// The name of its program.
    pub command: String,
    /// The size of the storages that it holds or has been sent, if the ledger can be read.
    pub held_bytes: Option<u64>,
}

/// Lists the segments that this user's processes have mapped or open; with privilege, everyone's.
pub fn survey() -> Result<Vec<SegmentReport>> {
    let processes = processes::all().map_err(|cause| Error::os("reading /proc", cause))?;
    let watched: Vec<_> = processes.into_iter().map(Watched::new).collect();
    let mut users = BTreeMap::<FileId, Vec<&Watched>>::new();
    for each in &watched {
        each.process.memfds.keys().for_each(|&file| users.entry(file).or_default().push(each));
    }
    let name = |file: &FileId| users[file][0].process.memfds[file].name.as_str();
    let labels: Vec<_> =
        users.keys().filter_map(|it| Some((*it, Label::parse(name(it))?))).collect();
    let labelled: BTreeSet<_> = labels.iter().map(|(_, label)| label.memory).collect();
    let is_first_release = |file: &&FileId| {
        let has_bare_ledger = |it: &&Watched| it.has_bare_ledger;
        name(file) == MEMORY && !labelled.contains(file) && users[file].iter().all(has_bare_ledger)
    };
    let old = users.keys().filter(is_first_release).map(|file| unlabelled(*file, &users[file]));
    let new = labels.into_iter().map(|(ledger, label)| {
        let memory = users.get(&label.memory).map_or(&[][..], Vec::as_slice);
        labelled_segment(ledger, label, &users[&ledger], memory)
    });
    Ok(new.chain(old).collect())
}

/// Opens each memfd called `name` that [`survey`] could see, and gives it to `visit` with the id and
/// the program of its process.
pub fn visit_memfds(name: &str, mut visit: impl FnMut(u32, String, File)) -> Result<()> {
    for process in processes::all().map_err(|cause| Error::os("reading /proc", cause))? {
        let named = process.memfds.iter().filter(|(_, memfd)| memfd.name == name);
        for file in named.filter_map(|(file, _)| process.open(*file)) {
            visit(process.pid, process.command(), file);
        }
    }
    Ok(())
}

/// A process, and what is read of it at most once.
struct Watched {
    process: Process,
    has_bare_ledger: bool,
    command: OnceCell<String>,
    identity: OnceCell<Option<(u32, u64)>>,
    touched_bytes: OnceCell<BTreeMap<FileId, u64>>,
}

impl Watched {
    fn new(process: Process) -> Self {
        Self {
            has_bare_ledger: process.memfds.values().any(|it| it.name == label::PREFIX),
            process,
            command: OnceCell::new(),
            identity: OnceCell::new(),
            touched_bytes: OnceCell::new(),
        }
    }

    fn report(&self, held_bytes: Option<u64>) -> ProcessReport {
        let command = self.command.get_or_init(|| self.process.command()).clone();
        ProcessReport { pid: self.process.pid, command, held_bytes }
    }
}

fn open(file: FileId, users: &[&Watched]) -> Option<File> {
    users.iter().find_map(|it| it.process.open(file))
}

fn labelled_segment(
    ledger: FileId,
    label: Label,
    users: &[&Watched],
    memory_users: &[&Watched],
) -> SegmentReport {
    let processes: Vec<_> = users.iter().map(|it| &it.process).collect();
    let columns = holdings::columns_of(&processes, ledger, ColumnFinder::new(label.slots));
    let snapshot =
        open(ledger, users).and_then(|file| Snapshot::take(file, label.slots, label.size).ok());
    let holdings = snapshot.and_then(|it| Holdings::count(&it, &columns).ok());
    // The id alone could be that of a later process, and the column alone that of a forked child.
    let owner = users.iter().zip(&columns).find(|(it, columns)| {
        let identity = || *it.identity.get_or_init(|| it.process.identity());
        columns.contains(&OWNER_COLUMN) && identity() == Some(label.owner)
    });
    let owner = owner.map(|(it, _)| it.process.pid);
    let is_here = processes::pid_namespace("/proc/thread-self".as_ref()) == Some(label.owner.1);
    // All memfds are on one file system. Other memory, such as a device's, is never sparse.
    let (resident_bytes, is_resident_exact) = match label.memory.0 == ledger.0 {
        true => resident(label.memory, memory_users),
        false => (label.size, true),
    };
    let held_by = |at: usize| holdings.as_ref().map(|it| it.by_process[at]);
    SegmentReport {
        id: ledger.1,
        device: label.device,
        uuid: label.uuid,
        pool: label.pool,
        bytes: label.size,
        resident_bytes,
        is_resident_exact,
        held_bytes: holdings.as_ref().map(|it| it.total),
        owner,
        is_owned: match (owner, &holdings) {
            (Some(_), _) => Some(true),
            (None, Some(holdings)) => Some(holdings.is_owned),
            (None, None) => (is_here && processes::has_ended(label.owner.0)).then_some(false),
        },
        creator: is_here.then_some(label.owner.0),
        processes: users.iter().enumerate().map(|(at, it)| it.report(held_by(at))).collect(),
    }
}

/// A ledger of the first release does not say which memory it counts, so only the memory is listed.
fn unlabelled(memory: FileId, users: &[&Watched]) -> SegmentReport {
    let mappings = users.iter().flat_map(|it| &it.process.memfds[&memory].mappings);
    let mapped = mappings.map(|(range, _)| range.end).max().unwrap_or(0);
    let size = open(memory, users).and_then(|file| file.metadata().ok()).map(|it| it.len());
    let (resident_bytes, is_resident_exact) = resident(memory, users);
    SegmentReport {
        id: memory.1,
        device: Device::CPU.to_string(),
        bytes: size.unwrap_or(mapped),
        resident_bytes,
        is_resident_exact,
        processes: users.iter().map(|it| it.report(None)).collect(),
        ..SegmentReport::default()
    }
}

/// The bytes that a memfd takes, and whether the figure is exact and not a lower bound.
fn resident(memory: FileId, users: &[&Watched]) -> (u64, bool) {
    if crate::host::kernel::counts_pages()
        && let Some(file) = open(memory, users).and_then(|file| file.metadata().ok())
    {
        return (file.blocks() * 512, true);
    }
    let touched = |it: &&Watched| {
        it.touched_bytes.get_or_init(|| it.process.touched_bytes()).get(&memory).copied()
    };
    (users.iter().filter_map(touched).max().unwrap_or(0), false)
}
