//! Servers in `tensorlend ps`.

use std::{env, process};

use rustix::process::Signal;
use serde_json::json;
use storage_os::memfd;
use tensorlend::{Pool, Server, Tensor, serving};

use crate::common::{assert_has, succeeds, tensorlend};
use crate::fixture::*;

test_support::tests![
    ps_lists_the_command_with_the_way_to_stop_it_even_while_it_is_stopped,
    ps_does_not_offer_to_kill_a_program_that_also_serves,
    a_file_that_only_looks_like_a_notice_is_no_server,
];

fn row_of(pid: u32) -> String {
    let table = succeeds(&mut tensorlend("ps"));
    let mut servers = table.lines().skip_while(|line| !line.starts_with("SERVER "));
    servers.find(|line| line.starts_with(&format!("{pid} "))).unwrap().into()
}

fn ps_lists_the_command_with_the_way_to_stop_it_even_while_it_is_stopped() {
    let (server, here) = (Served::start(), env::current_dir().unwrap());
    let (pid, stop) = (server.pid(), format!("kill {}", server.pid()));
    server.signal(Signal::STOP);
    let mut found = listed("servers", "pid", pid);
    // Under an emulator the program has another name.
    assert!(found[0].as_object_mut().unwrap().remove("command").unwrap().is_string());
    let expected = json!({
        "pid": pid, "socket": here.join(SOCKET), "checkpoint": here.join(MODEL), "tensors": 3,
        "bytes": 3_200_012, "stop": stop, "reload_error": null,
    });
    assert_eq!(found, [expected]);
    assert_has(&row_of(pid), &[SOCKET, MODEL, "3.1 MiB", &stop]);
    server.end(Signal::KILL);
    assert!(listed("servers", "pid", pid).is_empty());
}

fn ps_does_not_offer_to_kill_a_program_that_also_serves() {
    let byte = Tensor::from_slice(&Pool::host(), &[1u8], &[]).unwrap();
    let start = |socket| {
        let weights = serving::snapshot([("a", &byte)]).unwrap();
        Server::start(tensorlend::listen(socket).unwrap(), weights).unwrap()
    };
    let servers = ["a\n\x1b[2J", "b"].map(start);
    let found = listed("servers", "pid", process::id());
    assert_eq!(found.len(), 2);
    assert!(found[0]["stop"].is_null() && found[0]["checkpoint"].is_null(), "{found:?}");
    assert!(found[0]["socket"].as_str().unwrap().ends_with("/a\n\x1b[2J"));
    assert_has(&row_of(process::id()), &[r"a\n\u{1b}[2J", "(from memory)", "close it"]);
    drop(servers);
    assert!(listed("servers", "pid", process::id()).is_empty());
}

fn a_file_that_only_looks_like_a_notice_is_no_server() {
    let _files = [0, 9, 1 << 40].map(|len| memfd::create("tensorlend-server", len).unwrap());
    assert!(listed("servers", "pid", process::id()).is_empty());
}
