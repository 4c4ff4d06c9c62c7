//! The command line on Vulkan, the CUDA stand-in and the example plug-in, through the real binary.

mod common;

use std::fs;
use std::process::ExitCode;

use common::{
    assert_has, example_plugin, fails, faulty_plugin, is_worker, limited, succeeds, tensorlend,
    write_model,
};
use libtest_mimic::{Arguments, Completion, Trial};
use serde_json::Value;
use tempfile::{TempDir, tempdir};
use test_support::eventually;

fn the_demo_lends_a_plugins_memory() {
    let (folder, _) = example_plugin();
    let mut demo = tensorlend("demo");
    demo.current_dir(&folder).arg(write_model(folder.path()));
    let output = succeeds(demo.args(["--plugin", "./libnpu.so", "--device", "npu:1"]));
    assert_has(&output, &["onto npu:1", "npu-ipc, with no copy", "Every check held"]);
    assert_has(&succeeds(demo.env("EXAMPLE_NPU_IPC", "0")), &["staged copies", "Every check held"]);
}

fn a_strict_demo_refuses_a_copy_and_says_why() {
    let (folder, library) = faulty_plugin();
    let demo = |device| {
        let mut demo = tensorlend("demo");
        demo.arg(write_model(folder.path())).args(["--strict", "--device", device, "--plugin"]);
        demo.arg(&library).env("FAULTY_NPU", "import-fails");
        demo
    };
    fails(&mut demo("npu:0"), &["without a copy", "import_memory failed: the firmware forbids"]);
    assert_has(&succeeds(&mut demo("npu:1")), &["with no copy", "Every check held"]);
}

fn doctor_lists_the_plugins_in_the_environment() {
    let (_folder, library) = example_plugin();
    let output = succeeds(tensorlend("doctor").env("TENSORLEND_PLUGINS", library));
    assert_has(&output, &["npu:0", "npu:1", "Example NPU 1", "npu-ipc", "staged-copy"]);
}

/// The routes of `device` in doctor's JSON report.
fn routes_of<'a>(report: &'a Value, device: &str) -> &'a [Value] {
    let backends = report["backends"].as_array().unwrap().iter();
    let mut devices = backends.flat_map(|backend| backend["devices"].as_array().unwrap());
    devices.find(|it| it["device"] == device).unwrap()["routes"].as_array().unwrap()
}

/// Doctor must give `reason` against the route of `npu:0`, and go on to find that `npu:1` lends.
/// Returns the folder that doctor ran in.
fn assert_doctor_finds(fault: &str, reason: &[&str]) -> TempDir {
    let (folder, library) = faulty_plugin();
    // The limit keeps a crash from leaving a core file.
    let mut doctor = limited("-c 0", "doctor");
    doctor.arg("--json").arg("--plugin").arg(library).env("FAULTY_NPU", fault).current_dir(&folder);
    let report: Value = serde_json::from_str(&succeeds(&mut doctor)).unwrap();
    let error = routes_of(&report, "npu:0")[0]["error"].as_str();
    assert_has(error.expect("doctor says that the faulty route lends"), reason);
    for device in ["cpu", "npu:1"] {
        assert_eq!(routes_of(&report, device)[0]["error"], Value::Null, "{device}");
    }
    folder
}

fn doctor_finds_an_import_that_always_fails() {
    assert_doctor_finds("import-fails", &["the firmware forbids imports"]);
    let (_folder, library) = faulty_plugin();
    let mut doctor = tensorlend("doctor");
    let text =
        succeeds(doctor.env("TENSORLEND_PLUGINS", library).env("FAULTY_NPU", "import-fails"));
    let (faulty, sound) = text.split_once("npu:0").unwrap().1.split_once("npu:1").unwrap();
    assert!(!faulty.contains("lends without a copy"), "{text}");
    assert_has(faulty, &["no      npu-ipc", "the firmware forbids imports", "no route works"]);
    assert_has(sound, &["lends without a copy"]);
}

fn doctor_finds_an_import_that_gives_wrong_bytes() {
    assert_doctor_finds("import-gives-zeros", &["wrong bytes"]);
    assert_doctor_finds("import-ends-early", &["the receiver", "wrong bytes"]);
}

fn doctor_survives_a_route_that_crashes() {
    assert_doctor_finds("import-crashes", &["the receiver", "SIGABRT"]);
    assert_doctor_finds("export-crashes", &["the sender", "SIGABRT"]);
}

fn doctor_gives_up_on_a_route_that_hangs() {
    let folder = assert_doctor_finds("import-hangs", &["hung"]);
    assert!(!is_worker(&hung_process(&folder).unwrap()));
}

