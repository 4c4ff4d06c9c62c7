//! `cargo xtask c-sdk`: the C library with its headers, build files and examples.

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cargo_metadata::Message;

use crate::runner::output_of;
use crate::workspace::Workspace;

/// The name that the crate's `build.rs` writes into the library.
const SONAME: &str = "libtensorlend.so.1";

/// Each file or folder of the checkout, and its place in the SDK.
const FILES: &[(&str, &str)] = &[
    ("LICENSE", "LICENSE"),
    ("crates/tensorlend-c/include", "include"),
    ("crates/tensorlend-c/lib", "lib"),
    ("crates/tensorlend-c/examples", "examples"),
    ("crates/storage-privateuse/include", "include"),
    ("crates/storage-privateuse/examples/example_npu.c", "examples/example_npu.c"),
];

#[derive(clap::Args)]
pub struct Options {
    /// The SDK's folder. Other files in it are left alone.
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Packs this build of tensorlend-c, and makes no release build.
    #[arg(long, value_name = "FILE")]
    library: Option<PathBuf>,
}

pub fn run(workspace: &Workspace, options: &Options) -> Result<()> {
    let library = options.library.clone().map_or_else(|| build(workspace), Ok)?;
    pack(workspace, &library, &options.out)
}

/// Makes a release build.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    // Cargo optimises across crates only if the shared library is the one thing that it builds.
    let words = "rustc --locked --release --package tensorlend-c --crate-type cdylib";
    let output = output_of(workspace.cargo(words).arg("--message-format=json-render-diagnostics"))?;
    let made = Message::parse_stream(output.as_bytes()).find_map(|message| match message {
        Ok(Message::CompilerArtifact(it)) if it.target.name == "tensorlend_c" => {
            it.filenames.into_iter().next()
        }
        _ => None,
    });
    Ok(made.context("cargo made no library")?.into())
}

pub fn pack(workspace: &Workspace, library: &Path, out: &Path) -> Result<()> {
    let binary = fs::read(library).with_context(|| format!("reading {}", library.display()))?;
    replace(&out.join("lib").join(SONAME), |path| fs::write(path, binary))?;
    replace(&out.join("lib/libtensorlend.so"), |path| symlink(SONAME, path))?;
    for (from, to) in FILES {
        let from = workspace.root().join(from);
        let entries = walkdir::WalkDir::new(&from).into_iter();
        for entry in entries.filter_entry(|it| it.file_name() != "__pycache__") {
            let source = entry?.into_path();
            if source.is_file() {
                let text = fs::read_to_string(&source)
                    .with_context(|| format!("reading {}", source.display()))?
                    .replace("@VERSION@", env!("CARGO_PKG_VERSION"));
                let mut target = out.join(to);
                target.extend(source.strip_prefix(&from)?);
                replace(&target, |path| fs::write(path, text))?;
            }
        }
    }
    Ok(())
}

/// Removes any old file first, since writing over a library would crash the programs that use it.
fn replace(path: &Path, make: impl FnOnce(&Path) -> std::io::Result<()>) -> Result<()> {
    let cleared = match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), fs::create_dir_all)
        }
        outcome => outcome,
    };
    cleared.and_then(|()| make(path)).with_context(|| format!("writing {}", path.display()))
}
