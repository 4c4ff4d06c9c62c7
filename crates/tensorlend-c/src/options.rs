//! The options of pools, connections, topics, tokens and attaching.

use std::collections::BTreeSet;
use std::ffi::c_char;
use std::path::{self, PathBuf};
use std::time::Duration;

use tensorlend::storage::PoolBuilder;
use tensorlend::{Device, Options, Pool};

use crate::arguments::{path_at, terminated, without_nul};
use crate::devices::register_backends;
use crate::handle::{get, get_mut, make};
use crate::status::{Failure, Result, call, tl_status};

/// What tl_options_set or tl_options_set_string sets.
pub type tl_option = i32;

/// How many messages may be unread before a send waits. The default is 1024.
pub const TL_OPTION_CAPACITY: tl_option = 1;
/// How many bytes of tensors the peer may hold before a send waits. The default is no limit.
pub const TL_OPTION_BYTE_CAPACITY: tl_option = 2;
/// The longest that a call spins before it sleeps, in microseconds. With 0 it never spins.
pub const TL_OPTION_SPIN_US: tl_option = 3;
/// With 1, a call fails where it would copy a tensor.
pub const TL_OPTION_STRICT: tl_option = 4;
/// With 1, a signal whose handler lacks SA_RESTART ends a wait on its thread.
pub const TL_OPTION_INTERRUPTIBLE: tl_option = 5;
/// A user id to admit beside this process's own. Set it once for each user.
pub const TL_OPTION_ALLOW_USER: tl_option = 6;
/// With 1, every user that can reach the socket is admitted.
pub const TL_OPTION_ALLOW_ANY_USER: tl_option = 7;
/// A string: the folder for an exporter's socket, so that its tokens work in every container that
/// shares the folder. The default is the environment's TENSORLEND_TOKEN_DIR, or else no folder.
pub const TL_OPTION_TOKEN_FOLDER: tl_option = 8;
/// The most bytes that a pool may take. The default is three quarters of the device's memory.
pub const TL_OPTION_BUDGET: tl_option = 9;
/// A string: a pool's name in `tensorlend ps`, of 1 to 64 bytes.
pub const TL_OPTION_POOL_NAME: tl_option = 10;

/// Settings that a call copies. Wherever a call takes them, NULL means the defaults. A call ignores
/// those that do not concern it, so one handle can serve every call.
#[derive(Clone, Default, PartialEq)]
pub struct tl_options {
    capacity: Option<usize>,
    byte_capacity: Option<usize>,
    spin: Option<Duration>,
    pub(crate) is_strict: bool,
    is_interruptible: bool,
    allowed_users: BTreeSet<u32>,
    allows_any_user: bool,
    token_folder: Option<PathBuf>,
    budget: Option<usize>,
    pool_name: Option<String>,
}

/// A copy of `options`, for a call that may be the first to meet a device.
pub(crate) unsafe fn or_defaults(options: *const tl_options) -> Result<tl_options> {
    register_backends()?;
    // SAFETY: the caller vouches for the handle.
    if options.is_null() { Ok(tl_options::default()) } else { unsafe { get(options) }.cloned() }
}

impl tl_options {
    pub(crate) fn without_pool_settings(self) -> Self {
        Self { budget: None, pool_name: None, ..self }
    }

    /// The options for an end, an exporter or a redeemer.
    pub(crate) fn channel(&self) -> Options {
        let all = Options::new().strict(self.is_strict).interruptible(self.is_interruptible);
        let all = self.capacity.into_iter().fold(all, Options::capacity);
        let all = self.byte_capacity.into_iter().fold(all, Options::byte_capacity);
        let all = self.spin.into_iter().fold(all, Options::spin);
        let all = self.allowed_users.iter().copied().fold(all, Options::allow_user);
        let all = self.token_folder.iter().fold(all, Options::token_folder);
        if self.allows_any_user { all.allow_any_user() } else { all }
    }

    pub(crate) fn pool(&self, device: Device) -> PoolBuilder {
        let builder = self.budget.into_iter().fold(Pool::builder(device), PoolBuilder::budget);
        self.pool_name.iter().fold(builder, PoolBuilder::name)
    }

    fn set(&mut self, option: tl_option, value: i64) -> Result {
        let within = |least: u64, most: u64| {
            let number = u64::try_from(value).ok().filter(|it| (least..=most).contains(it));
            number.ok_or_else(|| {
                Failure::invalid("value", format_args!("{value} is not from {least} to {most}"))
            })
        };
        let (any, most_unread) = (isize::MAX as u64, Options::MAX_CAPACITY as u64);
        match option {
            TL_OPTION_CAPACITY => self.capacity = Some(within(1, most_unread)? as usize),
            TL_OPTION_BYTE_CAPACITY => self.byte_capacity = Some(within(0, any)? as usize),
            TL_OPTION_SPIN_US => self.spin = Some(Duration::from_micros(within(0, any)?)),
            TL_OPTION_STRICT => self.is_strict = within(0, 1)? == 1,
            TL_OPTION_INTERRUPTIBLE => self.is_interruptible = within(0, 1)? == 1,
            TL_OPTION_ALLOW_USER => {
                _ = self.allowed_users.insert(within(0, u32::MAX.into())? as u32)
            }
            TL_OPTION_ALLOW_ANY_USER => self.allows_any_user = within(0, 1)? == 1,
            TL_OPTION_BUDGET => self.budget = Some(within(1, any)? as usize),
            _ => return Err(unknown(option, "a number")),
        }
        Ok(())
    }
}

fn unknown(option: tl_option, kind: &str) -> Failure {
    Failure::invalid("option", format_args!("{option} is not an option whose value is {kind}"))
}

/// Makes the default options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_options_new(out: *mut *mut tl_options) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe { make(out, || Ok(tl_options::default())) }
}

/// Sets an option whose value is a number.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_options_set(
    options: *mut tl_options,
    option: tl_option,
    value: i64,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe { get_mut(options) }?.set(option, value))
}

/// Sets an option whose value is a string, and copies the string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_options_set_string(
    options: *mut tl_options,
    option: tl_option,
    value: *const c_char,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let options = get_mut(options)?;
        match option {
            TL_OPTION_TOKEN_FOLDER => {
                // Equal options share an exporter, so a path must name one folder after `chdir` too.
                let folder = path::absolute(path_at(value)?);
                options.token_folder = Some(folder.map_err(|it| Failure::invalid("path", it))?);
            }
            TL_OPTION_POOL_NAME => {
                options.pool_name = Some(without_nul(terminated(value, "value")?).into());
            }
            _ => return Err(unknown(option, "a string")),
        }
        Ok(())
    })
}
