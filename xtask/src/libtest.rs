//! Reads the text that `cargo test` prints. Each binary's `test result:` line gives the counts, and
//! the lines before it give names and reasons.
//!
//! `--format json` would lose the reason for a skip: libtest-mimic leaves it out of its JSON.

use std::collections::BTreeMap;
use std::mem::take;

use crate::clues::Clues;
use crate::tally::{Skip, Tally};

const UNNAMED: &str = "a test";
const NO_REASON: &str = "no reason given";

#[derive(Default)]
pub struct Reader {
    tally: Tally,
    binary: Binary,
}

/// What the running test binary has reported so far.
#[derive(Default)]
struct Binary {
    skip_reasons: BTreeMap<String, String>,
    failed: Vec<String>,
    clues: Clues,
}

impl Reader {
    pub fn read(&mut self, line: &str) {
        let test = line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... "));
        let (name, rest) = test.map_or(("", line), |(name, rest)| (name.trim(), rest));
        let Binary { skip_reasons, failed, clues } = &mut self.binary;
        clues.read(line);
        if let Some(counts) = line.strip_prefix("test result: ") {
            self.end_binary(counts);
        } else if let Some(skip) = rest.strip_prefix("SKIP ") {
            let (name, reason) = skip.split_once(": ").unwrap_or((skip, NO_REASON));
            skip_reasons.insert(name.into(), reason.into());
        } else if let (Some(_), Some(reason)) = (test, rest.strip_prefix("ignored")) {
            let reason = reason.strip_prefix(", ").unwrap_or(NO_REASON);
            skip_reasons.entry(name.into()).or_insert(reason.into());
        } else if test.is_some() && rest.starts_with("FAILED") {
            failed.push(name.into());
        } else if line.contains("process didn't exit successfully") && line.contains("signal") {
            // A binary that crashed prints no `test result:` line.
            self.tally.failures.push(line.trim().into());
            self.end_binary("");
        }
    }

    fn end_binary(&mut self, counts: &str) {
        let count = |label: &str| -> usize {
            let number = counts.split_once(label).and_then(|(before, _)| before.rsplit(' ').next());
            number.and_then(|number| number.parse().ok()).unwrap_or(0)
        };
        let Binary { skip_reasons, failed, clues } = take(&mut self.binary);

        let mut skips: Vec<_> =
            skip_reasons.iter().map(|(test, why)| Skip::new(test, why)).collect();
        // libtest counts a test that printed `SKIP` and then returned as passed.
        let returned_early = skips.len().saturating_sub(count(" ignored"));
        skips.resize_with(count(" ignored") + returned_early, || Skip::new(UNNAMED, NO_REASON));

        let mut failures: Vec<_> = failed.iter().map(|test| clues.explain(test)).collect();
        failures.resize(count(" failed").max(failed.len()), UNNAMED.into());
        let passed = count(" passed").saturating_sub(returned_early);
        self.tally.add(Tally { passed, failures, skips, ..Tally::default() });
    }

    pub fn finish(mut self) -> Tally {
        self.end_binary("");
        self.tally
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[&str]) -> Tally {
        let mut output = Reader::default();
        lines.iter().for_each(|line| output.read(line));
        output.finish()
    }

    #[test]
    fn adds_up_harnesses_and_names_failures() {
        let tally = read(&[
            "test pool::grows ... FAILED",
            "test result: FAILED. 3 passed; 1 failed; 0 ignored; 0 measured; 9 filtered out",
            "test result: ok. 4 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out",
        ]);
        assert_eq!((tally.passed, tally.failures), (7, vec!["pool::grows".to_owned()]));
    }

    #[test]
    fn a_failure_comes_with_its_own_panics() {
        let tally = read(&[
            "thread 'passes' (7) panicked at a.rs:1:1:",
            "on purpose",
            "thread 'grows' (8) panicked at b.rs:2:2:",
            "too small",
            "stack backtrace:",
            "test grows ... FAILED",
            "test result: FAILED. 1 passed; 1 failed; 0 ignored; 0 measured; 0 filtered out",
            "test users::waits ... FAILED",
            "---- users::waits ----",
            "exit status: 101",
            "",
            "thread 'main' (9) panicked at c.rs:3:3:",
            "denied",
            "test result: FAILED. 0 passed; 1 failed; 0 ignored; 0 measured; 0 filtered out",
        ]);
        let expected = [
            "grows\n    thread 'grows' (8) panicked at b.rs:2:2:\n    too small",
            "users::waits\n    exit status: 101\n    thread 'main' (9) panicked at c.rs:3:3:\n    denied",
        ];
        assert_eq!(tally.failures, expected);
    }

    #[test]
    fn counts_each_skip_once_with_its_reason() {
        let tally = read(&[
            "SKIP cuda::copies: needs a GPU",
            "test cuda::copies    ... ignored (needs a GPU)",
            "test slow ... ignored, takes an hour",
            "test result: ok. 1 passed; 0 failed; 3 ignored; 0 measured; 0 filtered out",
        ]);
        let expected =
            [("cuda::copies", "needs a GPU"), ("slow", "takes an hour"), (UNNAMED, NO_REASON)];
        assert_eq!(tally.skips, expected.map(|(test, reason)| Skip::new(test, reason)));
        assert_eq!(tally.passed, 1);
    }

    #[test]
    fn a_test_that_skips_by_returning_has_not_passed() {
        let tally = read(&[
            "test mounts ... SKIP mounts: needs root",
            "ok",
            "test result: ok. 2 passed; 0 failed; 0 ignored; 0 measured; 0 filtered out",
        ]);
        assert_eq!((tally.passed, tally.skips), (1, vec![Skip::new("mounts", "needs root")]));
    }

    #[test]
    fn a_crashed_binary_is_a_failure() {
        let crash = "process didn't exit successfully: `pool` (signal: 11, SIGSEGV)";
        let tally = read(&["test grows ... ok", "test shrinks ... FAILED", crash]);
        assert_eq!(tally.failures, [crash, "shrinks"]);
    }
}
