//! Socket paths, and who is admitted.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketAddrUnix, SocketType};
use storage_channel::{Error, Listener, Options, connect, listen};
use storage_core::Pool;
use test_support::*;

use crate::peers::*;

tests![
    leave_a_dead_socket,
    a_listener_serves_many_processes_and_removes_its_file,
    a_missing_or_dead_socket_is_named_and_the_dead_one_taken_over,
    a_live_listener_is_never_displaced_or_disturbed,
    of_many_successors_to_a_dead_listener_exactly_one_wins,
    other_files_are_left_alone,
    a_path_may_be_longer_than_a_socket_address,
    a_name_too_long_to_listen_on_is_not_waited_for,
    listening_needs_no_main_thread,
    clients_that_were_never_accepted_wake_when_the_listener_dies,
    a_client_that_comes_while_the_listener_closes_is_not_left_waiting,
    another_user_is_refused_by_default_and_told_so,
    an_allowed_user_shares_and_forwards_without_a_copy,
    a_client_refuses_a_strangers_listener_unless_it_allows_that_user,
    accepting_at_the_descriptor_limit_loses_no_client,
];

const STRANGER: u32 = 65_534;

#[track_caller]
fn assert_serves(listener: &Listener, path: impl AsRef<Path>) {
    lend(&connect(path).unwrap(), &note("hello"));
    assert_eq!(next(&listener.accept_timeout(LONG).unwrap()).payload, b"hello");
}

fn listen_and_linger(parent: Link) {
    parent.expect("listen");
    let outcome = listen("socket");
    parent.say(usize::from(outcome.is_ok()));
    parent.linger();
}

fn leave_a_dead_socket() {
    let mut server = spawn(listen_and_linger);
    server.say("listen");
    assert_eq!(server.number(), 1);
    server.kill();
}

fn open_to_all(path: &str) {
    fs::set_permissions(path, Permissions::from_mode(0o777)).unwrap();
}

fn a_listener_serves_many_processes_and_removes_its_file() {
    let listener = listen("socket").unwrap();
    assert!(listener.path().is_absolute());
    assert_fails!(listener.accept_timeout(Duration::ZERO), Error::Timeout);
    assert_fails!(listener.accept_timeout(SHORT), Error::Timeout);
    let visit = |_| assert_eq!(number_of(&next(&connect("socket").unwrap())), 1);
    let (mut clients, message) =
        ([visit as fn(Link); 4].map(spawn), numbered(&Pool::host(), MIB, 1));
    (0..4).for_each(|_| lend(&listener.accept().unwrap(), &message));
    clients.iter_mut().for_each(Child::join);
    drop(listener);
    assert_eq!(fs::read_dir(".").unwrap().count(), 0);
}

fn a_missing_or_dead_socket_is_named_and_the_dead_one_taken_over() {
    assert_fails!(connect("socket"), Error::NoListener { .. }, "socket", "No such file");
    leave_a_dead_socket();
    assert_fails!(connect("socket"), Error::NoListener { .. }, "refused");
    assert_fails!(Options::new().connect_timeout("socket", SHORT), Error::NoListener { .. });
    let early = thread::spawn(|| Options::new().connect_timeout("socket", LONG).unwrap());
    thread::sleep(SHORT);
    let listener = listen("socket").unwrap();
    lend(&early.join().unwrap(), &note("early"));
    assert_eq!(next(&listener.accept().unwrap()).payload, b"early");
}

fn a_live_listener_is_never_displaced_or_disturbed() {
    let listener = listen("socket").unwrap();
    assert_fails!(listen("socket"), Error::CannotListen { .. }, "live listener");
    assert_fails!(listener.accept_timeout(Duration::ZERO), Error::Timeout);
    assert_serves(&listener, "socket");
    drop(listener);

    let stopped = spawn(listen_and_linger);
    stopped.say("listen");
    assert_eq!(stopped.number(), 1);
    stopped.stop();
    assert_fails!(listen("socket"), Error::CannotListen { .. }, "live listener");
}

fn of_many_successors_to_a_dead_listener_exactly_one_wins() {
    leave_a_dead_socket();
    for _ in 0..20 {
        let rivals = [(); 4].map(|()| fork(listen_and_linger));
        rivals.iter().for_each(|rival| rival.say("listen"));
        assert_eq!(rivals.iter().map(|rival| rival.number()).sum::<usize>(), 1);
        connect("socket").unwrap();
    }
}

fn other_files_are_left_alone() {
    fs::write("notes", "precious").unwrap();
    assert_fails!(listen("notes"), Error::CannotListen { .. }, "not a socket");
    assert_eq!(fs::read("notes").unwrap(), b"precious");
    assert_fails!(listen("missing/socket"), Error::CannotListen { .. }, "No such file");

    let old = listen("socket").unwrap();
    fs::remove_file("socket").unwrap();
    let new = listen("socket").unwrap();
    drop(old);
    assert_serves(&new, "socket");
}

