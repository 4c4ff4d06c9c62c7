//! Brings a file into the page cache as one forward stream.
//!
//! Threads that each read their own piece of a cold file defeat the kernel's read-ahead, and take
//! several times as long as one. So they take turns to fetch, and only the copying is parallel.

use std::fs::File;
use std::ops::Range;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;

use rustix::fs::{Advice, fadvise, fstatfs, sendfile};
use storage_os::lock;

use crate::job::{PIECE, THREAD};
use crate::wanted::Wanted;

/// The magic numbers of ext4, XFS, Btrfs, F2FS and overlayfs. Another file system may have no page
/// cache, so that a prefetch reads twice, or be remote, where parallel requests are faster.
const LOCAL_DISKS: [u32; 5] = [0xef53, 0x5846_5342, 0x9123_683e, 0xf2f5_2010, 0x794c_7630];
/// The prefetch gets at most this far ahead, or pages could be evicted before they are copied.
const LONGEST_LEAD: u64 = 512 << 20;

pub(crate) struct Prefetch {
    file: File,
    /// `sendfile` to `/dev/null` fills the page cache without copying.
    null: Mutex<File>,
    fetched_to: AtomicU64,
}

impl Prefetch {
    pub fn new(file: &File) -> Option<Self> {
        fstatfs(file).ok().filter(|found| LOCAL_DISKS.contains(&(found.f_type as u32)))?;
        let _ = fadvise(file, 0, None, Advice::Sequential);
        let null = File::options().write(true).open("/dev/null").ok()?.into();
        Some(Self { file: file.try_clone().ok()?, null, fetched_to: AtomicU64::new(0) })
    }

    /// Returns when `range` is cached. Errors are ignored, since the next read reports them.
    pub fn fetch(&self, range: Range<u64>) {
        if self.fetched_to.load(Relaxed) >= range.end {
            return;
        }
        let null = lock(&self.null);
        let mut at = self.fetched_to.load(Relaxed).max(range.start);
        while let Some(left @ 1..) = range.end.checked_sub(at) {
            let Ok(1..) = sendfile(&*null, &self.file, Some(&mut at), left as usize) else { break };
        }
        self.fetched_to.fetch_max(range.end, Relaxed);
    }

    /// Keeps the disk busy with the first of `tensors` while `work` runs.
    pub fn during<T>(&self, tensors: &[Wanted], work: impl FnOnce() -> T) -> T {
        let is_over = AtomicBool::new(false);
        let fetch = || {
            let pieces = tensors.iter().flat_map(|it| it.pieces().map_while(|at| it.stream(at)));
            let mut pieces = pieces.peekable();
            let limit = pieces.peek().map_or(0, |first| first.start) + LONGEST_LEAD;
            let is_wanted = |piece: &Range<u64>| piece.end <= limit && !is_over.load(Relaxed);
            pieces.take_while(is_wanted).for_each(|piece| self.fetch(piece));
        };
        thread::scope(|scope| {
            if tensors.iter().map(|it| it.nbytes).sum::<usize>() > PIECE {
                let _ = thread::Builder::new().name(THREAD.into()).spawn_scoped(scope, fetch);
            }
            let outcome = work();
            is_over.store(true, Relaxed);
            outcome
        })
    }
}
