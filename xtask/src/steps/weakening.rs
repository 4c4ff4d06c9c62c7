//! Mutation testing of the loom models: in a copy of the workspace, each atomic ordering of each
//! protocol is weakened in turn, and one of that protocol's models must then fail.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::loom;
use crate::runner::{Runner, execute, output_of};
use crate::system::lock;
use crate::workspace::Workspace;

/// Each protocol's package, the module that has its `models`, and its file.
const PROTOCOLS: [(&str, &str, &str); 4] = [
    ("storage-core", "ledger", "src/ledger/counts.rs"),
    ("storage-channel", "ring", "src/ring/protocol.rs"),
    ("storage-channel", "ring", "src/ring/claims.rs"),
    ("storage-channel", "queue", "src/queue/order.rs"),
];

/// A comment with these words and a reason exempts the next line that has an ordering.
const EXEMPTION: &str = "Not modelled:";

const STRONG: [&str; 4] = ["SeqCst", "AcqRel", "Acquire", "Release"];

/// A source file with the orderings of one line weakened.
struct Mutant {
    line: usize,
    code: String,
    source: String,
}

pub fn check(runner: &mut Runner) -> Result<()> {
    let workspace = runner.workspace;
    let copy = workspace.scratch()?.join("weakened");
    copy_sources(workspace, &copy)?;
    // Copying the `loom` step's target directory reuses its dependencies. The copied sources are
    // newer, so cargo still rebuilds them.
    let (built, target) = (loom::target_directory(workspace)?, copy.with_extension("target"));
    if built.exists() && !target.exists() {
        let _turn = lock(&built)?;
        execute(std::process::Command::new("cp").arg("-a").arg(built).arg(target))?;
    }
    for (package, module, file) in PROTOCOLS {
        let path = copy.join("crates").join(package).join(file);
        let original = fs::read_to_string(&path).with_context(|| format!("reading {file}"))?;
        let models_pass = || models_pass(workspace, &copy, package, module);
        ensure!(models_pass()?, "the {module}'s models fail as they are");
        let mutants = mutants(&original);
        ensure!(!mutants.is_empty(), "{file} has no ordering to weaken");
        for Mutant { line, code, source } in mutants {
            fs::write(&path, source)?;
            let weakening = format!("{package}/{file}:{line} as `{code}`");
            runner.record(models_pass().and_then(|pass| {
                ensure!(!pass, "no model fails with {weakening}");
                println!("caught {weakening}");
                Ok(())
            }));
        }
        fs::write(&path, original)?;
    }
    Ok(())
}

fn copy_sources(workspace: &Workspace, to: &Path) -> Result<()> {
    let _ = fs::remove_dir_all(to);
    let mut git = std::process::Command::new("git");
    git.current_dir(workspace.root()).args(["ls-files", "-z", "-co", "--exclude-standard"]);
    for file in output_of(&mut git)?.split('\0') {
        let (from, to) = (workspace.root().join(file), to.join(file));
        if let (true, Some(directory)) = (from.is_file(), to.parent()) {
            fs::create_dir_all(directory)?;
            fs::copy(from, &to)?;
        }
    }
    Ok(())
}

/// Returns an error if the copy does not build, since that must not count as a caught mutant.
fn models_pass(workspace: &Workspace, copy: &Path, package: &str, module: &str) -> Result<bool> {
    let mut command =
        loom::cargo(workspace, &format!("test --lib {module}::models::"), &[package])?;
    // In a shared target directory, cargo would mistake the copy's builds for the original's.
    command.current_dir(copy).env("CARGO_TARGET_DIR", copy.with_extension("target"));
    let output = command.env("RUST_BACKTRACE", "0").env("CARGO_INCREMENTAL", "1").output()?;
    let has_run = String::from_utf8_lossy(&output.stdout).contains("running ");
    ensure!(has_run, "the copy does not build:\n{}", String::from_utf8_lossy(&output.stderr));
    Ok(output.status.success())
}

fn mutants(source: &str) -> Vec<Mutant> {
    let lines: Vec<_> = source.lines().collect();
    let (mut mutants, mut is_exempt) = (Vec::new(), false);
    for (index, line) in lines.iter().enumerate() {
        let (code, comment) = line.split_once("//").unwrap_or((line, ""));
        is_exempt |= comment.contains(EXEMPTION);
        let Some(weaker) = weaken(code) else { continue };
        if !std::mem::take(&mut is_exempt) {
            let source =
                [&lines[..index], &[weaker.as_str()], &lines[index + 1..]].concat().join("\n");
            // The file may not import the weaker ordering.
            let source = source + "\nuse std::sync::atomic::Ordering::*;\n";
            mutants.push(Mutant { line: index + 1, code: weaker.trim().to_owned(), source });
        }
    }
    mutants
}

fn weaken(code: &str) -> Option<String> {
    // A fence cannot be `Relaxed`, so a `SeqCst` fence becomes `AcqRel` and any other is removed.
    if code.trim_start().starts_with("fence(") {
        return Some(if code.contains("SeqCst") { "fence(AcqRel);" } else { "();" }.to_owned());
    }
    let weaker =
        STRONG.iter().fold(code.to_owned(), |code, strong| code.replace(strong, "Relaxed"));
    (weaker != code && !code.trim_start().starts_with("use ")).then_some(weaker)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn weakens_each_line_of_code_that_is_not_exempt() {
        let source = [
            "use std::sync::atomic::Ordering::{Acquire, Release};",
            "// Release: publishes.",
            "word.store(1, Release);",
            "// Not modelled: loom has no fork.",
            "word.fetch_add(1, SeqCst);",
            "fence(SeqCst);",
            "fence(Acquire);",
        ];
        let mutants = mutants(&source.join("\n"));
        let found: Vec<_> = mutants.iter().map(|mutant| (mutant.line, &*mutant.code)).collect();
        assert_eq!(found, [(3, "word.store(1, Relaxed);"), (6, "fence(AcqRel);"), (7, "();")]);
        assert!(mutants[1].source.contains("word.store(1, Release);"));
    }
}
