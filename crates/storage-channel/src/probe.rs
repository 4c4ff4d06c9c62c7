//! A route counts only once it has carried known bytes, because drivers claim routes that fail at
//! the open, or that silently give zeros.
//!
//! A route with a caveat is tried only when a storage needs it. Reading its probe is undefined if
//! the sender dies meanwhile, and a peer that is only lent sound memory must not run that risk.

use std::hash::{BuildHasher, RandomState};

use storage_core::backend::Route;
use storage_core::{Device, Error, Handle, Pool, Result, Storage};

const LEN: usize = 64;

pub(crate) struct Probe {
    pub storage: Storage,
    /// Random, and free of zeros.
    pub pattern: Vec<u8>,
}

impl Probe {
    pub fn new(device: Device, route: &dyn Route) -> Result<Self> {
        let keys = RandomState::new();
        let pattern: Vec<_> = (0..LEN).map(|at| keys.hash_one(at) as u8 | 1).collect();
        let pool = Pool::builder(device).route(route.name()).idle_timeout(None).build()?;
        // The first block of a segment would not show an importer that ignores offsets.
        let (_first, mut storage) = (pool.allocate(LEN)?, pool.allocate(LEN)?);
        storage.write(0, &pattern)?;
        Ok(Self { storage: storage.freeze(), pattern })
    }

    /// The bytes that an importer sees.
    pub fn read(handle: &Handle) -> Result<Vec<u8>> {
        let mut bytes = vec![0; LEN];
        handle.open()?.iter().try_for_each(|storage| storage.read(0, &mut bytes))?;
        Ok(bytes)
    }

    /// Why the route is unfit, given what the importer saw or why it saw nothing.
    pub fn judge(pattern: &[u8], seen: Result<Vec<u8>, String>) -> Result<(), String> {
        match seen {
            Ok(seen) if seen == pattern => Ok(()),
            Ok(_) => Err("the peer opened a probe buffer and read the wrong bytes".into()),
            Err(reason) => Err(format!("the peer could not open a probe buffer: {reason}")),
        }
    }
}

/// An error as the reason against a route, whose name the report gives already.
pub(crate) fn reason(error: Error) -> String {
    match error {
        Error::NotLendable { reason, .. } | Error::Unavailable { reason, .. } => reason,
        other => other.to_string(),
    }
}
