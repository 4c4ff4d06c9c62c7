//! What a load and a save have in common: the choice of engine, threads, progress and the report.

use std::num::NonZero;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::{fmt, fs, iter, thread};

use storage_core::Device;
use storage_core::internal::zeroed;
use storage_os::lock;

use crate::engine::{Engine, EngineFile, IoPath, Request, Transfer, engines};
use crate::{Error, Result};

/// The most bytes that one read or write moves, and so the size of a staging buffer.
pub(crate) const PIECE: usize = 4 << 20;
pub(crate) const THREAD: &str = "tensorlend-file";
const MOST_THREADS: usize = 8;

/// How far a load or save has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The bytes of tensors moved so far.
    pub done: usize,
    /// The bytes of all the tensors.
    pub total: usize,
}

type Observer = dyn Fn(Progress) -> ControlFlow<()> + Send + Sync;

#[derive(Clone, Default)]
pub(crate) struct Settings {
    pub threads: Option<NonZero<usize>>,
    pub engine: Option<Arc<dyn Engine>>,
    pub is_strict: bool,
    pub observer: Option<Arc<Observer>>,
}

/// Defines the builder methods that `Loader` and `Saver` share.
macro_rules! settings_methods {
    () => {
        /// Limits the threads that move bytes at once. With zero, the default, there is one for
        /// each core, up to 8, and a local disk is read as one stream. Each thread stages at most 4
        /// MiB of a contiguous tensor.
        pub fn threads(mut self, threads: usize) -> Self {
            self.settings.threads = std::num::NonZero::new(threads);
            self
        }

        /// Uses `engine`, and not a [registered](crate::engine::register) one, for the devices
        /// that it serves.
        pub fn engine(mut self, engine: std::sync::Arc<dyn crate::engine::Engine>) -> Self {
            self.settings.engine = Some(engine);
            self
        }

        /// Fails where bytes would take [`IoPath::Fallback`](crate::IoPath::Fallback).
        pub fn strict(mut self, strict: bool) -> Self {
            self.settings.is_strict = strict;
            self
        }

        /// Calls `observer` before the first byte moves and after each piece, from any of the
        /// threads but one call at a time. `Break` ends the work with
        /// [`Error::Cancelled`](crate::Error::Cancelled).
        pub fn progress(
            mut self,
            observer: impl Fn(crate::Progress) -> std::ops::ControlFlow<()> + Send + Sync + 'static,
        ) -> Self {
            self.settings.observer = Some(std::sync::Arc::new(observer));
            self
        }
    };
}
pub(crate) use settings_methods;

impl Settings {
    pub fn engine_for(&self, device: Device) -> Option<&dyn Engine> {
        let mut all = self.engine.iter().map(|it| &**it).chain(engines().map(|it| it as _));
        all.find(|engine| engine.serves(device))
    }
}

impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("threads", &self.threads)
            .field("engine", &self.engine.as_ref().map(|engine| engine.name()))
            .field("is_strict", &self.is_strict)
            .finish_non_exhaustive()
    }
}

/// How one file's bytes go to or from one device.
pub(crate) enum Method {
    Engine(Box<dyn EngineFile>),
    /// This crate reads or writes the bytes itself, and reports them as this transfer.
    Plain(Transfer),
}

/// One load or save.
pub(crate) struct Job<'a> {
    settings: &'a Settings,
    path: &'a Path,
    total: usize,
    /// The running total for each I/O path taken.
    transfers: Mutex<Vec<Transfer>>,
}

impl<'a> Job<'a> {
    pub fn start(settings: &'a Settings, path: &'a Path, total: usize) -> Result<Self> {
        let job = Self { settings, path, total, transfers: Mutex::default() };
        job.report_progress(0).map(|()| job)
    }

