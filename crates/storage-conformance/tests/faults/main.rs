//! The suite passes back ends whose limits are honest or are found out by the route's probe, and
//! catches each planted fault in the case that is meant for it.

mod device;

use std::process::ExitCode;

use device::{Quirk, ToyStreams};
use libtest_mimic::{Arguments, Trial};
use storage_conformance::{Enrolment, STAGED_ROUTE, Suite, Verdict};

const PLANTED: [(Quirk, &str, &str); 11] = [
    (Quirk::EarlyFree, "held_memory_survives_its_pool", "wrong bytes"),
    (Quirk::NoOrdering, "a_read_comes_after_the_stream", "wrong bytes"),
    (Quirk::NoOrdering, "a_send_comes_after_the_stream", "wrong bytes"),
    (Quirk::NoOrdering, "a_staged_copy_comes_after_the_stream", "wrong bytes"),
    (Quirk::NoOrdering, "a_drop_returns_and_reuse_waits_for_the_receivers_stream", "wrong bytes"),
    (Quirk::NoOrdering, "work_that_a_killed_sender_never_ran_is_an_error", "never ran"),
    (Quirk::WrongOffset, "copies_touch_exactly_their_range", "wrong bytes"),
    (Quirk::WrongImportedOffset, "tensors_cross_both_ways_by_the_expected_route", "wrong bytes"),
    (Quirk::Leak, "freed_memory_goes_back", "leaks"),
    (Quirk::ImportLeak, "imported_memory_is_unmapped", "leaks"),
    (Quirk::ImportFails, "tensors_cross_both_ways_by_the_expected_route", "invalid argument"),
];

fn toy(name: &str, quirk: Quirk, route: &str) -> Enrolment {
    Enrolment::new(name, "toy:0", route).set_up(move || device::register(quirk)).streams(ToyStreams)
}

fn sound() -> [Enrolment; 6] {
    [
        toy("sound", Quirk::None, "toy-ipc"),
        toy("dies_with_exporter", Quirk::DiesWithExporter, "toy-ipc"),
        toy("allow_list", Quirk::AllowList, "toy-ipc")
            .known_failure(
                "a_handle_holds_until_it_is_opened_or_dropped",
                "a handle does not know its importer",
            )
            .known_failure("a_queue_in_use_lends_without_a_copy", "nor does a queue"),
        toy("export_fails", Quirk::ExportFails, STAGED_ROUTE),
        toy("import_fails", Quirk::ImportFails, STAGED_ROUTE),
        toy("import_gives_zeros", Quirk::ImportGivesZeros, STAGED_ROUTE),
    ]
}

/// Enrolments on which the suite's own verdicts are tested, with the verdict's expected text.
fn odd() -> [(Enrolment, &'static str); 6] {
    let plain = |name| toy(name, Quirk::None, "toy-ipc");
    let noisy = || {
        eprintln!("driver: complaint");
        device::register(Quirk::None)
    };
    [
        (plain("noise").set_up(noisy).forbid_output("complaint"), "Failed(\"a process printed"),
        (plain("crash").set_up(|| std::process::exit(3)).skip_if_absent("none"), "exit status: 3"),
        (plain("bad_set_up").set_up(|| Err("no licence".into())), "setting up: no licence"),
        (plain("stale_excuse").known_failure("a_checkpoint_loads", "old"), "declared to fail"),
        (Enrolment::new("missing", "toy:5", "toy-ipc").set_up(noisy), "no device toy:5"),
        (Enrolment::new("optional", "toy:5", "").set_up(noisy).skip_if_absent("none"), "Skipped"),
    ]
}

/// Passes if the one case that `filter` names gives a verdict with `text` in it.
fn expect(suite: &Suite, name: String, filter: String, text: &'static str) -> Trial {
    let suite = suite.clone();
    Trial::test(name, move || {
        let run = || suite.run(&filter).next().expect("there is such a case").verdict;
        // A race shows only if the faulty side gets a core in time.
        let verdict = (0..5).map(|_| run()).find(|verdict| *verdict != Verdict::Passed);
        match format!("{verdict:?}") {
            verdict if verdict.contains(text) => Ok(()),
            verdict => Err(format!("expected {text:?} in {verdict}").into()),
        }
    })
}

fn main() -> ExitCode {
    let mut faulty =
        PLANTED.map(|(quirk, ..)| toy(&format!("{quirk:?}"), quirk, "toy-ipc")).to_vec();
    faulty.dedup_by(|one, other| one.name() == other.name());
    let all = Suite::new(sound().into_iter().chain(faulty).chain(odd().map(|(it, _)| it)));
    let mut trials = Suite::new(sound()).trials();
    trials.extend(PLANTED.map(|(quirk, case, text)| {
        expect(&all, format!("caught::{quirk:?}::{case}"), format!("{quirk:?}::{case}"), text)
    }));
    trials.extend(odd().map(|(enrolment, text)| {
        let filter = format!("{}::a_checkpoint_loads", enrolment.name());
        expect(&all, format!("verdict::{}", enrolment.name()), filter, text)
    }));
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
