//! What passed, failed and was skipped.

use serde::{Deserialize, Serialize};

/// Which skips a run may have.
#[derive(Clone, Copy, PartialEq)]
pub enum Skips {
    Any,
    /// Only for something in [`SPECIAL_NEEDS`].
    OnlySpecial,
}

/// What CI does not have: a device, or leave to change the machine's cgroups.
const SPECIAL_NEEDS: [&str; 2] = ["needs a GPU", "needs TENSORLEND_TEST_CGROUP"];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Skip {
    pub test: String,
    pub reason: String,
}

impl Skip {
    pub fn new(test: &str, reason: &str) -> Self {
        Self { test: test.into(), reason: reason.trim().into() }
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Tally {
    pub passed: usize,
    pub failures: Vec<String>,
    pub skips: Vec<Skip>,
    /// How long each step took.
    pub seconds: Vec<(String, u64)>,
}

impl Tally {
    pub fn add(&mut self, other: Self) {
        self.passed += other.passed;
        self.failures.extend(other.failures);
        self.skips.extend(other.skips);
        self.seconds.extend(other.seconds);
    }

    pub fn is_empty(&self) -> bool {
        self.passed == 0 && self.failures.is_empty() && self.skips.is_empty()
    }

    /// Returns the summary, and whether the run passed. A skip that is not allowed is a failure.
    pub fn summary(&self, allowed: Skips) -> (String, bool) {
        let (mut lines, mut failures) = (Vec::new(), self.failures.clone());
        for Skip { test, reason } in &self.skips {
            if allowed == Skips::Any || SPECIAL_NEEDS.iter().any(|need| reason.starts_with(need)) {
                lines.push(format!("skipped {test}: {reason}"));
            } else {
                failures
                    .push(format!("{test} may skip only for a GPU or a cgroup, not for: {reason}"));
            }
        }
        let (passed, failed, skipped) = (self.passed, failures.len(), lines.len());
        lines.extend(failures.iter().map(|failure| format!("FAILED {failure}")));
        lines.push(format!("{passed} passed, {failed} failed, {skipped} skipped"));
        (lines.join("\n"), failed == 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_skip(reason: &str) -> Tally {
        let skips = vec![Skip::new("copies", reason)];
        Tally { passed: 2, skips, ..Tally::default() }
    }

    #[test]
    fn a_missing_gpu_is_listed_and_allowed() {
        let expected = "skipped copies: needs a GPU\n2 passed, 0 failed, 1 skipped";
        assert_eq!(with_skip("needs a GPU").summary(Skips::OnlySpecial), (expected.into(), true));
    }

    #[test]
    fn any_other_skip_fails_only_ci() {
        let tally = with_skip("needs root");
        assert!(tally.summary(Skips::Any).1);
        let (summary, is_green) = tally.summary(Skips::OnlySpecial);
        assert!(!is_green && summary.ends_with("needs root\n2 passed, 1 failed, 0 skipped"));
    }
}
