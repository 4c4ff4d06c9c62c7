//! Connections, through the public API and with real processes.

#[cfg(feature = "tokio")]
mod asynchronous;
mod backends;
mod broken_peers;
mod cameras;
mod containers;
mod costs;
mod crashes;
mod drivers;
mod events;
mod faulty_device;
mod forks;
mod identities;
mod in_flight;
mod kernels;
mod listeners;
mod messages;
mod orphans;
mod peers;
mod queue_devices;
mod queue_upkeep;
mod queues;
mod routes;
mod scale;
mod shared_queue_costs;
mod shared_queues;
mod shortages;
mod token_failures;
mod tokens;
mod topic_failures;
mod topics;
#[cfg(feature = "serde")]
mod typed;
mod users;
mod waiting;

fn main() {
    test_support::run(&[
        #[cfg(feature = "tokio")]
        asynchronous::TESTS,
        backends::TESTS,
        broken_peers::TESTS,
        cameras::TESTS,
        containers::TESTS,
        costs::TESTS,
        crashes::TESTS,
        drivers::TESTS,
        events::TESTS,
        forks::TESTS,
        identities::TESTS,
        in_flight::TESTS,
        kernels::TESTS,
        listeners::TESTS,
        messages::TESTS,
        orphans::TESTS,
        queue_devices::packet::cases::TESTS,
        queue_devices::shared::cases::TESTS,
        queue_upkeep::TESTS,
        queues::TESTS,
        routes::TESTS,
        scale::TESTS,
        shared_queue_costs::TESTS,
        shared_queues::TESTS,
        shortages::TESTS,
        token_failures::TESTS,
        tokens::TESTS,
        topic_failures::TESTS,
        topics::TESTS,
        #[cfg(feature = "serde")]
        typed::TESTS,
        users::TESTS,
        waiting::TESTS,
    ]);
}
