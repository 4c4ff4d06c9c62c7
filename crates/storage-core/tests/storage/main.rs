//! Pools, tensors and handles, through the public API and with real processes.

mod forks;

fn main() {
    test_support::run(&[forks::TESTS]);
}
