//! Reads the output of libtest, libtest-mimic and pytest.
//!
//! Each harness's closing line gives the counts; the lines before it give names and reasons.

use std::mem::take;

use crate::clues::Clues;
use crate::tally::{Skip, Tally};

const UNNAMED: &str = "a test";
const NO_REASON: &str = "no reason given";

#[derive(Default)]
pub struct TestOutput {
    tally: Tally,
    /// From `SKIP` lines, since the last closing line. So are the next two.
    announced: Vec<Skip>,
    /// From the harness, which may repeat those above.
    ignored: Vec<Skip>,
    failed: Vec<String>,
    clues: Clues,
}

impl TestOutput {
    pub fn read(&mut self, line: &str) {
        let test = line.strip_prefix("test ").and_then(|rest| rest.split_once(" ... "));
        let (name, rest) = test.map_or(("", line), |(name, rest)| (name.trim(), rest));
        self.clues.read(line);
        if is_closing(line) {
            self.close(line);
        } else if let Some(announcement) = rest.strip_prefix("SKIP ") {
            self.announced.push(Skip::parse(announcement));
        } else if let Some((count, place)) = pytest_skip(line) {
            self.ignored.extend((0..count).map(|_| Skip::parse(place)));
        } else if let Some(reason) = rest.strip_prefix("ignored").filter(|_| test.is_some()) {
            self.ignored.push(Skip::new(name, reason.strip_prefix(", ").unwrap_or(NO_REASON)));
        } else if test.is_some() && rest.starts_with("FAILED") {
            self.failed.push(name.to_owned());
        } else if let Some(name) = line.strip_prefix("FAILED ").or(line.strip_prefix("ERROR ")) {
            self.failed.push(name.to_owned());
        } else if line.contains("process didn't exit successfully") && line.contains("signal") {
            // A harness that crashed has no closing line.
            self.tally.failures.push(line.trim().to_owned());
        }
    }

    fn close(&mut self, line: &str) {
        let words: Vec<_> = line.split([' ', ',', ';']).collect();
        let count = |labels: &[&str]| -> usize {
            let pairs = words.windows(2).filter(|pair| labels.contains(&pair[1]));
            pairs.filter_map(|pair| pair[0].parse::<usize>().ok()).sum()
        };

        let (skipped, mut skips) = (count(&["ignored", "skipped"]), take(&mut self.announced));
        let mut others = take(&mut self.ignored);
        others.retain(|other| !skips.iter().any(|skip| skip.is_of(&other.test)));
        skips.extend(others.into_iter().take(skipped));
        // A test that said `SKIP` and then returned has not passed.
        let returned_early = skips.len().saturating_sub(skipped);
        skips.resize_with(skipped + returned_early, || Skip::new(UNNAMED, NO_REASON));

        let clues = take(&mut self.clues);
        let mut failures: Vec<_> = self.failed.drain(..).map(|test| clues.explain(&test)).collect();
        failures.resize(count(&["failed", "error", "errors"]), UNNAMED.to_owned());
        let passed = count(&["passed"]).saturating_sub(returned_early);
        self.tally.add(Tally { passed, failures, skips });
    }

    pub fn finish(mut self) -> Tally {
        self.tally.skips.append(&mut self.announced);
        self.tally
    }
}

fn is_closing(line: &str) -> bool {
    let bare = line.trim_matches(['=', ' ']);
    let has_count =
        [" passed", " failed", " skipped", " error"].iter().any(|word| bare.contains(word));
    let is_pytest = bare.starts_with(|first: char| first.is_ascii_digit()) && bare.contains(" in ");
    line.starts_with("test result: ") || (is_pytest && has_count)
}

/// Splits `SKIPPED [2] test_io.py:7: reason` after its count.
fn pytest_skip(line: &str) -> Option<(usize, &str)> {
    let (count, place) = line.strip_prefix("SKIPPED [")?.split_once("] ")?;
    Some((count.parse().ok()?, place))
}

impl Skip {
    fn new(test: &str, reason: &str) -> Self {
        Self { test: test.to_owned(), reason: reason.trim().to_owned() }
    }

    fn parse(text: &str) -> Self {
        let (test, reason) = text.split_once(": ").unwrap_or((text, NO_REASON));
        Self::new(test, reason)
    }

    /// The harness may put a module or a kind before the name.
    fn is_of(&self, test: &str) -> bool {
        let before = test.strip_suffix(&self.test);
        before.is_some_and(|before| before.is_empty() || before.ends_with([':', ' ']))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(lines: &[&str]) -> Tally {
        let mut output = TestOutput::default();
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
            "SKIP copies: needs a GPU",
            "test cuda::copies    ... ignored",
            "test slow ... ignored, takes an hour",
            "test result: ok. 1 passed; 0 failed; 3 ignored; 0 measured; 0 filtered out",
        ]);
        let expected = [("copies", "needs a GPU"), ("slow", "takes an hour"), (UNNAMED, NO_REASON)];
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
    fn reads_pytest() {
        let tally = read(&[
            "SKIPPED [2] tests/test_cuda.py:7: needs a GPU",
            "FAILED tests/test_pipe.py::test_close - EOFError",
            "===== 1 failed, 12 passed, 2 skipped, 1 error in 3.20s =====",
        ]);
        assert_eq!((tally.passed, tally.failures.len(), tally.skips.len()), (12, 2, 2));
        assert_eq!(tally.skips[1], Skip::new("tests/test_cuda.py:7", "needs a GPU"));
    }
}
