//! C's pointers and numbers as Rust's values.
//!
//! Each unsafe function here takes a pointer that is null, or valid for `'a` as its type says.

use std::ffi::{CStr, OsStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::slice;
use std::time::Duration;

use tensorlend::Receipt;

use crate::status::{Failure, Result, set_text};

/// A timeout that never passes.
pub const TL_FOREVER: i64 = -1;

#[inline]
pub(crate) fn duration(milliseconds: i64) -> Duration {
    match milliseconds {
        ..=TL_FOREVER => Duration::MAX,
        _ => Duration::from_millis(milliseconds.cast_unsigned()),
    }
}

#[inline]
pub(crate) fn check<T>(pointer: *const T, name: &str) -> Result {
    match (pointer.is_null(), pointer.is_aligned()) {
        (true, _) => Err(Failure::invalid(name, "it is NULL")),
        (_, false) => Err(Failure::invalid(name, "the pointer is not aligned")),
        _ => Ok(()),
    }
}

/// The place for a result.
#[inline]
pub(crate) unsafe fn place<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut MaybeUninit<T>> {
    check(pointer, name)?;
    // SAFETY: the caller vouches for a pointer that is not null.
    Ok(unsafe { &mut *pointer.cast() })
}

/// Writes a result that the caller may decline by passing null.
#[inline]
pub(crate) unsafe fn write_if_wanted<T>(pointer: *mut T, value: T) {
    if !pointer.is_null() {
        // SAFETY: the caller vouches for a pointer that is not null.
        unsafe { pointer.write_unaligned(value) };
    }
}

/// Tells the caller how many tensors a send copied, and why it copied the first.
#[inline]
pub(crate) unsafe fn report_copies(receipt: &Receipt, copies: *mut usize) {
    if let Some(first) = receipt.copies.first() {
        set_text(&first.reason);
    }
    // SAFETY: the caller vouches for the pointer.
    unsafe { write_if_wanted(copies, receipt.copies.len()) };
}

/// An array of at most `limit` items. An empty one may be null.
#[inline]
pub(crate) unsafe fn array<'a, T>(
    start: *const T,
    len: usize,
    limit: usize,
    name: &str,
) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    if len > limit {
        return Err(Failure::invalid(name, format_args!("its length is {len}, over {limit}")));
    }
    check(start, name)?;
    // SAFETY: the caller vouches for `len` items.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// A UTF-8 string, with its NUL.
pub(crate) unsafe fn terminated<'a>(start: *const c_char, name: &str) -> Result<&'a str> {
    check(start, name)?;
    // SAFETY: the caller vouches for a string that ends in NUL.
    let bytes = unsafe { CStr::from_ptr(start) }.to_bytes_with_nul();
    str::from_utf8(bytes).map_err(|_| Failure::invalid(name, "it is not UTF-8"))
}

pub(crate) fn without_nul(terminated: &str) -> &str {
    terminated.strip_suffix('\0').unwrap_or(terminated)
}

pub(crate) unsafe fn path_at<'a>(start: *const c_char) -> Result<&'a Path> {
    check(start, "path")?;
    // SAFETY: the caller vouches for a string that ends in NUL.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(start) }.to_bytes()).as_ref())
}
