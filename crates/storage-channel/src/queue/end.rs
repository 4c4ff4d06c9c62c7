//! What a producer and a consumer have in common: their descriptors, what each process keeps for
//! them, and the *sweep* that gives back in the background whatever is no longer needed.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;
use std::{fmt, mem};

use storage_os::{
    ForkHook, PerProcess, Registration, delay_fork, lock, on_fork, schedule, try_lock,
};

use super::borrowing::Borrowed;
use super::extents::{self, Appender};
use super::file::QueueFile;
use super::lending::Lent;
use super::records::RecordReader;
use super::{LaneRef, bell, depot, tasks};
use crate::Options;

const SWEEP_SOON: Duration = Duration::from_millis(100);
const SWEEP_AT_LATEST: Duration = Duration::from_millis(800);

/// The states of [`Local::sweeps`]: no sweep is scheduled; one is; one is, and has new work.
const STOPPED: u8 = 0;
const SCHEDULED: u8 = 1;
const WANTED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Producer = 0,
    Consumer = 1,
}

pub(super) struct End {
    file: Arc<QueueFile>,
    bell: Arc<OwnedFd>,
    lane: usize,
    role: Role,
    pub options: Options,
    local: PerProcess<Arc<Local>>,
}

/// An end's state in one process. A forked child leaks it, so it must keep no descriptor open.
pub(super) struct Local {
    /// The extents that no thread is writing to at the moment.
    pub appenders: Mutex<Vec<Appender>>,
    pub lent: Mutex<Lent>,
    pub records: Mutex<RecordReader>,
    pub borrowed: Mutex<Borrowed>,
    sweeps: AtomicU8,
    _registration: Registration,
}

impl End {
    pub fn new(
        file: &Arc<QueueFile>,
        bell: Arc<OwnedFd>,
        lane: usize,
        role: Role,
        options: &Options,
    ) -> Self {
        file.ends[lane][role as usize].fetch_add(1, Relaxed);
        Self {
            file: file.clone(),
            bell,
            lane,
            role,
            options: options.clone(),
            local: PerProcess::new(),
        }
    }

    #[inline]
    pub fn lane(&self) -> LaneRef<'_> {
        LaneRef::new(&self.file, self.lane)
    }

    #[inline]
    pub fn bell(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }

    pub fn descriptors(&self) -> [BorrowedFd<'_>; 3] {
        [self.file.fd.as_fd(), self.file.depot.as_fd(), self.bell()]
    }

    #[inline]
    pub fn local(&self) -> &Arc<Local> {
        self.local.get_or_init(|| {
            Arc::new_cyclic(|this: &Weak<Local>| Local {
                appenders: Mutex::default(),
                lent: Mutex::default(),
                records: Mutex::default(),
                borrowed: Mutex::default(),
                sweeps: AtomicU8::new(STOPPED),
                _registration: on_fork(this.clone()),
            })
        })
    }

    /// Whether no process has the other end. It takes no system call while this one has.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.file.ends[self.lane][1 - self.role as usize].load(Relaxed) == 0
            && bell::has_hung_up(self.bell())
    }

    /// Has sweeps run until nothing is left to give back.
    #[inline]
    pub fn sweep_later(&self) {
        let local = self.local();
        if local.sweeps.load(Relaxed) != WANTED && local.sweeps.swap(WANTED, AcqRel) == STOPPED {
            self.schedule_sweeps();
        }
    }

    #[cold]
    fn schedule_sweeps(&self) {
        let (file, bell) = (Arc::downgrade(&self.file), Arc::downgrade(&self.bell));
        let (local, index, role) = (Arc::downgrade(self.local()), self.lane, self.role);
        let (mut delay, mut taken) = (SWEEP_SOON, 0);
        // If the timer cannot start, the next call to start it runs this task too.
        let _ = schedule(SWEEP_SOON, move || {
            // A child forked now would never drop these references, nor close their descriptors.
            let _guard = delay_fork();
            let (file, local) = (file.upgrade()?, local.upgrade()?);
            let lane = LaneRef::new(&file, index);
            let has_news = local.sweeps.swap(SCHEDULED, AcqRel) == WANTED;
            delay = if has_news { SWEEP_SOON } else { SWEEP_AT_LATEST.min(delay * 2) };
            if role == Role::Producer && bell::has_hung_up(bell.upgrade()?.as_fd()) {
                tasks::abandon_unread(lane);
            }
            // Extents that were drained since the last sweep stay warm for one more.
            let is_unfinished =
                local.sweep(lane, mem::replace(&mut taken, lane.order.head()), false);
            let stop = || local.sweeps.compare_exchange(SCHEDULED, STOPPED, AcqRel, Relaxed);
            (is_unfinished || stop().is_err()).then_some(delay)
        });
    }

    /// Gives back all that this process can, now.
    pub fn sweep_all(&self) {
        if let Some(local) = self.local.get() {
            let lane = self.lane();
            if self.role == Role::Producer && self.is_alone() {
                tasks::abandon_unread(lane);
            }
            local.sweep(lane, lane.order.head(), true);
        }
    }
}

impl Local {
    /// Gives back what is idle, or `all` that is not in use. Returns whether more may follow.
    fn sweep(&self, lane: LaneRef<'_>, taken: u64, all: bool) -> bool {
        let Ok(member) = lane.file.member() else { return true };
        let is_spare =
            |it: &mut Appender| all || (!mem::take(&mut it.is_busy) && it.extent.is_large());
        lock(&self.appenders).extract_if(.., is_spare).for_each(|it| it.release(lane));
        lock(&self.lent).sweep(lane, all);
        depot::retire(lane, member)
            | depot::drop_retired(lane.file, member, true)
            | lock(&self.borrowed).sweep(lane)
            | extents::trim(lane, member, taken)
    }
}

impl ForkHook for Local {
    fn in_child(&self) {
        fn clear<T: Default>(state: &Mutex<T>) {
            drop(try_lock(state).map(|mut state| mem::take(&mut *state)));
        }
        clear(&self.appenders);
        clear(&self.lent);
        clear(&self.records);
        clear(&self.borrowed);
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.sweep_all();
        self.file.ends[self.lane][self.role as usize].fetch_sub(1, Relaxed);
    }
}

impl fmt::Debug for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} unread", self.lane().order.unread())
    }
}
