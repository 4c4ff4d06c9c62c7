//! `tensorlend conformance`, through the real binary and with nothing on the path.

mod common;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use common::{BINARY, assert_has, example_plugin, fails, faulty_plugin, succeeds};
use tempfile::TempDir;
use test_support::eventually;

fn conformance(words: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.arg("conformance").args(words.split_whitespace()).env_clear().env("PATH", "/absent");
    command
}

fn on_npu((folder, library): &(TempDir, PathBuf), fault: &str, words: &str) -> Command {
    let mut command = conformance(words);
    command.args(["--device", "npu:0", "--plugin"]).arg(library);
    command.current_dir(folder).env("FAULTY_NPU", fault);
    command
}

#[test]
fn the_example_plugin_passes_with_every_capability_checked() {
    let variables = "--hidden-by EXAMPLE_NPU_VISIBLE=1 --reordered-by EXAMPLE_NPU_VISIBLE=1,0";
    let output = succeeds(&mut on_npu(&example_plugin(), "", variables));
    assert!(!output.contains("Not checked"), "{output}");
    assert_has(&output, &["npu:0 (Example NPU 0) by npu-ipc", " passed, 0 failed, 0 skipped"]);
    for case in [
        "npu-ipc::a_send_comes_after_the_stream",
        "npu-ipc::adopted_memory_goes_back",
        "npu-ipc::a_map_to_another_device",
        "npu-ipc::a_peer_without_the_back_end",
        "npu-ipc::a_peer_without_the_device",
        "npu-ipc::a_peer_with_another_order",
        "npu-ipc+events::with_events_neither_end_waits",
    ] {
        assert_has(&output, &[&format!("ok    {case}")]);
    }
}

#[test]
fn each_planted_fault_fails_with_its_cause() {
    let plugin = faulty_plugin();
    for (fault, case, cause) in [
        ("import-fails", "tensors_cross_both_ways", "import_memory failed: the firmware forbids"),
        ("import-gives-zeros", "tensors_cross_both_ways", "wrong bytes"),
        ("import-ends-early", "tensors_cross_both_ways", "wrong bytes"),
        ("export-crashes", "tensors_cross_both_ways", "SIGABRT"),
        ("no-ordering", "a_read_comes_after_the_stream", "wrong bytes"),
    ] {
        let output = fails(&mut on_npu(&plugin, fault, case), &["npu:0 fails", case]);
        assert_has(&output, &[&format!("FAIL  npu-ipc::{case}"), cause]);
    }
}

#[test]
fn a_failure_ends_the_run_only_if_asked_to() {
    let plugin = faulty_plugin();
    let run = |words| fails(&mut on_npu(&plugin, "import-fails", words), &["npu:0 fails"]);
    assert_has(&run("tensors_cross"), &["0 passed, 2 failed"]);
    assert_has(&run("tensors_cross --fail-fast"), &["0 passed, 1 failed"]);
}

#[test]
fn the_staged_copy_is_tested_only_without_a_route_or_when_asked_for() {
    let (plugin, passed) = (faulty_plugin(), ["ok    staged-copy::tensors_cross"]);
    let reasons = ["identity failed: the driver is too old", "--route staged-copy"];
    fails(&mut on_npu(&plugin, "no-identity", ""), &reasons);
    let mut forced = on_npu(&plugin, "no-identity", "tensors_cross --route staged-copy");
    assert_has(&succeeds(&mut forced), &passed);
    let example = example_plugin();
    let mut routeless = on_npu(&example, "", "tensors_cross");
    assert_has(&succeeds(routeless.env("EXAMPLE_NPU_IPC", "0")), &passed);
}

#[test]
fn an_allow_list_excuses_only_the_exports_that_name_no_importer() {
    let output = succeeds(&mut on_npu(&faulty_plugin(), "allow-list", "ipc::a_queue_"));
    assert_has(&output, &["skip  npu-ipc::a_queue_in_use", "1 passed, 0 failed, 1 skipped"]);
}

#[test]
fn a_run_that_only_skips_is_not_a_pass() {
    let plugin = faulty_plugin();
    let mut command = on_npu(&plugin, "allow-list", "ipc::a_queue_in_use");
    assert_has(
        &fails(&mut command, &["every case was skipped"]),
        &["0 passed, 0 failed, 1 skipped"],
    );
}

#[test]
fn missing_test_hooks_are_reported_and_wrong_ones_refused() {
    let plugin = faulty_plugin();
    let output = succeeds(&mut on_npu(&plugin, "no-test-hooks", "tensors_cross"));
    assert_has(&output, &["Not checked: stream order", "Not checked: adoption", "1 passed"]);
    fails(&mut on_npu(&plugin, "half-the-test-hooks", ""), &["test hook fill is NULL"]);
    fails(&mut on_npu(&plugin, "newer-test-hooks", ""), &["has version 2"]);
}

#[test]
fn wrong_arguments_are_named() {
    fails(&mut conformance("--device tpu:0"), &["tpu"]);
    fails(&mut conformance("--device cpu --route pigeon"), &["pigeon"]);
    fails(&mut conformance("--device cpu no_such_case"), &["no case", "no_such_case"]);
    for words in ["", "--device cpu --hidden-by VISIBLE"] {
        assert_eq!(conformance(words).output().unwrap().status.code(), Some(2));
    }
}

#[test]
fn killing_the_command_ends_a_process_that_hangs_and_leaves_no_file() {
    let (plugin, temporary) = (faulty_plugin(), tempfile::tempdir().unwrap());
    let mut command = on_npu(&plugin, "import-hangs", "tensors_cross");
    let mut run = command.env("TMPDIR", temporary.path()).stdout(Stdio::null()).spawn().unwrap();
    let hung = || fs::read_to_string(plugin.0.path().join("hung")).unwrap_or_default();
    eventually("the import hangs", || hung().ends_with('\n'));
    // A zombie has no command line.
    let is_alive =
        || fs::read(format!("/proc/{}/cmdline", hung().trim())).is_ok_and(|it| !it.is_empty());
    assert!(is_alive());
    run.kill().and_then(|()| run.wait()).unwrap();
    eventually("the process has ended", || !is_alive());
    assert_eq!(fs::read_dir(&temporary).unwrap().count(), 0);
}
