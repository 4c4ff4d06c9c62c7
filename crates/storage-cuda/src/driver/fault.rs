//! Why a driver call failed.

use std::{fmt, io};

use cudarc::driver::sys::CUresult;
use storage_core::Error;

use crate::NAME;

pub(super) const FORKED: &str = "CUDA was initialised before this process was forked, and does \
    not survive a fork; start the process with exec (in Python, the spawn or forkserver method)";

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    Code { call: &'static str, code: u32 },
    Missing { call: &'static str },
    Forked,
}

impl Fault {
    pub fn is(self, result: CUresult) -> bool {
        matches!(self, Self::Code { code, .. } if code == result as u32)
    }
}

/// The driver is not asked for the text, since its stub library cannot describe its own error.
fn describe(code: u32) -> String {
    let meaning = match code {
        1 => "invalid value",
        2 => "the GPU or its pinned memory is full",
        3 => "the driver is not initialised",
        4 => "the driver is shutting down",
        34 => "the library is a stub",
        46 => "the device is busy or in an exclusive compute mode",
        100 => "no CUDA device",
        101 => "invalid device",
        201 => "invalid context",
        205 => "mapping failed",
        217 => "peer access is not supported",
        304 => "a system call failed",
        400 => "invalid handle",
        700 => "a kernel used an illegal address, which ends the context",
        709 => "the context has been destroyed",
        711 => "too many peers",
        719 => "a kernel failed, which ends the context",
        800 => "not permitted",
        801 => "not supported",
        802 => "the system is not ready",
        803 => "the library and the kernel module are of different versions",
        _ => return format!("CUDA error {code}"),
    };
    format!("{meaning} (CUDA error {code})")
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Code { call, code } => write!(f, "{call} failed: {}", describe(code)),
            Self::Missing { call } => write!(f, "the driver library has no symbol {call}"),
            Self::Forked => f.write_str(FORKED),
        }
    }
}

impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Code { call, code } if fault.is(CUresult::CUDA_ERROR_OUT_OF_MEMORY) => {
                Self::os(call, io::Error::new(io::ErrorKind::OutOfMemory, describe(code)))
            }
            Fault::Code { call, code } => Self::backend(NAME, call, describe(code)),
            Fault::Missing { .. } | Fault::Forked => Self::unavailable(NAME, fault),
        }
    }
}
