//! The semver check: each shipped crate's public API against its listing in `ci/api`.
//!
//! A listed line that is gone is a break. An addition can be one too, so the listing has a line for
//! each set that may not grow: a trait's required items, and an exhaustive type's parts.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::aarch64::{TARGET, Toolchain};
use crate::runner::{Runner, execute};
use crate::workspace::{FACADE, Workspace};

#[derive(clap::Args)]
pub struct Options {
    /// Records breaks too, for a release that is allowed to make them.
    #[arg(long)]
    allow_breaks: bool,
}

struct Listing {
    file: PathBuf,
    recorded: BTreeSet<String>,
    current: BTreeSet<String>,
}

pub fn check(runner: &mut Runner) -> Result<()> {
    for listing in listings(runner.workspace)? {
        runner.record(listing.is_kept().and_then(|()| listing.is_complete()));
    }
    Ok(())
}

/// `cargo xtask api`.
pub fn record(workspace: &Workspace, options: &Options) -> Result<()> {
    let listings = listings(workspace)?;
    if !options.allow_breaks {
        listings.iter().try_for_each(Listing::is_kept)?;
    }
    for Listing { file, current, .. } in listings {
        fs::write(file, current.into_iter().map(|line| line + "\n").collect::<String>())?;
    }
    Ok(())
}

impl Listing {
    fn is_kept(&self) -> Result<()> {
        let gone: String = self.recorded.difference(&self.current).map(indented).collect();
        ensure!(gone.is_empty(), "this breaks the API in {}:{gone}", self.file.display());
        Ok(())
    }

    /// New items must be recorded, or removing them later would not show as a break.
    fn is_complete(&self) -> Result<()> {
        let new: String = self.current.difference(&self.recorded).map(indented).collect();
        ensure!(new.is_empty(), "if these are to stay public, run `cargo xtask api`:{new}");
        Ok(())
    }
}

fn indented(line: &String) -> String {
    format!("\n  {line}")
}

/// Lists each API with the oldest supported Rust, since rustdoc's JSON and the auto traits change
/// with each release. Targeting aarch64 reuses the dependencies that the `aarch64` step checked.
fn listings(workspace: &Workspace) -> Result<Vec<Listing>> {
    let toolchain = Toolchain::install()?;
    // A wrapper sets `RUSTC_BOOTSTRAP` for rustdoc alone, since cargo would rerun build scripts.
    let rustdoc = workspace.scratch()?.join("rustdoc-json");
    let script = "RUSTC_BOOTSTRAP=1 exec \"$REAL_RUSTDOC\" -Zunstable-options --output-format=json";
    fs::write(&rustdoc, format!("#!/bin/sh\n{script} \"$@\"\n"))?;
    fs::set_permissions(&rustdoc, Permissions::from_mode(0o755))?;
    let mut doc = toolchain.apply(workspace, workspace.cargo("doc --no-deps --lib"))?;
    doc.args(workspace.shipped().map(|package| format!("--package={}", package.name)));
    let features = workspace.facade_features().into_iter();
    doc.args(features.map(|feature| format!("--features={FACADE}/{feature}")));
    execute(doc.env("RUSTDOC", rustdoc).env("REAL_RUSTDOC", toolchain.program("rustdoc")))?;

    let folder = Toolchain::target_directory(workspace)?.join(TARGET).join("doc");
    let listing = |package: &cargo_metadata::Package| {
        let file = workspace.root().join(format!("ci/api/{}.txt", package.name));
        let recorded = fs::read_to_string(&file).unwrap_or_default();
        let json = folder.join(package.name.replace('-', "_")).with_extension("json");
        let mut current = items(&json).with_context(|| format!("reading {}", json.display()))?;
        let features = package.features.iter().flat_map(|(name, turns_on)| {
            let others = turns_on.iter().filter(|it| package.features.contains_key(*it));
            others
                .map(move |other| format!("feature {name} has {other}"))
                .chain([format!("feature {name}")])
        });
        current.extend(features.filter(|line| !line.contains(TEST_FEATURE)));
        Ok(Listing { file, recorded: recorded.lines().map(Into::into).collect(), current })
    };
    workspace.shipped().map(listing).collect()
}

