use std::os::fd::OwnedFd;
use std::sync::Arc;

use storage_core::{Storage, Tensor};

use crate::{Error, Result};

/// Says how a payload is encoded. Numbers from 256 up are free for applications.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Kind(pub u32);

impl Kind {
    /// Bytes with no meaning to this library.
    pub const RAW: Self = Self(0);
    /// Nested containers, scalars and tensors, as the Python package sends them.
    pub const OBJECT: Self = Self(1);
}

/// A payload, which is copied, and tensors, which are lent.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Message {
    /// How the payload is encoded.
    pub kind: Kind,
    /// At most [`Message::MAX_PAYLOAD`] bytes.
    pub payload: Vec<u8>,
    /// At most [`Message::MAX_TENSORS`], on any mix of devices.
    pub tensors: Vec<Tensor>,
    /// Open files that go with the message, as with `SCM_RIGHTS`. Only a queue carries them.
    pub descriptors: Vec<Arc<OwnedFd>>,
    /// In a received message, the positions of the tensors that the sender had to copy.
    pub copied: Vec<usize>,
}

impl Message {
    /// The longest payload: 16 GiB.
    pub const MAX_PAYLOAD: usize = 16 << 30;
    /// The most tensors in one message: 4,194,304.
    pub const MAX_TENSORS: usize = 1 << 22;

    /// A message of [`Kind::RAW`].
    #[inline]
    pub fn new(payload: impl Into<Vec<u8>>, tensors: impl Into<Vec<Tensor>>) -> Self {
        Self { payload: payload.into(), tensors: tensors.into(), ..Self::default() }
    }

    /// Sets the kind.
    #[must_use]
    pub fn with_kind(self, kind: Kind) -> Self {
        Self { kind, ..self }
    }

    /// Empties the message, which releases its tensors, and keeps its buffers for another.
    #[inline]
    pub fn clear(&mut self) {
        self.kind = Kind::RAW;
        self.payload.clear();
        self.tensors.clear();
        self.descriptors.clear();
        self.copied.clear();
    }

    #[inline]
    pub(crate) fn check_size(&self) -> Result<()> {
        let check = |what, size, limit| match size <= limit {
            true => Ok(()),
            false => Err(Error::TooLarge { what, size, limit }),
        };
        check("bytes of payload", self.payload.len(), Self::MAX_PAYLOAD)?;
        check("tensors", self.tensors.len(), Self::MAX_TENSORS)
    }
}

impl From<Tensor> for Message {
    #[inline]
    fn from(tensor: Tensor) -> Self {
        Self::new(Vec::new(), [tensor])
    }
}

impl From<Storage> for Message {
    #[inline]
    fn from(storage: Storage) -> Self {
        Tensor::from(storage).into()
    }
}
