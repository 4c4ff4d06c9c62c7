//! A short seeded round, and proof that the checks can fail.

use std::process::Command;

fn chaos(arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlend-chaos"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success(), text)
}

fn assert_caught(fault: &str, words: &str) {
    let (passed, text) = chaos(&format!("--kills 40 --plant {fault}"));
    assert!(!passed && text.contains(words), "{text}");
}

#[test]
fn random_kills_leave_no_wrong_byte_lost_message_leak_or_hang() {
    let (passed, text) = chaos("--kills 150 --seed 7");
    assert!(passed && text.contains("150 kills"), "{text}");
}

#[test]
fn reuse_under_a_holder_is_caught() {
    assert_caught("early-reuse", "wrong bytes");
}

#[test]
fn a_hold_that_is_never_released_is_caught() {
    assert_caught("leak", "a leak");
}

#[test]
fn a_lost_message_is_caught() {
    assert_caught("lost-message", "a lost message");
}
