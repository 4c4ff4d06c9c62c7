//! `serve`, `attach` and `inspect`, through the real binary and real clients.

#[path = "../common/mod.rs"]
mod common;

mod clients;
mod command;
mod fixture;
mod protection;
mod users;

fn main() {
    test_support::run(&[clients::TESTS, command::TESTS, protection::TESTS, users::TESTS]);
}
