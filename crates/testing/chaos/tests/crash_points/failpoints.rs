//! The failpoints of the library, read from its source so that a new one cannot be left out.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::LazyLock;

/// The name that a call of `failpoint` passes.
pub type Step = &'static str;

/// Every failpoint, in the same order in every process.
pub static ALL: LazyLock<Vec<Step>> = LazyLock::new(|| {
    let names = find(|_| true);
    // A report names a step by one byte, and keeps the last value for the end of the script.
    assert!(names.len() < usize::from(u8::MAX), "found {} failpoints", names.len());
    names
});

/// The failpoints that only a shared queue has.
pub fn of_shared_queues() -> Vec<Step> {
    find(is_of_shared_queues)
}

/// The failpoints that only a token's redeemer has.
pub fn of_redeemers() -> Vec<Step> {
    find(|file| is_of_tokens(file) && file.ends_with("redeemer.rs"))
}

/// The other failpoints of tokens.
pub fn of_exporters() -> Vec<Step> {
    find(|file| is_of_tokens(file) && !file.ends_with("redeemer.rs"))
}

/// The failpoints that only a topic's subscriber has.
pub fn of_subscribers() -> Vec<Step> {
    find(|file| file.ends_with("subscription.rs"))
}

/// The other failpoints of topics.
pub fn of_publishers() -> Vec<Step> {
    find(|file| !file.ends_with("subscription.rs")).into_iter().filter(is_of_topics).collect()
}

/// The failpoints of everything else. A few names are in two lists.
pub fn of_the_rest() -> Vec<Step> {
    let steps = find(|file| !is_of_shared_queues(file) && !is_of_tokens(file));
    steps.into_iter().filter(|step| !is_of_topics(step)).collect()
}

fn is_of_topics(step: &Step) -> bool {
    step.starts_with("topic's")
}

fn is_of_tokens(file: &Path) -> bool {
    file.parent().is_some_and(|it| it.ends_with("token"))
}

fn is_of_shared_queues(file: &Path) -> bool {
    file.ends_with("parked_lease.rs") || file.parent().is_some_and(|it| it.ends_with("queue"))
}

fn find(is_wanted: fn(&Path) -> bool) -> Vec<Step> {
    let mut names = BTreeSet::new();
    for package in ["storage-core", "storage-channel"] {
        let crates = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        collect(&crates.join(package).join("src"), is_wanted, &mut names);
    }
    assert!(!names.is_empty(), "found no failpoint");
    names.into_iter().collect()
}

fn collect(path: &Path, is_wanted: fn(&Path) -> bool, names: &mut BTreeSet<Step>) {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap();
        entries.for_each(|entry| collect(&entry.unwrap().path(), is_wanted, names));
    } else if is_wanted(path) {
        let calls = fs::read_to_string(path).unwrap().leak().split("failpoint(\"").skip(1);
        names.extend(calls.map(|rest| rest.split_once('"').unwrap().0));
    }
}

pub fn index_of(step: Step) -> usize {
    ALL.iter().position(|&known| known == step).expect("a failpoint's name is a literal")
}
