//! Connections, through the public API and with real processes.

mod crashes;
mod forks;
mod peers;

fn main() {
    test_support::run(&[crashes::TESTS, forks::TESTS]);
}
