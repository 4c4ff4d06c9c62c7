//! An exporter's threads. Each redeemer has its own, so that one that stalls delays no other.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::net;
use storage_os::{failpoint, lock, spawn};

use super::Token;
use super::TokenFault::Undelivered;
use super::protocol::{self, CONFIRMATION, Verb};
use super::table::Table;
use crate::listener::connection_limit;
use crate::spin::{SpinLimits, Spinner};
use crate::wait::Deadline;
use crate::{Connection, Error, Listener, Message, Receipt, Result};

const THREAD: &str = "tensorlend-token";
/// The pause after `accept` has failed, or while every connection is busy.
const RETRY_PAUSE: Duration = Duration::from_millis(5);
/// A redeemer that owes a request or a confirmation keeps its connection this long in a crowd.
const GRACE: Duration = Duration::from_secs(1);
/// A reply gets long enough for a staged copy of a large model.
const REPLY_TIMEOUT: Duration = Duration::from_secs(600);

/// Serves a table until it is dropped.
pub(super) struct Service {
    shared: Arc<Shared>,
    acceptor: Option<JoinHandle<()>>,
}

struct Shared {
    listener: Listener,
    table: Arc<Table>,
    spin: Duration,
    is_stopped: AtomicBool,
}

/// A redeemer's connection.
struct Client {
    connection: Connection,
    /// From when the connection may be closed to make room. Its redeemer then connects again.
    spare_from: Mutex<Instant>,
    is_evicted: AtomicBool,
    /// A confirmation comes at once, but a next request soon only in a burst. So the spin for that
    /// must back off however well the other pays.
    spin: Duration,
    for_request: Spinner,
    for_confirmation: Spinner,
}

impl Service {
    /// The listener's connections must not spin, since each wait here has a spinner of its own.
    pub fn start(listener: Listener, table: Arc<Table>, spin: Duration) -> Result<Self> {
        // Each waiting redeemer has a descriptor in flight. Over the user's limit on those, the
        // kernel would refuse the replies that let the backlog drain.
        let _ = net::listen(listener.poll_fd()?, connection_limit(4) as i32);
        let shared = Arc::new(Shared { listener, table, spin, is_stopped: false.into() });
        let theirs = shared.clone();
        let acceptor =
            thread::Builder::new().name(THREAD.into()).spawn(move || theirs.accept_all());
        let acceptor = acceptor.map_err(|cause| Error::os("starting a thread", cause))?;
        Ok(Self { shared, acceptor: Some(acceptor) })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        // A refused connection tells a redeemer that the tokens have ended, so they must end first.
        self.shared.table.clear();
        self.shared.is_stopped.store(true, SeqCst);
        if self.shared.listener.wake_pollers() {
            self.acceptor.take().map(JoinHandle::join);
        }
    }
}

impl Shared {
    fn accept_all(&self) {
        let mut clients: Vec<Weak<Client>> = Vec::new();
        while let Ok(socket) = self.listener.poll_fd() {
            let _ = Deadline::new(Duration::MAX, false).poll(socket, PollFlags::IN);
            if self.is_stopped.load(SeqCst) {
                break;
            }
            clients.retain(|client| client.strong_count() > 0);
            if clients.len() >= connection_limit(4) && !evict_one(&mut clients) {
                thread::sleep(RETRY_PAUSE);
                continue;
            }
            match self.accept() {
                Ok(client) => clients.push(client),
                Err(Error::Timeout) => {}
                Err(error) => {
                    tracing::debug!(target: "tensorlend::token", "a redeemer waits: {error}");
                    evict_one(&mut clients);
                    thread::sleep(RETRY_PAUSE);
                }
            }
        }
        clients.iter().filter_map(Weak::upgrade).for_each(|client| client.evict());
    }

    fn accept(&self) -> Result<Weak<Client>> {
        let connection = self.listener.accept_timeout(Duration::ZERO)?;
        let client = Arc::new(Client::new(connection, self.spin));
        let (weak, table) = (Arc::downgrade(&client), self.table.clone());
        spawn(THREAD, move || while client.answer(&table).is_ok() {})?;
        Ok(weak)
    }
}

/// Closes the connection that has been spare for the longest, if any is.
fn evict_one(clients: &mut Vec<Weak<Client>>) -> bool {
    let spare_from = |(position, client): (usize, &Weak<Client>)| {
        Some((*lock(&client.upgrade()?.spare_from), position))
    };
    let oldest = clients.iter().enumerate().filter_map(spare_from).min();
    let Some((_, position)) = oldest else { return false };
    let has_gone = clients[position].upgrade().is_none_or(|client| client.evict_if_spare());
    if has_gone {
        clients.swap_remove(position);
    }
    has_gone
}

