//! Tokens: a message as a few plain bytes.

use std::ffi::c_void;
use std::sync::Mutex;

use storage_os::{PerProcess, lock};
use tensorlend::{Exporter, Redeemer, Terms, Token};

use crate::arguments::{array, duration, place, report_copies, write_if_wanted};
use crate::handle::{get, get_mut};
use crate::message::tl_message;
use crate::options::{or_defaults, tl_options};
use crate::status::{Result, call, tl_status};

/// The most bytes in a token.
pub const TL_TOKEN_MAX_LEN: usize = 256;

const _: () = assert!(TL_TOKEN_MAX_LEN >= Token::MAX_LEN);

/// Plain bytes that stand for a message. Any carrier may take the first `len` to another process.
#[repr(C)]
pub struct tl_token {
    pub len: usize,
    pub bytes: [u8; TL_TOKEN_MAX_LEN],
}

/// The exporter and the redeemer for one set of options.
struct Tokens {
    options: tl_options,
    exporter: Exporter,
    redeemer: Redeemer,
}

/// Dropping an exporter would end its tokens, so each set's lasts as long as the process.
unsafe fn tokens(options: *const tl_options) -> Result<&'static Tokens> {
    static ALL: PerProcess<Mutex<Vec<&'static Tokens>>> = PerProcess::new();
    // SAFETY: the caller vouches for the handle.
    let options = unsafe { or_defaults(options) }?.without_pool_settings();
    let mut all = lock(ALL.get_or_init(Mutex::default));
    if let Some(known) = all.iter().find(|it| it.options == options) {
        return Ok(known);
    }
    let channel = options.channel();
    let (exporter, redeemer) = (channel.exporter()?, channel.redeemer()?);
    let new = Box::leak(Box::new(Tokens { options, exporter, redeemer }));
    all.push(new);
    Ok(new)
}

unsafe fn token_at(bytes: *const c_void, len: usize) -> Result<Token> {
    // A token that is too long is damaged like any other, and its first bytes show that.
    let len = len.min(TL_TOKEN_MAX_LEN + 1);
    // SAFETY: the caller vouches for `len` bytes.
    Ok(Token::from_bytes(unsafe { array(bytes.cast(), len, len, "token") }?)?)
}

/// Makes a token for a message. This process holds the tensors until the token has been redeemed
/// `uses` times, or for `ttl_ms`. A `uses` of 0 and a `ttl_ms` of TL_FOREVER lift those limits.
/// `copies` is as for tl_send.
///
/// Calls with equal options share one socket and its threads, which last as long as the process.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_token_export(
    message: *const tl_message,
    uses: u64,
    ttl_ms: i64,
    options: *const tl_options,
    out: *mut tl_token,
    copies: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let out = place(out, "out")?.write(tl_token { len: 0, bytes: [0; _] });
        let terms = Terms::new().uses((uses > 0).then_some(uses));
        let terms = terms.ttl((ttl_ms >= 0).then(|| duration(ttl_ms)));
        let (token, receipt) = tokens(options)?.exporter.export(get(message)?.encoded()?, terms)?;
        out.len = token.as_bytes().len();
        out.bytes[..out.len].copy_from_slice(token.as_bytes());
        report_copies(&receipt, copies);
        Ok(())
    })
}

/// Empties `message`, and takes one use of a token to fill it. The timeout bounds the wait for the
/// exporter's answer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_token_redeem(
    token: *const c_void,
    len: usize,
    options: *const tl_options,
    timeout_ms: i64,
    message: *mut tl_message,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules. The token is read first, since it may have come
    // in `message`.
    call(|| unsafe {
        let (token, message) = (token_at(token, len), get_mut(message)?.clear());
        *message = tokens(options)?.redeemer.redeem(&token?, duration(timeout_ms))?;
        Ok(())
    })
}

/// Ends a token, in whichever process it was exported. `had_use_left` may be NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_token_revoke(
    token: *const c_void,
    len: usize,
    options: *const tl_options,
    timeout_ms: i64,
    had_use_left: *mut bool,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let had_use =
            tokens(options)?.redeemer.revoke(&token_at(token, len)?, duration(timeout_ms))?;
        write_if_wanted(had_use_left, had_use);
        Ok(())
    })
}
