//! Pools, tensors and handles, through the public API and with real processes.

mod adoption;
mod aliasing;
#[cfg(feature = "ndarray")]
mod arrays;
mod cgroups;
mod forks;
mod handles;
mod kernels;
mod orphans;
mod pools;
mod scale;
mod sizes;
mod tensors;
mod views;

fn main() {
    test_support::run(&[
        adoption::TESTS,
        aliasing::TESTS,
        #[cfg(feature = "ndarray")]
        arrays::TESTS,
        cgroups::TESTS,
        forks::TESTS,
        handles::TESTS,
        kernels::TESTS,
        orphans::TESTS,
        pools::TESTS,
        scale::TESTS,
        sizes::TESTS,
        tensors::TESTS,
        views::TESTS,
    ]);
}