fn a_path_may_be_longer_than_a_socket_address() {
    let directory = Path::new(&"d".repeat(200)).join("e".repeat(200));
    fs::create_dir_all(&directory).unwrap();
    let path = directory.join("socket");
    let listener = listen(&path).unwrap();
    assert_serves(&listener, &path);
    assert_fails!(listen(&path), Error::CannotListen { .. }, "live listener");
    assert_fails!(listen("f".repeat(200)), Error::CannotListen { .. }, "too long");
}

fn a_name_too_long_to_listen_on_is_not_waited_for() {
    let (name, options) = ("f".repeat(200), Options::new());
    // The last one fits a socket address only until a listener has made it absolute.
    for path in [&name, &format!("./{name}"), &format!("absent/{name}"), &name[..105]] {
        assert_fails!(listen(path), Error::CannotListen { .. });
        assert_fails!(options.connect_timeout(path, LONG), Error::NoListener { .. }, "too long");
        assert_fails!(options.subscriber(path), Error::NoListener { .. }, "too long");
    }
    let in_a_long_directory = options.connect_timeout(format!("{name}/socket"), Duration::ZERO);
    assert_fails!(in_a_long_directory, Error::NoListener { .. }, "No such file");
}

fn listening_needs_no_main_thread() {
    os::without_the_main_thread(|| {
        let path = Path::new(&"d".repeat(200)).join("socket");
        fs::create_dir(path.parent().unwrap()).unwrap();
        assert_serves(&Options::new().allow_any_user().listen(&path).unwrap(), &path);
    })
}

fn clients_that_were_never_accepted_wake_when_the_listener_dies() {
    let mut server = spawn(listen_and_linger);
    server.say("listen");
    server.number();
    let (end, pool) = (connect("socket").unwrap(), pool_of(2 * MIB));
    lend(&end, &numbered(&pool, MIB, 1));
    server.kill();
    assert_ended(&end);
    assert_pinned(&pool, 0);
}

fn a_client_that_comes_while_the_listener_closes_is_not_left_waiting() {
    let address = SocketAddrUnix::new("socket").unwrap();
    let new_socket = || net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    for round in 0..2000 {
        // A bare socket connects quickly enough to come between two calls of `close`.
        let (listener, client, start) = (listen("socket").unwrap(), new_socket(), Barrier::new(2));
        let is_connected = thread::scope(|scope| {
            let connecting = scope.spawn(|| {
                start.wait();
                net::connect(&client, &address).is_ok()
            });
            start.wait();
            (0..round % 200 * 10).for_each(|_| std::hint::spin_loop());
            listener.close();
            connecting.join().unwrap()
        });
        let heard = net::recv(&client, &mut [0], RecvFlags::DONTWAIT);
        assert!(!is_connected || heard != Err(Errno::AGAIN), "it waits, in round {round}");
    }
}

fn another_user_is_refused_by_default_and_told_so() {
    os::require_root();
    let listener = listen("socket").unwrap();
    // The check must not rest on the file's mode.
    open_to_all(".");
    open_to_all("socket");
    let mut stranger = spawn(|parent| {
        os::become_user(STRANGER);
        let end = parent.on("connect", || connect("socket").unwrap());
        assert_fails!(end.wait_for_peer(LONG), Error::Refused { user: STRANGER, .. }, "allow_user");
        assert_fails!(end.recv(), Error::Refused { .. });
        assert_fails!(end.send(&note("hello")), Error::Refused { .. });
    });
    stranger.ask("connect");
    assert_fails!(listener.accept_timeout(SHORT), Error::Timeout);
    stranger.join();
    assert_serves(&listener, "socket");
}

fn an_allowed_user_shares_and_forwards_without_a_copy() {
    os::require_root();
    open_to_all(".");
    for options in [Options::new().allow_user(STRANGER), Options::new().allow_any_user()] {
        let listener = options.listen("socket").unwrap();
        let mut stranger = spawn(|_| {
            os::become_user(STRANGER);
            let end = connect("socket").unwrap();
            lend(&end, &next(&end));
        });
        let (end, message) =
            (listener.accept_timeout(LONG).unwrap(), numbered(&Pool::host(), MIB, 1));
        lend(&end, &message);
        assert_eq!(next(&end).tensors[0].storage().id(), message.tensors[0].storage().id());
        stranger.join();
    }
}

fn a_client_refuses_a_strangers_listener_unless_it_allows_that_user() {
    os::require_root();
    open_to_all(".");
    let stranger = spawn(|parent| {
        os::become_user(STRANGER);
        listen_and_linger(parent);
    });
    stranger.say("listen");
    assert_eq!(stranger.number(), 1);
    assert_fails!(connect("socket"), Error::Refused { user: STRANGER, .. });
    Options::new().allow_user(STRANGER).connect("socket").unwrap();
}

fn accepting_at_the_descriptor_limit_loses_no_client() {
    let listener = listen("socket").unwrap();
    spawn(|_| lend(&connect("socket").unwrap(), &note("hello"))).join();
    let mut files = os::use_up_descriptors(0);
    let end = loop {
        match listener.accept_timeout(SHORT) {
            Err(Error::Storage(storage_core::Error::DescriptorLimit { .. })) => files.pop(),
            outcome => break outcome.unwrap(),
        };
    };
    drop(files);
    assert_eq!(next(&end).payload, b"hello");
}