fn doctor_gives_up_on_a_driver_that_hangs_as_it_starts() {
    let (folder, library) = faulty_plugin();
    let mut doctor = tensorlend("doctor");
    doctor.arg("--plugin").arg(library).env("FAULTY_NPU", "start-hangs").current_dir(&folder);
    assert_has(&succeeds(&mut doctor), &["its driver hung", "host-memfd"]);
    assert!(!is_worker(&hung_process(&folder).unwrap()));
}

fn killing_doctor_ends_a_worker_that_hangs() {
    let (folder, library) = faulty_plugin();
    let mut doctor = tensorlend("doctor");
    doctor.arg("--plugin").arg(library).env("FAULTY_NPU", "import-hangs").current_dir(&folder);
    let mut doctor = doctor.spawn().unwrap();
    eventually("the import hangs", || hung_process(&folder).is_some());
    let worker = hung_process(&folder).unwrap();
    assert!(is_worker(&worker));
    doctor.kill().and_then(|()| doctor.wait()).unwrap();
    eventually("the worker has ended", || !is_worker(&worker));
}

fn hung_process(folder: &TempDir) -> Option<u32> {
    fs::read_to_string(folder.path().join("hung")).ok()?.strip_suffix('\n')?.parse().ok()
}

fn doctor_on_the_cuda_stand_in(profile: &str) -> Vec<(String, bool)> {
    let mut doctor = tensorlend("doctor");
    doctor.env("TENSORLEND_CUDA_LIBRARY", cuda_sim::directory().join("libcuda.so"));
    let report = succeeds(doctor.arg("--json").env("CUDA_SIM_PROFILE", profile));
    let lends = |it: &Value| (it["name"].as_str().unwrap().into(), it["error"].is_null());
    routes_of(&serde_json::from_str(&report).unwrap(), "cuda:0").iter().map(lends).collect()
}

fn doctor_tries_each_cuda_route() {
    for (profile, lends) in [
        ("discrete", [true, true, false, false]),
        ("orin-fails-at-open", [true, false, true, false]),
        ("zeros", [false, false, false, false]),
    ] {
        let names = ["cuda-vmm", "cuda-ipc", "cuda-host-mapped", "cuda-in-process"];
        let found = doctor_on_the_cuda_stand_in(profile);
        for route in names.map(String::from).into_iter().zip(lends) {
            assert!(found.contains(&route), "{profile}: {route:?} is not in {found:?}");
        }
    }
}

fn a_file_that_is_no_plugin_is_named() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("notes.so");
    fs::write(&path, "not a library").unwrap();
    fails(tensorlend("doctor").arg("--plugin").arg(path), &["plug-in", "notes.so", "dlopen"]);
}

fn without_a_vulkan_driver_the_remedy_is_given() {
    let driverless = |subcommand| {
        let mut command = tensorlend(subcommand);
        command.envs(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"].map(|name| (name, "/dev/null")));
        command
    };
    assert_has(&succeeds(&mut driverless("doctor")), &["vulkan", "install"]);
    fails(driverless("demo").args(["--device", "vulkan:0"]), &["vulkan", "install"]);
}

fn the_demo_lends_vulkan_memory() -> Completion {
    let doctor = String::from_utf8(tensorlend("doctor").output().unwrap().stdout).unwrap();
    if !doctor.contains("vulkan:0") {
        let why = "needs a Vulkan driver: install mesa-vulkan-drivers";
        println!("\nSKIP the_demo_lends_vulkan_memory: {why}");
        return Completion::ignored_with(why);
    }
    assert_has(&doctor, &["vulkan-ipc"]);
    // Lavapipe warns on standard error that it is for testing.
    let output = tensorlend("demo").args(["--device", "vulkan:0"]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_has(
        &String::from_utf8_lossy(&output.stdout),
        &["vulkan-ipc, with no copy", "survivors"],
    );
    Completion::Completed
}

fn main() -> ExitCode {
    let mut trials = trials![
        the_demo_lends_a_plugins_memory,
        a_strict_demo_refuses_a_copy_and_says_why,
        doctor_lists_the_plugins_in_the_environment,
        doctor_finds_an_import_that_always_fails,
        doctor_finds_an_import_that_gives_wrong_bytes,
        doctor_survives_a_route_that_crashes,
        doctor_gives_up_on_a_route_that_hangs,
        doctor_gives_up_on_a_driver_that_hangs_as_it_starts,
        killing_doctor_ends_a_worker_that_hangs,
        doctor_tries_each_cuda_route,
        a_file_that_is_no_plugin_is_named,
        without_a_vulkan_driver_the_remedy_is_given
    ];
    let vulkan = || Ok(the_demo_lends_vulkan_memory());
    trials.push(Trial::ignorable_test("the_demo_lends_vulkan_memory", vulkan));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
