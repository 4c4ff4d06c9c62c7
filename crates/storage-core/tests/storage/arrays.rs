//! Tensors as `ndarray` views.

use storage_core::ndarray::{Array2, Ix0, Ix1, Ix2, IxDyn, array, s};
use storage_core::{DType, Error, Pool, Sharing, Tensor, TensorMut};
use test_support::*;

tests![
    an_array_has_the_tensors_memory_and_strides,
    any_array_is_copied_in_row_major_order,
    what_cannot_be_viewed_safely_is_refused,
    another_process_reads_what_was_written_through_an_array,
];

fn an_array_has_the_tensors_memory_and_strides() {
    let tensor = Tensor::from_slice(&Pool::host(), &[0i32, 1, 2, 3, 4, 5], &[2, 3]).unwrap();
    let whole = tensor.as_array::<i32, IxDyn>().unwrap();
    assert_eq!(whole.as_ptr(), tensor.as_slice().unwrap().as_ptr());
    let view = |shape: &[usize], strides: &[usize], offset| {
        Tensor::strided(tensor.storage().clone(), DType::I32, shape, strides, offset).unwrap()
    };
    let matrix = |tensor: Tensor| tensor.as_array::<i32, Ix2>().unwrap().to_owned();
    assert_eq!(matrix(view(&[2, 2], &[1, 3], 1)), array![[1, 4], [2, 5]]);
    assert_eq!(matrix(view(&[2, 2], &[0, 1], 4)), array![[4, 5], [4, 5]]);
    assert_eq!(matrix(view(&[0, 2], &[3, 1], 0)).dim(), (0, 2));
    assert_eq!(view(&[], &[], 5).as_array::<i32, Ix0>().unwrap()[()], 5);
}

fn any_array_is_copied_in_row_major_order() {
    let (pool, array) = (Pool::host(), array![[1u8, 2, 3], [4, 5, 6]]);
    let tensor = Tensor::from_array(&pool, &array.slice(s![..;-1, 1..]).t()).unwrap();
    assert_eq!(tensor.as_slice::<u8>().unwrap(), [5, 2, 6, 3]);
    assert_eq!(Tensor::from_array(&pool, &Array2::<f32>::zeros((3, 0))).unwrap().shape(), [3, 0]);
}

fn what_cannot_be_viewed_safely_is_refused() {
    let mut tensor = TensorMut::<f32>::zeros(&Pool::host(), &[2, 2]).unwrap();
    assert_fails!(tensor.as_array_mut::<Ix1>(), Error::Invalid { .. }, "not of rank 1");
    let mut tensor = tensor.share(Sharing::Writable);
    assert_fails!(tensor.as_array::<f32, Ix2>(), Error::NotFrozen);
    tensor.try_freeze().unwrap();
    assert_fails!(tensor.as_array::<i32, Ix2>(), Error::Invalid { .. }, "float32");
    assert_fails!(tensor.as_array::<f32, Ix1>(), Error::Invalid { .. }, "not of rank 1");
}

fn another_process_reads_what_was_written_through_an_array() {
    let mut reader = spawn(|parent| {
        let tensor = Tensor::new(parent.borrowed(), DType::I64, &[2, 2]).unwrap();
        assert_eq!(tensor.as_array::<i64, Ix2>().unwrap(), array![[0, 9], [0, 9]]);
    });
    let mut tensor = TensorMut::<i64>::zeros(&Pool::host(), &[2, 2]).unwrap();
    tensor.as_array_mut::<Ix2>().unwrap().column_mut(1).fill(9);
    reader.lend(tensor.freeze().storage());
    reader.join();
}
