//! Short seeded rounds on each kind of device, and proof that each check can fail.

use std::process::Command;

fn chaos(arguments: &str) -> (bool, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlend-chaos"));
    let output = command.args(arguments.split(' ')).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    (output.status.success(), text)
}

/// The number in the line of the summary that goes on with `words`.
fn count(text: &str, words: &str) -> u64 {
    let mut lines = text.lines().filter_map(|line| line.trim().split_once(' '));
    let line = lines.find(|(_, rest)| rest.starts_with(words));
    line.unwrap_or_else(|| panic!("no {words:?} in:\n{text}")).0.parse().unwrap()
}

/// Returns the output of a run that passed, and did every kind of work.
fn assert_passes(kills: u64, arguments: &str) -> String {
    let (passed, text) = chaos(&format!("--kills {kills} {arguments}"));
    assert!(passed, "{text}");
    assert_eq!(count(&text, "kills, with"), kills, "{text}");
    let queues = ["the packet", "bounded", "unbounded"].map(|it| format!("messages through {it}"));
    let others = ["stops", "forks", "messages over", "forwards", "memory files"];
    let tokens = ["tokens redeemed", "of them by another worker"];
    let topics = ["received by subscribers", "missed between"];
    for words in queues.iter().map(String::as_str).chain(others).chain(tokens).chain(topics) {
        assert!(count(&text, words) > 0, "no {words} in:\n{text}");
    }
    assert!(count(&text, "of them as copies") < count(&text, "tensors received") / 4, "{text}");
    text
}

fn assert_caught(fault: &str, words: &[&str]) {
    // Short timeouts save time, but on a busy machine they may expire at an earlier check. A
    // fault can also trip another check first, and one seed then tends to do so again.
    let mut texts = String::new();
    for options in [" --lost-after 1 --hang-after 2", "", " --seed 2", " --seed 3", " --seed 4"] {
        let (passed, text) = chaos(&format!("--kills 15 --plant {fault}{options}"));
        assert!(!passed, "{text}");
        if words.iter().all(|words| text.contains(words)) {
            return;
        }
        texts += &text;
    }
    panic!("no {words:?} in:\n{texts}");
}

#[test]
fn kills_on_the_host() {
    let text = assert_passes(150, "--seed 7");
    assert!(count(&text, "of them read after their sender was killed") > 0, "{text}");
    assert!(count(&text, "KiB of killed owners") > 0, "{text}");
    assert!(count(&text, "of them for what a killed worker's token") > 0, "{text}");
    assert!(count(&text, "restarts of a publisher") > 0, "{text}");
    for fault in ["spent", "expired", "revoked", "orphaned"] {
        assert!(count(&text, &format!("refused as {fault}")) > 0, "{text}");
    }
    assert!(text.contains("with 1024 descriptors") && !text.contains("as user 0 "), "{text}");
}

#[test]
fn kills_on_vulkan() {
    tensorlend::register_backends().unwrap();
    if "vulkan:0".parse::<tensorlend::Device>().unwrap().info().is_err() {
        return println!(
            "\nSKIP kills_on_vulkan: needs a Vulkan driver: install mesa-vulkan-drivers"
        );
    }
    assert_passes(30, "--device vulkan:0");
}

#[test]
fn kills_on_the_stand_in_for_a_discrete_gpu() {
    let text = assert_passes(30, "--device cuda:0 --stand-in");
    assert!(text.lines().last().unwrap().contains("stand-in (discrete), not a real GPU"), "{text}");
}

#[test]
fn kills_on_the_stand_in_for_an_orin() {
    assert_passes(30, "--stand-in orin");
}

#[test]
fn kills_on_the_stand_in_for_a_xavier() {
    assert_passes(30, "--stand-in xavier");
}

#[test]
fn cuda_without_a_driver_points_to_the_stand_in() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tensorlend-chaos"));
    command.args(["--device", "cuda:0"]).env("TENSORLEND_CUDA_LIBRARY", "absent.so");
    let output = command.output().unwrap();
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && error.contains("add `--stand-in`"), "{error}");
}

#[test]
fn reuse_under_a_holder_is_caught() {
    assert_caught("reuse-early", &["wrong bytes"]);
}

