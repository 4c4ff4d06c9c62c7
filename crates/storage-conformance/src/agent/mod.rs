//! The main loop of a process that a case has started.

mod reports;
mod requests;
mod state;

use std::os::fd::{AsFd, OwnedFd};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};
use serde_json::Value;

use crate::fixture::BARE_VARIABLE;
use crate::protocol::{self, Reply};
use crate::{Enrolment, Outcome};
use state::Agent;

/// Answers requests on standard input until the case ends.
pub(crate) fn serve(enrolment: Option<&Enrolment>) -> ! {
    if let Err(error) = answer_all(enrolment) {
        eprintln!("{error}");
    }
    std::process::exit(1)
}

fn answer_all(enrolment: Option<&Enrolment>) -> Outcome {
    // A process that hangs in a driver would not notice that the case has gone.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let reply = |outcome: Outcome<Value>, fds: &[OwnedFd]| {
        let reply: Reply = outcome.map_err(|error| error.to_string());
        protocol::send(io::stdin(), &reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())
    };
    let enrolment = enrolment.ok_or("this process was not given the same enrolments")?;
    let is_bare = env::var_os(BARE_VARIABLE).is_some();
    let set_up = if is_bare { Ok(()) } else { (enrolment.set_up)() };
    reply(set_up.map(|()| Value::Null), &[])?;
    let mut agent = Agent::new(enrolment, is_bare);
    while let Some((request, mut fds)) = protocol::receive(io::stdin())? {
        let outcome = agent.handle(request, &mut fds);
        reply(outcome, &fds)?;
    }
    Ok(())
}