/// This feature is only for tests, so semver does not cover it.
const TEST_FEATURE: &str = "fault-injection";

fn items(json: &Path) -> Result<BTreeSet<String>> {
    let api = public_api::Builder::from_rustdoc_json(json).omit_blanket_impls(true).build()?;
    let own = json.file_stem().unwrap_or_default().to_string_lossy();
    let json: Value = serde_json::from_slice(&fs::read(json)?)?;
    let mut lines = BTreeSet::new();
    for item in api.items() {
        let line = without_foreign_modules(&item.to_string(), &own);
        if let Some(parts) = closed_set(&json["index"], item.id().0) {
            lines.insert(format!("{line} has exactly: {}", parts.join(", ")));
        }
        // Negative impls such as `!Send` are left out, since gaining an auto trait is not a break.
        let is_promise = !line.starts_with("impl") || !line.contains(" !core::");
        lines.extend((is_promise && !line.contains("core::Freeze")).then_some(line));
    }
    Ok(lines)
}

/// Drops the modules from the paths of other crates' types. rustdoc names the private module that
/// defines such a type, and moving the type to another one is not a break.
fn without_foreign_modules(line: &str, own: &str) -> String {
    let shorten = |word: &str| {
        let root = word.split("::").next().filter(|root| *root != own);
        let name = word
            .match_indices("::")
            .map(|(at, _)| &word[at..])
            .find(|rest| rest[2..].starts_with(char::is_uppercase));
        root.zip(name).map_or_else(|| word.into(), |(root, name)| format!("{root}{name}"))
    };
    line.split_inclusive(|c: char| !c.is_alphanumeric() && c != '_' && c != ':')
        .map(shorten)
        .collect()
}

/// The trait items, variants or fields that code must name to implement, match or build the item.
fn closed_set(index: &Value, id: u32) -> Option<Vec<&str>> {
    let item = &index[id.to_string()];
    if item["attrs"].as_array()?.iter().any(|attribute| attribute == "non_exhaustive") {
        return None;
    }
    let (kind, inner) = item["inner"].as_object()?.iter().next()?;
    let parts = match kind.as_str() {
        "trait" => &inner["items"],
        "enum" => &inner["variants"],
        "variant" => &inner["kind"]["struct"]["fields"],
        "struct" if inner["kind"]["plain"]["has_stripped_fields"] == false => {
            &inner["kind"]["plain"]["fields"]
        }
        _ => return None,
    };
    let parts = parts.as_array()?.iter().map(|id| &index[id.to_string()]);
    let required = parts.filter(|part| part["inner"]["function"]["has_body"] != true);
    let mut names: Vec<_> = required.filter_map(|part| part["name"].as_str()).collect();
    names.sort_unstable();
    Some(names)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_crates_own_paths_keep_their_modules() {
        let line = "pub fn own::a::B::c(&other::x::y::Z) -> core::option::Option<own::a::D>";
        let expected = "pub fn own::a::B::c(&other::Z) -> core::Option<own::a::D>";
        assert_eq!(without_foreign_modules(line, "own"), expected);
    }

    #[test]
    fn a_set_is_closed_unless_it_is_non_exhaustive_or_has_defaults() {
        let index = json!({
            "0": {"attrs": [], "inner": {"trait": {"items": [1, 2]}}},
            "1": {"name": "required", "inner": {"function": {"has_body": false}}},
            "2": {"name": "provided", "inner": {"function": {"has_body": true}}},
            "3": {"attrs": [], "inner": {"enum": {"variants": [5]}}},
            "4": {"attrs": ["non_exhaustive"], "inner": {"enum": {"variants": [5]}}},
            "5": {"name": "Only"},
        });
        let sets = [0, 3, 4].map(|id| closed_set(&index, id));
        assert_eq!(sets, [Some(vec!["required"]), Some(vec!["Only"]), None]);
    }
}
