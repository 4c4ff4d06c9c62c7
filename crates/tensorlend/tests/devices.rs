//! The command line on Vulkan and on the example plug-in, through the real binary.

mod common;

use std::fs;
use std::process::ExitCode;

use common::{assert_has, example_plugin, fails, succeeds, tensorlend, write_model};
use libtest_mimic::{Arguments, Completion, Trial};
use tempfile::tempdir;

fn the_demo_lends_a_plugins_memory() {
    let (folder, _) = example_plugin();
    let mut demo = tensorlend("demo");
    demo.current_dir(&folder).arg(write_model(folder.path()));
    let output = succeeds(demo.args(["--plugin", "./libnpu.so", "--device", "npu:1"]));
    assert_has(&output, &["onto npu:1", "npu-ipc, with no copy", "Every check held"]);
    assert_has(&succeeds(demo.env("EXAMPLE_NPU_IPC", "0")), &["staged copies", "Every check held"]);
}

fn doctor_lists_the_plugins_in_the_environment() {
    let (_folder, library) = example_plugin();
    let output = succeeds(tensorlend("doctor").env("TENSORLEND_PLUGINS", library));
    assert_has(&output, &["npu:0", "npu:1", "Example NPU 1", "npu-ipc", "staged-copy"]);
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
        println!("\nSKIP the_demo_lends_vulkan_memory: needs a Vulkan driver");
        return Completion::ignored_with("needs a Vulkan driver");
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
    let always: [(_, fn()); _] = [
        ("the_demo_lends_a_plugins_memory", the_demo_lends_a_plugins_memory),
        (
            "doctor_lists_the_plugins_in_the_environment",
            doctor_lists_the_plugins_in_the_environment,
        ),
        ("a_file_that_is_no_plugin_is_named", a_file_that_is_no_plugin_is_named),
        (
            "without_a_vulkan_driver_the_remedy_is_given",
            without_a_vulkan_driver_the_remedy_is_given,
        ),
    ];
    let trial = |(name, test): (&str, fn())| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    let vulkan = || Ok(the_demo_lends_vulkan_memory());
    let mut trials = Vec::from(always.map(trial));
    trials.push(Trial::ignorable_test("the_demo_lends_vulkan_memory", vulkan));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
