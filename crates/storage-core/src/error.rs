use std::io;

use rustix::process::{Resource, getrlimit};

use crate::Device;

/// The result of a call into this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Each message names the cause and, for a limit, the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say what each field is")]
pub enum Error {
    /// The pool would pass its budget, or the memory limit of its cgroup.
    #[error("cannot allocate {requested} bytes on {device}: {reason}")]
    #[non_exhaustive]
    Budget { device: Device, requested: usize, reserved: usize, budget: usize, reason: Box<str> },

    /// The process or the system has no descriptor left.
    #[error(
        "{call}: too many open files (RLIMIT_NOFILE is {limit}); close some or raise `ulimit -n`"
    )]
    #[non_exhaustive]
    DescriptorLimit { call: &'static str, limit: u64 },

    /// Every lease of a segment is taken.
    #[error(
        "a segment can be lent through at most {limit} connections and unopened handles at once; \
         open or drop some"
    )]
    #[non_exhaustive]
    LeaseLimit { limit: usize },

    /// A byte range lies outside its storage.
    #[error("{len} bytes at offset {offset} do not fit in a storage of {size} bytes")]
    #[non_exhaustive]
    OutOfBounds { offset: usize, len: usize, size: usize },

    /// The caller passed a value that cannot work.
    #[error("invalid {what}: {reason}")]
    #[non_exhaustive]
    Invalid { what: &'static str, reason: String },

    /// Data from another process failed validation.
    #[error("malformed {what} from the peer: {reason}")]
    #[non_exhaustive]
    Malformed { what: &'static str, reason: String },

    /// The other process speaks another version of the format.
    #[error(
        "the peer uses wire version {theirs} and this process uses {ours}; use matching \
         tensorlend releases"
    )]
    #[non_exhaustive]
    Version { ours: u32, theirs: u32 },

    /// A slice was asked of memory that is not on the host.
    #[error("storage on {device} is not host memory; copy it with `read` or `write`")]
    #[non_exhaustive]
    NotHost { device: Device },

    /// A write to frozen storage.
    #[error("the storage is frozen and cannot be written")]
    Frozen,

    /// A slice was asked of storage that others may be writing.
    #[error(
        "shared-writable storage has no slice view; freeze it first, or use `read`, `write` or `host_ptr`"
    )]
    NotFrozen,

    /// The value came through `fork` and works only in the parent.
    #[error("this {what} was inherited through fork and works only in the process that made it")]
    #[non_exhaustive]
    Inherited { what: &'static str },

    /// No such back end, or no such device in it.
    #[error("no device {name}: {reason}")]
    #[non_exhaustive]
    NoDevice { name: String, reason: String },

    /// A back end or route cannot work here.
    #[error("{name} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable { name: String, reason: String },

    /// The storage cannot reach another process without a copy.
    #[error("the storage cannot be lent without a copy: {reason}")]
    #[non_exhaustive]
    NotLendable { reason: String },

    /// A back end's own call failed.
    #[error("{backend}: {call} failed: {reason}")]
    #[non_exhaustive]
    Backend { backend: String, call: String, reason: String },

    /// A system call failed.
    #[error("{call} failed: {cause}")]
    #[non_exhaustive]
    Os { call: &'static str, cause: io::Error },
}

#[doc(hidden)]
impl From<storage_os::Error> for Error {
    fn from(error: storage_os::Error) -> Self {
        match error {
            storage_os::Error::Call(call, cause) => Self::os(call, cause),
            storage_os::Error::Malformed(what, reason) => Self::Malformed { what, reason },
            storage_os::Error::TooLarge(reason) => Self::unavailable("shared memory", reason),
            storage_os::Error::Inherited => Self::inherited("descriptor"),
            storage_os::Error::NoLocks => Self::unavailable("shared memory", error),
        }
    }
}

impl Error {
    /// Wraps a failed system call, telling the descriptor limit from other causes.
    pub fn os(call: &'static str, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        match cause.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => Self::DescriptorLimit {
                call,
                limit: getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX),
            },
            _ => Self::Os { call, cause },
        }
    }

    /// Whether a device, or the kernel, had no memory to give. A back end reports that by passing
    /// [`io::ErrorKind::OutOfMemory`] to [`Error::os`]. A pool's own limit is [`Error::Budget`].
    pub fn is_out_of_memory(&self) -> bool {
        matches!(self, Self::Os { cause, .. } if cause.kind() == io::ErrorKind::OutOfMemory)
    }

    /// Fails with [`Error::OutOfBounds`] unless `len` bytes at `offset` fit in `size`.
    #[inline]
    pub fn check_bounds(offset: usize, len: usize, size: usize) -> Result<()> {
        match offset.checked_add(len) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Self::OutOfBounds { offset, len, size }),
        }
    }

    /// An [`Error::Invalid`].
    #[cold]
    pub fn invalid(what: &'static str, reason: impl ToString) -> Self {
        Self::Invalid { what, reason: reason.to_string() }
    }

    /// An [`Error::Malformed`].
    #[cold]
    pub fn malformed(what: &'static str, reason: impl ToString) -> Self {
        Self::Malformed { what, reason: reason.to_string() }
    }

    /// An [`Error::Unavailable`].
    pub fn unavailable(name: impl ToString, reason: impl ToString) -> Self {
        Self::Unavailable { name: name.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::NoDevice`].
    pub fn no_device(name: impl ToString, reason: impl ToString) -> Self {
        Self::NoDevice { name: name.to_string(), reason: reason.to_string() }
    }

    /// An [`Error::Inherited`].
    pub fn inherited(what: &'static str) -> Self {
        Self::Inherited { what }
    }

    /// An [`Error::Version`], from this process's [`WIRE_VERSION`](crate::WIRE_VERSION).
    pub fn version(theirs: u32) -> Self {
        Self::Version { ours: crate::WIRE_VERSION, theirs }
    }

    /// An [`Error::NotLendable`].
    pub fn not_lendable(reason: impl ToString) -> Self {
        Self::NotLendable { reason: reason.to_string() }
    }

    /// The error for a segment whose descriptors this process has closed.
    pub(crate) fn descriptors_closed() -> Self {
        Self::not_lendable(format!(
            "only its mapping was kept, because it arrived when over half of RLIMIT_NOFILE was in \
             use (raise `ulimit -n`), or because this process holds over {} segments whose owners \
             have gone",
            crate::orphans::most_kept_open()
        ))
    }

    /// An [`Error::Backend`].
    pub fn backend(backend: impl ToString, call: impl ToString, reason: impl ToString) -> Self {
        Self::Backend {
            backend: backend.to_string(),
            call: call.to_string(),
            reason: reason.to_string(),
        }
    }
}
