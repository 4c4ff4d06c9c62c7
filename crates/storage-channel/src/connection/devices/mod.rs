//! What a connection does for memory that is not the host's.
//!
//! | Module | Job |
//! |---|---|
//! | `agreement` | The routes for one device, and their verdicts |
//! | `routing` | The agreements that this end has reached, and device maps |
//! | `talks` | Both sides of reaching one: propose, answer, probe |
//! | `staging` | The last resort: copying through the host in chunks |
//! | `signals` | Stream order by cross-process events |
//! | `worker` | The thread that does a peer's requests, since drivers are slow |

mod agreement;
pub(super) mod routing;
pub(super) mod signals;
pub(super) mod staging;
mod talks;
pub(super) mod worker;

pub use agreement::STAGED_ROUTE;
