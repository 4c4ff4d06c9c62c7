//! A process kills itself at each step of the protocol in turn, and the survivors check
//! guarantees 1 to 5.
//!
//! An owner lends to the victim, which forwards to a witness, adds storage of its own, forks and
//! lets go. All three are real processes, and so is the victim's child.

mod failpoints;
mod hook;
mod listening;
mod owner;
mod run;
mod scenarios;
mod shared_queue;
mod tokens;
mod topics;
mod victim;
mod way;
mod witness;

fn main() {
    test_support::run(&[
        scenarios::TESTS,
        shared_queue::TESTS,
        tokens::TESTS,
        topics::TESTS,
        listening::TESTS,
    ]);
}
