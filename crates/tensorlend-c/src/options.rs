//! The options of connections, topics and attaching.

use std::time::Duration;

use tensorlend::Options;

use crate::devices::register_backends;
use crate::handle::{get, get_mut, make};
use crate::status::{Failure, Result, call, tl_status};

/// What tl_options_set sets.
pub type tl_option = i32;

/// How many messages may be unread before a send waits. The default is 1024.
pub const TL_OPTION_CAPACITY: tl_option = 1;
/// How many bytes of tensors the peer may hold before a send waits. The default is no limit.
pub const TL_OPTION_BYTE_CAPACITY: tl_option = 2;
/// The longest that a call spins before it sleeps, in microseconds. The default is 50.
pub const TL_OPTION_SPIN_US: tl_option = 3;
/// With 1, a call fails where it would copy a tensor.
pub const TL_OPTION_STRICT: tl_option = 4;
/// With 1, a signal whose handler lacks SA_RESTART ends a wait on its thread.
pub const TL_OPTION_INTERRUPTIBLE: tl_option = 5;
/// A user id to admit beside this process's own. Set it once for each user.
pub const TL_OPTION_ALLOW_USER: tl_option = 6;

/// Settings that a call copies. Wherever a call takes them, NULL means the defaults.
#[derive(Clone, Default)]
pub struct tl_options {
    pub(crate) channel: Options,
    pub(crate) is_strict: bool,
}

/// A copy of `options`, for a call that makes an end. An end may receive from any back end.
pub(crate) unsafe fn or_defaults(options: *const tl_options) -> Result<tl_options> {
    register_backends()?;
    // SAFETY: the caller vouches for the handle.
    if options.is_null() { Ok(tl_options::default()) } else { unsafe { get(options) }.cloned() }
}

impl tl_options {
    fn set(&mut self, option: tl_option, value: i64) -> Result {
        let within = |least: u64, most: u64| {
            let number = u64::try_from(value).ok().filter(|it| (least..=most).contains(it));
            number.ok_or_else(|| {
                Failure::invalid("value", format_args!("{value} is not from {least} to {most}"))
            })
        };
        let (old, any) = (self.channel.clone(), isize::MAX as u64);
        self.channel = match option {
            TL_OPTION_CAPACITY => old.capacity(within(1, Options::MAX_CAPACITY as u64)? as usize),
            TL_OPTION_BYTE_CAPACITY => old.byte_capacity(within(0, any)? as usize),
            TL_OPTION_SPIN_US => old.spin(Duration::from_micros(within(0, any)?)),
            TL_OPTION_STRICT => {
                self.is_strict = within(0, 1)? == 1;
                old.strict(self.is_strict)
            }
            TL_OPTION_INTERRUPTIBLE => old.interruptible(within(0, 1)? == 1),
            TL_OPTION_ALLOW_USER => old.allow_user(within(0, u32::MAX.into())? as u32),
            _ => {
                return Err(Failure::invalid(
                    "option",
                    format_args!("none has the number {option}"),
                ));
            }
        };
        Ok(())
    }
}

/// Makes the default options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_options_new(out: *mut *mut tl_options) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { make(out, || Ok(tl_options::default())) }
}

/// Sets one option.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_options_set(
    options: *mut tl_options,
    option: tl_option,
    value: i64,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe { get_mut(options) }?.set(option, value))
}
