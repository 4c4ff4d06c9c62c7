//! Bad files give one line that names the file and the cause.

mod common;

use common::{assert_refused, entry, file, framed, pattern};
use storage_checkpoint::{Error, Loader, MAX_HEADER_BYTES, MAX_TENSORS, load};
use storage_core::{Device, Pool};

fn good_file() -> Vec<u8> {
    let tensors = [entry("a", "F32", &[2, 2], 0, 16), entry("b", "F4", &[4], 16, 18)].join(",");
    framed(&format!(r#"{{"__metadata__":{{"k":"v"}},{tensors}}}"#), &pattern(18))
}

#[test]
fn what_is_not_a_file_is_named() {
    let folder = tempfile::tempdir().unwrap();
    assert_refused(folder.path().join("absent"), "No such file");
    assert_refused(&folder, "it has no *.safetensors");
    let pipe = folder.path().join("pipe");
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    assert_refused(pipe, "a pipe");
}

#[test]
fn other_formats_are_named() {
    let cases: [(&[u8], _); 9] = [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:24\nsize 5\n", "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08\0\0\0\0archive/data.pkl", "torch.save"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "pickle"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"GGUF\x03\0\0\0\x23\x01\0\0\0\0\0\0", "GGUF"),
        (br#"{"error":{"code":404}}"#, "JSON text"),
        (b"Entry not found", "does not start with"),
        (&[0; 4096], "does not start with"),
    ];
    for (bytes, cause) in cases {
        assert_refused(file(bytes), cause);
    }
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let bytes = good_file();
    for len in 2..bytes.len() {
        assert_refused(file(&bytes[..len]), &format!("truncated: it has {len} bytes"));
    }
}

#[test]
fn a_wrong_entry_is_named() {
    let good = entry("a", "U8", &[4], 0, 4);
    let beside = |other: String| format!("{good},{other}");
    let cases = [
        (entry("w", "F128", &[], 0, 16), r#""w" has the unknown dtype "F128""#),
        (entry("w", "F32", &[3], 0, 8), r#""w" is float32 [3], which takes 12 bytes"#),
        (entry("w", "U8", &[8], 8, 0), "offsets are 8 to 0"),
        (entry("w", "U8", &[8], usize::MAX - 8, usize::MAX), "its offsets are"),
        (entry("w", "F4", &[3], 0, 2), "not a whole number of bytes"),
        (entry("w", "F64", &[1 << 40, 1 << 40], 0, 8), "too large"),
        (entry("w", "F64", &[0, 1 << 40, 1 << 40], 0, 0), "too large"),
        (entry("w", "F64", &[1; 65], 0, 8), "65 dimensions"),
        (entry("w", "U8", &[1 << 50], 0, 1 << 50), "truncated"),
        (beside(entry("w", "U8", &[6], 2, 8)), r#""w" overlaps "a""#),
        (beside(entry("w", "U8", &[2], 6, 8)), r#""w" follows a gap of 2 bytes"#),
        (beside(entry("a", "U8", &[4], 4, 8)), r#""a" is listed twice"#),
        (good.clone(), "4 bytes follow the last tensor"),
        (r#""w":{"dtype":"U8"}"#.into(), r#""w" is wrong: missing field `shape`"#),
        (r#""__metadata__":{"step":1}"#.into(), r#""__metadata__" is wrong"#),
        (beside(String::new()), "not valid JSON"),
    ];
    for (entries, cause) in cases {
        assert_refused(file(&framed(&format!("{{{entries}}}"), &[0; 8])), cause);
    }
}

#[test]
fn a_changed_byte_is_refused_exactly_when_the_reference_reader_refuses_it() {
    for position in 0..good_file().len() {
        for byte in [0, b' ', b'9', b'-', b'"', b'}', 0xff] {
            let mut bytes = good_file();
            bytes[position] = byte;
            let is_valid = safetensors::SafeTensors::deserialize(&bytes).is_ok();
            assert_eq!(load(file(&bytes)).is_ok(), is_valid, "{}", bytes.escape_ascii());
        }
    }
}

#[test]
fn limits_are_stated() {
    let too_long = [&(MAX_HEADER_BYTES as u64 + 1).to_le_bytes()[..], b"{"].concat();
    assert_refused(file(&too_long), "limit of 100000000 bytes of header");
    let entries = r#""":["",[],[0,0]],"#.repeat(MAX_TENSORS + 1);
    assert_refused(file(&framed(&format!("{{{entries}"), &[])), "limit of 1000000 tensors");
}

#[test]
fn a_model_over_the_budget_takes_nothing() {
    let header = format!("{{{}}}", entry("w", "U8", &[1 << 20], 0, 1 << 20));
    let pool = Pool::builder(Device::CPU).budget(1 << 19).build().unwrap();
    let outcome = Loader::new().pool(pool.clone()).load(file(&framed(&header, &pattern(1 << 20))));
    assert!(matches!(
        outcome,
        Err(Error::Storage { cause: storage_core::Error::Budget { .. }, .. })
    ));
    assert_eq!(pool.stats().reserved_bytes, 0);
}
