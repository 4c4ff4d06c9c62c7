//! Runs the core's and the channel's suites under restrictions that a deployment may impose.
//! `test-support` puts each test under the restrictions, and checks that they are in force.

use anyhow::Result;

use crate::runner::Runner;

const RESTRICTIONS: &str = "unprivileged,no-huge-pages,namespaces";

/// These tests need more than `low-limits` allows: 1 GiB of payload, and 300 descriptors.
const LARGE_TESTS: [&str; 2] = [
    "messages::one_message_carries_over_a_gibibyte_of_payload",
    "queues::a_large_message_of_many_segments_arrives_after_its_producer_was_killed",
];

pub fn suites(runner: &mut Runner) -> Result<()> {
    let suites = |targets: &str, restrictions: &str| {
        let mut command =
            runner.workspace.cargo_as_tested(&format!("test --no-fail-fast {targets}"));
        command.args(["--", "--exact", "--test-threads=4"]);
        command.env("TENSORLEND_TEST_RESTRICTIONS", restrictions);
        command
    };
    let mut most = suites("--test storage --test channel", &format!("{RESTRICTIONS},low-limits"));
    most.args(LARGE_TESTS.map(|test| format!("--skip={test}")));
    // The harness takes one filter at a time.
    let large = LARGE_TESTS.map(|test| {
        let mut command = suites("--test channel", RESTRICTIONS);
        command.arg(test);
        command
    });
    [most].into_iter().chain(large).try_for_each(|command| runner.test(command))
}
