//! Rust errors as the exceptions of `tensorlend/_errors.py`.

use std::io;

use pyo3::prelude::*;
use pyo3::{import_exception, intern};
use storage_channel::Error as ChannelError;
use storage_checkpoint::Error as CheckpointError;
use storage_core::Error as CoreError;

import_exception!(tensorlend._errors, Error);
import_exception!(tensorlend._errors, BudgetError);
import_exception!(tensorlend._errors, CheckpointFormatError);
import_exception!(tensorlend._errors, ClosedError);
import_exception!(tensorlend._errors, CopyRefusedError);
import_exception!(tensorlend._errors, CopyWarning);
import_exception!(tensorlend._errors, DeviceError);
import_exception!(tensorlend._errors, EndOfFileError);
import_exception!(tensorlend._errors, InvalidError);
import_exception!(tensorlend._errors, LimitError);
import_exception!(tensorlend._errors, PeerError);
import_exception!(tensorlend._errors, TimedOutError);
import_exception!(tensorlend._errors, TokenError);
import_exception!(tensorlend._errors, UnsupportedError);

/// An error of one of the Rust crates.
pub trait IntoException {
    fn into_exception(self) -> PyErr;
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T, E: IntoException> OrRaise<T> for Result<T, E> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(IntoException::into_exception)
    }
}

/// A `tensorlend.Error` that is also the `OSError` subclass for `cause`.
pub fn os_error(cause: &io::Error, text: String) -> PyErr {
    Python::attach(|py| {
        let errors = py.import(intern!(py, "tensorlend._errors"))?;
        errors.call_method1("os_error", (errno_of(cause), text)).map(PyErr::from_value)
    })
    .unwrap_or_else(|failure| failure)
}

/// An `io::Error` with a custom message has no `errno`, so this derives one from its kind.
fn errno_of(cause: &io::Error) -> Option<i32> {
    cause.raw_os_error().or(match cause.kind() {
        io::ErrorKind::NotFound => Some(libc::ENOENT),
        io::ErrorKind::IsADirectory => Some(libc::EISDIR),
        io::ErrorKind::FileTooLarge => Some(libc::EFBIG),
        io::ErrorKind::OutOfMemory => Some(libc::ENOMEM),
        io::ErrorKind::InvalidInput => Some(libc::EINVAL),
        _ => None,
    })
}

/// The exception for `error`, with `text` as its message.
fn core_exception(error: &CoreError, text: String) -> PyErr {
    use CoreError::*;
    match error {
        Budget { .. } => BudgetError::new_err(text),
        DescriptorLimit { .. } | LeaseLimit { .. } => LimitError::new_err(text),
        Invalid { .. } | OutOfBounds { .. } | Frozen => InvalidError::new_err(text),
        Malformed { .. } | Version { .. } => PeerError::new_err(text),
        NotHost { .. } => UnsupportedError::new_err(text),
        NoDevice { .. } | Unavailable { .. } | Backend { .. } => DeviceError::new_err(text),
        NotLendable { .. } => CopyRefusedError::new_err(text),
        Os { cause, .. } => os_error(cause, text),
        _ => Error::new_err(text),
    }
}

impl IntoException for CoreError {
    fn into_exception(self) -> PyErr {
        core_exception(&self, self.to_string())
    }
}

impl IntoException for ChannelError {
    fn into_exception(self) -> PyErr {
        let text = self.to_string();
        match self {
            Self::Closed => ClosedError::new_err(text),
            Self::Timeout | Self::Full(_) => TimedOutError::new_err(text),
            Self::TooLarge { .. } | Self::Lost => LimitError::new_err(text),
            Self::NoListener { cause, .. } => os_error(&cause, text),
            Self::CannotListen { .. } => os_error(&io::ErrorKind::Other.into(), text),
            Self::Refused { .. } => PeerError::new_err(text),
            Self::Token { fault, .. } => Python::attach(|py| {
                let error = TokenError::new_err(text);
                error.value(py).setattr("fault", fault.to_string()).err().unwrap_or(error)
            }),
            Self::Storage(cause) => core_exception(&cause, text),
            _ => Error::new_err(text),
        }
    }
}

impl IntoException for CheckpointError {
    fn into_exception(self) -> PyErr {
        let text = self.to_string();
        match self {
            Self::Read { cause, .. } | Self::Write { cause, .. } => os_error(&cause, text),
            Self::Storage { cause, .. } | Self::Unsaved { cause, .. } => {
                core_exception(&cause, text)
            }
            Self::NoTensor { .. } => InvalidError::new_err(text),
            Self::FallbackRefused { .. } => CopyRefusedError::new_err(text),
            _ => CheckpointFormatError::new_err(text),
        }
    }
}

/// The name of `object`'s type, with its module, for messages.
pub fn type_name(object: &Bound<'_, PyAny>) -> String {
    let name = object.get_type().fully_qualified_name();
    name.map_or_else(|_| "object".into(), |name| name.to_string())
}
