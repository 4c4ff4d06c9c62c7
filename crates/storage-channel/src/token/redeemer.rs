//! Redeeming and revoking tokens.

use std::collections::VecDeque;
use std::fmt;
use std::io::ErrorKind::{ConnectionRefused, NotFound};
use std::sync::Mutex;
use std::time::Duration;

use storage_os::{Backoff, PerProcess, failpoint, lock};

use super::Token;
use super::TokenFault::{self, Forged, Orphaned, Undelivered};
use super::exporter::local_table;
use super::format::ExporterId;
use super::protocol::{self, CONFIRMATION, Verb};
use super::table::Reservation;
use crate::listener::Place;
use crate::listener::connection_limit;
use crate::wait::Deadline;
use crate::{Connection, Error, Message, Options, Result};

/// An exporter closes a connection to make room, so a request is sent again, up to this often.
const MAX_HANG_UPS: u32 = 64;

/// Redeems and revokes tokens, from any number of threads.
///
/// It keeps its connection to each exporter, so that later tokens cost no system call but a wake.
pub struct Redeemer {
    /// `None` stands for the defaults, which a constant cannot have.
    options: Option<Options>,
    /// The connections that no call is using, with the most recently used last.
    idle: PerProcess<Mutex<VecDeque<(ExporterId, Connection)>>>,
}

impl Options {
    /// A redeemer. An exporter must be of this user, of root, or of an allowed user.
    pub fn redeemer(&self) -> Result<Redeemer> {
        self.check()?;
        // A request may follow a confirmation that the exporter has yet to read, and never waits
        // for room. So a capacity that is meant for the caller's other connections must not apply.
        let options = self.clone().capacity(Options::new().capacity);
        Ok(Redeemer { options: Some(options), idle: PerProcess::new() })
    }
}

impl Redeemer {
    pub(super) const fn with_defaults() -> Self {
        Self { options: None, idle: PerProcess::new() }
    }

    /// Takes one use of `token`, and returns its message, which then needs nothing more from the
    /// exporter. A token that gives nothing is an [`Error::Token`].
    ///
    /// Only an exporter that is stopped or has no free descriptor makes this wait. It then fails
    /// with [`Error::Timeout`] after `timeout`, which may be `Duration::MAX`. A call that fails
    /// takes no use, unless it stalled for so long that a crowded exporter closed its connection.
    pub fn redeem(&self, token: &Token, timeout: Duration) -> Result<Message> {
        let mut request = self.request(token);
        request.redeem(timeout).inspect(|_| request.confirm())
    }

    /// Ends `token`, in whichever process it was exported, and says whether it had a use left.
    /// What has been redeemed stays valid. An exporter that is out of reach counts as ended, and
    /// gives `false`. `timeout` is as for [`Redeemer::redeem`].
    pub fn revoke(&self, token: &Token, timeout: Duration) -> Result<bool> {
        self.request(token).revoke(timeout)
    }

    /// A call that can be taken up again after a timeout or a signal.
    #[doc(hidden)]
    pub fn request<'a>(&'a self, token: &'a Token) -> Request<'a> {
        Request { redeemer: self, token, asked: None, granted: None, hang_ups: 0 }
    }

    fn take_idle(&self, id: ExporterId) -> Option<Connection> {
        let mut idle = lock(self.idle.get()?);
        let position = idle.iter().rposition(|(exporter, _)| *exporter == id)?;
        idle.remove(position).map(|(_, connection)| connection)
    }

    fn keep(&self, id: ExporterId, connection: Connection) {
        lock(self.idle.get_or_init(Mutex::default)).push_back((id, connection));
    }

    /// Closes the connections whose exporters have gone, and the oldest beyond the limit.
    fn make_room(&self) {
        let Some(mut idle) = self.idle.get().map(lock) else { return };
        idle.retain(|(_, connection)| matches!(connection.poll(Duration::ZERO), Ok(false)));
        let excess = (idle.len() + 1).saturating_sub(connection_limit(8));
        idle.drain(..excess);
    }

    /// Tries where the token says that its exporter is, then this process's own folder: a container
    /// may have the same folder at another path.
    fn connect(&self, token: &Token, deadline: &mut Deadline) -> Result<Connection> {
        self.make_room();
        let (options, name) =
            (self.options.clone().unwrap_or_default(), token.exporter().socket_name());
        let mut attempt = |place| match options.connect_until(
            place,
            deadline.left().unwrap_or_default(),
            false,
        ) {
            Err(Error::NoListener { cause, .. })
                if matches!(cause.kind(), NotFound | ConnectionRefused) =>
            {
                None
            }
            outcome => Some(outcome),
        };
        let Some(folder) = token.folder() else {
            return attempt(Place::Abstract(&name)).unwrap_or_else(|| Err(orphaned(token)));
        };
        let own = options.folder_for_tokens().map(|own| own.join(&name));
        attempt(Place::File(&folder.join(&name)))
            .or_else(|| attempt(Place::File(own.as_ref()?)))
            .unwrap_or_else(|| Err(orphaned(token)))
    }
}

