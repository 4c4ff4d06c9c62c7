//! A `serde` type to a [`Value`].

use serde::ser::{self, Serialize, Serializer};
use storage_core::internal::TensorTable;

use super::Mismatch;
use crate::object::Value;

type Result<T = Value> = std::result::Result<T, Mismatch>;

pub(super) struct Writer;

/// A container that is being written. A dict's keys and values alternate in `items`.
pub(super) struct Container {
    items: Vec<Value>,
    make: fn(Vec<Value>) -> Value,
    variant: Option<&'static str>,
}

impl Container {
    fn open(make: fn(Vec<Value>) -> Value, variant: Option<&'static str>) -> Result<Self> {
        Ok(Self { items: Vec::new(), make, variant })
    }

    fn push<T: Serialize + ?Sized>(&mut self, item: &T) -> Result<()> {
        item.serialize(Writer).map(|item| self.items.push(item))
    }
}

fn dict(items: Vec<Value>) -> Value {
    let mut items = items.into_iter();
    Value::Dict(std::iter::from_fn(|| items.next().zip(items.next())).collect())
}

macro_rules! scalars {
    ($($method:ident($type:ty) => $variant:ident),*) => {
        $(fn $method(self, value: $type) -> Result {
            Ok(Value::$variant(value.into()))
        })*
    };
}

impl Serializer for Writer {
    type Ok = Value;
    type Error = Mismatch;
    type SerializeSeq = Container;
    type SerializeTuple = Container;
    type SerializeTupleStruct = Container;
    type SerializeTupleVariant = Container;
    type SerializeMap = Container;
    type SerializeStruct = Container;
    type SerializeStructVariant = Container;

    scalars!(serialize_i8(i8) => Int, serialize_i16(i16) => Int, serialize_i32(i32) => Int);
    scalars!(serialize_u8(u8) => Int, serialize_u16(u16) => Int, serialize_u32(u32) => Int);
    scalars!(serialize_i64(i64) => Int, serialize_f32(f32) => Float, serialize_f64(f64) => Float);
    scalars!(serialize_bool(bool) => Bool, serialize_bytes(&[u8]) => Bytes);
    scalars!(serialize_char(char) => Str, serialize_str(&str) => Str);

    fn serialize_u64(self, number: u64) -> Result {
        self.serialize_i128(number.into())
    }

    fn serialize_i128(self, number: i128) -> Result {
        Ok(number
            .try_into()
            .map_or_else(|_| Value::BigInt(number.to_le_bytes().into()), Value::Int))
    }

    fn serialize_u128(self, number: u128) -> Result {
        // One more byte keeps the top bit from being a sign.
        let big = |_| Value::BigInt([&number.to_le_bytes()[..], &[0]].concat());
        Ok(number.try_into().map_or_else(big, Value::Int))
    }

    fn serialize_none(self) -> Result {
        Ok(Value::None)
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        value.serialize(self)
    }

    fn serialize_unit(self) -> Result {
        Ok(Value::None)
    }

    fn serialize_unit_struct(self, _: &str) -> Result {
        Ok(Value::None)
    }

    fn serialize_unit_variant(self, _: &str, _: u32, variant: &str) -> Result {
        Ok(variant.into())
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: &str, value: &T) -> Result {
        let value = value.serialize(self)?;
        if name != TensorTable::MARKER {
            return Ok(value);
        }
        let tensor = value.as_int().and_then(|at| TensorTable::get(at.try_into().ok()?));
        tensor.map(Value::from).ok_or_else(|| Mismatch::new(format!("{name} is a reserved name")))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &str,
        _: u32,
        variant: &str,
        value: &T,
    ) -> Result {
        Ok(Value::dict([(variant, value.serialize(self)?)]))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Container> {
        Container::open(Value::List, None)
    }

    fn serialize_tuple(self, _: usize) -> Result<Container> {
        Container::open(Value::Tuple, None)
    }

    fn serialize_tuple_struct(self, _: &str, _: usize) -> Result<Container> {
        Container::open(Value::Tuple, None)
    }

    fn serialize_tuple_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Container> {
        Container::open(Value::Tuple, Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Container> {
        Container::open(dict, None)
    }

    fn serialize_struct(self, _: &str, _: usize) -> Result<Container> {
        Container::open(dict, None)
    }

    fn serialize_struct_variant(
        self,
        _: &str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Container> {
        Container::open(dict, Some(variant))
    }
}

/// Implements one of `serde`'s container traits, each of whose methods adds its arguments as items.
macro_rules! container {
    ($trait:ident: $($method:ident($($key:ident)?)),+) => {
        impl ser::$trait for Container {
            type Ok = Value;
            type Error = Mismatch;

            $(fn $method<T: Serialize + ?Sized>(
                &mut self,
                $($key: &'static str,)?
                item: &T,
            ) -> Result<()> {
                $(self.push($key)?;)?
                self.push(item)
            })+

            fn end(self) -> Result {
                let value = (self.make)(self.items);
                Ok(match self.variant {
                    Some(variant) => Value::dict([(variant, value)]),
                    None => value,
                })
            }
        }
    };
}

container!(SerializeSeq: serialize_element());
container!(SerializeTuple: serialize_element());
container!(SerializeTupleStruct: serialize_field());
container!(SerializeTupleVariant: serialize_field());
container!(SerializeMap: serialize_key(), serialize_value());
container!(SerializeStruct: serialize_field(name));
container!(SerializeStructVariant: serialize_field(name));