#[test]
fn a_hold_that_is_never_released_is_caught() {
    assert_caught("never-release", &["a leak: nobody holds anything"]);
}

#[test]
fn a_lost_last_message_is_caught() {
    assert_caught("lose-last", &["a lost message"]);
}

#[test]
fn a_connection_that_loses_everything_is_caught() {
    assert_caught("lose-all", &["a lost message"]);
}

#[test]
fn a_message_lost_in_the_queue_is_caught() {
    assert_caught("lose-queued", &["a lost message", "never left the packet queue"]);
}

#[test]
fn a_message_lost_in_a_shared_queue_is_caught() {
    assert_caught("lose-shared", &["a lost message", "never left SharedQueue"]);
}

#[test]
fn a_changed_payload_is_caught() {
    assert_caught("garble-shared", &["wrong bytes in the payload"]);
}

#[test]
fn a_message_that_comes_twice_is_caught() {
    assert_caught("repeat-shared", &["a duplicate"]);
}

#[test]
fn a_message_that_overtakes_another_is_caught() {
    assert_caught("reorder-shared", &["a wrong order"]);
}

#[test]
fn a_lost_place_is_caught() {
    assert_caught("lose-place", &["a lost place"]);
}

#[test]
fn a_wrong_count_of_unread_messages_is_caught() {
    assert_caught("miscount-unread", &["a wrong count"]);
}

#[test]
fn a_consumer_that_never_wakes_is_caught() {
    assert_caught("miss-wake", &["a hang"]);
}

#[test]
fn a_join_that_never_ends_is_caught() {
    assert_caught("forget-task", &["a hang", "in: join"]);
}

#[test]
fn an_empty_queue_that_keeps_pages_is_caught() {
    assert_caught("keep-queue-pages", &["a leak", "is empty, and takes"]);
}

#[test]
fn a_token_that_is_redeemed_too_often_is_caught() {
    assert_caught("add-use", &["a doubled use"]);
}

#[test]
fn a_lost_use_is_caught() {
    assert_caught("lose-use", &["a lost use"]);
}

#[test]
fn a_token_that_expires_early_is_caught() {
    assert_caught("expire-early", &["a wrong refusal", "expired"]);
}

#[test]
fn an_orphaned_token_of_a_living_exporter_is_caught() {
    assert_caught("orphan-tokens", &["a wrong refusal", "orphaned"]);
}

#[test]
fn a_changed_message_of_a_topic_is_caught() {
    assert_caught("garble-topic", &["from a topic: wrong bytes"]);
}

#[test]
fn a_message_that_a_topic_repeats_is_caught() {
    assert_caught("repeat-topic", &["a wrong order in a topic"]);
}

#[test]
fn a_missed_message_that_is_not_counted_is_caught() {
    assert_caught("forget-missed", &["a lost message", "went by"]);
}

#[test]
fn a_count_of_missed_messages_that_is_too_high_is_caught() {
    assert_caught("invent-missed", &["a wrong count of missed"]);
}

#[test]
fn a_subscriber_with_too_many_unread_messages_is_caught() {
    assert_caught("keep-more", &["too many unread"]);
}

#[test]
fn a_subscriber_that_never_wakes_is_caught() {
    assert_caught("miss-topic-wake", &["a hang: a subscriber"]);
}

#[test]
fn a_grant_that_is_never_revoked_is_caught() {
    assert_caught("never-revoke", &["a leak: nobody holds anything"]);
}

#[test]
fn a_dead_owners_page_that_nobody_holds_is_caught() {
    assert_caught("keep-pages", &["a leak: a killed owner's segment"]);
}

#[test]
fn a_stream_that_never_ends_is_caught() {
    assert_caught("miss-end", &["a hang", "does not see the end"]);
}

#[test]
fn a_leaked_descriptor_is_caught() {
    assert_caught("leak-descriptor", &["a leak", "descriptors, up from"]);
}

#[test]
fn leaked_heap_is_caught() {
    assert_caught("leak-heap", &["a leak", "bytes of heap"]);
}

#[test]
fn memory_that_outlives_its_holders_is_caught() {
    assert_caught("leak-memory", &["a leak: the kernel keeps"]);
}
