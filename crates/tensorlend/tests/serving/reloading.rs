//! Reading the checkpoint again, and converting it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{env, fs, thread};

use rustix::process::Signal;
use tensorlend::{DType, Loader, Pool, Tensor, attach, save};
use test_support::eventually;

use crate::common::{assert_has, fails, succeeds, tensorlend};
use crate::fixture::*;

test_support::tests![
    sighup_serves_the_new_file_and_disturbs_no_client,
    a_failed_reload_keeps_the_old_weights_and_says_why,
    no_client_gets_a_mix_of_two_versions,
    a_reload_reads_the_same_file_after_a_change_of_directory,
    dtype_converts_floats_at_the_start_and_at_each_reload,
    a_dtype_that_cannot_work_is_refused,
];

fn write_version(version: f32) {
    let tensor = || Tensor::from_slice(&Pool::host(), &[version], &[1]).unwrap();
    save([("a", tensor()), ("b", tensor())], MODEL).unwrap();
}

fn logging(arguments: &[&str]) -> Served {
    Served::spawn(serve_command().args(arguments).stderr(fs::File::create("log").unwrap()))
}

/// Sends SIGHUP, and returns the line that the server logs for it.
fn reload(server: &Served) -> String {
    let lines = || -> Vec<String> {
        let log = fs::read_to_string("log").unwrap();
        log.split_inclusive('\n').filter(|it| it.contains("reload")).map(Into::into).collect()
    };
    let before = lines().len();
    server.signal(Signal::HUP);
    eventually("the reload is logged", || lines().len() > before);
    lines().remove(before)
}

fn sighup_serves_the_new_file_and_disturbs_no_client() {
    write_model();
    let server = logging(&[]);
    let old = attach(SOCKET).unwrap().tensors;
    let old_segment = listed("segments", "owner", server.pid()).into_iter();
    let old_segment = old_segment.filter(|it| it["pool"] == "checkpoint").collect::<Vec<_>>();
    write_version(2.0);
    assert_eq!(reload(&server), "reloaded: tensors=2 bytes=8\n");
    assert_eq!(attach(SOCKET).unwrap().tensors["b"].as_slice::<f32>().unwrap(), [2.0]);
    assert_eq!(listed("servers", "pid", server.pid())[0]["bytes"], 8);
    assert_intact(&old);

    drop(old);
    let id = old_segment[0]["id"].as_u64().unwrap();
    let is_freed = || !succeeds(&mut tensorlend("ps")).contains(&format!("\n{id} "));
    eventually("the old weights are freed", is_freed);
    assert!(server.end(Signal::TERM).success());
}

fn a_failed_reload_keeps_the_old_weights_and_says_why() {
    write_model();
    let server = logging(&[]);
    let error = || listed("servers", "pid", server.pid())[0]["reload_error"].clone();
    fs::write(MODEL, "<html>404</html>").unwrap();
    assert_has(&reload(&server), &["the old weights stay", MODEL, "HTML"]);
    assert_has(error().as_str().unwrap(), &["HTML"]);
    let line = format!("server {} could not reload: ", server.pid());
    assert_has(&succeeds(&mut tensorlend("ps")), &[&line]);
    fs::remove_file(MODEL).unwrap();
    assert_has(&reload(&server), &["No such file"]);
    assert_intact(&attach(SOCKET).unwrap().tensors);

    write_version(3.0);
    assert_has(&reload(&server), &["reloaded"]);
    assert!(error().is_null());
}

fn no_client_gets_a_mix_of_two_versions() {
    write_version(0.0);
    let (mut server, is_over) = (tensorlend::serve(MODEL, SOCKET).unwrap(), AtomicBool::new(false));
    let version = || {
        let tensors = attach(SOCKET).unwrap().tensors;
        let [a, b] = ["a", "b"].map(|name| tensors[name].as_slice::<f32>().unwrap()[0]);
        assert_eq!(a, b);
        a
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Relaxed) {
                version();
            }
        });
        let reload = |number: u8| {
            write_version(number.into());
            server.reload(&Loader::new().sealed(true)).ok().map(|()| version() as u8)
        };
        let served: Vec<_> = (1..=10).map(reload).collect();
        is_over.store(true, Relaxed);
        assert_eq!(served, Vec::from_iter((1..=10).map(Some)));
    });
    assert_eq!(server.checkpoint().tensors["a"].as_slice::<f32>().unwrap(), [10.0]);
}

fn a_reload_reads_the_same_file_after_a_change_of_directory() {
    write_version(1.0);
    let mut server = tensorlend::serve(MODEL, SOCKET).unwrap();
    write_version(2.0);
    fs::create_dir("elsewhere").unwrap();
    env::set_current_dir("elsewhere").unwrap();
    write_version(3.0);
    server.reload(&Loader::new().sealed(true)).unwrap();
    assert_eq!(server.checkpoint().tensors["a"].as_slice::<f32>().unwrap(), [2.0]);
}

fn dtype_converts_floats_at_the_start_and_at_each_reload() {
    write_version(1.5);
    let server = logging(&["--dtype", "bfloat16"]);
    let served = || {
        let tensor = attach(SOCKET).unwrap().tensors.remove("a").unwrap();
        (tensor.dtype(), tensor.as_bytes().unwrap().to_vec())
    };
    assert_eq!(served(), (DType::BF16, vec![0xc0, 0x3f]));
    write_version(-2.0);
    reload(&server);
    assert_eq!(served(), (DType::BF16, vec![0x00, 0xc0]));
    // The usual model has only integers.
    write_model();
    reload(&server);
    assert_intact(&attach(SOCKET).unwrap().tensors);
}

fn a_dtype_that_cannot_work_is_refused() {
    write_version(1.0);
    fails(serve_command().args(["--dtype", "int8"]), &["int8"]);
    let unknown = serve_command().args(["--dtype", "bf17"]).output().unwrap();
    assert_eq!(unknown.status.code(), Some(2));
    assert_has(&String::from_utf8_lossy(&unknown.stderr), &["bf17", "bfloat16"]);
    assert!(!fs::exists(SOCKET).unwrap());
}
