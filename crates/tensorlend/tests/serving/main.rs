//! `serve`, `attach` and `inspect`, through the real binary and real clients.

#[path = "../common/mod.rs"]
mod common;

mod clients;
mod command;
mod fixture;
mod listing;
mod protection;
mod reloading;
mod snapshots;
mod users;

fn main() {
    test_support::run(&[
        clients::TESTS,
        command::TESTS,
        listing::TESTS,
        protection::TESTS,
        reloading::TESTS,
        snapshots::TESTS,
        users::TESTS,
    ]);
}
