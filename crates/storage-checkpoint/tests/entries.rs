//! Tensors at given offsets of files that are not safetensors.

mod common;

use common::{file, pattern};
use storage_checkpoint::{Entry, Error, Loader};
use storage_core::DType;

#[test]
fn entries_of_several_files_load_in_any_order_and_may_overlap() {
    let singles = [1.5f32, -2.0, 3.0].map(f32::to_le_bytes).concat();
    let (first, second) = (file(&pattern(100)), file(&[b"odd", &singles[..]].concat()));
    let entries = [
        ("late", DType::U8, 10, &first, 90),
        ("singles", DType::F32, 3, &second, 3),
        ("early", DType::U8, 95, &first, 1),
    ];
    let entries = entries.map(|(name, dtype, len, file, offset)| {
        Entry::at(name.into(), dtype, vec![len], file.path(), offset).unwrap()
    });
    let loader = Loader::new().dtype(DType::F64).slices([("singles", [1..])]);
    let tensors = loader.load_entries("both", entries.into()).unwrap().tensors;
    assert_eq!(tensors["late"].as_bytes().unwrap(), &pattern(100)[90..]);
    assert_eq!(tensors["early"].as_bytes().unwrap(), &pattern(96)[1..]);
    assert_eq!(tensors["singles"].as_slice::<f64>().unwrap(), [-2.0, 3.0]);
}

#[test]
fn an_entry_that_its_file_cannot_hold_is_refused() {
    let file = file(&pattern(100));
    let at = |shape, offset| Entry::at("w".into(), DType::U8, shape, file.path(), offset);
    let outcome = Loader::new().load_entries(&file, vec![at(vec![1 << 50], 1).unwrap()]);
    assert!(matches!(outcome, Err(Error::Truncated { size: 100, .. })), "{outcome:?}");
    for (shape, offset) in [(vec![2], u64::MAX), (vec![1 << 40, 1 << 40], 0), (vec![1; 65], 0)] {
        assert!(matches!(at(shape, offset), Err(Error::Malformed { .. })));
    }
}
