//! Listeners and connections, and the calls that every kind of end shares.

use std::ffi::{c_char, c_int, c_void};
use std::os::fd::AsRawFd;
use std::ptr;

use tensorlend::channel::Error;
use tensorlend::{Connection, Listener};

use crate::arguments::{duration, path_at, place, report_copies};
use crate::handle::{Handle, get, get_mut, give, make, tag_of, wrong_type};
use crate::message::tl_message;
use crate::options::{or_defaults, tl_options};
use crate::status::{call, tl_status};
use crate::topic::{tl_publisher, tl_subscriber};

/// Accepts connections at a path.
pub struct tl_listener(Listener);

/// One end of a two-way connection.
pub struct tl_connection(Connection);

/// Listens at a socket's path, and takes it over from a listener that has died.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_listen(
    path: *const c_char,
    options: *const tl_options,
    out: *mut *mut tl_listener,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || Ok(tl_listener(or_defaults(options)?.channel().listen(path_at(path)?)?)))
    }
}

/// Waits for the next client. The connection has the listener's options.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_accept(
    listener: *const tl_listener,
    timeout_ms: i64,
    out: *mut *mut tl_connection,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || Ok(tl_connection(get(listener)?.0.accept_timeout(duration(timeout_ms))?)))
    }
}

/// Connects to the listener at a path, and waits for one to appear. If none does, it gives
/// TL_NOT_FOUND.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_connect(
    path: *const c_char,
    options: *const tl_options,
    timeout_ms: i64,
    out: *mut *mut tl_connection,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    unsafe {
        make(out, || {
            let options = or_defaults(options)?.channel();
            Ok(tl_connection(options.connect_timeout(path_at(path)?, duration(timeout_ms))?))
        })
    }
}

/// Makes two connected ends. Each belongs to the first process that uses it, so one can go to a
/// forked child. Free the end that a process does not use.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_pair(
    options: *const tl_options,
    one: *mut *mut tl_connection,
    other: *mut *mut tl_connection,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules. The two places are never borrowed together.
    call(|| unsafe {
        let cleared = [(one, "one"), (other, "other")]
            .map(|(out, name)| place(out, name).map(|out| _ = out.write(ptr::null_mut())));
        cleared.into_iter().collect::<Result<(), _>>()?;
        let ends = or_defaults(options)?.channel().pair()?;
        one.write(give(tl_connection(ends.0)));
        other.write(give(tl_connection(ends.1)));
        Ok(())
    })
}

/// Sends a message, and lends the tensors that came from a pool. It waits if the peer is at a
/// capacity, and for the work on a device tensor's streams. `copies` may be NULL. It gets the number
/// of tensors that had to be copied, and tl_last_error then says why.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_send(
    connection: *const tl_connection,
    message: *const tl_message,
    timeout_ms: i64,
    copies: *mut usize,
) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let (connection, message) = (&get(connection)?.0, get(message)?.encoded()?);
        report_copies(&connection.send_timeout(message, duration(timeout_ms))?, copies);
        Ok(())
    })
}

/// Empties `message`, and waits for the next one to put in it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_recv(
    connection: *const tl_connection,
    timeout_ms: i64,
    message: *mut tl_message,
) -> tl_status {
    call(|| {
        // SAFETY: the caller keeps the header's rules.
        let (connection, message) = unsafe { (&get(connection)?.0, get_mut(message)?.clear()) };
        match timeout_ms {
            // `try_recv` also quiets the descriptor of `tl_poll_fd` when nothing is waiting.
            0 => *message = connection.try_recv()?.ok_or(Error::Timeout)?,
            _ => connection.recv_into(message, duration(timeout_ms))?,
        }
        Ok(())
    })
}

/// Closes a listener, a connection, a publisher or a subscriber, and wakes the threads that wait on
/// it. What was sent still arrives, and what was received stays valid. The handle must still be freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_close(end: *const c_void) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        match tag_of(end, "end")? {
            tl_listener::TAG => get::<tl_listener>(end.cast())?.0.close(),
            tl_connection::TAG => get::<tl_connection>(end.cast())?.0.close(),
            tl_publisher::TAG => get::<tl_publisher>(end.cast())?.0.close(),
            tl_subscriber::TAG => get::<tl_subscriber>(end.cast())?.0.close(),
            tag => return Err(wrong_type("end to close", tag)),
        }
        Ok(())
    })
}

/// Gives an event loop the descriptor of a listener, a connection or a subscriber. When it is
/// readable, accept or receive with a timeout of 0, which rarely gives TL_TIMEOUT. Never read or
/// close it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn tl_poll_fd(end: *const c_void, out: *mut c_int) -> tl_status {
    // SAFETY: the caller keeps the header's rules.
    call(|| unsafe {
        let fd = match tag_of(end, "end")? {
            tl_listener::TAG => get::<tl_listener>(end.cast())?.0.poll_fd(),
            tl_connection::TAG => get::<tl_connection>(end.cast())?.0.poll_fd(),
            tl_subscriber::TAG => get::<tl_subscriber>(end.cast())?.0.poll_fd(),
            tag => return Err(wrong_type("end to poll", tag)),
        };
        place(out, "out")?.write(fd?.as_raw_fd());
        Ok(())
    })
}
