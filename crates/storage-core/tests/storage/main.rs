//! Pools, tensors and handles, through the public API and with real processes.

mod adoption;
mod forks;
mod handles;
mod pools;
mod scale;
mod tensors;

fn main() {
    test_support::run(&[
        adoption::TESTS,
        forks::TESTS,
        handles::TESTS,
        pools::TESTS,
        scale::TESTS,
        tensors::TESTS,
    ]);
}
