//! Connections, through the public API and with real processes.

mod backends;
mod broken_peers;
mod containers;
mod costs;
mod crashes;
mod forks;
mod listeners;
mod messages;
mod peers;
mod queues;
mod waiting;

fn main() {
    test_support::run(&[
        backends::TESTS,
        broken_peers::TESTS,
        containers::TESTS,
        costs::TESTS,
        crashes::TESTS,
        forks::TESTS,
        listeners::TESTS,
        messages::TESTS,
        queues::TESTS,
        waiting::TESTS,
    ]);
}
