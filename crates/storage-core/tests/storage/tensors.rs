//! Storages and the views of them, within one process.

use storage_core::{DType, Device, Error, Pool, Sharing, Storage, Stream, Tensor};
use test_support::*;

tests![
    reads_and_writes_stay_inside_the_storage,
    frozen_storage_has_a_slice_and_writable_storage_has_writes,
    every_storage_has_its_own_identity_even_an_empty_one,
    host_storage_has_no_streams_and_no_route,
    a_contiguous_tensor_describes_itself,
    scalars_and_empty_tensors_are_tensors,
    views_that_leave_the_storage_or_overflow_are_refused,
    every_small_strided_view_reads_what_its_indices_say_or_is_refused,
    dtypes_narrower_than_a_byte_are_measured_in_bits,
    every_dtype_is_found_by_its_name_and_its_code,
];

/// The numbers from 0 to 23, as `I32`.
fn counting() -> Storage {
    let values: Vec<i32> = (0..24).collect();
    Tensor::from_slice(&Pool::host(), &values, &[24]).unwrap().storage().clone()
}

fn reads_and_writes_stay_inside_the_storage() {
    let mut storage = Pool::host().allocate(10).unwrap();
    storage.write(0, b"0123456789").unwrap();
    storage.write(10, b"").unwrap();
    assert_fails!(storage.write(8, b"abc"), Error::OutOfBounds { offset: 8, len: 3, size: 10, .. });
    assert_fails!(storage.write(usize::MAX, b"ab"), Error::OutOfBounds { .. });
    assert_fails!(storage.read(11, &mut []), Error::OutOfBounds { .. });
    let mut part = [0; 3];
    storage.read(7, &mut part).unwrap();
    assert_eq!((&part, storage.as_slice().unwrap()), (b"789", &b"0123456789"[..]));
}

fn frozen_storage_has_a_slice_and_writable_storage_has_writes() {
    let pool = Pool::host();
    let frozen = filled(&pool, 8, 1);
    assert_eq!(frozen.sharing(), Sharing::Frozen);
    assert_fails!(frozen.write(0, b"x"), Error::Frozen);

    let writable = pool.allocate(2).unwrap().share_writable();
    assert_fails!(writable.as_slice(), Error::NotFrozen);
    assert_fails!(Tensor::from(writable.clone()).as_bytes(), Error::NotFrozen);
    writable.clone().write(0, b"ok").unwrap();
    assert_eq!(Tensor::from(writable).to_vec::<u8>().unwrap(), b"ok");
}

fn every_storage_has_its_own_identity_even_an_empty_one() {
    let pool = Pool::host();
    let [one, other] = [(); 2].map(|()| pool.allocate(0).unwrap().freeze());
    assert!(one.is_empty() && one.as_slice().unwrap().is_empty());
    assert_eq!(one.id(), one.clone().id());
    assert_ne!(one.id(), other.id());
}

fn host_storage_has_no_streams_and_no_route() {
    let storage = counting();
    storage.record_stream(Stream::DEFAULT);
    storage.synchronize().unwrap();
    assert!(storage.streams().unwrap().is_empty());
    assert_eq!((storage.device(), storage.route()), (Device::CPU, None));
    assert_eq!("cpu".parse::<Device>().unwrap(), Device::CPU);
    assert_fails!("abacus:0".parse::<Device>(), Error::NoDevice { .. }, "abacus");
}

fn a_contiguous_tensor_describes_itself() {
    let tensor = Tensor::new(counting(), DType::I32, &[2, 3, 2]).unwrap();
    assert_eq!((tensor.shape(), tensor.strides()), (&[2, 3, 2][..], &[6, 2, 1][..]));
    assert_eq!((tensor.numel(), tensor.nbytes(), tensor.span()), (12, 48, 0..48));
    assert_eq!(tensor.as_slice::<i32>().unwrap(), Vec::from_iter(0..12));
    assert_fails!(tensor.as_slice::<f32>(), Error::Invalid { .. }, "int32", "float32");
    assert_fails!(tensor.to_vec::<u32>(), Error::Invalid { .. });
    assert_fails!(tensor.read(&mut [0; 47]), Error::Invalid { what: "buffer", .. });
    assert_fails!(Tensor::from_slice(&Pool::host(), &[1u8, 2], &[3]), Error::Invalid { .. });
}

