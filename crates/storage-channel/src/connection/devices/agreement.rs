//! The routes that two ends have agreed on for one device.

use std::sync::Arc;

use storage_core::backend::Route;
use storage_core::{Device, Error as CoreError};

use crate::{Result, RouteReport};

/// The name of the route that copies through host memory.
pub const STAGED_ROUTE: &str = "staged-copy";

/// An end's identity for a route, or why it cannot be used.
pub(super) type Verdict = Result<Vec<u8>, String>;

pub(crate) struct Agreement {
    pub(super) device: Device,
    /// The peer's name for the device where storage arrives, or why there is none.
    pub(super) target: Result<String, String>,
    /// The largest tensor that the peer could ever take by a staged copy.
    pub staging_limit: usize,
    /// Best first, with the peer's identity.
    pub(super) routes: Vec<(Arc<dyn Route>, Verdict)>,
    /// A route with a caveat was left without a probe.
    pub(super) has_untried: bool,
}

impl Agreement {
    /// The peer's name for the device where storage arrives.
    pub fn target(&self) -> Result<&str, CoreError> {
        self.target.as_deref().map_err(|reason| {
            CoreError::no_device(
                format!("at the peer for {}", self.device),
                format!("{reason}; say where it should arrive with a device map"),
            )
        })
    }

    /// The routes that passed, best first, each with the peer's identity.
    pub fn usable(&self) -> impl Iterator<Item = (&dyn Route, &[u8])> {
        self.routes.iter().filter_map(|(route, verdict)| Some((&**route, verdict.as_deref().ok()?)))
    }

    /// Calls `open` on each usable route, until one takes the memory.
    pub fn first_that_works<T>(
        &self,
        mut open: impl FnMut(&dyn Route, &[u8]) -> Result<T, CoreError>,
    ) -> Result<T, CoreError> {
        let target = self.target()?;
        let mut reasons = Vec::new();
        for (route, verdict) in &self.routes {
            let reason = match verdict.as_ref().map(|identity| open(&**route, identity)) {
                Ok(Err(CoreError::NotLendable { reason, .. })) => reason,
                Ok(outcome) => return outcome,
                Err(reason) => reason.clone(),
            };
            reasons.push(format!("{}: {reason}", route.name()));
        }
        if reasons.is_empty() {
            reasons.push(format!("{} has no route to {target}", self.device));
        }
        Err(CoreError::not_lendable(reasons.join("; ")))
    }

    pub(super) fn report(&self) -> RouteReport {
        let best = self.usable().next().map(|(route, _)| route.name());
        let failed = |(route, verdict): &(Arc<dyn Route>, Verdict)| {
            Some((route.name().to_owned(), verdict.clone().err()?))
        };
        let mut passed_over: Vec<_> = self.routes.iter().filter_map(failed).collect();
        passed_over.extend(self.target.clone().err().map(|reason| (STAGED_ROUTE.into(), reason)));
        RouteReport {
            device: self.device,
            peer_device: self.target.clone().ok(),
            route: best.or(self.target.is_ok().then_some(STAGED_ROUTE)).map(String::from),
            passed_over,
        }
    }
}
