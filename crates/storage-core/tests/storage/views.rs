//! Tensors that are filled and then frozen, and other views of a tensor's elements.

use storage_core::host::{PrivateMemory, SharedMemory};
use storage_core::{DType, Device, Error, Handle, Pool, Sharing, StorageMut, Tensor, TensorMut};
use test_support::*;

tests![
    a_tensor_is_filled_in_place_and_frozen_without_a_copy,
    a_writable_tensor_refuses_what_does_not_fit,
    narrow_views_part_of_a_dimension,
    reshape_gives_a_view_exactly_when_strides_can_describe_one,
    a_storage_is_frozen_in_place_once_nothing_else_has_it,
    a_forked_child_prevents_freezing_in_place,
    only_the_owner_of_a_pool_freezes_in_place,
];

fn counting(shape: &[usize]) -> Tensor {
    let values: Vec<i32> = (0..shape.iter().product::<usize>() as i32).collect();
    Tensor::from_slice(&Pool::host(), &values, shape).unwrap()
}

fn a_tensor_is_filled_in_place_and_frozen_without_a_copy() {
    let pool = pool_of(2 * MIB);
    scribble(&pool, MIB);
    let mut tensor = TensorMut::<u16>::zeros(&pool, &[2, 3]).unwrap();
    tensor.as_mut_slice().unwrap()[1] = 1;
    tensor.write(4, &[4, 5]).unwrap();
    let start = tensor.as_slice().unwrap().as_ptr();
    let tensor = tensor.freeze();
    assert_eq!((tensor.dtype(), tensor.shape()), (DType::U16, &[2, 3][..]));
    assert_eq!(tensor.as_slice::<u16>().unwrap(), [0, 1, 0, 0, 4, 5]);
    assert_eq!(tensor.as_slice().unwrap().as_ptr(), start);

    let mut empty = TensorMut::<f64>::zeros(&pool, &[3, 0]).unwrap();
    assert!(empty.as_mut_slice().unwrap().is_empty());
    assert_eq!(empty.share(Sharing::Writable).storage().sharing(), Sharing::Writable);
}

fn a_writable_tensor_refuses_what_does_not_fit() {
    let pool = Pool::host();
    assert_fails!(TensorMut::<f32>::new(pool.allocate(7).unwrap(), &[2]), _, "does not fit");
    assert!(TensorMut::<f32>::allocate(&pool, &[usize::MAX, 2]).is_err());
    assert!(TensorMut::<f32>::allocate(&pool, &[1; Tensor::MAX_RANK + 1]).is_err());
    let mut tensor = TensorMut::<f32>::new(pool.allocate(64).unwrap(), &[2]).unwrap();
    assert_fails!(tensor.write(1, &[0.0; 2]), Error::OutOfBounds { .. });
    assert_fails!(tensor.write(usize::MAX, &[0.0]), Error::OutOfBounds { .. });
}

fn narrow_views_part_of_a_dimension() {
    let tensor = counting(&[3, 4]);
    let part = tensor.narrow(0, 1, 2).unwrap().narrow(1, 2, 2).unwrap();
    assert_eq!(part.to_vec::<i32>().unwrap(), [6, 7, 10, 11]);
    assert_eq!(part.storage().id(), tensor.storage().id());
    assert_eq!(part.narrow(0, 2, 0).unwrap().shape(), [0, 2]);
    assert_fails!(tensor.narrow(2, 0, 1), Error::Invalid { .. }, "no dimension 2");
    assert_fails!(tensor.narrow(1, 3, 2), Error::Invalid { .. }, "the 4 entries");
    assert_fails!(tensor.narrow(1, 1, usize::MAX), Error::Invalid { .. });
}

