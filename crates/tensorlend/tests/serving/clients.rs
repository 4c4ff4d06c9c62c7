//! What clients get, whatever the server and the other clients do.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::{fs, thread};

use rustix::process::Signal;
use tensorlend::channel::Error as ChannelError;
use tensorlend::{Attacher, Error, Message, attach, connect, listen, serve};
use test_support::{LONG, SHORT, assert_fails, eventually, fork, os, spawn, spawn_in_namespaces};

use crate::common::{assert_has, example_plugin, fails, limited};
use crate::fixture::*;

test_support::tests![
    weights_are_mapped_before_they_are_read,
    clients_keep_their_weights_when_the_server_is_killed,
    clients_are_counted_until_they_let_go_or_die,
    stalled_clients_delay_nobody,
    a_silent_client_is_told_and_dropped,
    a_crowd_attaches_to_the_command_under_a_low_descriptor_limit,
    a_crowd_attaches_under_a_low_descriptor_limit,
    a_crowd_attaches_to_a_program_that_uses_most_descriptors_itself,
    a_client_in_a_container_attaches,
    an_early_client_waits_for_the_server,
    named_tensors_are_lent_and_a_wrong_name_is_named,
    what_is_not_a_server_is_named,
    a_server_stops_with_its_owner_and_not_with_a_forked_child,
    a_devices_weights_are_lent_or_else_copied_with_a_reason,
];

fn clients_keep_their_weights_when_the_server_is_killed() {
    let server = Served::start();
    let attached = attach(SOCKET).unwrap();
    assert_eq!((attached.copied.len(), &*attached.metadata["format"]), (0, "pt"));
    assert_eq!(attached.tensors["bias"].as_slice::<u32>().unwrap(), [7, 8, 9]);
    server.end(Signal::KILL);
    assert_intact(&attached.tensors);
    assert_fails!(attach(SOCKET), Error::Channel(ChannelError::NoListener { .. }), SOCKET);

    let _successor = Served::start();
    assert_intact(&attach(SOCKET).unwrap().tensors);
}

fn clients_are_counted_until_they_let_go_or_die() {
    let server = Served::start();
    let counts_are = |clients, attaches| {
        eventually(
            "the counts settle",
            || matches!(status(), it if (it.clients, it.attaches) == (clients, attaches)),
        );
    };
    counts_are(0, 0);
    let mut other = spawn(|link| {
        let _weights = attach(SOCKET).unwrap();
        link.say("attached");
        link.linger();
    });
    other.expect("attached");
    let (ours, descriptors) = (attach(SOCKET).unwrap(), server.descriptors());
    counts_are(2, 2);
    other.kill();
    counts_are(1, 2);
    drop(ours);
    counts_are(0, 2);
    (0..50).for_each(|_| drop(attach(SOCKET).unwrap()));
    eventually("the server keeps nothing of its clients", || server.descriptors() <= descriptors);
}

