//! A token's exporter or redeemer is killed or stopped at each step of a hand-over.
//!
//! The test's process owns the block behind the token, so its pool shows when the token has ended.

mod exporter;
mod redeemer;

use std::panic::{AssertUnwindSafe, catch_unwind};

use storage_os::failpoints::plant;
use tensorlend::channel::Error;
use tensorlend::{Message, Redeemer, Terms, Token, TokenFault};
use test_support::{LONG, Link, assert_filled, eventually};

use crate::failpoints;
use crate::hook::{Fate, Point};
use crate::run::{BLOCK, Run, await_orders, run, try_everywhere};

test_support::tests![
    kills_of_an_exporter,
    stops_of_an_exporter,
    kills_of_a_redeemer,
    stops_of_a_redeemer,
    reuse_too_early_is_caught,
];

/// The first use opens a connection, and the later ones find it open.
const USES: usize = 3;

impl Run {
    /// Sums what `take` takes until the token has let go of its block. No use can come back then.
    fn take_the_rest(&self, mut take: impl FnMut() -> usize) -> usize {
        let mut taken = 0;
        eventually("the token has ended", || {
            taken += take();
            self.held_blocks() == 0
        });
        taken
    }
}

fn terms() -> Terms {
    Terms::new().uses(Some(USES as u64)).ttl(None)
}

fn take_token(link: &Link) -> Token {
    Token::from_bytes(&link.recv().0).unwrap()
}

/// Each tensor has the pattern of its position.
fn check(message: &Message) {
    assert!(!message.tensors.is_empty() && message.copied.is_empty(), "{message:?}");
    for (position, tensor) in message.tensors.iter().enumerate() {
        assert_filled(tensor.as_bytes(), position);
    }
}

fn redeem(redeemer: &Redeemer, token: &Token) -> Result<Message, TokenFault> {
    match redeemer.redeem(token, LONG) {
        Err(Error::Token { fault, .. }) => Err(fault),
        outcome => Ok(outcome.inspect(check).unwrap()),
    }
}

/// Redeems `token` until it is refused.
fn drain(redeemer: &Redeemer, token: &Token) -> (Vec<Message>, TokenFault) {
    let mut messages = Vec::new();
    loop {
        match redeem(redeemer, token) {
            Ok(message) => messages.push(message),
            Err(fault) => return (messages, fault),
        }
        assert!(messages.len() <= USES, "a use is doubled");
    }
}

fn kills_of_an_exporter() {
    try_everywhere(exporter::interrupt, &failpoints::of_exporters(), Fate::Killed);
}

fn stops_of_an_exporter() {
    try_everywhere(exporter::interrupt, &failpoints::of_exporters(), Fate::Stopped);
}

fn kills_of_a_redeemer() {
    try_everywhere(redeemer::interrupt, &failpoints::of_redeemers(), Fate::Killed);
}

fn stops_of_a_redeemer() {
    try_everywhere(redeemer::interrupt, &failpoints::of_redeemers(), Fate::Stopped);
}

fn reuse_too_early_is_caught() {
    let point = Some(Point { step: "token's request received", occurrence: 2 });
    let attempt = || run(exporter::interrupt, Fate::Killed, point).1;
    assert!(attempt());
    plant("reuse-early");
    assert!(catch_unwind(AssertUnwindSafe(attempt)).is_err(), "the run passed");
}
