//! Moves a file's bytes into storages.

use std::ops::Range;
use std::sync::Mutex;

use storage_core::{Device, StorageMut};
use storage_os::lock;

use crate::engine::EngineFile;
use crate::job::{Job, Method, staging};
use crate::prefetch::Prefetch;
use crate::source::Source;
use crate::wanted::Wanted;
use crate::{IoPath, Result, Transfer};

/// The reads of one file for one device.
pub(crate) struct Reading<'a> {
    pub job: &'a Job<'a>,
    pub source: &'a Source,
    pub prefetch: Option<&'a Prefetch>,
    pub device: Device,
}

/// A tensor that is not empty, and the storage for it.
type Target<'a> = (&'a Wanted, &'a mut StorageMut);

impl Reading<'_> {
    /// Fills each of `storages` with its tensor.
    pub fn fill(&self, tensors: &[Wanted], storages: &mut [StorageMut]) -> Result<()> {
        let Self { job, source, device, .. } = *self;
        let targets = Vec::from_iter(tensors.iter().zip(storages).filter(|it| it.0.nbytes > 0));
        if targets.is_empty() {
            return Ok(());
        }
        match job.method(&source.file, &source.path, device, false)? {
            Method::Plain(how) if device.is_host() => self.in_place(targets, &how),
            Method::Plain(how) => self.staged(targets, &how),
            Method::Engine(file) => self.by_engine(targets, &*file),
        }
    }

    /// An engine moves bytes as they are, so the other tensors take the fallback.
    fn by_engine(&self, targets: Vec<Target<'_>>, file: &dyn EngineFile) -> Result<()> {
        let Self { job, source, device, .. } = *self;
        let (mut verbatim, mut others, mut fallback) = (Vec::new(), Vec::new(), None);
        for (tensor, storage) in targets {
            match tensor.verbatim() {
                Ok(offset) => verbatim.push((offset, storage)),
                Err(reason) => {
                    fallback.get_or_insert(Transfer::new(IoPath::Fallback, 0).because(reason));
                    others.push((tensor, storage));
                }
            }
        }
        fallback.iter().try_for_each(|how| job.check_strict(device, how))?;
        job.share_out(verbatim.into_iter(), |(offset, storage), _| {
            let how = file.load(offset, storage);
            job.count(device, &how.map_err(|cause| source.storage_error(cause))?, storage.len())
        })?;
        fallback.map_or(Ok(()), |how| self.staged(others, &how))
    }

    fn read(
        &self,
        tensor: &Wanted,
        piece: Range<usize>,
        into: &mut [u8],
        scratch: &mut [u8],
    ) -> Result<()> {
        if let Some((prefetch, range)) = self.prefetch.zip(tensor.stream(piece.clone())) {
            prefetch.fetch(range);
        }
        tensor.fill(piece.start, into, scratch, |offset, into| self.source.read(offset, into))
    }

    fn in_place(&self, targets: Vec<Target<'_>>, how: &Transfer) -> Result<()> {
        let Self { job, source, device, .. } = *self;
        let failed = |cause| source.storage_error(cause);
        let targets = targets.into_iter().map(|(tensor, it)| Ok((tensor, it.as_mut_slice()?)));
        let targets = targets.collect::<Result<Vec<_>, _>>().map_err(failed)?;
        let pieces = targets.into_iter().flat_map(|(tensor, bytes)| {
            let pieces = tensor.pieces().zip(bytes.chunks_mut(tensor.piece_len()));
            pieces.map(move |(piece, bytes)| (tensor, piece, bytes))
        });
        job.share_out(pieces, |(tensor, piece, bytes), buffer| {
            let scratch = staging(buffer, tensor.scratch_len()).map_err(failed)?;
            self.read(tensor, piece, bytes, scratch)?;
            job.count(device, how, bytes.len())
        })
    }

    /// Loads through host buffers. One thread's read overlaps another's copy to the device.
    fn staged(&self, targets: Vec<Target<'_>>, how: &Transfer) -> Result<()> {
        let Self { job, source, device, .. } = *self;
        let failed = |cause| source.storage_error(cause);
        let targets = Vec::from_iter(targets.into_iter().map(|(it, to)| (it, Mutex::new(to))));
        let pieces = targets.iter().flat_map(|(tensor, storage)| {
            tensor.pieces().map(move |piece| (*tensor, storage, piece))
        });
        job.share_out(pieces, |(tensor, storage, piece), buffer| {
            let buffer = staging(buffer, piece.len() + tensor.scratch_len()).map_err(failed)?;
            let (at, (bytes, scratch)) = (piece.start, buffer.split_at_mut(piece.len()));
            self.read(tensor, piece, bytes, scratch)?;
            lock(storage).write(at, bytes).map_err(failed)?;
            job.count(device, how, bytes.len())
        })
    }
}
