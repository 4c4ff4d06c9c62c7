//! What clients and other listeners find while a listener is half made.

use std::io::ErrorKind::{ConnectionRefused, PermissionDenied};
use std::os::unix::net::UnixListener;
use std::sync::OnceLock;
use std::{fs, thread};

use rustix::fs::Mode;
use rustix::process::umask;
use storage_os::failpoints::on_failpoint;
use tensorlend::Options;
use tensorlend::channel::Error;
use test_support::*;

tests![
    another_user_waits_for_a_listener_that_is_half_made,
    another_user_waits_for_the_successor_of_one_that_died_half_made,
    a_listener_that_admits_no_other_user_is_not_waited_for,
    a_link_put_in_place_of_the_socket_is_not_followed,
    a_listener_that_is_stopped_while_it_takes_over_holds_up_only_its_own_path,
    a_takeover_by_the_first_release_is_waited_for,
];

const LISTENER: u32 = 54_321;
const CLIENT: u32 = 54_322;
const SOCKET: &str = "socket";

fn listen_with_a_pause(test: Link) {
    static TEST: OnceLock<Link> = OnceLock::new();
    let test = TEST.get_or_init(|| test);
    on_failpoint(|step| {
        if let ("socket bound", Some(test)) = (step, TEST.get()) {
            test.say("bound");
            test.expect("go on");
        }
    });
    os::become_user(LISTENER);
    umask(Mode::from_raw_mode(0o077));
    match Options::new().allow_user(CLIENT).listen(SOCKET) {
        Ok(listener) => drop(listener.accept_timeout(LONG).unwrap()),
        Err(error) => test.say(error),
    }
}

fn half_made_listener() -> Child {
    let listener = spawn(listen_with_a_pause);
    listener.expect("bound");
    listener
}

fn waiting_client() -> Child {
    let client = spawn(|test| {
        os::become_user(CLIENT);
        let options = Options::new().allow_user(LISTENER);
        // The Python binding waits in turns, and goes by the cause.
        let Err(Error::NoListener { cause, .. }) = options.connect(SOCKET) else { panic!() };
        assert_eq!(cause.kind(), ConnectionRefused);
        test.say("waiting");
        options.connect_timeout(SOCKET, LONG).unwrap();
    });
    client.expect("waiting");
    thread::sleep(SHORT);
    client
}

fn another_user_waits_for_a_listener_that_is_half_made() {
    os::prepare_for_other_users();
    let (mut listener, mut client) = (half_made_listener(), waiting_client());
    listener.say("go on");
    client.join();
    listener.join();
}

fn another_user_waits_for_the_successor_of_one_that_died_half_made() {
    os::prepare_for_other_users();
    half_made_listener().kill();
    let (mut client, mut successor) = (waiting_client(), half_made_listener());
    successor.say("go on");
    client.join();
    successor.join();
}

fn a_listener_that_admits_no_other_user_is_not_waited_for() {
    os::prepare_for_other_users();
    umask(Mode::from_raw_mode(0o077));
    let _listener = tensorlend::listen(SOCKET).unwrap();
    let mut client = spawn(|_| {
        os::become_user(CLIENT);
        let outcome = Options::new().connect_timeout(SOCKET, std::time::Duration::MAX);
        let Err(Error::NoListener { cause, .. }) = outcome else { panic!() };
        assert_eq!(cause.kind(), PermissionDenied);
    });
    client.join();
}

fn a_link_put_in_place_of_the_socket_is_not_followed() {
    os::prepare_for_other_users();
    umask(Mode::from_raw_mode(0o077));
    fs::write("private", "").unwrap();
    std::os::unix::fs::chown("private", Some(LISTENER), None).unwrap();
    let (before, listener) = (fs::metadata("private").unwrap().permissions(), half_made_listener());
    fs::remove_file(SOCKET).unwrap();
    std::os::unix::fs::symlink("private", SOCKET).unwrap();
    listener.say("go on");
    listener.expect("cannot listen at socket: another file has taken its place");
    assert_eq!(fs::metadata("private").unwrap().permissions(), before);
}

fn leave_dead_socket(path: &str) {
    drop(UnixListener::bind(path).unwrap());
}

fn a_listener_that_is_stopped_while_it_takes_over_holds_up_only_its_own_path() {
    [SOCKET, "other"].into_iter().for_each(leave_dead_socket);
    let mut stopped = spawn(|test| {
        static TEST: OnceLock<Link> = OnceLock::new();
        TEST.get_or_init(|| test);
        on_failpoint(|step| {
            if let ("dead socket file removed", Some(test)) = (step, TEST.get()) {
                test.say("removed");
                test.linger();
            }
        });
        tensorlend::listen(SOCKET).unwrap();
    });
    stopped.expect("removed");
    tensorlend::listen("other").unwrap();
    leave_dead_socket(SOCKET);
    assert_fails!(tensorlend::listen(SOCKET), Error::CannotListen { .. }, "locked");
    stopped.kill();
    tensorlend::listen(SOCKET).unwrap();
}

fn a_takeover_by_the_first_release_is_waited_for() {
    leave_dead_socket(SOCKET);
    let directory = fs::File::open(".").unwrap();
    directory.lock().unwrap();
    assert_fails!(tensorlend::listen(SOCKET), Error::CannotListen { .. }, "locked");
    drop(directory);
    tensorlend::listen(SOCKET).unwrap();
}
