//! Attaching to a checkpoint server.

use std::ffi::c_char;

use tensorlend::Attacher;

use crate::arguments::{duration, path_at, write_if_wanted};
use crate::handle::get_mut;
use crate::message::tl_message;
use crate::options::{or_defaults, tl_options};
use crate::status::{Failure, TL_COPY_REFUSED, call, set_text, tl_status};

/// Empties `weights`, and fills it with a dict of the frozen tensors of the `tensorlend serve` at a
/// path. The timeout bounds the wait for the server to appear and to answer. `copies` is as for
/// tl_send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_attach(
    path: *const c_char,
    options: *const tl_options,
    timeout_ms: i64,
    weights: *mut tl_message,
    copies: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules. The path is copied first, since it may have come
    // in `weights`.
    call(|| unsafe {
        let (path, weights) = (path_at(path)?.to_owned(), get_mut(weights)?);
        weights.clear();
        let options = or_defaults(options)?;
        let attached = Attacher::new()
            .options(options.channel())
            .timeout(duration(timeout_ms))
            .attach(path)?;
        match attached.copy_reason {
            Some(reason) if options.is_strict => return Err(Failure::new(TL_COPY_REFUSED, reason)),
            Some(reason) => set_text(&reason),
            None => {}
        }
        write_if_wanted(copies, attached.copied.len());
        let entries = attached.tensors.into_iter().map(|(name, tensor)| (name, tensor.into()));
        *weights = tl_message::of_dict(entries.collect());
        Ok(())
    })
}
