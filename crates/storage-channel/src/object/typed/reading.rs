//! A [`Value`] to a `serde` type.

use std::{iter, slice};

use serde::de::value::{MapAccessDeserializer, MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeSeed, Deserializer, Error, IntoDeserializer, MapAccess};
use serde::de::{SeqAccess, Visitor};
use serde::forward_to_deserialize_any;
use storage_core::internal::TensorTable;

use super::Mismatch;
use crate::object::Value;

type Result<T> = std::result::Result<T, Mismatch>;

pub(super) struct Reader<'a>(pub &'a Value);

impl<'de> Deserializer<'de> for Reader<'de> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::None => visitor.visit_unit(),
            Value::Bool(truth) => visitor.visit_bool(*truth),
            Value::Int(number) => visitor.visit_i64(*number),
            Value::BigInt(digits) => visit_big(digits, visitor),
            Value::Float(number) => visitor.visit_f64(*number),
            Value::Complex(real, imaginary) => {
                SeqDeserializer::new([*real, *imaginary].into_iter()).deserialize_any(visitor)
            }
            Value::Str(text) => visitor.visit_borrowed_str(text),
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Value::List(all) | Value::Tuple(all) => {
                let mut items = Items(all.iter().enumerate());
                let value = visitor.visit_seq(&mut items)?;
                match items.0.len() {
                    0 => Ok(value),
                    _ => Err(Error::invalid_length(all.len(), &"fewer items")),
                }
            }
            Value::Dict(entries) => visitor.visit_map(Entries::of(entries)),
            Value::Tensor(tensor, _) => {
                let entry = (TensorTable::MARKER, TensorTable::add(tensor).unwrap_or(usize::MAX));
                // The visitor's own error would say that it met a map.
                let expected = format!("{}", &visitor as &dyn serde::de::Expected);
                let outcome = MapDeserializer::new(iter::once(entry)).deserialize_any(visitor);
                outcome.map_err(|_: Mismatch| {
                    Mismatch::new(format!("invalid type: tensor, expected {expected}"))
                })
            }
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::None => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value> {
        visitor.visit_newtype_struct(self)
    }

    /// `Vec<u8>` asks for a sequence, and Python sends `bytes` for it.
    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match self.0 {
            Value::Bytes(bytes) => {
                SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor)
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value> {
        match self.0 {
            Value::Str(variant) => visitor.visit_enum(variant.as_str().into_deserializer()),
            Value::Dict(entries) if entries.len() == 1 => {
                visitor.visit_enum(MapAccessDeserializer::new(Entries::of(entries)))
            }
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct tuple tuple_struct map struct identifier
    }
}

/// Visits a little-endian two's complement number as the narrowest type that has it.
fn visit_big<'de, V: Visitor<'de>>(digits: &[u8], visitor: V) -> Result<V::Value> {
    let is_negative = digits.last().is_some_and(|top| top.cast_signed() < 0);
    let (sign, (low, high)) =
        (if is_negative { 0xff } else { 0 }, digits.split_at(digits.len().min(16)));
    let mut bytes = [sign; 16];
    bytes[..low.len()].copy_from_slice(low);
    let number = u128::from_le_bytes(bytes);
    if high.iter().any(|&byte| byte != sign) || (is_negative && number.cast_signed() >= 0) {
        return Err(Mismatch::new("an integer has more than 128 bits"));
    }
    match u64::try_from(number) {
        _ if is_negative => visitor.visit_i128(number.cast_signed()),
        Ok(number) => visitor.visit_u64(number),
        Err(_) => visitor.visit_u128(number),
    }
}

struct Items<'a>(iter::Enumerate<slice::Iter<'a, Value>>);

impl<'de> SeqAccess<'de> for Items<'de> {
    type Error = Mismatch;

    fn next_element_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        let read = |(at, item)| seed.deserialize(Reader(item)).map_err(|error| error.within(at));
        self.0.next().map(read).transpose()
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.0.len())
    }
}

struct Entries<'a> {
    rest: slice::Iter<'a, (Value, Value)>,
    /// The entry whose key has been read.
    current: Option<&'a (Value, Value)>,
}

impl<'a> Entries<'a> {
    fn of(entries: &'a [(Value, Value)]) -> Self {
        Self { rest: entries.iter(), current: None }
    }
}

impl<'de> MapAccess<'de> for Entries<'de> {
    type Error = Mismatch;

    fn next_key_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<Option<S::Value>> {
        self.current = self.rest.next();
        self.current.map(|(key, _)| seed.deserialize(Reader(key))).transpose()
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value> {
        let (key, value) = self.current.ok_or_else(|| Mismatch::new("a value has no key"))?;
        seed.deserialize(Reader(value)).map_err(|error| match key {
            Value::Str(name) => error.within(format_args!("{name:?}")),
            Value::Int(number) => error.within(number),
            _ => error.within("..."),
        })
    }

    fn size_hint(&self) -> Option<usize> {
        Some(self.rest.len())
    }
}
