//! `tensorlend conformance`: the suite of `storage-conformance`, for people with no Rust toolchain.
//! This process calls no driver, so it survives one that crashes or hangs.

pub(super) mod plan;
#[cfg(feature = "privateuse")]
mod test_hooks;

use std::ffi::OsString;
use std::io::Write;

use anyhow::{Result, bail, ensure};
use storage_conformance::{CaseReport, Enrolment, Suite, Verdict};
use storage_core::Device;

use super::doctor::patience::delegate;
use super::units::count;
use super::worker::Request;
use plan::Plan;

/// The case that starts a process without the device's back end.
const BARE_CASE: &str = "a_peer_without_the_back_end_is_an_error_until_mapped";
/// The cases that export memory before its importer is known.
const UNADDRESSED_CASES: [&str; 2] =
    ["a_handle_holds_until_it_is_opened_or_dropped", "a_queue_in_use_lends_without_a_copy"];

type Variable = (String, String);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// Run only the cases whose name contains this
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// The device to test; `tensorlend doctor` lists them
    #[arg(long, value_name = "D")]
    device: String,
    /// Force this route, or staged-copy [default: the best that is viable]
    #[arg(long, value_name = "R")]
    route: Option<String>,
    /// A variable with which a process does not see the device
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    hidden_by: Option<Variable>,
    /// A variable with which a process has another index for the device
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    reordered_by: Option<Variable>,
    /// Stop at the first case that fails
    #[arg(long)]
    fail_fast: bool,
    /// Makes this one of a case's processes.
    #[arg(long, hide = true)]
    pub plan: Option<String>,
}

fn variable(text: &str) -> Result<Variable, &'static str> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.into(), value.into())).ok_or("it must be NAME=VALUE")
}

/// Serves a case, and ends the process. `register` adds the back ends, if the case wants them.
pub(super) fn serve(
    plan: &str,
    register: impl Fn() -> storage_core::Result<()> + Clone + Send + Sync + 'static,
) -> Result<()> {
    let set_up = move || Ok(register()?);
    let enrolments = serde_json::from_str::<Plan>(plan)?.enrolments();
    Suite::new(enrolments.into_iter().map(|it| it.set_up(set_up.clone())));
    bail!("--plan is only for the processes that the suite starts")
}

/// `built_in` names the back ends that the host program had registered before the command began.
pub(super) fn run(
    arguments: &Arguments,
    built_in: &[&str],
    relaunch: &[OsString],
    out: &mut dyn Write,
) -> Result<()> {
    let device: Device = arguments.device.parse()?;
    let request = Request::Plan { device: device.to_string(), route: arguments.route.clone() };
    let plan: Plan = delegate("the device's driver", &request, relaunch)?;
    let words = ["conformance", "--device", &plan.device, "--plan", &serde_json::to_string(&plan)?];
    let command = [relaunch, &words.map(OsString::from)].concat();
    let complete = |mut enrolment: Enrolment| {
        if let Some((name, value)) = &arguments.hidden_by {
            enrolment = enrolment.hidden_by(name, value);
        }
        if let Some((name, value)) = &arguments.reordered_by {
            enrolment = enrolment.reordered_by(name, value);
        }
        if built_in.contains(&device.backend()) {
            enrolment = enrolment.skip(BARE_CASE, "this program always has the back end");
        }
        for case in UNADDRESSED_CASES.iter().filter(|_| plan.binds_importer) {
            enrolment = enrolment.skip(case, "the plug-in exports only to a known importer");
        }
        enrolment.command(&command)
    };
    let suite = Suite::new(plan.enrolments().into_iter().map(complete));

    writeln!(out, "{device} ({}) by {}\n", plan.product, plan.route)?;
    let mut tally = Tally::default();
    for report in suite.run(&arguments.filter) {
        tally.add(report, out)?;
        if arguments.fail_fast && !tally.failed.is_empty() {
            break;
        }
    }
    let Tally { passed, failed, skipped } = tally;
    let filter = &arguments.filter;
    ensure!(passed + failed.len() + skipped > 0, "no case for {device} has {filter:?} in its name");
    writeln!(out)?;
    for gap in gaps(arguments, &plan).filter(|_| !device.is_host()) {
        writeln!(out, "Not checked: {gap}.")?;
    }
    writeln!(out, "{passed} passed, {} failed, {skipped} skipped", failed.len())?;
    match failed.first() {
        Some(first) => {
            bail!("{device} fails {}; the first is {first}", count(failed.len(), "case"))
        }
        None if passed == 0 => bail!("nothing was checked on {device}: every case was skipped"),
        None => Ok(()),
    }
}

/// What a pass does not show, and how to add it.
fn gaps(arguments: &Arguments, plan: &Plan) -> impl Iterator<Item = &'static str> {
    let hooks = plan.test_hooks;
    let gaps = [
        (hooks.streams, "stream order and events, without a plug-in's test hooks"),
        (hooks.allocator, "adoption, without a plug-in's test hooks"),
        (hooks.gauge, "leaks of memory that the host cannot see, without a plug-in's test hooks"),
        (plan.second_device.is_some(), "a map to another device, without a second one"),
        (arguments.hidden_by.is_some(), "a peer that lacks the device, without --hidden-by"),
        (arguments.reordered_by.is_some(), "a peer with another order, without --reordered-by"),
    ];
    gaps.into_iter().filter_map(|(is_checked, gap)| (!is_checked).then_some(gap))
}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: Vec<String>,
    skipped: usize,
}

impl Tally {
    /// Counts a case, and prints its lines.
    fn add(&mut self, report: CaseReport, out: &mut dyn Write) -> Result<()> {
        let (mark, detail) = match report.verdict {
            Verdict::Passed => {
                self.passed += 1;
                ("ok", String::new())
            }
            Verdict::Skipped(why) => {
                self.skipped += 1;
                ("skip", why)
            }
            verdict => {
                self.failed.push(report.name.clone());
                ("FAIL", if let Verdict::Failed(why) = verdict { why } else { String::new() })
            }
        };
        writeln!(out, "{mark:<5} {}", report.name)?;
        for line in detail.lines() {
            // A driver's text must not be able to steer the terminal.
            writeln!(out, "      {}", line.replace(char::is_control, " "))?;
        }
        Ok(())
    }
}
