//! Runs the cases, as a test harness or from any program.

use std::env;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use libtest_mimic::{Arguments, Completion, Trial};

use crate::cases::{self, Case};
use crate::fixture::{ENROLMENT_VARIABLE, Fixture};
use crate::protocol::Request;
use crate::{Enrolment, Outcome, agent};

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every check held.
    Passed,
    /// The case failed. The text says what went wrong, and what its processes printed.
    Failed(String),
    /// The case failed, as [`Enrolment::known_failure`] declared with this reason.
    KnownFailure(String),
    /// The text is the reason given to [`Enrolment::skip`] or [`Enrolment::skip_if_absent`].
    Skipped(String),
}

/// The result of running one case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CaseReport {
    /// The case's name, as `<enrolment>::<case>`.
    pub name: String,
    /// How the case ended.
    pub verdict: Verdict,
    /// How long the case took.
    pub duration: Duration,
}

/// Enrolments, ready to run.
///
/// ```no_run
/// use storage_conformance::{Enrolment, Suite};
///
/// let suite = Suite::new([Enrolment::new("host", "cpu", "host-memfd")]);
/// for report in suite.run("") {
///     println!("{}: {:?}", report.name, report.verdict);
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Suite(Vec<Arc<Enrolment>>);

impl Suite {
    /// Call this early in `main`, with the same enrolments every time. A case starts the program
    /// again with the same arguments, and in that process this call serves the case and never
    /// returns.
    pub fn new(enrolments: impl IntoIterator<Item = Enrolment>) -> Self {
        let enrolments: Vec<_> = enrolments.into_iter().map(Arc::new).collect();
        if let Ok(name) = env::var(ENROLMENT_VARIABLE) {
            agent::serve(enrolments.iter().find(|it| it.name == name).map(Arc::as_ref));
        }
        Self(enrolments)
    }

    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.0.iter().flat_map(|enrolment| {
            let is_duplicate = self.0.iter().filter(|it| it.name == enrolment.name).count() > 1;
            let entry = move |case| Entry { enrolment: enrolment.clone(), case, is_duplicate };
            cases::of(enrolment).map(entry)
        })
    }

    /// Runs the cases whose name contains `filter`. Each runs when the iterator reaches it.
    pub fn run(&self, filter: &str) -> impl Iterator<Item = CaseReport> {
        self.entries().filter(move |entry| entry.name().contains(filter)).map(|entry| {
            let start = Instant::now();
            CaseReport { name: entry.name(), verdict: entry.run(), duration: start.elapsed() }
        })
    }

    /// Runs the cases as `cargo test` and `cargo nextest` expect, by the program's arguments.
    pub fn main(self) -> ExitCode {
        libtest_mimic::run(&Arguments::from_args(), self.trials()).exit_code()
    }

    /// This is hidden because it would tie the public API to one release of `libtest-mimic`.
    #[doc(hidden)]
    pub fn trials(&self) -> Vec<Trial> {
        self.entries().map(Entry::into_trial).collect()
    }
}

struct Entry {
    enrolment: Arc<Enrolment>,
    case: &'static Case,
    /// Two enrolments share a name, so a process that looks one up by name might get the other.
    is_duplicate: bool,
}

impl Entry {
    fn name(&self) -> String {
        format!("{}::{}", self.enrolment.name, self.case.name)
    }

    fn into_trial(self) -> Trial {
        Trial::ignorable_test(self.name(), move || match self.run() {
            Verdict::Passed => Ok(Completion::Completed),
            Verdict::Failed(why) => Err(why.into()),
            Verdict::KnownFailure(why) => {
                println!("\n{} fails as declared: {why}", self.name());
                Ok(Completion::Completed)
            }
            Verdict::Skipped(why) => {
                println!("\nSKIP {}: {why}", self.name());
                Ok(Completion::ignored_with(why))
            }
        })
    }

    fn run(&self) -> Verdict {
        let enrolment = &*self.enrolment;
        if self.is_duplicate {
            return Verdict::Failed(format!("two enrolments are called {:?}", enrolment.name));
        }
        if let Some((_, why)) = enrolment.skipped.iter().find(|(case, _)| case == self.case.name) {
            return Verdict::Skipped(why.clone());
        }
        let outcome = self.run_case();
        if let (Err(_), Some(reason)) = (&outcome, &enrolment.if_absent)
            && is_absent(enrolment)
        {
            return Verdict::Skipped(reason.clone());
        }
        let known = enrolment.known_failures.iter().find(|(case, _)| case == self.case.name);
        match (outcome, known) {
            (Ok(()), None) => Verdict::Passed,
            (Err(error), None) => Verdict::Failed(error.to_string()),
            (Err(_), Some((_, why))) => Verdict::KnownFailure(why.clone()),
            (Ok(()), Some((_, why))) => {
                Verdict::Failed(format!("it passed, but is declared to fail: {why}"))
            }
        }
    }

    fn run_case(&self) -> Outcome {
        let fixture = Fixture::new(&self.enrolment)?;
        let outcome = self.case.run(&fixture);
        let output = fixture.output();
        let forbidden = self.enrolment.forbidden_output.iter().find(|it| output.contains(*it));
        let failure = match (outcome, forbidden) {
            (Ok(()), None) => return Ok(()),
            (Ok(()), Some(text)) => format!("a process printed {text:?}"),
            (Err(error), _) => error.to_string(),
        };
        let printed: String = output.lines().take(40).map(|line| format!("\n| {line}")).collect();
        Err((failure + &printed).into())
    }
}

/// Whether a process starts and then finds no such device. A crash does not count as absence.
fn is_absent(enrolment: &Enrolment) -> bool {
    let ask = || Fixture::new(enrolment)?.start("process")?.ask(Request::IsPresent);
    matches!(ask(), Ok(false))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enrolments_of_one_name_fail_and_say_so() {
        let host = Enrolment::new("twin", "cpu", "host-memfd");
        let report = Suite::new([host.clone(), host]).run("").next().unwrap();
        assert_eq!(report.verdict, Verdict::Failed("two enrolments are called \"twin\"".into()));
    }
}
