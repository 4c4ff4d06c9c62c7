//! Reads the report that `pytest --junitxml` writes.

use anyhow::Result;
use junit_parser::{TestError, TestFailure, TestStatus};

use crate::clues::with_clues;
use crate::tally::{Skip, Tally};

pub fn read(xml: &[u8]) -> Result<Tally> {
    let mut tally = Tally::default();
    for case in junit_parser::from_reader(xml)?.suites.into_iter().flat_map(|suite| suite.cases) {
        let name = case.name.trim_start_matches("::");
        match case.status {
            TestStatus::Success => tally.passed += 1,
            TestStatus::Skipped(skip) => {
                // When a whole module is skipped, only the text has the reason, in a Python tuple.
                let in_tuple = skip.text.split_once("Skipped: ");
                let reason = in_tuple.map(|(_, rest)| rest.trim_end_matches([')', '\'', '"']));
                tally.skips.push(Skip::new(name, reason.unwrap_or(&skip.message)));
            }
            TestStatus::Failure(TestFailure { message, .. })
            | TestStatus::Error(TestError { message, .. }) => {
                tally.failures.push(with_clues(name, message.lines()));
            }
        }
    }
    Ok(tally)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_skip_reasons_and_failure_messages() {
        let xml = br#"<testsuites><testsuite>
            <testcase classname="io" name="passes"/>
            <testcase classname="io" name="skips"><skipped message="needs a GPU"/></testcase>
            <testcase classname="" name="jax"><skipped message="collection skipped"
                >('jax.py', 2, 'Skipped: needs JAX')</skipped></testcase>
            <testcase classname="io" name="fails"><failure message="a &lt; b&#10;c"/></testcase>
            <testcase classname="io" name="errs"><error message="failed on setup"/></testcase>
        </testsuite></testsuites>"#;
        let Tally { passed, failures, skips, .. } = read(xml).unwrap();
        assert_eq!(passed, 1);
        assert_eq!(skips, [Skip::new("io::skips", "needs a GPU"), Skip::new("jax", "needs JAX")]);
        assert_eq!(failures, ["io::fails\n    a < b\n    c", "io::errs\n    failed on setup"]);
    }
}
