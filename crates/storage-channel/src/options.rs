use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::path::PathBuf;
use std::time::Duration;

use storage_core::backend::{Backend, backends};
use storage_core::{Device, Pool};

use crate::ring::Role;
use crate::spin::SpinLimits;
use crate::{Result, STAGED_ROUTE};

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
    pub(crate) spin: SpinLimits,
    pub(crate) strict: bool,
    pub(crate) interruptible: bool,
    pub(crate) pool: Option<Pool>,
    pub(crate) device_map: BTreeMap<Device, String>,
    pub(crate) route: Option<String>,
    pub(crate) device_events: bool,
    /// Set for an end of a topic.
    pub(crate) role: Option<Role>,
    allowed_users: Vec<u32>,
    allows_any_user: bool,
    token_folder: Option<PathBuf>,
}

impl Options {
    /// The largest [`Options::capacity`].
    pub const MAX_CAPACITY: usize = 1 << 20;

    /// The defaults.
    pub fn new() -> Self {
        Self {
            capacity: 1024,
            byte_capacity: None,
            spin: SpinLimits::DEFAULT,
            strict: false,
            interruptible: false,
            pool: None,
            device_map: BTreeMap::new(),
            route: None,
            device_events: false,
            role: None,
            allowed_users: Vec::new(),
            allows_any_user: false,
            token_folder: None,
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

    /// The longest that a blocking call spins before it sleeps. By default that is 50 µs, and a
    /// thread that has just had to wake a peer goes on for up to 1 ms, yielding to other threads.
    /// Spinning is skipped for a while after it has failed, so a shared core is not wasted on it.
    pub fn spin(mut self, longest: Duration) -> Self {
        self.spin = SpinLimits::at_most(longest);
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

    /// Has storage on `here` arrive on the peer's device called `there`, such as `"npu:1"` or
    /// `"cpu"`, and the peer's storage on `there` arrive on `here`. Without a map, storage arrives
    /// on the same physical device. Reaching another takes a reported copy.
    pub fn map_device(mut self, here: Device, there: impl Into<String>) -> Self {
        self.device_map.insert(here, there.into());
        self
    }

    /// Sends device storage by the named route or, failing that, by
    /// [`STAGED_ROUTE`](crate::STAGED_ROUTE), which can be named too. The host is not affected.
    pub fn route(mut self, name: impl Into<String>) -> Self {
        self.route = Some(name.into());
        self
    }

    /// Orders the peer's streams by cross-process events where the route has them, so that `send`
    /// need not wait for the device. The price: if this process dies with the work still queued, a
    /// message that the peer has already received has no defined contents.
    ///
    /// On CUDA the peer's host waits instead of its streams: it receives the message once the work
    /// has finished, so the contents are always defined.
    pub fn device_events(mut self, enabled: bool) -> Self {
        self.device_events = enabled;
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

    /// Puts an exporter's socket in `folder`, so that its tokens work in every container that shares
    /// the folder. A redeemer needs this only if it has the folder at another path.
    ///
    /// The default is `TENSORLEND_TOKEN_DIR`. Without either, the socket is an abstract one, which
    /// is no file and serves one network namespace.
    pub fn token_folder(mut self, folder: impl Into<PathBuf>) -> Self {
        self.token_folder = Some(folder.into());
        self
    }

    pub(crate) fn folder_for_tokens(&self) -> Option<PathBuf> {
        let named = || env::var_os("TENSORLEND_TOKEN_DIR").filter(|path| !path.is_empty());
        self.token_folder.clone().or_else(|| named().map(PathBuf::from))
    }

    pub(crate) fn admits_others(&self) -> bool {
        self.allows_any_user || !self.allowed_users.is_empty()
    }

    pub(crate) fn admits(&self, uid: u32) -> bool {
        let own = rustix::process::geteuid().as_raw();
        uid == own || self.allows_any_user || self.allowed_users.contains(&uid)
    }

    /// Whether a client may use a listener of `uid`.
    pub(crate) fn trusts_listener(&self, uid: u32) -> bool {
        uid == 0 || self.admits(uid)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let invalid = |what, reason: String| Err(storage_core::Error::invalid(what, reason).into());
        if !(1..=Self::MAX_CAPACITY).contains(&self.capacity) {
            let range = format!("from 1 to {}", Self::MAX_CAPACITY);
            return invalid("capacity", format!("{} is not {range}", self.capacity));
        }
        let mut targets = BTreeSet::new();
        for there in self.device_map.values() {
            if there.is_empty() || there.len() > 64 || self.device_map.len() > 64 {
                return invalid("device map", "it takes 64 names of 1 to 64 bytes at most".into());
            }
            if !targets.insert(there) {
                let reason = format!("two devices go to {there}, so replies have no inverse");
                return invalid("device map", reason);
            }
        }
        let is_known = |name: &str| {
            name == STAGED_ROUTE || backends().flat_map(Backend::routes).any(|it| it.name() == name)
        };
        if let Some(name) = self.route.as_deref().filter(|name| !is_known(name)) {
            return invalid("route", format!("no registered back end has one called {name:?}"));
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