impl Client {
    fn new(connection: Connection, spin: Duration) -> Self {
        Self {
            connection,
            spare_from: Mutex::new(Instant::now() + GRACE),
            is_evicted: false.into(),
            spin,
            for_request: Spinner::for_system_calls(SpinLimits::at_most(spin)),
            for_confirmation: Spinner::for_system_calls(SpinLimits::at_most(spin)),
        }
    }

    fn evict(&self) {
        self.is_evicted.store(true, SeqCst);
        self.connection.close();
    }

    /// The lock decides between this and a request that has just arrived.
    fn evict_if_spare(&self) -> bool {
        let spare_from = lock(&self.spare_from);
        let is_spare = *spare_from <= Instant::now();
        if is_spare {
            self.evict();
        }
        is_spare
    }

    fn keep_for(&self, time: Duration) {
        *lock(&self.spare_from) = Instant::now() + time;
    }

    /// Serves one request. An error ends the connection.
    fn answer(&self, table: &Arc<Table>) -> Result<()> {
        let request = self.recv(&self.for_request)?;
        self.keep_for(REPLY_TIMEOUT);
        // No reply could be sent, and the redeemer will ask again.
        if self.is_evicted.load(SeqCst) {
            return Err(Error::Closed);
        }
        failpoint("token's request received");
        match protocol::read_request(&request) {
            Ok((Verb::Redeem, token)) => self.hand_over(table, &token)?,
            Ok((Verb::Revoke, token)) => self.send(&match table.revoke(&token) {
                Ok(()) => protocol::grant(&Message::default(), &Receipt::default()),
                Err(fault) => protocol::refusal(fault, ""),
            })?,
            Err(error) => self.send(&protocol::refusal(Undelivered, &error.to_string()))?,
        }
        self.keep_for(Duration::ZERO);
        Ok(())
    }

    /// The spin yields, since the program's own threads may need this core. One that has lost the
    /// core for long counts as failed: a sleeper would have been woken sooner.
    fn recv(&self, spinner: &Spinner) -> Result<Message> {
        let (start, has_arrived) =
            (Instant::now(), || self.connection.poll(Duration::ZERO).unwrap_or(true));
        spinner.spin(Duration::MAX, || {
            start.elapsed() < self.spin
                && (has_arrived() || {
                    thread::yield_now();
                    false
                })
        });
        self.connection.recv()
    }

    fn send(&self, reply: &Message) -> Result<()> {
        self.connection.send_timeout(reply, REPLY_TIMEOUT).map(drop)
    }

    /// A use is spent only once the redeemer has confirmed it. So one that dies, gives up or cannot
    /// open the tensors costs the token nothing.
    fn hand_over(&self, table: &Arc<Table>, token: &Token) -> Result<()> {
        let (reservation, reply) = match table.reserve(token) {
            Ok(reserved) => reserved,
            Err(fault) => return self.send(&protocol::refusal(fault, "")),
        };
        let sent = self.send(&reply);
        drop(reply);
        if let Err(error) = sent {
            drop(reservation);
            let detail = format!("its exporter could not send it: {error}");
            return self.send(&protocol::refusal(Undelivered, &detail));
        }
        failpoint("token's reply sent");
        self.keep_for(GRACE);
        let is_confirmed =
            self.recv(&self.for_confirmation).is_ok_and(|it| it.payload == CONFIRMATION);
        // An evicted redeemer still gets the reply, and cannot say so.
        if is_confirmed || self.is_evicted.load(SeqCst) {
            reservation.spend();
        }
        is_confirmed.then_some(()).ok_or(Error::Closed)
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::token::Terms;
    use crate::token::format::ExporterId;

    #[test]
    fn a_request_that_arrives_with_an_eviction_is_left_for_the_redeemers_next_connection() {
        let (table, (redeemer, connection)) = (Table::new().unwrap(), crate::pair().unwrap());
        let (serial, secret) = table.insert(Message::default(), Terms::new());
        let token = Token::new(ExporterId::new().unwrap(), serial, secret, "".as_ref());
        redeemer.send(&protocol::request(Verb::Revoke, &token)).unwrap();
        let client = Client::new(connection, Duration::ZERO);
        // The evicting thread has yet to close the connection.
        client.is_evicted.store(true, SeqCst);
        assert!(matches!(client.answer(&table), Err(Error::Closed)));
        assert_eq!(table.revoke(&token), Ok(()));
    }
}
