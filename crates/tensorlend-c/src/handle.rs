//! Handles: boxed values behind a tag, so that a handle of another type is an error.
//!
//! Each unsafe function here takes a pointer that is null or a live handle of any type.

use std::ffi::c_void;
use std::ptr;

use crate::arguments::{check, place};
use crate::connection::{tl_connection, tl_listener};
use crate::devices::tl_pool;
use crate::message::tl_message;
use crate::options::tl_options;
use crate::status::{Failure, Result, call, tl_status};
use crate::tensor::tl_tensor;
use crate::topic::{tl_publisher, tl_subscriber};

#[repr(C)]
struct Tagged<T> {
    tag: u64,
    value: T,
}

pub(crate) trait Handle {
    const TAG: u64;
    const NAME: &str;
}

macro_rules! handles {
    ($($type:ident = $tag:literal,)*) => {
        $(impl Handle for $type {
            const TAG: u64 = u64::from_le_bytes(*$tag);
            const NAME: &str = stringify!($type);
        })*

        fn name_of(tag: u64) -> Option<&'static str> {
            match tag {
                $($type::TAG => Some($type::NAME),)*
                _ => None,
            }
        }

        unsafe fn free(handle: *mut c_void) -> Result {
            // SAFETY: the tag says which type `give` boxed, and the caller gives the handle up.
            unsafe {
                match tag_of(handle, "handle")? {
                    $($type::TAG => drop(Box::from_raw(handle.cast::<Tagged<$type>>())),)*
                    tag => return Err(wrong_type("handle", tag)),
                }
            }
            Ok(())
        }
    };
}

handles! {
    tl_pool = b"\xd4tl:pool",
    tl_tensor = b"\xd4tl:tens",
    tl_message = b"\xd4tl:mesg",
    tl_options = b"\xd4tl:opts",
    tl_listener = b"\xd4tl:lstn",
    tl_connection = b"\xd4tl:conn",
    tl_publisher = b"\xd4tl:publ",
    tl_subscriber = b"\xd4tl:subs",
}

#[inline]
pub(crate) unsafe fn tag_of(handle: *const c_void, name: &str) -> Result<u64> {
    check(handle.cast::<u64>(), name)?;
    // SAFETY: every handle starts with its tag.
    Ok(unsafe { handle.cast::<u64>().read() })
}

#[cold]
pub(crate) fn wrong_type(name: &str, tag: u64) -> Failure {
    match name_of(tag) {
        Some(found) => Failure::invalid(name, format_args!("it is a {found}")),
        None => Failure::invalid(name, "it is not a handle of tensorlend"),
    }
}

#[inline]
unsafe fn checked<T: Handle>(handle: *const T) -> Result<*mut Tagged<T>> {
    // SAFETY: the caller vouches for the handle.
    match unsafe { tag_of(handle.cast(), T::NAME) }? {
        tag if tag == T::TAG => Ok(handle.cast_mut().cast()),
        tag => Err(wrong_type(T::NAME, tag)),
    }
}

#[inline]
pub(crate) unsafe fn get<'a, T: Handle>(handle: *const T) -> Result<&'a T> {
    // SAFETY: the tag says that `give` boxed a `T`.
    unsafe { Ok(&(*checked(handle)?).value) }
}

/// No other call may be using the handle.
#[inline]
pub(crate) unsafe fn get_mut<'a, T: Handle>(handle: *mut T) -> Result<&'a mut T> {
    // SAFETY: the tag says that `give` boxed a `T`, and the caller excludes other uses.
    unsafe { Ok(&mut (*checked(handle)?).value) }
}

#[inline]
pub(crate) fn give<T: Handle>(value: T) -> *mut T {
    Box::into_raw(Box::new(Tagged { tag: T::TAG, value })).cast()
}

/// Runs the body of an exported function that gives a handle through `out`, or null on failure.
#[inline(always)]
pub(crate) unsafe fn make<T: Handle>(
    out: *mut *mut T,
    body: impl FnOnce() -> Result<T>,
) -> tl_status {
    call(|| {
        // SAFETY: the caller vouches for the place.
        let out = unsafe { place(out, "out") }?.write(ptr::null_mut());
        *out = give(body()?);
        Ok(())
    })
}

/// Frees a handle of any type, and closes it if it is an end. NULL is allowed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_free(handle: *mut c_void) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| if handle.is_null() { Ok(()) } else { unsafe { free(handle) } })
}
