//! `serde` types as messages.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::de::value::{Error as PlainError, U8Deserializer};
use serde::{Deserialize, Serialize};
use storage_channel::Result;
use storage_channel::object::{Value, from_message, to_message};
use storage_core::{Pool, Tensor};
use test_support::*;

use crate::peers::*;

tests![
    tensors_anywhere_in_a_type_are_lent,
    every_shape_of_data_survives,
    python_sees_plain_containers_and_its_values_are_read,
    a_mismatch_names_its_place,
];

#[derive(Debug, PartialEq, Serialize, Deserialize)]
enum Shape {
    Unit,
    Newtype(Option<u8>),
    Tuple(i8, char),
    Struct { x: f32 },
}

fn read<T: DeserializeOwned>(value: Value) -> Result<T> {
    from_message(&value.to_message().unwrap())
}

fn tensors_anywhere_in_a_type_are_lent() {
    #[derive(Serialize, Deserialize)]
    #[serde(untagged)]
    enum Input {
        Text(String),
        Image(Tensor),
    }
    #[derive(Serialize, Deserialize)]
    struct Batch {
        inputs: Vec<Input>,
        mask: Option<Tensor>,
        #[serde(flatten)]
        rest: BTreeMap<String, Tensor>,
    }
    let (mut child, end) = peer(|parent| {
        let batch: Batch = from_message(&next(&take_end(&parent))).unwrap();
        let [Input::Text(_), Input::Image(image)] = &batch.inputs[..] else { panic!() };
        assert_filled(image.as_bytes(), 1);
        assert_filled(batch.mask.unwrap().as_bytes(), 2);
        assert_filled(batch.rest["tied"].as_bytes(), 2);
    });
    let [one, two] = [1, 2].map(|seed| Tensor::from(filled(&Pool::host(), KIB, seed)));
    let (inputs, mask) = (vec![Input::Text("a".into()), Input::Image(one)], Some(two.clone()));
    let message = to_message(&Batch { inputs, mask, rest: [("tied".into(), two)].into() }).unwrap();
    assert_eq!(message.tensors.len(), 2);
    lend(&end, &message);
    child.join();
}

fn every_shape_of_data_survives() {
    let shapes =
        [Shape::Unit, Shape::Newtype(None), Shape::Tuple(-1, 'é'), Shape::Struct { x: 0.1 }];
    let numbers =
        (i64::MIN, u64::MAX, i128::MIN, i128::MAX, u128::MAX, -1i128 << 64, f64::INFINITY);
    let value = (shapes, numbers, BTreeMap::from([((1u8, true), vec![(), ()])]));
    let message = to_message(&value).unwrap();
    assert_eq!(Some(value), from_message(&message).ok());
}

fn python_sees_plain_containers_and_its_values_are_read() {
    let message = to_message(&(vec![Shape::Unit], Shape::Struct { x: 0.5 })).unwrap();
    let variant = Value::dict([("Struct", Value::dict([("x", 0.5.into())]))]);
    let expected = Value::Tuple(vec![vec!["Unit".into()].into(), variant]);
    assert_eq!(message.payload, expected.to_message().unwrap().payload);

    assert_eq!(read::<Vec<u8>>(Value::Bytes(vec![1, 2])).unwrap(), [1, 2]);
    assert_eq!(read::<(f64, f64)>(Value::Complex(1.0, 2.0)).unwrap(), (1.0, 2.0));
    assert_eq!(read::<f32>(3.into()).unwrap(), 3.0);
    assert_eq!(read::<u64>(Value::BigInt([&[0xff; 8][..], &[0]].concat())).unwrap(), u64::MAX);
    let tensor = Tensor::from(filled(&Pool::host(), 8, 1));
    let with_extra = Value::dict([("extra", tensor.into()), ("x", 2.into())]);
    assert_eq!(read(Value::dict([("Struct", with_extra)])).ok(), Some(Shape::Struct { x: 2.0 }));
}

fn a_mismatch_names_its_place() {
    let tensor = Value::from(Tensor::from(filled(&Pool::host(), 8, 1)));
    let nested = Value::dict([("a", vec![1.into(), tensor].into())]);
    let words = r#"tensor, expected u8, at ["a"][1]"#;
    assert_fails!(read::<BTreeMap<String, Vec<u8>>>(nested), _, words);
    assert_fails!(read::<u8>(256.into()), _, "256");
    assert_fails!(read::<Shape>("Circle".into()), _, "unknown variant `Circle`");
    assert_fails!(read::<(u8,)>(vec![1.into(), 2.into()].into()), _, "length 2");
    assert_fails!(read::<i128>(Value::BigInt(vec![1; 17])), _, "128 bits");
    assert_fails!(read::<i128>(Value::BigInt([&[0; 16][..], &[0xff]].concat())), _, "128 bits");
    assert_fails!(read::<Tensor>(Value::dict([("$tensorlend::Tensor", 0.into())])), _, "a tensor");
    assert_fails!(from_message::<u8>(&note("raw")), _, "not an object");
    assert_fails!(Tensor::deserialize(U8Deserializer::<PlainError>::new(0)), _, "from_message");
}
