//! The payload of [`Kind::OBJECT`]: what the Python package's `send` and `recv` exchange.
//!
//! ```
//! use storage_channel::object::{Framework, Value};
//! use storage_core::{Pool, Tensor};
//!
//! let tensor = Tensor::from_slice(&Pool::host(), &[0.5f32, 1.5], &[2])?;
//! let batch = Value::dict([("step", 7.into()), ("x", Value::tensor(tensor, Framework::Torch))]);
//!
//! let (here, there) = storage_channel::pair()?;
//! here.send(&batch.to_message()?)?;
//!
//! let batch = Value::from_message(&there.recv()?)?;
//! assert_eq!(batch.get("step").and_then(Value::as_int), Some(7));
//! assert_eq!(batch.get("x").and_then(Value::as_tensor).unwrap().shape(), [2]);
//! # Ok::<(), storage_channel::Error>(())
//! ```

mod codec;
#[cfg(feature = "serde")]
mod typed;
mod value;

#[cfg(feature = "serde")]
pub use typed::{from_message, to_message};
pub use value::{Framework, Value};

use crate::{Kind, Message, Result};

impl Value {
    /// Encodes the value. The message lends its tensors.
    pub fn to_message(&self) -> Result<Message> {
        let (payload, tensors) = codec::encode(self)?;
        Ok(Message::new(payload, tensors).with_kind(Kind::OBJECT))
    }

    /// Decodes a message of [`Kind::OBJECT`].
    pub fn from_message(message: &Message) -> Result<Self> {
        if message.kind != Kind::OBJECT {
            let reason = format!("it is of kind {}, not an object", message.kind.0);
            return Err(storage_core::Error::invalid("message", reason).into());
        }
        Ok(codec::decode(&message.payload, &message.tensors)?)
    }
}
