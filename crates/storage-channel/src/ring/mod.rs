//! A shared ring of records, from one process to another.

mod claims;
mod mapped;
#[cfg(all(test, loom))]
mod models;
mod protocol;

pub(crate) use claims::{Claims, Rewound, Role};
pub(crate) use mapped::MappedRing;
pub(crate) use protocol::{EventCount, Overlong, Progress, Ring, Waiters, cells_for};