fn stalled_clients_delay_nobody() {
    let server = Served::start();
    let staller = spawn(|link| {
        let [silent, deaf] = [(); 2].map(|()| connect(SOCKET).unwrap());
        deaf.send(&Message::new(r#"{"attach":{}}"#, [])).unwrap();
        link.on("go on", || assert_eq!(deaf.recv().unwrap().tensors.len(), 3));
        drop(silent);
    });
    eventually("one has been sent the weights", || status().attaches == 1);
    staller.stop();
    assert_intact(&Attacher::new().timeout(LONG).attach(SOCKET).unwrap().tensors);
    assert!(server.end(Signal::TERM).success());
    staller.resume();
    staller.ask("go on");
}

fn a_silent_client_is_told_and_dropped() {
    let _server = Served::start();
    let silent = connect(SOCKET).unwrap();
    assert_has(
        &String::from_utf8_lossy(&silent.recv_timeout(LONG).unwrap().payload),
        &["no request"],
    );
    assert_fails!(silent.recv_timeout(LONG), ChannelError::Closed);
}

fn a_crowd_attaches_to_the_command_under_a_low_descriptor_limit() {
    let _server = Served::start_by(limited("-n 48", "serve").args([MODEL, "--socket", SOCKET]));
    thread::scope(|scope| {
        for _ in 0..40 {
            scope.spawn(|| assert_intact(&attach(SOCKET).unwrap().tensors));
        }
    });
}

/// Only a user without privilege has a limit on descriptors in flight, which is `ulimit -n` too.
fn crowd_attaches(user: u32, spare_descriptors: Option<usize>) {
    write_model();
    os::open_home_to_all();
    fs::set_permissions(MODEL, PermissionsExt::from_mode(0o644)).unwrap();
    os::become_user(user);
    let server = fork(|test| {
        os::set_limit(os::Resource::Nofile, 48);
        let _server = serve(MODEL, SOCKET).unwrap();
        let _files = spare_descriptors.map(os::leave_descriptors);
        test.say("serving");
        test.linger();
    });
    server.expect("serving");
    let be_slow = || {
        let client = connect(SOCKET).unwrap();
        // Meanwhile such clients take up as many of the server's descriptors as it lets them.
        thread::sleep(5 * SHORT);
        client.send(&Message::new(r#"{"attach":{}}"#, [])).unwrap();
        let reply = client.recv_timeout(LONG).unwrap();
        assert_eq!(reply.tensors.len(), 3, "{}", String::from_utf8_lossy(&reply.payload));
    };
    thread::scope(|scope| {
        for _ in 0..50 {
            scope.spawn(be_slow);
            scope.spawn(|| assert_intact(&attach(SOCKET).unwrap().tensors));
        }
    });
}

fn a_crowd_attaches_under_a_low_descriptor_limit() {
    crowd_attaches(54_448, None);
}

fn a_crowd_attaches_to_a_program_that_uses_most_descriptors_itself() {
    crowd_attaches(54_416, Some(16));
}

fn a_client_in_a_container_attaches() {
    let _server = Served::start();
    spawn_in_namespaces(|_| {
        assert_intact(&Attacher::new().strict(true).attach(SOCKET).unwrap().tensors)
    })
    .join();
}

fn an_early_client_waits_for_the_server() {
    let early = thread::spawn(|| Attacher::new().timeout(LONG).attach(SOCKET));
    let _server = Served::start();
    assert_intact(&early.join().unwrap().unwrap().tensors);
}

fn named_tensors_are_lent_and_a_wrong_name_is_named() {
    let _server = Served::start();
    let some = Attacher::new().names(["bias"]).attach(SOCKET).unwrap();
    assert_eq!(Vec::from_iter(some.tensors.keys()), ["bias"]);
    assert_fails!(
        Attacher::new().names(["bais"]).attach(SOCKET),
        Error::NoTensor { .. },
        "no tensor \"bais\""
    );

    let stranger = connect(SOCKET).unwrap();
    stranger.send(&Message::new("hello", [])).unwrap();
    assert_has(&String::from_utf8_lossy(&stranger.recv().unwrap().payload), &["does not know"]);
    assert_intact(&attach(SOCKET).unwrap().tensors);
}

fn what_is_not_a_server_is_named() {
    let listener = listen(SOCKET).unwrap();
    let other = thread::spawn(move || {
        listener.accept().unwrap().send(&Message::new("hello", [])).unwrap();
        drop(listener.accept().unwrap());
        listener
    });
    assert_fails!(attach(SOCKET), Error::Server { .. }, "not a checkpoint server's");
    assert_fails!(attach(SOCKET), Error::Server { .. }, "before it answered");
    let _silent = other.join().unwrap();
    assert_fails!(
        Attacher::new().timeout(SHORT).attach(SOCKET),
        Error::Channel(ChannelError::Timeout)
    );
}

fn a_server_stops_with_its_owner_and_not_with_a_forked_child() {
    write_model();
    let mut server = Some(serve(MODEL, SOCKET).unwrap());
    fork(|_| drop(server.take())).join();
    let (attached, silent) = (attach(SOCKET).unwrap(), connect(SOCKET).unwrap());
    silent.wait_for_peer(LONG).unwrap();
    drop(server);
    assert!(!Path::new(SOCKET).exists());
    while silent.recv().is_ok() {}
    assert_intact(&attached.tensors);
}

fn a_devices_weights_are_lent_or_else_copied_with_a_reason() {
    let (_folder, library) = example_plugin();
    let on_npu = || {
        let mut command = serve_command();
        command.arg("--plugin").arg(&library).args(["--device", "npu:1"]);
        command
    };
    let mut server = Served::start_by(&mut on_npu());
    assert_has(&server.next_line(), &["fallback path", "no I/O engine serves npu:1"]);
    assert_fails!(attach(SOCKET), Error::Server { .. }, "npu");

    #[allow(unsafe_code, reason = "runs the example plug-in")]
    // SAFETY: it was just built from this repository's source.
    unsafe { tensorlend::privateuse::load_plugin(&library) }.unwrap();
    let lent = Attacher::new().strict(true).copy_on_write(true).attach(SOCKET).unwrap();
    assert_eq!(lent.tensors["bias"].device().to_string(), "npu:1");
    server.end(Signal::KILL);
    assert_intact(&lent.tensors);

    fails(on_npu().arg("--strict"), &["strict mode refuses the fallback"]);
    let _server = Served::start_by(on_npu().env("EXAMPLE_NPU_IPC", "0"));
    let copies = attach(SOCKET).unwrap();
    assert_intact(&copies.tensors);
    assert!(copies.copied.contains(&"bias".into()));
    assert_has(&copies.copy_reason.unwrap(), &["no route"]);
    assert_fails!(Attacher::new().strict(true).attach(SOCKET), Error::Server { .. }, "strict");
}

fn weights_are_mapped_before_they_are_read() {
    let _server = Served::start();
    let weights = attach(SOCKET).unwrap().tensors;
    let mapped = || test_support::census::this_process().memory("RssShmem");
    eventually("the large one is mapped", || mapped() >= weights["вес"].nbytes());
}
