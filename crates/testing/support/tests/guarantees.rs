//! Every guarantee of the manual has tests in `guarantees.md` beside this file, and they exist.

use std::fs;
use std::path::{Path, PathBuf};

struct Row {
    guarantee: String,
    file: PathBuf,
    tests: Vec<String>,
}

fn this_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests")
}

/// The rows of the table in `guarantees.md`.
fn rows() -> Vec<Row> {
    let list = fs::read_to_string(this_folder().join("guarantees.md")).unwrap();
    let row = |line: &str| {
        let cells: Vec<_> = line.split('|').skip(1).map(str::trim).collect();
        Row {
            guarantee: cells[0].into(),
            file: this_folder().join(cells[1].split(['(', ')']).nth(1).unwrap()),
            tests: cells[2].split(", ").map(|name| name.trim_matches('`').to_owned()).collect(),
        }
    };
    list.lines().filter(|line| line.starts_with('|')).skip(2).map(row).collect()
}

/// The numbers of the guarantees, which the manual states as `1. **Name.**`.
fn guarantees() -> Vec<String> {
    let page = fs::read_to_string(this_folder().join("../../../../docs/guarantees.md")).unwrap();
    let starts = page.lines().filter_map(|line| Some(line.split_once(". **")?.0));
    starts.filter(|start| start.parse::<u32>().is_ok()).map(str::to_owned).collect()
}

/// Whether `file` defines `name`, and it is marked as a test or listed there or by its parent.
fn is_test(file: &Path, name: &str) -> bool {
    let read = |path: &Path| fs::read_to_string(path).unwrap_or_default();
    let (source, parent) = (read(file), read(&file.with_file_name("mod.rs")));
    let list = source.split("tests![").nth(1).and_then(|rest| rest.split(']').next());
    source.contains(&format!("fn {name}("))
        && (source.contains(&format!("#[test]\nfn {name}("))
            || list.is_some_and(|list| list.split(',').any(|listed| listed.trim() == name))
            || [",", "]"].iter().any(|end| parent.contains(&format!("::{name}{end}"))))
}

#[test]
fn every_named_test_exists() {
    for Row { file, tests, .. } in rows() {
        for name in tests {
            assert!(is_test(&file, &name), "{} has no test {name}", file.display());
        }
    }
}

#[test]
fn a_helper_or_a_part_of_a_name_is_no_test() {
    let this = this_folder().join("guarantees.rs");
    assert!(is_test(&this, "every_named_test_exists"));
    assert!(!is_test(&this, "rows") && !is_test(&this, "every_named_test"));
}

#[test]
fn every_guarantee_has_tests_of_its_own() {
    let (guarantees, rows) = (guarantees(), rows());
    assert_eq!(guarantees.len(), 12);
    for number in guarantees {
        assert!(rows.iter().any(|row| row.guarantee == number), "no test of guarantee {number}");
    }
}
