//! Tensors for `serde`, whose data model cannot carry a hold on memory.
//!
//! While a message is written or read, its tensors lie in a table of the thread's, and `serde` sees
//! only their positions. No other format has such a table, so there a tensor is an error.

use std::cell::RefCell;
use std::fmt;

use serde::de::{self, Deserialize, Deserializer, MapAccess, Unexpected, Visitor};
use serde::ser::{self, Serialize, Serializer};

use super::Tensor;

thread_local!(static TABLE: RefCell<Option<Vec<Tensor>>> = const { RefCell::new(None) });

const NO_TABLE: &str = "a tensor is lent and not copied, so only tensorlend's `object::to_message` \
                        and `object::from_message` can carry one";

/// Gives this thread an empty table until it is dropped, and then restores the one before.
pub struct TensorTable(Option<Vec<Tensor>>);

impl TensorTable {
    /// A tensor is written as a newtype struct of this name around its position. It is read as a
    /// map from this key to its position, which survives the buffering of `flatten` and `untagged`.
    pub const MARKER: &str = "$tensorlend::Tensor";

    /// Opens a table.
    pub fn open() -> Self {
        Self(TABLE.replace(Some(Vec::new())))
    }

    /// Lists `tensor` and returns its position, if a table is open.
    pub fn add(tensor: &Tensor) -> Option<usize> {
        TABLE.with_borrow_mut(|table| {
            let table = table.as_mut()?;
            table.push(tensor.clone());
            Some(table.len() - 1)
        })
    }

    /// The tensor at `position` of the open table.
    pub fn get(position: usize) -> Option<Tensor> {
        TABLE.with_borrow(|table| table.as_ref()?.get(position).cloned())
    }
}

impl Drop for TensorTable {
    fn drop(&mut self) {
        drop(TABLE.replace(self.0.take()));
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let position = TensorTable::add(self).ok_or_else(|| ser::Error::custom(NO_TABLE))?;
        serializer.serialize_newtype_struct(TensorTable::MARKER, &position)
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if TABLE.with_borrow(Option::is_none) {
            return Err(de::Error::custom(NO_TABLE));
        }
        deserializer.deserialize_any(TensorVisitor)
    }
}

struct TensorVisitor;

impl<'de> Visitor<'de> for TensorVisitor {
    type Value = Tensor;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a tensor")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Tensor, A::Error> {
        let is_marked = map.next_key::<String>()?.is_some_and(|key| key == TensorTable::MARKER);
        let tensor = if is_marked { TensorTable::get(map.next_value()?) } else { None };
        tensor.ok_or_else(|| de::Error::invalid_type(Unexpected::Map, &self))
    }
}
