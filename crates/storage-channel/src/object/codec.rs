//! Values to bytes and back, as `docs/reference/object-encoding.md` specifies.

use std::collections::HashMap;

use storage_core::internal::{Reader, Writer};
use storage_core::{Error, Result, StorageId, Tensor};

use super::{Framework, Value};

const NONE: u64 = 0;
const FALSE: u64 = 1;
const TRUE: u64 = 2;
const INT: u64 = 3;
const BIG_INT: u64 = 4;
const FLOAT: u64 = 5;
const COMPLEX: u64 = 6;
const STR: u64 = 7;
const BYTES: u64 = 8;
const LIST: u64 = 9;
const TUPLE: u64 = 10;
const DICT: u64 = 11;
const TENSOR: u64 = 12;

/// The frameworks, in the order of their numbers in the encoding.
const FRAMEWORKS: [Framework; 7] = [
    Framework::None,
    Framework::NumPy,
    Framework::Torch,
    Framework::TorchWithGrad,
    Framework::TorchParameter,
    Framework::TorchParameterWithGrad,
    Framework::SharedList,
];

fn too_deep() -> String {
    format!("it nests more than {} containers", Value::MAX_DEPTH)
}

pub(super) fn encode(value: &Value) -> Result<(Vec<u8>, Vec<Tensor>)> {
    let mut encoder = Encoder::default();
    encoder.write(value, 0)?;
    Ok((encoder.bytes, encoder.tensors))
}

#[derive(Default)]
struct Encoder {
    bytes: Vec<u8>,
    tensors: Vec<Tensor>,
    /// The latest tensor of each storage, so that tied weights that need a copy get only one.
    latest: HashMap<StorageId, usize>,
}

impl Encoder {
    fn write(&mut self, value: &Value, depth: usize) -> Result<()> {
        if depth > Value::MAX_DEPTH {
            return Err(Error::invalid("object", too_deep()));
        }
        match value {
            Value::None => self.bytes.put(NONE),
            Value::Bool(truth) => self.bytes.put(if *truth { TRUE } else { FALSE }),
            Value::Int(number) => self.tag(INT).put((number << 1 ^ number >> 63).cast_unsigned()),
            Value::BigInt(digits) => self.tag(BIG_INT).put_bytes(digits),
            Value::Float(number) => self.tag(FLOAT).put_bytes(&number.to_le_bytes()),
            Value::Complex(real, imaginary) => {
                self.tag(COMPLEX).put_bytes(&real.to_le_bytes());
                self.bytes.put_bytes(&imaginary.to_le_bytes());
            }
            Value::Str(text) => self.tag(STR).put_bytes(text.as_bytes()),
            Value::Bytes(bytes) => self.tag(BYTES).put_bytes(bytes),
            Value::List(items) => self.write_items(LIST, items, depth)?,
            Value::Tuple(items) => self.write_items(TUPLE, items, depth)?,
            Value::Dict(entries) => {
                self.tag(DICT).put_size(entries.len());
                for (key, value) in entries {
                    self.write(key, depth + 1)?;
                    self.write(value, depth + 1)?;
                }
            }
            Value::Tensor(tensor, framework) => {
                let position = self.position_of(tensor);
                self.tag(TENSOR).put_size(position);
                self.bytes.put(*framework as u64);
            }
        }
        Ok(())
    }

    fn tag(&mut self, tag: u64) -> &mut Vec<u8> {
        self.bytes.put(tag);
        &mut self.bytes
    }

    fn write_items(&mut self, tag: u64, items: &[Value], depth: usize) -> Result<()> {
        self.tag(tag).put_size(items.len());
        items.iter().try_for_each(|item| self.write(item, depth + 1))
    }

    fn position_of(&mut self, tensor: &Tensor) -> usize {
        let next = self.tensors.len();
        let latest = self.latest.entry(tensor.storage().id()).or_insert(next);
        let is_same_view = |other: &Tensor| {
            (other.dtype(), other.offset(), other.shape(), other.strides())
                == (tensor.dtype(), tensor.offset(), tensor.shape(), tensor.strides())
        };
        if !self.tensors.get(*latest).is_some_and(is_same_view) {
            *latest = next;
            self.tensors.push(tensor.clone());
        }
        *latest
    }
}

pub(super) fn decode(payload: &[u8], tensors: &[Tensor]) -> Result<Value> {
    let mut decoder = Decoder { reader: Reader::new(payload, "object"), tensors };
    let value = decoder.read(0)?;
    decoder.reader.finish().map(|()| value)
}

struct Decoder<'a> {
    reader: Reader<'a>,
    tensors: &'a [Tensor],
}