    pub fn method(
        &self,
        file: &fs::File,
        path: &Path,
        device: Device,
        is_save: bool,
    ) -> Result<Method> {
        let request = Request { file, path, device, is_save, is_strict: self.settings.is_strict };
        let reason = match self.settings.engine_for(device) {
            None if device.is_host() => return Ok(Method::Plain(Transfer::new(IoPath::Host, 0))),
            None => format!("no I/O engine serves {device}"),
            Some(engine) => match engine.open(&request) {
                Ok(opened) => return Ok(Method::Engine(opened)),
                Err(cause) => format!("{}: {cause}", engine.name()),
            },
        };
        self.without_engine(device, reason)
    }

    /// The method for `device` when no engine can be used, for `reason`.
    pub fn without_engine(&self, device: Device, reason: impl ToString) -> Result<Method> {
        let how = Transfer::new(IoPath::Fallback, 0).because(reason);
        self.check_strict(device, &how).map(|()| Method::Plain(how))
    }

    /// Fails if `transfer` is a fallback and the job is strict.
    pub fn check_strict(&self, device: Device, transfer: &Transfer) -> Result<()> {
        if self.settings.is_strict && transfer.path == IoPath::Fallback {
            let reason = transfer.reason.clone().unwrap_or_else(|| "the engine took it".into());
            return Err(Error::FallbackRefused { path: self.path.into(), device, reason });
        }
        Ok(())
    }

    /// Adds `bytes` to the total for the path of `how`, and reports the progress.
    pub fn count(&self, device: Device, how: &Transfer, bytes: usize) -> Result<()> {
        self.check_strict(device, how)?;
        let mut transfers = lock(&self.transfers);
        match transfers.iter_mut().find(|earlier| earlier.path == how.path) {
            Some(earlier) => earlier.nbytes += bytes,
            None => transfers.push(Transfer { nbytes: bytes, ..how.clone() }),
        }
        self.report_progress(transfers.iter().map(|transfer| transfer.nbytes).sum())
    }

    pub fn report_progress(&self, done: usize) -> Result<()> {
        let progress = Progress { done, total: self.total };
        match self.settings.observer.as_ref().map(|observer| observer(progress)) {
            Some(ControlFlow::Break(())) => Err(Error::Cancelled { path: self.path.into() }),
            _ => Ok(()),
        }
    }

    /// Sorts the totals, so that their order does not depend on which thread finished first.
    pub fn into_transfers(self) -> Vec<Transfer> {
        let mut transfers = self.transfers.into_inner().unwrap_or_else(PoisonError::into_inner);
        transfers.sort_by_key(|transfer| transfer.path as u8);
        transfers
    }

    /// Runs `work` on each piece, with a buffer that belongs to its thread, until the first error.
    /// Pieces are taken in order, so the kernel's read-ahead sees one forward stream.
    pub fn share_out<P>(
        &self,
        pieces: impl Iterator<Item = P> + Send,
        work: impl Fn(P, &mut Vec<u8>) -> Result<()> + Sync,
    ) -> Result<()> {
        let cores = || thread::available_parallelism().map_or(1, NonZero::get).min(MOST_THREADS);
        let threads = self.settings.threads.map_or_else(cores, NonZero::get);
        let useful = self.total.div_ceil(PIECE).min(pieces.size_hint().1.unwrap_or(usize::MAX));
        // The first error replaces the pieces that are left.
        let queue = Mutex::new(Ok(pieces));
        let take = || lock(&queue).as_mut().ok()?.next();
        let drain = || {
            let mut buffer = Vec::new();
            if let Err(error) = iter::from_fn(take).try_for_each(|it| work(it, &mut buffer)) {
                *lock(&queue) = Err(error);
            }
        };
        thread::scope(|scope| {
            for _ in 1..threads.min(useful) {
                // A thread that cannot start leaves its share to the others.
                let _ = thread::Builder::new().name(THREAD.into()).spawn_scoped(scope, drain);
            }
            drain();
        });
        queue.into_inner().unwrap_or_else(PoisonError::into_inner).map(drop)
    }
}

/// Returns the first `len` bytes of a thread's buffer, which grows if it must.
pub(crate) fn staging(buffer: &mut Vec<u8>, len: usize) -> storage_core::Result<&mut [u8]> {
    if buffer.len() < len {
        *buffer = zeroed(len)?;
    }
    Ok(&mut buffer[..len])
}
