//! What one fresh process measures.

use std::fs::File;
use std::hint::black_box;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use memmap2::MmapMut;
use rustix::fs::{Advice, OFlags, fadvise};
use serde::{Deserialize, Serialize};
use tensorlend::checkpoint::{Entry, Slice, inspect};
use tensorlend::{Loader, Pool, Tensor, attach, load, save};

const PAGE: usize = 4096;
const READ: usize = 4 << 20;
pub const MIB: f64 = (1 << 20) as f64;

#[derive(Serialize, Deserialize)]
pub enum Job {
    /// Takes and frees this many bytes. See [`super::prime`].
    Prime(usize),
    /// Takes this many bytes as a load does, and reads nothing into them.
    Allocate(usize),
    Load(PathBuf),
    PeakMemory(PathBuf),
    /// Loads the second quarter of each matrix, along the given dimension.
    Quarters(PathBuf, usize),
    QuartersPeakMemory(PathBuf, usize),
    Attach(PathBuf),
    /// Reads a byte of each page that is mapped already.
    Touch(PathBuf),
    Save {
        model: PathBuf,
        to: PathBuf,
    },
    Read {
        model: PathBuf,
        threads: usize,
        is_direct: bool,
    },
}

impl Job {
    /// Returns milliseconds, or MiB of memory.
    pub fn run(self) -> Result<f64> {
        match self {
            Self::Prime(bytes) => timed(|| {
                let mut memory = MmapMut::map_anon(bytes)?;
                let _ = memory.advise(memmap2::Advice::HugePage);
                memory.iter_mut().step_by(PAGE).for_each(|byte| *byte = 1);
                Ok(black_box(memory))
            }),
            Self::Allocate(bytes) => timed(|| Ok(Pool::host().allocate(bytes)?)),
            Self::Load(model) => timed(|| touched(load(model)?.tensors)),
            Self::Attach(socket) => timed(|| touched(attach(socket)?.tensors)),
            Self::Touch(socket) => {
                let tensors = touched(attach(socket)?.tensors)?;
                timed(|| touched(tensors))
            }
            Self::PeakMemory(model) => {
                touched(load(model)?.tensors)?;
                Ok(crate::footprint::peak()? as f64 / MIB)
            }
            Self::Quarters(model, dimension) => timed(|| quarters(&model, dimension)),
            Self::QuartersPeakMemory(model, dimension) => {
                quarters(&model, dimension)?;
                Ok(crate::footprint::peak()? as f64 / MIB)
            }
            Self::Save { model, to } => {
                let tensors = load(model)?.tensors;
                timed(|| Ok(save(&tensors, to)?))
            }
            Self::Read { model, threads, is_direct } => timed(|| read(&model, threads, is_direct)),
        }
    }
}

/// What `work` returns is dropped after the clock has stopped.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    let _outcome = work()?;
    Ok(start.elapsed().as_secs_f64() * 1e3)
}

type Tensors = std::collections::BTreeMap<String, Tensor>;

fn touched(tensors: Tensors) -> Result<Tensors> {
    let mut sum = 0;
    for tensor in tensors.values() {
        sum += tensor.as_bytes()?.iter().step_by(PAGE).map(|&byte| u64::from(byte)).sum::<u64>();
    }
    ensure!(black_box(sum) > 0, "the weights are all zero");
    Ok(tensors)
}

pub fn matrices(model: &Path) -> Result<Vec<Entry>> {
    Ok(inspect(model)?.entries.into_iter().filter(|entry| entry.shape.len() == 2).collect())
}

fn quarters(model: &Path, dimension: usize) -> Result<Tensors> {
    let matrices = matrices(model)?;
    let slices = matrices.iter().map(|Entry { name, shape, .. }| {
        let (mut slices, quarter) = ([Slice::ALL; 2], shape[dimension] / 4);
        slices[dimension] = (quarter..2 * quarter).into();
        (name, slices)
    });
    let loader = Loader::new().names(matrices.iter().map(|entry| &entry.name)).slices(slices);
    touched(loader.load(model)?.tensors)
}

/// Reads the file into one small buffer for each thread, and keeps nothing.
fn read(model: &Path, threads: usize, is_direct: bool) -> Result<()> {
    let flags = if is_direct { OFlags::DIRECT } else { OFlags::empty() };
    let file = File::options().read(true).custom_flags(flags.bits() as i32).open(model)?;
    fadvise(&file, 0, None, Advice::Sequential)?;
    let next = AtomicU64::new(0);
    let drain = || -> Result<()> {
        let mut buffer = MmapMut::map_anon(READ)?;
        while file.read_at(&mut buffer, next.fetch_add(READ as u64, Relaxed))? > 0 {}
        Ok(())
    };
    thread::scope(|scope| {
        let readers: Vec<_> = (0..threads).map(|_| scope.spawn(drain)).collect();
        readers
            .into_iter()
            .try_for_each(|reader| reader.join().ok().context("a reader panicked")?)
    })
}