impl Decoder<'_> {
    fn read(&mut self, depth: usize) -> Result<Value> {
        if depth > Value::MAX_DEPTH {
            return Err(self.reader.malformed(too_deep()));
        }
        Ok(match self.reader.get()? {
            NONE => Value::None,
            FALSE => Value::Bool(false),
            TRUE => Value::Bool(true),
            INT => {
                let zigzag: u64 = self.reader.get()?;
                Value::Int((zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed())
            }
            BIG_INT => Value::BigInt(self.reader.get_bytes()?.to_vec()),
            FLOAT => Value::Float(self.read_float()?),
            COMPLEX => Value::Complex(self.read_float()?, self.read_float()?),
            STR => Value::Str(self.reader.get_str()?.to_owned()),
            BYTES => Value::Bytes(self.reader.get_bytes()?.to_vec()),
            LIST => Value::List(self.read_items(depth)?),
            TUPLE => Value::Tuple(self.read_items(depth)?),
            DICT => {
                let entries = (0..self.reader.get_count()?)
                    .map(|_| Ok((self.read(depth + 1)?, self.read(depth + 1)?)));
                Value::Dict(entries.collect::<Result<_>>()?)
            }
            TENSOR => self.read_tensor()?,
            tag => return Err(self.reader.malformed(format!("there is no tag {tag}"))),
        })
    }

    fn read_float(&mut self) -> Result<f64> {
        self.reader.get_array().map(f64::from_le_bytes)
    }

    fn read_items(&mut self, depth: usize) -> Result<Vec<Value>> {
        (0..self.reader.get_count()?).map(|_| self.read(depth + 1)).collect()
    }

    fn read_tensor(&mut self) -> Result<Value> {
        let (position, framework): (usize, usize) = (self.reader.get()?, self.reader.get()?);
        let tensor = self.tensors.get(position).ok_or_else(|| {
            self.reader.malformed(format!("tensor {position} of {}", self.tensors.len()))
        })?;
        // An unknown framework, from a later release, gives a plain tensor.
        let framework = FRAMEWORKS.get(framework).copied().unwrap_or_default();
        Ok(Value::tensor(tensor.clone(), framework))
    }
}

#[cfg(test)]
mod tests {
    use storage_core::Pool;

    use super::*;

    fn tensor() -> Tensor {
        Tensor::from_slice(&Pool::host(), &[1u8, 2], &[2]).unwrap()
    }

    fn everything() -> Value {
        let tensor = tensor();
        let mut items = vec![Value::None, true.into(), false.into(), "é".into(), 0.5.into()];
        items.extend([0, -1, 1, i64::MIN, i64::MAX].map(Value::Int));
        items.extend([Value::BigInt(vec![0; 9]), Value::Complex(1.0, -2.0), Value::Bytes(vec![7])]);
        items.extend(FRAMEWORKS.map(|framework| Value::tensor(tensor.clone(), framework)));
        Value::dict([("list", items.clone().into()), ("tuple", Value::Tuple(items))])
    }

    #[test]
    fn every_kind_of_value_survives_and_a_repeated_tensor_is_listed_once() {
        let (bytes, tensors) = encode(&everything()).unwrap();
        assert_eq!(tensors.len(), 1);
        let decoded = decode(&bytes, &tensors).unwrap();
        assert_eq!(format!("{decoded:?}"), format!("{:?}", everything()));
    }

    #[test]
    fn the_bytes_are_those_of_the_documented_example() {
        let value =
            Value::dict([("n", (-2).into()), ("x", Value::tensor(tensor(), FRAMEWORKS[2]))]);
        let expected = [11, 2, 7, 1, b'n', 3, 3, 7, 1, b'x', 12, 0, 2];
        assert_eq!(encode(&value).unwrap().0, expected);
    }

    #[test]
    fn damaged_bytes_give_an_error_or_a_value_and_never_a_panic() {
        let (bytes, tensors) = encode(&everything()).unwrap();
        assert!(decode(&bytes, &[]).is_err());
        assert!(decode(&[bytes.as_slice(), &[0]].concat(), &tensors).is_err());
        for at in 0..bytes.len() {
            assert!(decode(&bytes[..at], &tensors).is_err());
            for byte in 0..=u8::MAX {
                let mut damaged = bytes.clone();
                damaged[at] = byte;
                let _ = decode(&damaged, &tensors);
            }
        }
    }

    #[test]
    fn nesting_is_bounded_both_ways() {
        let nested = |depth| (0..depth).fold(Value::None, |inner, _| vec![inner].into());
        let (bytes, _) = encode(&nested(Value::MAX_DEPTH)).unwrap();
        assert!(decode(&bytes, &[]).is_ok());
        assert!(encode(&nested(Value::MAX_DEPTH + 1)).is_err());
        let error = decode(&[9, 1].repeat(1 << 20), &[]).unwrap_err();
        assert!(error.to_string().contains("nests"), "{error}");
    }
}
