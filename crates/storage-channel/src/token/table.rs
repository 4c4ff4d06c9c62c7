//! The messages that an exporter's tokens stand for, and how each token ended.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use siphasher::sip128::SipHasher24;
use storage_os::{Backoff, ForkHook, Registration, delay_fork, lock, on_fork, schedule, try_lock};

use super::TokenFault::{self, Expired, Forged, Forgotten, Orphaned, Revoked, Spent};
use super::{Terms, Token, format};
use crate::{Message, Result};

/// How long a redeemer that finds every use reserved waits to see whether one is given back. A
/// working redeemer confirms in microseconds, and a killed one is noticed as quickly.
const WAIT_FOR_RESERVED: Duration = Duration::from_millis(250);
/// The most runs of revoked or expired tokens that are remembered.
const MAX_RUNS: usize = 1 << 16;

pub(super) struct Table {
    this: Weak<Self>,
    /// Derives each token's secret from its serial, so that even an ended token can be checked.
    secrets: SipHasher24,
    /// Locked only under `delay_fork`. Messages are dropped after it is unlocked.
    state: Mutex<State>,
    _registration: Registration,
}

#[derive(Default)]
struct State {
    next_serial: u64,
    live: BTreeMap<u64, Entry>,
    expiries: BTreeSet<(Instant, u64)>,
    /// When the timer will look at `expiries`. Its tasks cannot be cancelled, so none is set twice.
    timers: BTreeSet<Instant>,
    endings: Endings,
    /// The exporter has been dropped, though a redeemer may still have the table.
    is_cleared: bool,
}

struct Entry {
    reply: Arc<Message>,
    /// The uses that nobody has reserved or taken.
    left: Option<u64>,
    reserved: usize,
    expiry: Option<Instant>,
}

/// One use of a token, on its way to a redeemer. Dropping it gives the use back.
pub(super) struct Reservation {
    table: Arc<Table>,
    serial: u64,
    is_spent: bool,
}

impl Table {
    pub fn new() -> Result<Arc<Self>> {
        let secrets = SipHasher24::new_with_key(&format::random()?);
        Ok(Arc::new_cyclic(|this: &Weak<Self>| Self {
            this: this.clone(),
            secrets,
            state: Mutex::default(),
            _registration: on_fork(this.clone()),
        }))
    }

    fn with_state<T>(&self, work: impl FnOnce(&mut State) -> T) -> T {
        let _guard = delay_fork();
        work(&mut lock(&self.state))
    }

    fn secret(&self, serial: u64) -> u128 {
        self.secrets.hash(&serial.to_le_bytes()).as_u128()
    }

    /// Keeps `reply`, and returns the serial and the secret of its token.
    pub fn insert(&self, reply: Message, terms: Terms) -> (u64, u128) {
        let expiry = terms.ttl.and_then(|ttl| Instant::now().checked_add(ttl));
        let entry = Entry { reply: Arc::new(reply), left: terms.uses, reserved: 0, expiry };
        let serial = self.with_state(|state| {
            let serial = state.next_serial;
            state.next_serial += 1;
            state.live.insert(serial, entry);
            state.expiries.extend(expiry.map(|at| (at, serial)));
            self.set_timer(state);
            serial
        });
        (serial, self.secret(serial))
    }

    fn set_timer(&self, state: &mut State) {
        let first = state.expiries.first().map(|&(at, _)| at);
        let Some(at) = first.filter(|&at| state.timers.first().is_none_or(|&due| at < due)) else {
            return;
        };
        state.timers.insert(at);
        let this = self.this.clone();
        // If the timer cannot start, the next call to start it runs this task too.
        let _ = schedule(at.saturating_duration_since(Instant::now()), move || {
            this.upgrade()?.expire(at);
            None
        });
    }

    fn expire(&self, due: Instant) {
        self.with_state(|state| {
            state.timers.remove(&due);
            let (now, mut ended) = (Instant::now(), Vec::new());
            while let Some(&(_, serial)) = state.expiries.first().filter(|&&(at, _)| at <= now) {
                ended.push(state.end(serial, Expired));
            }
            self.set_timer(state);
            ended
        });
    }

    fn serial_of(&self, token: &Token) -> Result<u64, TokenFault> {
        (token.secret() == self.secret(token.serial())).then(|| token.serial()).ok_or(Forged)
    }

    /// Sets one use of `token` aside, and returns the reply that redeems it.
    pub fn reserve(
        self: &Arc<Self>,
        token: &Token,
    ) -> Result<(Reservation, Arc<Message>), TokenFault> {
        let serial = self.serial_of(token)?;
        let (deadline, mut pauses) = (Instant::now() + WAIT_FOR_RESERVED, Backoff::default());
        loop {
            match self.with_state(|state| state.reserve(serial))? {
                Some(reply) => {
                    return Ok((
                        Reservation { table: self.clone(), serial, is_spent: false },
                        reply,
                    ));
                }
                None if pauses.sleep(Some(deadline)) => {}
                None => return Err(Spent),
            }
        }
    }

    /// Ends `token`. Fails with the way in which it had ended before.
    pub fn revoke(&self, token: &Token) -> Result<(), TokenFault> {
        let serial = self.serial_of(token)?;
        let (outcome, _ended) = self.with_state(|state| match state.find(serial) {
            Ok(entry) if entry.left == Some(0) => (Err(Spent), state.end(serial, Spent)),
            Ok(_) => (Ok(()), state.end(serial, Revoked)),
            Err(fault) => (Err(fault), None),
        });
        outcome
    }

