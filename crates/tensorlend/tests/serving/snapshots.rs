//! Serving tensors from memory.

use tensorlend::serving::snapshot;
use tensorlend::{Attacher, DType, Error, Loader, Pool, Server, Tensor, attach, listen};
use test_support::assert_fails;

use crate::fixture::*;

test_support::tests![
    a_snapshot_has_contiguous_copies_with_ties_stored_once,
    a_snapshot_refuses_a_repeated_name_and_a_reload,
];

fn a_snapshot_has_contiguous_copies_with_ties_stored_once() {
    let storage = Pool::host().allocate(4).unwrap().share_writable();
    storage.write(0, &[1, 2, 3, 4]).unwrap();
    let view = |strides| Tensor::strided(storage.clone(), DType::U8, &[2, 2], strides, 0).unwrap();
    let tensors = [("table", view(&[2, 1])), ("turned", view(&[1, 2])), ("head", view(&[2, 1]))];
    let server = Server::start(listen(SOCKET).unwrap(), snapshot(tensors).unwrap()).unwrap();
    storage.write(0, &[0; 4]).unwrap();

    let served = attach(SOCKET).unwrap().tensors;
    assert_eq!(served["head"].as_bytes().unwrap(), [1, 2, 3, 4]);
    assert_eq!(served["turned"].as_bytes().unwrap(), [1, 3, 2, 4]);
    assert_eq!(served["head"].storage().id(), served["table"].storage().id());
    assert_eq!((server.status().weight_bytes, server.status().clients), (8, 1));

    let private = Attacher::new().copy_on_write(true).attach(SOCKET).unwrap().tensors;
    private["head"].storage().write(0, &[9]).unwrap();
    assert_eq!(private["table"].to_vec::<u8>().unwrap(), [9, 2, 3, 4]);
    assert_eq!(served["table"].as_bytes().unwrap(), [1, 2, 3, 4]);
}

fn a_snapshot_refuses_a_repeated_name_and_a_reload() {
    let byte = Tensor::from_slice(&Pool::host(), &[1u8], &[]).unwrap();
    assert_fails!(snapshot([("a", &byte), ("a", &byte)]), Error::Storage(_), "is given twice");
    let weights = snapshot([("a", &byte)]).unwrap();
    let mut server = Server::start(listen(SOCKET).unwrap(), weights).unwrap();
    assert_fails!(server.reload(&Loader::new()), Error::Storage(_), "from memory");
    assert_eq!(attach(SOCKET).unwrap().tensors["a"].as_bytes().unwrap(), [1]);
}