fn scalars_and_empty_tensors_are_tensors() {
    let scalar = Tensor::strided(counting(), DType::I32, &[], &[], 23).unwrap();
    assert_eq!(scalar.as_slice::<i32>().unwrap(), [23]);
    let empty = Tensor::strided(counting(), DType::I32, &[3, 0], &[1000, 7], 5000).unwrap();
    assert!(empty.is_contiguous() && empty.to_vec::<i32>().unwrap().is_empty());
    assert_eq!(empty.copy_to(&Pool::host()).unwrap().shape(), [3, 0]);
}

fn views_that_leave_the_storage_or_overflow_are_refused() {
    let huge = 1 << 62;
    let views: [(&[usize], &[usize], usize); 10] = [
        (&[25], &[1], 0),
        (&[24], &[1], 1),
        (&[], &[], 24),
        (&[2, 2], &[23, 1], 0),
        (&[5], &[huge], 0),
        (&[1], &[1], huge),
        (&[2], &[usize::MAX], 1),
        (&[1 << 32, 1 << 32], &[0, 0], 0),
        (&[2, 2], &[1], 0),
        (&[1; 65], &[1; 65], 0),
    ];
    for (shape, strides, offset) in views {
        let view = Tensor::strided(counting(), DType::I32, shape, strides, offset);
        assert_fails!(view, Error::Invalid { what: "tensor", .. });
    }
    assert_fails!(Tensor::new(counting(), DType::U8, &[huge, 4]), Error::Invalid { .. });
    Tensor::new(counting(), DType::I32, &[1; Tensor::MAX_RANK]).unwrap();
}

fn every_small_strided_view_reads_what_its_indices_say_or_is_refused() {
    let (storage, pool) = (counting(), Pool::host());
    let triples = |of: [usize; 4]| (0..64).map(move |n| [of[n % 4], of[n / 4 % 4], of[n / 16]]);
    for shape in triples([0, 1, 2, 3]) {
        for (strides, offset) in triples([0, 1, 3, 9]).flat_map(|each| [(each, 0), (each, 5)]) {
            let position = |n: usize| {
                let index = [n / shape[2] / shape[1], n / shape[2] % shape[1], n % shape[2]];
                (offset + (0..3).map(|dim| index[dim] * strides[dim]).sum::<usize>()) as i32
            };
            let expected: Vec<_> = (0..shape.iter().product()).map(position).collect();
            let view = Tensor::strided(storage.clone(), DType::I32, &shape, &strides, offset);
            assert_eq!(view.is_ok(), expected.iter().all(|&at| at < 24), "{view:?}");
            let Ok(view) = view else { continue };
            assert_eq!(view.to_vec::<i32>().unwrap(), expected, "{view:?}");
            assert_eq!(view.copy_to(&pool).unwrap().as_slice::<i32>().unwrap(), expected);
            let is_run = expected.windows(2).all(|pair| pair[1] == pair[0] + 1);
            assert_eq!((view.is_contiguous(), view.as_bytes().is_ok()), (is_run, is_run));
        }
    }
}

fn dtypes_narrower_than_a_byte_are_measured_in_bits() {
    let storage = filled(&Pool::host(), 3, 1);
    assert_eq!(Tensor::new(storage.clone(), DType::F6E2M3, &[4]).unwrap().nbytes(), 3);
    assert_eq!(Tensor::new(storage.clone(), DType::F4, &[5]).unwrap().span(), 0..3);
    assert_fails!(Tensor::new(storage.clone(), DType::F4, &[7]), Error::Invalid { .. });
    let mid_byte = Tensor::strided(storage, DType::F4, &[2], &[1], 1).unwrap();
    assert_fails!(mid_byte.read(&mut [0]), Error::Invalid { .. }, "float4");
}

fn every_dtype_is_found_by_its_name_and_its_code() {
    for &dtype in DType::ALL {
        assert_eq!(dtype.to_string().parse::<DType>().unwrap(), dtype);
        assert_eq!(DType::from_code(dtype.code()), Some(dtype));
        assert_eq!(dtype.size_of(&[2, 4]).unwrap(), dtype.bits());
    }
    assert_eq!(DType::from_code(200), None);
    assert_fails!("float7".parse::<DType>(), Error::Invalid { .. }, "float7", "float32");
    assert_fails!(DType::F64.size_of(&[1 << 61]), Error::Invalid { what: "shape", .. });
}