    /// Lets go of every message.
    pub fn clear(&self) {
        self.with_state(|state| {
            mem::replace(state, State { is_cleared: true, ..State::default() })
        });
    }
}

impl State {
    fn find(&mut self, serial: u64) -> Result<&mut Entry, TokenFault> {
        match self.live.get_mut(&serial) {
            // The timer may be late.
            Some(entry) if entry.expiry.is_some_and(|at| at <= Instant::now()) => Err(Expired),
            Some(entry) => Ok(entry),
            None if self.is_cleared => Err(Orphaned),
            None => Err(self.endings.of(serial)),
        }
    }

    /// `None` if every use that is left is reserved.
    fn reserve(&mut self, serial: u64) -> Result<Option<Arc<Message>>, TokenFault> {
        let entry = self.find(serial)?;
        if entry.left == Some(0) {
            return Ok(None);
        }
        entry.left = entry.left.map(|left| left - 1);
        entry.reserved += 1;
        Ok(Some(entry.reply.clone()))
    }

    fn end(&mut self, serial: u64, how: TokenFault) -> Option<Entry> {
        let entry = self.live.remove(&serial)?;
        entry.expiry.map(|at| self.expiries.remove(&(at, serial)));
        self.endings.note(serial, how);
        Some(entry)
    }
}

impl Reservation {
    pub fn spend(mut self) {
        self.is_spent = true;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.table.with_state(|state| {
            let entry = state.live.get_mut(&self.serial)?;
            entry.reserved -= 1;
            entry.left = entry.left.map(|left| left + u64::from(!self.is_spent));
            let is_over = entry.left == Some(0) && entry.reserved == 0;
            is_over.then(|| state.end(self.serial, Spent))
        });
    }
}

impl ForkHook for Table {
    /// A child cannot serve its parent's tokens, and would hold their memory for as long as it lives.
    fn in_child(&self) {
        drop(try_lock(&self.state).map(|mut state| mem::take(&mut *state)));
    }
}

/// How tokens ended. Spent ones, the usual kind, take no room.
#[derive(Default)]
struct Endings {
    /// Runs of serials that ended alike, by their first: the one after their last, and how.
    runs: BTreeMap<u64, (u64, TokenFault)>,
    forgotten_below: u64,
}

impl Endings {
    fn note(&mut self, serial: u64, how: TokenFault) {
        match self.runs.range_mut(..serial).next_back() {
            _ if how == Spent => {}
            Some((_, run)) if *run == (serial, how) => run.0 += 1,
            _ => drop(self.runs.insert(serial, (serial + 1, how))),
        }
        if self.runs.len() > MAX_RUNS
            && let Some((_, (end, _))) = self.runs.pop_first()
        {
            self.forgotten_below = self.forgotten_below.max(end);
        }
    }

    fn of(&self, serial: u64) -> TokenFault {
        match self.runs.range(..=serial).next_back() {
            Some((_, &(end, how))) if serial < end => how,
            _ if serial < self.forgotten_below => Forgotten,
            _ => Spent,
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;
    use crate::listener::Place;
    use crate::token::protocol;
    use crate::token::service::Service;
    use crate::{Error, Options};

    #[test]
    fn a_redeemer_that_still_has_the_table_of_a_dropped_exporter_finds_its_token_orphaned() {
        let table = Table::new().unwrap();
        let (serial, secret) = table.insert(Message::default(), Terms::new());
        let token = Token::new(format::ExporterId::new().unwrap(), serial, secret, "".as_ref());
        table.clear();
        let reply = protocol::refusal(table.reserve(&token).err().unwrap(), "");
        let error = protocol::read_reply(reply).unwrap_err();
        assert!(matches!(error, Error::Token { fault: Orphaned, .. }), "{error}");
    }

    #[test]
    fn an_exporter_refuses_no_connection_while_its_tokens_can_still_be_redeemed() {
        let (table, name) =
            (Table::new().unwrap(), format::ExporterId::new().unwrap().socket_name());
        let listener = Options::new().listen_abstract(&name).unwrap();
        let service = Service::start(listener, table.clone(), Duration::ZERO).unwrap();
        let ending = table.with_state(|_| {
            let ending = std::thread::spawn(|| drop(service));
            std::thread::sleep(test_support::SHORT);
            Options::new().connect_until(Place::Abstract(&name), Duration::ZERO, false).unwrap();
            ending
        });
        ending.join().unwrap();
    }

    #[test]
    fn short_tokens_set_no_further_timers_for_a_long_one() {
        let table = Table::new().unwrap();
        let insert = |ttl| table.insert(Message::default(), Terms::new().ttl(Some(ttl)));
        insert(Duration::from_secs(3600));
        let timers = || table.with_state(|state| state.timers.len());
        for _ in 0..20 {
            insert(Duration::ZERO);
            test_support::eventually("the short token's timer has run", || timers() == 1);
        }
        // Each task that is set has a weak reference, beside the table's own and its fork hook's.
        test_support::eventually("one task is left", || Arc::weak_count(&table) == 3);
    }
}
