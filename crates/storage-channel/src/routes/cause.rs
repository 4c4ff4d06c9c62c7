//! Whether an error may pass.

use std::io::ErrorKind::{OutOfMemory, WouldBlock};

use storage_core::Error::{Backend, Budget, DescriptorLimit, LeaseLimit, Os};
use storage_core::internal::{PANICKED, catch_panic, reason_against_route};

use crate::{Error, Result};

/// The kind of an error, by what a retry can hope for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cause {
    /// The process lacks memory, descriptors or leases, and may have them later.
    Shortage,
    /// A driver refused. Drivers do not reliably say whether they lack memory or will always refuse.
    Driver,
    /// A back end panicked.
    Panic,
    Permanent,
}

impl Cause {
    pub fn of(error: &Error) -> Self {
        let Error::Storage(error) = error else { return Self::Permanent };
        match error {
            DescriptorLimit { .. } | LeaseLimit { .. } => Self::Shortage,
            Budget { requested, budget, .. } if requested <= budget => Self::Shortage,
            Os { cause, .. } if matches!(cause.kind(), OutOfMemory | WouldBlock) => Self::Shortage,
            Backend { reason, .. } if reason.starts_with(PANICKED) => Self::Panic,
            Backend { .. } => Self::Driver,
            _ => Self::Permanent,
        }
    }

    /// Whether a queue should offer a message again after this error. One that can never be opened
    /// must not stand in the way of the others, so `refusals` counts a driver's.
    pub fn deserves_another_try(self, refusals: &mut u8) -> bool {
        *refusals = refusals.saturating_add(u8::from(self == Self::Driver));
        self == Self::Shortage || (self == Self::Driver && *refusals < 3)
    }

    /// Marks the cause in a reason that is sent to a peer. The wire format has no field for it.
    fn prefix(self) -> &'static str {
        match self {
            Self::Shortage => "for now, ",
            Self::Driver => "driver error: ",
            Self::Panic => "panic: ",
            Self::Permanent => "",
        }
    }
}

/// Why a route cannot be used.
#[derive(Clone, Debug)]
pub(crate) struct Rejection {
    pub reason: String,
    pub cause: Cause,
    /// This process found the device full. A peer's rejection never says so.
    pub is_out_of_memory: bool,
}

impl Rejection {
    pub fn permanent(reason: impl ToString) -> Self {
        Self::new(reason, Cause::Permanent)
    }

    fn new(reason: impl ToString, cause: Cause) -> Self {
        Self { reason: reason.to_string(), cause, is_out_of_memory: false }
    }

    /// Puts `context` in front of the reason.
    pub fn after(self, context: &str) -> Self {
        Self { reason: format!("{context}{}", self.reason), ..self }
    }

    /// The rejection as it is sent to a peer, cut to `limit` bytes.
    pub fn to_bytes(&self, limit: usize) -> Vec<u8> {
        self.cause.prefix().bytes().chain(self.reason.bytes()).take(limit).collect()
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let marked = [Cause::Shortage, Cause::Driver, Cause::Panic]
            .into_iter()
            .find_map(|cause| Some(Self::new(text.strip_prefix(cause.prefix())?, cause)));
        marked.unwrap_or_else(|| Self::permanent(text))
    }
}

impl From<Error> for Rejection {
    fn from(error: Error) -> Self {
        let cause = Cause::of(&error);
        match error {
            Error::Storage(error) => {
                let is_out_of_memory = error.is_out_of_memory();
                Self { reason: reason_against_route(error), cause, is_out_of_memory }
            }
            other => Self::new(other, cause),
        }
    }
}

/// Runs one step of trying a route of `backend`. The inner error counts against the route. The
/// outer one fails the send, since a copy would fail in the same way.
pub(crate) fn try_route<T>(
    backend: &str,
    step: impl FnOnce() -> Result<T>,
) -> Result<Result<T, Rejection>> {
    match catch_panic(backend, "trying a route", step) {
        Err(error @ (Error::Closed | Error::Storage(DescriptorLimit { .. }))) => Err(error),
        outcome => Ok(outcome.map_err(Rejection::from)),
    }
}
