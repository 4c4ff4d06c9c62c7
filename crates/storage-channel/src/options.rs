use std::time::Duration;

use storage_core::Pool;

use crate::Result;

/// Settings for one end of a connection. They govern what that end sends, and how it waits.
///
/// ```
/// let (camera, viewer) = storage_channel::Options::new().capacity(2).pair()?;
/// # Ok::<(), storage_channel::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) capacity: usize,
    pub(crate) byte_capacity: Option<usize>,
    pub(crate) spin: Duration,
    pub(crate) strict: bool,
    pub(crate) interruptible: bool,
    pub(crate) pool: Option<Pool>,
    allowed_users: Vec<u32>,
    allows_any_user: bool,
}

impl Options {
    /// The largest [`Options::capacity`].
    pub const MAX_CAPACITY: usize = 1 << 20;

    /// The defaults.
    pub fn new() -> Self {
        Self {
            capacity: 1024,
            byte_capacity: None,
            spin: Duration::from_micros(50),
            strict: false,
            interruptible: false,
            pool: None,
            allowed_users: Vec::new(),
            allows_any_user: false,
        }
    }

    /// How many messages may be unread before `send` waits: 1024 by default.
    pub fn capacity(mut self, messages: usize) -> Self {
        self.capacity = messages;
        self
    }

    /// How many bytes of storage the peer may hold, read or unread, before `send` waits. There is
    /// no such limit by default.
    pub fn byte_capacity(mut self, bytes: usize) -> Self {
        self.byte_capacity = Some(bytes);
        self
    }

    /// The longest that a blocking call spins before it sleeps: 50 µs by default. Spinning is
    /// skipped for a while after it has failed, so a shared core is not wasted on it.
    pub fn spin(mut self, longest: Duration) -> Self {
        self.spin = longest;
        self
    }

    /// Makes `send` fail where it would otherwise copy a tensor.
    pub fn strict(mut self, strict: bool) -> Self {
        self.strict = strict;
        self
    }

    /// Makes blocking calls return [`Error::Interrupted`](crate::Error::Interrupted) when a
    /// signal handler installed without `SA_RESTART` has run on their thread.
    pub fn interruptible(mut self, interruptible: bool) -> Self {
        self.interruptible = interruptible;
        self
    }

    /// The host pool for large payloads and copied tensors. By default each end has its own.
    pub fn pool(mut self, pool: Pool) -> Self {
        self.pool = Some(pool);
        self
    }

    /// Admits peers of user `uid` beside this process's own.
    pub fn allow_user(mut self, uid: u32) -> Self {
        self.allowed_users.push(uid);
        self
    }

    /// Admits every peer that can reach the socket.
    pub fn allow_any_user(mut self) -> Self {
        self.allows_any_user = true;
        self
    }

    pub(crate) fn admits_others(&self) -> bool {
        self.allows_any_user || !self.allowed_users.is_empty()
    }

    pub(crate) fn admits(&self, uid: u32) -> bool {
        let own = rustix::process::geteuid().as_raw();
        uid == own || self.allows_any_user || self.allowed_users.contains(&uid)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let invalid = |what, reason: String| Err(storage_core::Error::invalid(what, reason).into());
        if !(1..=Self::MAX_CAPACITY).contains(&self.capacity) {
            let range = format!("from 1 to {}", Self::MAX_CAPACITY);
            return invalid("capacity", format!("{} is not {range}", self.capacity));
        }
        match self.pool.as_ref().map(Pool::device) {
            Some(device) if !device.is_host() => {
                invalid("pool", format!("{device} is not the host"))
            }
            _ => Ok(()),
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self::new()
    }
}