fn orphaned(token: &Token) -> Error {
    let is_local = token.exporter().socket_name().starts_with(&ExporterId::local_prefix());
    Orphaned.because(match token.folder() {
        _ if !is_local => "it was exported on another host, or before a restart".into(),
        Some(folder) => {
            format!("its exporter has ended, or {} is not shared or was emptied", folder.display())
        }
        None => "its exporter has ended, or is in another container; between containers, set \
                 TENSORLEND_TOKEN_DIR to a shared folder"
            .into(),
    })
}

/// One call of a [`Redeemer`]. Dropping it before `confirm` gives the use back.
#[doc(hidden)]
pub struct Request<'a> {
    redeemer: &'a Redeemer,
    token: &'a Token,
    /// The connection on which the answer is due.
    asked: Option<Connection>,
    granted: Option<Grant>,
    hang_ups: u32,
}

/// A use that awaits its confirmation.
enum Grant {
    Local(Reservation),
    Remote(Connection),
}

impl Request<'_> {
    pub fn redeem(&mut self, timeout: Duration) -> Result<Message> {
        let Some(table) = local_table(self.token.exporter()) else {
            return self.ask(Verb::Redeem, timeout);
        };
        let (reservation, reply) = table.reserve(self.token).map_err(refused)?;
        self.granted = Some(Grant::Local(reservation));
        protocol::read_reply(Message::clone(&reply))
    }

    /// Spends the use that `redeem` got.
    pub fn confirm(mut self) {
        match self.granted.take() {
            Some(Grant::Local(reservation)) => reservation.spend(),
            // An exporter that has ended since its reply needs no confirmation.
            Some(Grant::Remote(end)) if end.try_send(&Message::new(CONFIRMATION, [])).is_ok() => {
                self.redeemer.keep(self.token.exporter(), end);
            }
            _ => {}
        }
    }

    pub fn revoke(&mut self, timeout: Duration) -> Result<bool> {
        let outcome = match local_table(self.token.exporter()) {
            Some(table) => table.revoke(self.token).map_err(refused),
            None => self.ask(Verb::Revoke, timeout).map(drop),
        };
        match outcome {
            Err(Error::Token { fault, .. }) if !matches!(fault, Forged | Undelivered) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn ask(&mut self, verb: Verb, timeout: Duration) -> Result<Message> {
        let is_interruptible = self.redeemer.options.as_ref().is_some_and(|it| it.interruptible);
        let mut deadline = Deadline::new(timeout, is_interruptible);
        let mut pauses = Backoff::default();
        let (connection, reply) = loop {
            match self.exchange(verb, &mut deadline) {
                Err(Error::Closed) if self.hang_ups == MAX_HANG_UPS => {
                    let why = "its exporter keeps hanging up; is it out of descriptors or threads?";
                    return Err(Undelivered.because(why));
                }
                Err(Error::Closed) => {
                    self.hang_ups += 1;
                    deadline.pause(pauses.step())?;
                }
                outcome => break outcome?,
            }
        };
        failpoint("token's reply received");
        let outcome = protocol::read_reply(reply);
        match &outcome {
            Ok(_) if verb == Verb::Redeem => self.granted = Some(Grant::Remote(connection)),
            Ok(_) | Err(Error::Token { .. }) => {
                self.redeemer.keep(self.token.exporter(), connection)
            }
            Err(_) => {}
        }
        outcome
    }

    /// Sends the request, unless an earlier call has, and waits for the reply.
    fn exchange(&mut self, verb: Verb, deadline: &mut Deadline) -> Result<(Connection, Message)> {
        let send = |deadline: &mut Deadline| {
            let idle = self.redeemer.take_idle(self.token.exporter());
            let connection =
                idle.map_or_else(|| self.redeemer.connect(self.token, deadline), Ok)?;
            connection.try_send(&protocol::request(verb, self.token)).map(|_| connection)
        };
        let connection = self.asked.take().map_or_else(|| send(deadline), Ok)?;
        match connection.recv_timeout(deadline.left().unwrap_or_default()) {
            Err(error @ (Error::Timeout | Error::Interrupted)) => {
                self.asked = Some(connection);
                Err(error)
            }
            reply => reply.map(|reply| (connection, reply)),
        }
    }
}

fn refused(fault: TokenFault) -> Error {
    protocol::error_for(fault, "")
}

impl fmt::Debug for Redeemer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Redeemer")
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Request").field(self.token).finish()
    }
}
