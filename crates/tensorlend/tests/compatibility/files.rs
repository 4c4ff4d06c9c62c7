//! The encodings that are plain bytes: objects and checkpoints.

use std::fs;

use tensorlend::object::{Framework, Value};
use tensorlend::{DType, Kind, Message, Pool, Saver, Tensor};
use test_support::tests;

use crate::stored;

tests![an_object, a_checkpoint];

fn an_object() {
    use Framework::*;
    let tensor = |len: u8| Tensor::from_slice(&Pool::host(), &vec![len; len.into()], &[len.into()]);
    let tensors = [1, 2, 3, 4, 5, 6].map(|len| tensor(len).unwrap());
    let frameworks = [None, NumPy, Torch, TorchWithGrad, TorchParameter, TorchParameterWithGrad];
    let typed =
        tensors.iter().zip(frameworks).map(|(it, as_type)| Value::tensor(it.clone(), as_type));
    let scalars = vec![
        Value::None,
        false.into(),
        true.into(),
        300.into(),
        (-2).into(),
        Value::BigInt(vec![0, 0, 0, 0, 0, 0, 0, 0, 1]),
        1.5.into(),
        Value::Complex(1.0, -2.0),
        "é".into(),
        Value::Bytes(vec![0, 255]),
    ];
    let entries =
        vec![("scalars".into(), scalars.into()), (7.into(), Value::Tuple(typed.collect()))];
    let (value, bytes) = (Value::Dict(entries), stored::from_hex(&stored::text("object.txt")));

    let today = value.to_message().unwrap();
    assert_eq!((today.kind, &today.payload), (Kind(1), &bytes));
    let decoded = Value::from_message(&Message::new(bytes, tensors).with_kind(Kind(1))).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{value:?}"));
}

/// Writes `model.safetensors` as version 1 saved it.
pub fn write_checkpoint() -> Vec<u8> {
    let header = format!("{:4088}", stored::text("checkpoint.json").trim_end());
    let data = "00 00 80 3f  00 00 00 40  00 00 40 40  00 00 80 40  00 3f 80 bf  01";
    let file = [&4088u64.to_le_bytes(), header.as_bytes(), &stored::from_hex(data)].concat();
    fs::write("model.safetensors", &file).unwrap();
    file
}

fn a_checkpoint() {
    let file = write_checkpoint();
    let model = tensorlend::load("model.safetensors").unwrap();
    let [weight, bias, flag] = ["weight", "bias", "flag"].map(|name| &model.tensors[name]);
    assert_eq!((weight.shape(), weight.to_vec().unwrap()), (&[2, 2][..], vec![1f32, 2., 3., 4.]));
    assert_eq!((bias.dtype(), bias.as_bytes().unwrap()), (DType::BF16, &[0, 0x3f, 0x80, 0xbf][..]));
    assert_eq!(
        (flag.dtype(), flag.shape(), flag.as_bytes().unwrap()),
        (DType::Bool, &[][..], &[1][..])
    );
    assert_eq!(model.metadata["step"], "7");

    Saver::new().metadata(model.metadata).save(&model.tensors, "today.safetensors").unwrap();
    assert!(fs::read("today.safetensors").unwrap() == file, "today's file differs");
}
