//! What the first release wrote, every later one must read; and what a later one writes, the first
//! must be able to read. The files in `v1`, and `old_reader.rs`, stand for that release: once it is
//! out they never change. `tokens-v1` and `old_token_reader.rs` do the same for the first release
//! that has tokens, and `shared-queue-v1` for the first that has shared queues.

mod abi;
mod capture;
mod files;
mod json;
mod old_reader;
mod old_token_reader;
mod samples;
mod shared_queue;
mod stored;
mod tokens;
mod topics;
mod wire;

fn main() {
    let all = [
        abi::TESTS,
        files::TESTS,
        json::TESTS,
        shared_queue::TESTS,
        tokens::TESTS,
        topics::TESTS,
        wire::TESTS,
    ];
    test_support::run(&all);
}
