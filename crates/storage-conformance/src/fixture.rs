//! The fixture of one case: it starts processes, connects them and collects their output.

use std::cell::Cell;
use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::fs::{OFlags, fcntl_setfl};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socketpair};

use crate::enrolment::Variable;
use crate::peer::Peer;
use crate::protocol::{Batch, Link, LinkOptions, Recipe, Request};
use crate::{Enrolment, Outcome};

/// This variable tells a case's process the name of its enrolment.
pub(crate) const ENROLMENT_VARIABLE: &str = "TENSORLEND_CONFORMANCE_ENROLMENT";
/// This variable makes a process skip registering the back end.
pub(crate) const BARE_VARIABLE: &str = "TENSORLEND_CONFORMANCE_BARE";
const RUNNER_VARIABLE: &str = "TENSORLEND_TEST_RUNNER";

pub(crate) struct Fixture<'a> {
    pub enrolment: &'a Enrolment,
    /// This file has no name, so a run that is killed leaves nothing behind.
    output: File,
    last_name: Cell<u32>,
}

impl<'a> Fixture<'a> {
    pub fn new(enrolment: &'a Enrolment) -> Outcome<Self> {
        let output = tempfile::tempfile()?;
        fcntl_setfl(&output, OFlags::APPEND)?;
        Ok(Self { enrolment, output, last_name: Cell::new(0) })
    }

    /// Returns all that the case's processes have printed.
    pub fn output(&self) -> String {
        let path = format!("/proc/self/fd/{}", self.output.as_raw_fd());
        let bytes = fs::read(path).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub fn start(&self, role: &'static str) -> Outcome<Peer> {
        self.start_with(role, None)
    }

    pub fn start_with(&self, role: &'static str, variable: Option<Variable>) -> Outcome<Peer> {
        let runner = env::var(RUNNER_VARIABLE).unwrap_or_default();
        let mut words: Vec<OsString> = runner.split_whitespace().map(Into::into).collect();
        match &self.enrolment.command {
            Some(command) => words.extend_from_slice(command),
            // The arguments are passed on, in case the program's enrolments depend on them.
            None => {
                words.extend([env::current_exe()?.into()].into_iter().chain(env::args_os().skip(1)))
            }
        }
        let (program, arguments) = words.split_first().ok_or("the command is empty")?;
        let (ours, theirs) =
            socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?;
        let process = Command::new(program)
            .args(arguments)
            .envs(self.enrolment.environment.iter().cloned().chain(variable))
            .env(ENROLMENT_VARIABLE, &self.enrolment.name)
            .stdin(theirs)
            .stdout(self.output.try_clone()?)
            .stderr(self.output.try_clone()?)
            .spawn()
            .map_err(|cause| format!("cannot start {words:?}: {cause}"))?;
        Peer::new(role, process, ours)
    }

    fn fresh_name(&self) -> u32 {
        self.last_name.update(|last| last + 1);
        self.last_name.get()
    }

    /// Has `peer` make a batch whose bytes differ from every other batch's.
    pub fn make(&self, peer: &Peer, recipe: Recipe) -> Outcome<Batch> {
        let batch = Batch(self.fresh_name());
        peer.tell(Request::Make(batch, recipe)).map(|()| batch)
    }

    pub fn connect(&self, one: &Peer, other: &Peer) -> Outcome<Link> {
        self.connect_with(one, other, LinkOptions::default())
    }

    /// Connects two processes. Only `one` gets the options.
    pub fn connect_with(&self, one: &Peer, other: &Peer, options: LinkOptions) -> Outcome<Link> {
        let (link, (here, there)) = (Link(self.fresh_name()), storage_channel::pair()?);
        one.begin_with(Request::Connect(link, options), &[here.unused_fd()?.as_fd()])?;
        let plain = Request::Connect(link, LinkOptions::default());
        other.begin_with(plain, &[there.unused_fd()?.as_fd()])?;
        one.finish::<()>()?;
        other.finish::<()>()?;
        Ok(link)
    }

    pub fn queue(&self, producer: &Peer, consumer: &Peer) -> Outcome<Link> {
        let (link, (sender, receiver)) =
            (Link(self.fresh_name()), storage_channel::shared_queue(None)?);
        producer.give(Request::OpenProducer(link), &sender.descriptors())?;
        consumer.give(Request::OpenConsumer(link), &receiver.descriptors())?;
        Ok(link)
    }

    /// Starts a sender and a receiver, and connects them.
    pub fn pair(&self) -> Outcome<(Peer, Peer, Link)> {
        self.pair_with(LinkOptions::default())
    }

    pub fn pair_with(&self, options: LinkOptions) -> Outcome<(Peer, Peer, Link)> {
        let (sender, receiver) = (self.start("sender")?, self.start("receiver")?);
        let link = self.connect_with(&sender, &receiver, options)?;
        Ok((sender, receiver, link))
    }
}
