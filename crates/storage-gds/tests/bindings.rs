//! The cuFile bindings against the stand-in, which must behave as NVIDIA's library does.

mod contract;
#[allow(dead_code, unused_imports, reason = "the crate's own module, of which tests use a part")]
#[path = "../src/cufile/mod.rs"]
mod cufile;

fn prepare() {}

fn main() {
    cuda_sim::enter();
    test_support::run(&[contract::TESTS]);
}
