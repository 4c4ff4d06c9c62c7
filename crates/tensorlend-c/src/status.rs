//! Statuses, the last error's text, and the boundary that no panic crosses.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tensorlend::channel::Error as ChannelError;
use tensorlend::storage::Error as CoreError;

/// The version of this header. Later versions only add functions and constants, and give a meaning
/// to reserved fields.
pub const TL_API_VERSION: u32 = 1;

/// TL_OK or a failure. A later version may add failures.
pub type tl_status = i32;

/// The call succeeded.
pub const TL_OK: tl_status = 0;
/// A failure with no status of its own, such as that of a system call.
pub const TL_FAILED: tl_status = 1;
/// An argument cannot work, or a dict's value is of another type.
pub const TL_INVALID: tl_status = 2;
/// The timeout passed, and nothing was sent or received.
pub const TL_TIMEOUT: tl_status = 3;
/// This end or the peer's is closed, or the peer has exited. A receive first gives all that the
/// peer had sent.
pub const TL_CLOSED: tl_status = 4;
/// Nothing listens at the path, or the dict lacks the key.
pub const TL_NOT_FOUND: tl_status = 5;
/// A pool's budget, the descriptor limit or a message's largest size would be passed.
pub const TL_LIMIT: tl_status = 6;
/// A device, its driver or its plug-in is missing or has failed.
pub const TL_DEVICE: tl_status = 7;
/// The peer was refused, or sent something that cannot be used.
pub const TL_PEER: tl_status = 8;
/// The token gives nothing: it is spent, expired, revoked or damaged, or its exporter has ended.
pub const TL_BAD_TOKEN: tl_status = 9;
/// A tensor would have to be copied, and TL_OPTION_STRICT is set.
pub const TL_COPY_REFUSED: tl_status = 10;
/// A signal's handler ran, and TL_OPTION_INTERRUPTIBLE is set.
pub const TL_INTERRUPTED: tl_status = 11;

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

/// A status and its text. It is boxed so that a success is returned in a register.
pub(crate) struct Failure(Box<(tl_status, String)>);

impl Failure {
    #[cold]
    pub fn new(status: tl_status, text: impl Display) -> Self {
        Self(Box::new((status, text.to_string())))
    }

    #[cold]
    pub fn invalid(what: &str, reason: impl Display) -> Self {
        Self::new(TL_INVALID, format_args!("invalid {what}: {reason}"))
    }
}

impl From<CoreError> for Failure {
    #[cold]
    fn from(error: CoreError) -> Self {
        use CoreError::*;
        let status = match error {
            Budget { .. } | DescriptorLimit { .. } | LeaseLimit { .. } => TL_LIMIT,
            Invalid { .. } | OutOfBounds { .. } | Frozen | Inherited { .. } => TL_INVALID,
            Malformed { .. } | Version { .. } => TL_PEER,
            NoDevice { .. } | Unavailable { .. } | Backend { .. } => TL_DEVICE,
            NotLendable { .. } => TL_COPY_REFUSED,
            _ => TL_FAILED,
        };
        Self::new(status, error)
    }
}

impl From<ChannelError> for Failure {
    #[cold]
    fn from(error: ChannelError) -> Self {
        use ChannelError::*;
        let status = match error {
            Storage(cause) => return cause.into(),
            Closed => TL_CLOSED,
            Timeout | Full(_) => TL_TIMEOUT,
            Interrupted => TL_INTERRUPTED,
            TooLarge { .. } | Lost => TL_LIMIT,
            NotOwner => TL_INVALID,
            NoListener { .. } => TL_NOT_FOUND,
            Refused { .. } | Unfinished => TL_PEER,
            Token { .. } => TL_BAD_TOKEN,
            _ => TL_FAILED,
        };
        Self::new(status, error)
    }
}

impl From<tensorlend::Error> for Failure {
    #[cold]
    fn from(error: tensorlend::Error) -> Self {
        match error {
            tensorlend::Error::Storage(cause) => cause.into(),
            tensorlend::Error::Channel(cause) => cause.into(),
            tensorlend::Error::Server { .. } => Self::new(TL_PEER, error),
            _ => Self::new(TL_FAILED, error),
        }
    }
}

const TEXT_SIZE: usize = 1024;

thread_local! {
    /// An array has no destructor, so this still works in C++'s static destructors and in `atexit`.
    static TEXT: Cell<[u8; TEXT_SIZE]> = const { Cell::new([0; TEXT_SIZE]) };
}

/// Makes `text` what `tl_last_error` gives on this thread, cut to fit.
#[cold]
pub(crate) fn set_text(text: &str) {
    let (mut bytes, len) = ([0; TEXT_SIZE], text.floor_char_boundary(TEXT_SIZE - 1));
    bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
    TEXT.set(bytes);
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn call(body: impl FnOnce() -> Result) -> tl_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => TL_OK,
        Ok(Err(failure)) => report(failure),
        Err(panic) => report(of_panic(&*panic)),
    }
}

#[cold]
fn report(failure: Failure) -> tl_status {
    let (status, text) = *failure.0;
    set_text(&text);
    status
}

#[cold]
fn of_panic(panic: &(dyn Any + Send)) -> Failure {
    let literal = panic.downcast_ref::<&str>().copied();
    let text = literal.or_else(|| Some(panic.downcast_ref::<String>()?)).unwrap_or_default();
    Failure::new(TL_FAILED, format_args!("a bug in tensorlend: {text}"))
}

/// The TL_API_VERSION that the library was built with.
#[unsafe(no_mangle)]
pub extern "C" fn tl_api_version() -> u32 {
    TL_API_VERSION
}

/// Why this thread's latest failure happened, or why its latest copy was made if that came later.
/// The text is never NULL, and belongs to the thread.
#[unsafe(no_mangle)]
pub extern "C" fn tl_last_error() -> *const c_char {
    TEXT.with(|text| text.as_ptr().cast_const().cast())
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        CStr::from_bytes_until_nul(&TEXT.get()).unwrap().to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_a_failure() {
        assert_eq!(call(|| panic!("planted {}", last_error().len())), TL_FAILED);
        assert_eq!(last_error(), "a bug in tensorlend: planted 0");
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        assert_eq!(call(|| Err(Failure::new(TL_PEER, "é".repeat(TEXT_SIZE)))), TL_PEER);
        assert_eq!(last_error(), "é".repeat(TEXT_SIZE / 2 - 1));
    }
}
