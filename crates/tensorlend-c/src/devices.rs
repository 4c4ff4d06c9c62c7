//! Back ends, plug-ins and pools.

use std::ffi::c_char;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use tensorlend::{Pool, privateuse};

use crate::arguments::{path_at, terminated, without_nul};
use crate::handle::make;
use crate::options::{or_defaults, tl_options};
use crate::status::{Result, call, tl_status};

/// Allocates tensors that can be lent, and reuses the memory of those that nobody holds.
pub struct tl_pool(pub(crate) Pool);

/// Every call that can be the first to meet a device starts with this, so C needs no `init`.
pub(crate) fn register_backends() -> Result {
    // A `Once` could be inherited half done through `fork`, and registering twice is harmless.
    static IS_DONE: AtomicBool = AtomicBool::new(false);
    if !IS_DONE.load(Acquire) {
        tensorlend::register_backends()?;
        IS_DONE.store(true, Release);
    }
    Ok(())
}

/// Loads a device's plug-in, a library written against tensorlend_plugin.h, and runs its code.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_load_plugin(path: *const c_char) -> tl_status {
    call(|| {
        register_backends()?;
        // SAFETY: the caller keeps the header's rules, and vouches for a library by naming it.
        unsafe { privateuse::load_plugin(path_at(path)?) }?;
        Ok(())
    })
}

/// Makes a pool on a device such as "cpu" or "cuda:0". Its options are TL_OPTION_BUDGET and
/// TL_OPTION_POOL_NAME. Tensors outlive their pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_pool_new(
    device: *const c_char,
    options: *const tl_options,
    out: *mut *mut tl_pool,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || {
            let options = or_defaults(options)?;
            let device = without_nul(terminated(device, "device")?).parse()?;
            Ok(tl_pool(options.pool(device).build()?))
        })
    }
}
