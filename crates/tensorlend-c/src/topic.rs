//! Publishers and subscribers.

use std::ffi::c_char;

use tensorlend::{Publisher, Subscriber};

use crate::arguments::{duration, path_at, place, report_copies};
use crate::handle::{get, get_mut, make};
use crate::message::tl_message;
use crate::options::{or_defaults, tl_options};
use crate::status::{call, tl_status};

/// Gives its newest messages to every subscriber at a path, and never waits for one.
pub struct tl_publisher(pub(crate) Publisher);

/// Receives a publisher's newest messages, and follows it through restarts.
pub struct tl_subscriber(pub(crate) Subscriber);

/// Makes a publisher, which keeps its last `keep` messages for each subscriber that has not read
/// them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_publisher_new(
    path: *const c_char,
    keep: usize,
    options: *const tl_options,
    out: *mut *mut tl_publisher,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || {
            Ok(tl_publisher(or_defaults(options)?.channel().publisher(path_at(path)?, keep)?))
        })
    }
}

/// Offers a message to every subscriber. `copies` is as for tl_send.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_publish(
    publisher: *const tl_publisher,
    message: *const tl_message,
    copies: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        report_copies(&get(publisher)?.0.publish(get(message)?.encoded()?)?, copies);
        Ok(())
    })
}

/// Makes a subscriber. The publisher need not exist yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_subscriber_new(
    path: *const c_char,
    options: *const tl_options,
    out: *mut *mut tl_subscriber,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || Ok(tl_subscriber(or_defaults(options)?.channel().subscriber(path_at(path)?)?)))
    }
}

/// Empties `message`, and waits for the oldest unread one to put in it. It gives TL_CLOSED only after
/// tl_close, and the subscriber goes on after any other failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_subscriber_recv(
    subscriber: *const tl_subscriber,
    timeout_ms: i64,
    message: *mut tl_message,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let (subscriber, message) = unsafe { (&get(subscriber)?.0, get_mut(message)?.clear()) };
        *message = subscriber.recv_timeout(duration(timeout_ms))?;
        Ok(())
    })
}

/// Gives the number of messages that were superseded before this subscriber received them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_subscriber_missed(
    subscriber: *const tl_subscriber,
    out: *mut u64,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        unsafe { place(out, "out")?.write(get(subscriber)?.0.missed()) };
        Ok(())
    })
}
