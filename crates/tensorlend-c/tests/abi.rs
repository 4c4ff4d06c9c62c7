//! The header is the generated one, a program of version 1 still builds and runs, and so do
//! the cases that it lacks.

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use tempfile::TempDir;
use tensorlend::{DType, Pool, Tensor};

fn in_crate(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

fn text_of(path: &str) -> String {
    fs::read_to_string(in_crate(path)).unwrap()
}

#[test]
fn the_header_is_what_the_source_generates() {
    let config = cbindgen::Config::from_file(in_crate("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(in_crate("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);
    if env::var_os("TENSORLEND_TEST_RECORD").is_some() {
        fs::write(in_crate("include/tensorlend.h"), &generated).unwrap();
    }
    let is_current = generated == text_of("include/tensorlend.h").as_bytes();
    assert!(is_current, "run this test with TENSORLEND_TEST_RECORD=1, and commit the header");
}

/// A header's macros, typedefs, whole structs and prototypes, without comments or line breaks.
fn declarations(header: &str) -> BTreeSet<String> {
    let (mut all, mut current) = (BTreeSet::new(), Vec::new());
    for line in header.lines().map(|line| line.split("//").next().unwrap()) {
        if line.starts_with("#define") {
            all.insert(line.to_owned());
        } else if !line.starts_with('#') && !line.starts_with("extern") {
            current.extend(line.split_whitespace());
            let is_field = current.contains(&"{") && !current.contains(&"}");
            if line.ends_with(';') && !is_field {
                all.insert(current.split_off(0).join(" "));
            }
        }
    }
    all
}

#[test]
fn todays_header_has_every_declaration_of_version_1() {
    let today = declarations(&text_of("include/tensorlend.h"));
    let old = declarations(&text_of("tests/v1/tensorlend.h"));
    assert!(old.len() > 100, "{old:#?}");
    let gone: Vec<_> = old.difference(&today).filter(|it| !it.contains("API_VERSION")).collect();
    assert!(gone.is_empty(), "these are changed or gone: {gone:#?}");
}

#[test]
fn the_header_names_every_dtype() {
    let today = declarations(&text_of("include/tensorlend.h"));
    for dtype in DType::ALL {
        let line = format!("#define TL_{} {}", dtype.name().to_uppercase(), dtype.code());
        assert!(today.contains(&line), "the header lacks `{line}`");
    }
}

#[test]
fn the_client_of_version_1_calls_every_function_of_version_1() {
    let client = text_of("tests/v1/client.c");
    for declaration in declarations(&text_of("tests/v1/tensorlend.h")) {
        if let Some((before, _)) = declaration.split_once('(') {
            let name = before.rsplit([' ', '*']).next().unwrap();
            assert!(client.contains(&format!("{name}(")), "the client never calls {name}");
        }
    }
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} ended with {}:\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

/// Whether `test` must be skipped, which is then reported. gcc always has the sanitizer's runtime.
fn lacks_the_sanitizer(test: &str) -> bool {
    let mut cc = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("empty.c"), "int main(void) { return 0; }").unwrap();
    let output = cc.current_dir(&folder).args(["-fsanitize=address", "empty.c"]).output().unwrap();
    if !output.status.success() {
        println!("\nSKIP {test}: needs a C compiler with AddressSanitizer: install gcc");
    }
    !output.status.success()
}

/// A new folder with the library, `plugin` as npu.so, and `source` as the program `client`.
fn build(source: &str, plugin: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let library = env::current_exe().unwrap().with_file_name("libtensorlend_c.so");
    symlink(library, at("libtensorlend.so.1")).unwrap();
    let cc = |words: &str| {
        let mut command = Command::new(env::var_os("CC").unwrap_or("cc".into()));
        command.current_dir(&folder).args(words.split(' '));
        command
    };
    run(cc("-shared -fPIC -pthread -o npu.so -I")
        .arg(in_crate("../storage-privateuse/include"))
        .arg(in_crate(plugin)));
    run(cc("-std=gnu11 -g -Wall -Wextra -Werror -pthread -fsanitize=address -o client")
        .arg(in_crate(source))
        .args(["libtensorlend.so.1", "-Wl,-rpath,$ORIGIN"]));
    folder
}

#[test]
fn a_listener_closes_and_refused_calls_lose_nothing() {
    if lacks_the_sanitizer("a_listener_closes_and_refused_calls_lose_nothing") {
        return;
    }
    let folder = build("tests/edges.c", "tests/addressless_npu.c");
    assert_eq!(
        run(Command::new(folder.path().join("client")).current_dir(&folder)),
        "all passed\n"
    );
}

#[test]
fn the_client_of_version_1_runs_on_todays_library_under_addresssanitizer() {
    if lacks_the_sanitizer("the_client_of_version_1_runs_on_todays_library_under_addresssanitizer")
    {
        return;
    }
    let folder = build("tests/v1/client.c", "../storage-privateuse/examples/example_npu.c");
    let at = |name: &str| folder.path().join(name);
    let bias = Tensor::from_slice(&Pool::host(), &[1.0f32, 2.0], &[2]).unwrap();
    tensorlend::save([("bias", &bias)], at("model.safetensors")).unwrap();
    let _server = tensorlend::serve(at("model.safetensors"), at("model.sock")).unwrap();
    assert_eq!(run(Command::new(at("client")).current_dir(&folder)), "all passed\n");
}
