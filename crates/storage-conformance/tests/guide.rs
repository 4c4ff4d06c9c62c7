//! The back end in the vendor's guide builds outside the workspace and passes the suite.

use std::fs;
use std::os::unix;
use std::path::Path;
use std::process::Command;

/// The code block whose first line is a comment with `name`.
fn listing<'a>(guide: &'a str, name: &str) -> &'a str {
    let mut blocks = guide.split("```").skip(1).step_by(2);
    let block = blocks.find(|block| block.lines().nth(1).is_some_and(|line| line.ends_with(name)));
    block.unwrap_or_else(|| panic!("the guide has no {name}")).split_once('\n').unwrap().1
}

#[test]
fn the_guides_back_end_passes_from_outside_the_workspace() {
    let repository = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").canonicalize().unwrap();
    let guide = fs::read_to_string(repository.join("docs/vendor.md")).unwrap();
    let outside = tempfile::tempdir().unwrap();
    unix::fs::symlink(&repository, outside.path().join("tensorlend")).unwrap();
    let package = outside.path().join("acme");
    let mut lines = 0;
    for name in ["Cargo.toml", "src/lib.rs", "tests/conformance.rs"] {
        let (path, text) = (package.join(name), listing(&guide, name));
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
        lines += text.lines().count();
    }
    assert!(lines < 150, "the example has grown to {lines} lines");

    // The workspace's versions have been downloaded already.
    fs::copy(repository.join("Cargo.lock"), package.join("Cargo.lock")).unwrap();
    let output = Command::new(env!("CARGO"))
        .args(["test", "--offline", "--test", "conformance"])
        .current_dir(package)
        .env("CARGO_TARGET_DIR", Path::new(env!("CARGO_TARGET_TMPDIR")).join("guide"))
        .env("CARGO_PROFILE_DEV_DEBUG", "false")
        .env("CARGO_INCREMENTAL", "0")
        .output()
        .unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    assert!(output.status.success() && !stderr.contains("warning"), "{stdout}\n{stderr}");
    assert!(stdout.contains("acme::forwarding_makes_no_copy"), "the suite did not run:\n{stdout}");
}
