//! Builds plug-ins with the C compiler.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Compiles `source` to `lib<name>.so`, which appears whole even if tests race to build it.
pub fn compile(name: &str, source: &Path) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let scratch = tempfile::tempdir_in(folder).unwrap();
    let draft = scratch.path().join("draft.so");
    let output = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-shared", "-fPIC", "-pthread", "-Wall", "-Werror"])
        .arg(format!("-I{CRATE}/include"))
        .args([source, "-o".as_ref(), &draft])
        .output()
        .expect("these tests need a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let library = folder.join(format!("lib{name}.so"));
    std::fs::rename(draft, &library).unwrap();
    library
}

pub fn example_source() -> PathBuf {
    Path::new(CRATE).join("examples/example_npu.c")
}
