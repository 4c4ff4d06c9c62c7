//! The files of version 1.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use crate::capture::{self, Packet};

pub fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/compatibility/v1").join(name)
}

pub fn text(name: &str) -> String {
    fs::read_to_string(path(name)).unwrap()
}

/// Whether each test first stores what is written today, for a version that is not yet out.
pub fn is_recording() -> bool {
    env::var_os("TENSORLEND_TEST_RECORD").is_some()
}

pub fn record(name: &str, packets: &[Packet]) {
    let mut text = String::new();
    capture::to_text(packets, "", &mut text);
    fs::write(path(name), text).unwrap();
}

/// The bytes in a file of token format version 1.
pub fn of_tokens(name: &str) -> Vec<u8> {
    from_hex(&fs::read_to_string(path("").with_file_name("tokens-v1").join(name)).unwrap())
}

/// Pairs of digits, with a comment after `#` on any line.
pub fn from_hex(text: &str) -> Vec<u8> {
    let pairs = text.lines().flat_map(|line| line.split('#').next().unwrap().split_whitespace());
    pairs.map(|pair| u8::from_str_radix(pair, 16).unwrap()).collect()
}

/// Builds the plug-in of version 1 against the header in `include`.
pub fn compile_plugin(include: &Path) -> PathBuf {
    let library = env::current_dir().unwrap().join("libold.so");
    let output = Command::new(env::var_os("CC").unwrap_or("cc".into()))
        .args(["-shared", "-fPIC", "-Wall", "-Werror", "-I"])
        .args([include, &path("plugin.c"), "-o".as_ref(), &library])
        .output()
        .expect("these tests need a C compiler");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    library
}

/// Registers the device `old:0`, as a vendor built it with the first header.
#[allow(unsafe_code, reason = "loads a plug-in")]
pub fn old_device() -> tensorlend::Device {
    // SAFETY: the plug-in keeps version 1 of the ABI.
    let plugin = unsafe { tensorlend::privateuse::load_plugin(compile_plugin(&path(""))) };
    plugin.unwrap().name.parse().unwrap()
}
