//! The command line inside another program, which has back ends of its own. That program is this
//! one, started with `embedded` as its first argument.

mod common;

use std::ffi::OsString;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::{env, fs};

use common::{assert_has, fails, succeeds, write_model};
use libtest_mimic::Arguments;
use storage_core::backend::{Backend, DeviceInfo, Memory, Route, register};
use storage_core::host::SharedMemory;
use storage_core::{Device, Error, Result, Stream, Uuid};

/// Names a file whose last byte the first consumer changes, after the lender has loaded it.
const SPOIL: &str = "TENSORLEND_TEST_SPOIL";
/// Names a program for the command to start as its workers, in place of this one.
const RELAUNCH: &str = "TENSORLEND_TEST_RELAUNCH";

/// A device that gives no slices: `routed` lends, `routeless` cannot, `driverless` does not start.
struct Toy(&'static str);

impl Backend for Toy {
    fn name(&self) -> &str {
        self.0
    }

    fn devices(&self) -> Result<Vec<DeviceInfo>> {
        match self.0 {
            "driverless" => Err(Error::unavailable(self.0, "no driver; install it")),
            name => Ok(vec![DeviceInfo::new(format!("a {name} toy"), Uuid([1; 16]), 1 << 30)]),
        }
    }

    fn routes(&self) -> Vec<Arc<dyn Route>> {
        if self.0 == "routed" { Device::CPU.routes().unwrap() } else { Vec::new() }
    }

    fn allocate(&self, _: Device, len: usize, _: Option<&str>) -> Result<Box<dyn Memory>> {
        Ok(Box::new(SharedMemory::create(len)?))
    }

    fn synchronize(&self, _: Device, _: Stream) -> Result<()> {
        Ok(())
    }
}

fn act_as_the_command() -> ExitCode {
    for name in ["routed", "routeless", "driverless"] {
        register(Toy(name)).unwrap();
    }
    if let Ok(model) = env::var(SPOIL) {
        // The demo's own process starts first, then the lender, then the consumers.
        let turn = (0..).find(|turn| fs::create_dir(format!("{model}.{turn}")).is_ok());
        if turn == Some(2) {
            let mut bytes = fs::read(&model).unwrap();
            *bytes.last_mut().unwrap() ^= 1;
            fs::write(&model, bytes).unwrap();
        }
    }
    let program = env::var_os(RELAUNCH).unwrap_or_else(|| env::current_exe().unwrap().into());
    let relaunch: [OsString; 2] = [program, "embedded".into()];
    tensorlend::cli::run(env::args_os().skip(1), relaunch).into()
}

fn embedded(arguments: &[&str]) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.arg("embedded").args(arguments);
    command
}

fn the_demo_lends_device_memory() {
    let output = succeeds(&mut embedded(&["demo", "--device", "routed"]));
    assert_has(&output, &["onto routed:0", "with no copy", "the device's is not measured"]);
}

fn the_demo_reports_staged_copies() {
    let folder = tempfile::tempdir().unwrap();
    let mut demo = embedded(&["demo", "--device", "routeless"]);
    let output = succeeds(demo.arg(write_model(folder.path())));
    assert_has(&output, &["staged copies", "routeless:0 has no route"]);
}

fn the_demo_notices_one_wrong_bit() {
    let folder = tempfile::tempdir().unwrap();
    let model = write_model(folder.path());
    let output = fails(embedded(&["demo"]).arg(&model).env(SPOIL, &model), &[r#""mask" differs"#]);
    assert!(!output.contains("verify"), "{output}");
}

fn a_back_end_that_cannot_start_is_explained() {
    let remedy = "no driver; install it";
    fails(&mut embedded(&["demo", "--device", "driverless"]), &[remedy]);
    assert_has(&succeeds(&mut embedded(&["doctor"])), &[remedy, "a routed toy", "no route works"]);
}

fn doctor_probes_routes_in_copies_of_the_host_program() {
    let text = succeeds(&mut embedded(&["doctor"]));
    let route_of_toy = text.split_once("a routed toy").unwrap().1.lines().nth(1).unwrap();
    assert_has(route_of_toy, &["ok", "lends without a copy"]);
    let mut stranded = embedded(&["doctor"]);
    let text = fails(stranded.env(RELAUNCH, "/absent/program"), &["cannot start /absent/program"]);
    assert!(!text.contains("lends without a copy"), "{text}");
}

fn conformance_tests_a_back_end_of_the_host_program() {
    let output = succeeds(&mut embedded(&["conformance", "--device", "routeless", "a_"]));
    let skipped = "skip  staged-copy::a_peer_without_the_back_end";
    assert_has(&output, &["ok    staged-copy::a_queue_carries", skipped, "0 failed, 1 skipped"]);
}

fn main() -> ExitCode {
    if env::args().nth(1).is_some_and(|first| first == "embedded") {
        return act_as_the_command();
    }
    let trials = trials![
        the_demo_lends_device_memory,
        the_demo_reports_staged_copies,
        the_demo_notices_one_wrong_bit,
        conformance_tests_a_back_end_of_the_host_program,
        a_back_end_that_cannot_start_is_explained,
        doctor_probes_routes_in_copies_of_the_host_program
    ];
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
