//! What tensorlend's own crates use beyond the public API. It may change in any release.

use std::io::ErrorKind;
use std::panic::{AssertUnwindSafe, catch_unwind};

use bytemuck::Zeroable;

pub use crate::host::kernel::{frees_pages, huge_page_size, may_be_sandboxed};
pub use crate::host::prefault::MapAhead;
pub use crate::lending::*;
pub use crate::long_wait::LongWait;
pub use crate::pinning::{FencePause, PinnedHold, is_pinning_given_up, pinnable_pool};
pub use crate::storage::freeze_in_place;
pub use crate::survey::{ProcessReport, SegmentReport, survey, visit_memfds};
#[cfg(feature = "serde")]
pub use crate::tensor::TensorTable;
pub use crate::tensor::{CompactView, is_copied_on_device, is_plain_bytes, read_into};
use crate::{Error, Result};

/// The start of the reason in an [`Error::Backend`] that [`catch_panic`] made.
pub const PANICKED: &str = "it panicked";

/// Runs `work`, which calls into the back end called `backend`, and turns a panic into an error.
pub fn catch_panic<T, E: From<Error>>(
    backend: &str,
    call: &str,
    work: impl FnOnce() -> Result<T, E>,
) -> Result<T, E> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("no message");
        Err(Error::backend(backend, call, format!("{PANICKED}: {text}")).into())
    })
}

/// Allocates `len` zeroes. The size often comes from a peer or a file, so a failure is an error and
/// not an abort.
pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::try_zeroed_vec(len)
        .map_err(|()| Error::os("allocating a buffer", ErrorKind::OutOfMemory))
}
