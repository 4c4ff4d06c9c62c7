//! Which route a device's storage takes to another process, and when it is copied instead.

mod cause;
mod device_copies;
mod early_copies;
mod making_room;
mod probe;
mod table;

pub(crate) use cause::{Cause, Rejection, try_route};
pub(crate) use device_copies::DeviceCopies;
pub(crate) use early_copies::copy_private;
pub use making_room::reporting_shortages;
pub(crate) use probe::Probe;
pub use table::STAGED_ROUTE;
pub(crate) use table::{RouteTable, Verdict, export_host, needs_every_route, permit_copy};
