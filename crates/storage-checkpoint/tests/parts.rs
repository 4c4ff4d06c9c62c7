//! Loading slices, and loading in another dtype. The Python tests compare the rounding with torch's.

mod common;

use common::{bytes_on, opaque, pattern};
use storage_checkpoint::{Error, Loader, Slice, save};
use storage_core::{DType, Device, Pool, Tensor};
use tempfile::NamedTempFile;

fn saved(tensors: &[(&str, Tensor)]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    save(tensors.iter().cloned(), &file).unwrap();
    file
}

fn viewed(bytes: &[u8], dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::new(bytes_on(&Pool::host(), bytes).storage().clone(), dtype, shape).unwrap()
}

#[test]
fn slices_of_a_tensor_of_several_pieces_have_its_elements_on_any_device() {
    const SHAPE: [usize; 3] = [3, 401, 1001];
    let values = Vec::from_iter((0..SHAPE.iter().product()).map(|at: usize| at as f32));
    let file = saved(&[("w", Tensor::from_slice(&Pool::host(), &values, &SHAPE).unwrap())]);
    // Each has a start, an end and a step for each dimension.
    let cases = [
        [(0, 3, 1), (0, 401, 1), (0, 1001, 1)],
        [(1, 2, 1), (7, 300, 1), (0, 1001, 1)],
        [(0, 3, 1), (0, 401, 1), (3, 1000, 1)],
        [(0, 3, 2), (1, 401, 3), (250, 500, 1)],
        [(0, 3, 1), (1, 401, 5), (3, 1000, 1)],
        [(0, 3, 1), (0, 401, 1), (1, 1001, 2)],
        [(0, 3, 1), (0, 401, 100), (1000, 1001, 1)],
        [(0, 3, 1), (5, 5, 1), (0, 1001, 1)],
    ];
    let device = opaque::pool("sliced", |_| Ok(())).device();
    for case in cases {
        let [planes, rows, columns] = case.map(|(start, end, step)| (start..end).step_by(step));
        let shape = [planes.len(), rows.len(), columns.len()];
        let rows = planes.flat_map(|plane| rows.clone().map(move |row| plane * SHAPE[1] + row));
        let places = rows.flat_map(|row| columns.clone().map(move |it| row * SHAPE[2] + it));
        let expected = Vec::from_iter(places.map(|at| values[at]));
        let slices = case.map(|(a, b, c)| Slice::new(Some(a as _), Some(b as _), c as _));
        for device in [Device::CPU, device] {
            let loader = Loader::new().device(device).slices([("w", slices)]);
            let part = &loader.load(&file).unwrap().tensors["w"];
            assert!(part.shape() == shape && part.to_vec::<f32>().unwrap() == expected, "{case:?}");
            let part = &loader.dtype(DType::F64).load(&file).unwrap().tensors["w"];
            let widened = expected.iter().map(|&single| f64::from(single));
            assert!(widened.eq(part.to_vec::<f64>().unwrap()), "{case:?}");
        }
    }
}

#[test]
fn narrow_elements_are_sliced_between_bytes_only() {
    let bytes = pattern(12);
    let file = saved(&[("f4", viewed(&bytes, DType::F4, &[4, 6]))]);
    let load = |slices: [_; 2]| Loader::new().slices([("f4", slices)]).load(&file);
    let part = &load([1..3, 2..6]).unwrap().tensors["f4"];
    assert_eq!((part.shape(), part.as_bytes().unwrap()), (&[2, 4][..], &[5, 6, 8, 9][..]));
    for slices in [[0..4, 1..3], [0..4, 0..3]] {
        assert!(load(slices).unwrap_err().to_string().contains("cuts through a byte"));
    }
}

#[test]
fn a_wrong_slice_names_its_tensor_and_takes_no_memory() {
    let (file, pool) = (saved(&[("w", viewed(&pattern(6), DType::U8, &[2, 3]))]), Pool::host());
    let cases: [(&[Slice], _); 5] = [
        (&[Slice::ALL; 3], "3 subscripts for 2 dimensions"),
        (&[Slice::ELLIPSIS; 2], "more than one ellipsis"),
        (&[Slice::new(None, None, 0)], "its step is 0"),
        (&[Slice::index(2)], "index 2 is outside a dimension of 2"),
        (&[Slice::ALL, Slice::index(isize::MIN)], "is outside a dimension of 3"),
    ];
    for (slices, cause) in cases {
        let loader = Loader::new().pool(pool.clone()).slices([("w", slices.to_vec())]);
        let message = loader.load(&file).unwrap_err().to_string();
        assert!(message.contains(cause) && message.contains(r#""w" is uint8 [2, 3]"#), "{message}");
    }
    let typo = Loader::new().pool(pool.clone()).slices([("typo", [..])]);
    assert!(matches!(typo.load(&file), Err(Error::NoTensor { tensor, .. }) if tensor == "typo"));
    assert_eq!(pool.stats().reserved_bytes, 0);
    assert_eq!(typo.names(["w"]).load(&file).unwrap().nbytes(), 6);
}

#[test]
fn only_floating_point_tensors_are_converted_and_only_to_such_a_dtype() {
    use DType::{BF16, F8E4M3, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F16, F32, F64};
    let floats = [F16, BF16, F32, F64, F8E4M3, F8E5M2, F8E4M3Fnuz, F8E5M2Fnuz];
    let dtypes = DType::ALL.iter().filter(|&&dtype| dtype != DType::C128);
    let tensors = Vec::from_iter(dtypes.map(|&it| (it.name(), viewed(&pattern(32), it, &[4]))));
    let file = saved(&tensors);
    for &target in DType::ALL {
        let outcome = Loader::new().dtype(target).load(&file);
        if !floats.contains(&target) {
            assert!(outcome.unwrap_err().to_string().ends_with(&format!("not to {target}")));
            continue;
        }
        let loaded = outcome.unwrap().tensors;
        for (name, tensor) in &tensors {
            let dtype = if floats.contains(&tensor.dtype()) { target } else { tensor.dtype() };
            assert_eq!((loaded[*name].dtype(), loaded[*name].shape()), (dtype, &[4][..]));
            if dtype == tensor.dtype() {
                assert_eq!(loaded[*name].as_bytes().unwrap(), tensor.as_bytes().unwrap());
            }
        }
    }
}
