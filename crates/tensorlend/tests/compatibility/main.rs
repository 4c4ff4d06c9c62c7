//! What the first release wrote, every later one must read; and what a later one writes, the first
//! must be able to read. The files in `v1`, and `old_reader.rs`, stand for that release: once it is
//! out they never change.

mod abi;
mod capture;
mod files;
mod json;
mod old_reader;
mod samples;
mod stored;
mod wire;

fn main() {
    test_support::run(&[abi::TESTS, files::TESTS, json::TESTS, wire::TESTS]);
}
