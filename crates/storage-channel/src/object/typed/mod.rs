//! Any `serde` type as a [`Value`], and so as a message.

mod reading;
mod writing;

use std::fmt::Display;

use serde::Serialize;
use serde::de::DeserializeOwned;
use storage_core::internal::TensorTable;

use super::Value;
use crate::{Message, Result};

/// Encodes `value` as an object, whose [`Tensor`](storage_core::Tensor)s are lent.
///
/// Python receives a struct or a map as a `dict`, a sequence as a `list` and a tuple as a `tuple`. A
/// variant without data is its name, and any other is a `dict` from its name to its data.
///
/// ```
/// use storage_channel::object::{from_message, to_message};
/// use storage_core::{Pool, Tensor};
///
/// #[derive(serde::Serialize, serde::Deserialize)]
/// struct Batch {
///     step: u64,
///     x: Tensor,
/// }
///
/// let (here, there) = storage_channel::pair()?;
/// let x = Tensor::from_slice(&Pool::host(), &[0.5f32], &[1])?;
/// here.send(&to_message(&Batch { step: 7, x })?)?;
///
/// let batch: Batch = from_message(&there.recv()?)?;
/// assert_eq!((batch.step, batch.x.as_slice::<f32>()?), (7, &[0.5][..]));
/// # Ok::<(), storage_channel::Error>(())
/// ```
pub fn to_message<T: Serialize + ?Sized>(value: &T) -> Result<Message> {
    let _table = TensorTable::open();
    value.serialize(writing::Writer).map_err(Mismatch::into_error)?.to_message()
}

/// Decodes an object, such as one that Python or [`to_message`] made. An error names the field that
/// does not fit.
pub fn from_message<T: DeserializeOwned>(message: &Message) -> Result<T> {
    let (value, _table) = (Value::from_message(message)?, TensorTable::open());
    T::deserialize(reading::Reader(&value)).map_err(Mismatch::into_error)
}

/// Why a value and a type do not fit.
#[derive(Debug, thiserror::Error)]
#[error("{reason}{}{path}", if path.is_empty() { "" } else { ", at " })]
struct Mismatch {
    reason: String,
    /// The subscripts that lead to the value, as Python writes them.
    path: String,
}

impl Mismatch {
    fn new(reason: impl Display) -> Self {
        Self { reason: reason.to_string(), path: String::new() }
    }

    fn within(mut self, subscript: impl Display) -> Self {
        self.path.insert_str(0, &format!("[{subscript}]"));
        self
    }

    fn into_error(self) -> crate::Error {
        storage_core::Error::invalid("object", self).into()
    }
}

impl serde::ser::Error for Mismatch {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}

impl serde::de::Error for Mismatch {
    fn custom<T: Display>(reason: T) -> Self {
        Self::new(reason)
    }
}
