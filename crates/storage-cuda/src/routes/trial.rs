//! What trying a route in this process has shown.

use once_cell::sync::OnceCell;
use storage_core::{Error, Result};

use crate::driver::is_out_of_memory;

pub(super) const ROUTE_COUNT: usize = 4;

/// What a route's trial in this process says of its chances with a peer.
#[derive(Clone, Copy)]
pub(crate) enum Outlook {
    Good,
    /// It exports, but will probably not open. Only a peer can tell for sure.
    Doubtful,
}

/// One GPU's trials, by route.
#[derive(Default)]
pub(crate) struct Trials([OnceCell<Result<Outlook, String>>; ROUTE_COUNT]);

impl Trials {
    /// The verdict on route number `route`, called `name`. `trial` runs until it has given one.
    pub(super) fn verdict(
        &self,
        route: usize,
        name: &str,
        trial: impl FnOnce() -> Result<Outlook>,
    ) -> Result<Outlook> {
        let verdict = self.0[route].get_or_try_init(|| match trial() {
            Err(error) if is_shortage(&error) => Err(error),
            outcome => Ok(outcome.map_err(reason_of)),
        })?;
        verdict.clone().map_err(|reason| Error::unavailable(name, reason))
    }
}

/// Running short says nothing about a route.
pub(super) fn is_shortage(error: &Error) -> bool {
    is_out_of_memory(error) || matches!(error, Error::DescriptorLimit { .. })
}

pub(super) fn reason_of(error: Error) -> String {
    match error {
        Error::Unavailable { reason, .. } | Error::NotLendable { reason, .. } => reason,
        Error::Backend { call, reason, .. } => format!("{call} failed: {reason}"),
        other => other.to_string(),
    }
}