fn reshape_gives_a_view_exactly_when_strides_can_describe_one() {
    // Each element's value is its position, so the only possible strides can be read off.
    let storage = counting(&[256]).storage().clone();
    let triples = |of: &'static [usize]| {
        of.iter()
            .flat_map(move |&a| of.iter().flat_map(move |&b| of.iter().map(move |&c| [a, b, c])))
    };
    let mut counts = [0, 0];
    for strides in triples(&[0, 1, 2, 6, 12]) {
        for shape in [[2, 3, 2], [1, 6, 2], [4, 1, 3]] {
            let tensor = Tensor::strided(storage.clone(), DType::I32, &shape, &strides, 3).unwrap();
            let values = tensor.to_vec::<i32>().unwrap();
            for new in triples(&[1, 2, 3, 4, 6, 12]).filter(|it| it.iter().product::<usize>() == 12)
            {
                let steps = [new[1] * new[2], new[2], 1].map(|at| values[at % 12] as usize - 3);
                let only = Tensor::strided(storage.clone(), DType::I32, &new, &steps, 3).unwrap();
                let is_possible = only.to_vec::<i32>().unwrap() == values;
                let view = tensor.reshape(&new).map(|view| view.to_vec::<i32>().unwrap());
                assert_eq!(
                    view.ok().as_ref(),
                    is_possible.then_some(&values),
                    "{tensor:?} {new:?}"
                );
                counts[usize::from(is_possible)] += 1;
            }
        }
    }
    assert!(counts[0] > 100 && counts[1] > 100, "{counts:?}");
    assert_fails!(counting(&[2, 3]).reshape(&[7]), Error::Invalid { .. }, "6 elements");
    assert_fails!(counting(&[2, 3]).reshape(&[usize::MAX, 3]), Error::Invalid { .. });
    assert_eq!(counting(&[0]).reshape(&[5, 0]).unwrap().shape(), [5, 0]);
    assert_eq!(counting(&[1]).reshape(&[]).unwrap().as_slice::<i32>().unwrap(), [0]);
}

fn a_storage_is_frozen_in_place_once_nothing_else_has_it() {
    let mut holder = spawn(|parent| {
        let _held = parent.borrowed();
        parent.say("held");
        parent.linger();
    });
    let mut storage = Pool::host().allocate(4).unwrap().share_writable();
    storage.write(0, b"data").unwrap();
    let clone = storage.clone();
    assert_fails!(storage.try_freeze(), Error::Invalid { .. }, "views it");
    drop(clone);

    let handle = Handle::export([&storage]).unwrap();
    assert_fails!(storage.try_freeze(), Error::Invalid { .. }, "a message carries it");
    let lent_back = handle.open().unwrap();
    assert_fails!(storage.try_freeze(), Error::Invalid { .. });
    drop(lent_back);

    holder.lend(&storage);
    holder.expect("held");
    assert_fails!(storage.try_freeze(), Error::Invalid { .. }, "another process holds it");
    assert_fails!(storage.as_slice(), Error::NotFrozen);
    holder.kill();

    storage.try_freeze().unwrap();
    assert_fails!(storage.write(0, b"x"), Error::Frozen);
    let received = Handle::export([&storage]).unwrap().open().unwrap().remove(0);
    assert_eq!(received.as_slice().unwrap(), b"data");
    storage.try_freeze().unwrap();
}

fn a_forked_child_prevents_freezing_in_place() {
    let mut storage = Pool::host().allocate(4).unwrap().share_writable();
    let mut child = fork(|parent| {
        assert_fails!(storage.try_freeze(), Error::Invalid { .. });
        parent.on("leave", || ());
    });
    assert_fails!(storage.try_freeze(), Error::Invalid { .. }, "another process holds it");
    child.ask("leave");
    child.join();
    storage.try_freeze().unwrap();
}

fn only_the_owner_of_a_pool_freezes_in_place() {
    let mut borrower = spawn(|parent| {
        assert_fails!(parent.borrowed().try_freeze(), _, "another process allocated it");
    });
    borrower.lend(&Pool::host().allocate(4).unwrap().share_writable());
    borrower.join();
    let private = StorageMut::adopt(PrivateMemory::from(vec![0u8]), Device::CPU);
    let adopted = StorageMut::adopt(SharedMemory::create(4096).unwrap(), Device::CPU);
    for storage in [private, adopted] {
        assert_fails!(storage.unwrap().share_writable().try_freeze(), _, "not from a pool");
    }
    Pool::host().allocate(0).unwrap().share_writable().try_freeze().unwrap();
}
