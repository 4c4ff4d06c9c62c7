//! `tensorlend._native`, the compiled half of the Python package.
//!
//! A module uses only those in later rows.
//!
//! | Module | Job |
//! |---|---|
//! | `checkpoint`, `gds`, `torch_calls` | Safetensors; GPUDirect Storage; the calls under `tensorlend.torch` |
//! | `channel`, `creation`, `stats` | Connections, queues and messages; `empty` and its kin; `stats` |
//! | `pool`, `source` | `Pool`; a caller's tensor of any library |
//! | `tensor` | `Tensor` |
//! | `interop` | Tensors to and from torch, NumPy and DLPack |
//! | `devices`, `allocation` | Devices and streams; the default pools |
//! | `exposure`, `arguments`, `blocking` | Addresses that other libraries have; common arguments; waiting |
//! | `error`, `reports`, `counters` | Exceptions; records; counts |

mod allocation;
mod arguments;
mod blocking;
mod channel;
mod checkpoint;
mod counters;
mod creation;
mod devices;
mod error;
mod exposure;
mod gds;
mod interop;
mod pool;
mod reports;
mod source;
mod stats;
mod tensor;
mod torch_calls;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    use crate::error::OrRaise;

    #[pymodule_export]
    use crate::channel::{
        connection::{Connection, open_connection, pipe},
        listener::{Listener, connect, listen},
        message::Message,
        queue::{QueueReceiver, QueueSender, descriptors_of, queue, queue_message},
    };
    #[pymodule_export]
    use crate::checkpoint::{attach, load, save};
    #[pymodule_export]
    use crate::creation::{adopt, copy_of, empty, find, view};
    #[pymodule_export]
    use crate::devices::{
        binding::bind_torch,
        registry::{backends, devices_of, load_plugin},
    };
    #[pymodule_export]
    use crate::gds::{GdsFile, RegisteredBuffer, is_gds_available};
    #[pymodule_export]
    use crate::interop::torch::moving::swap_onto;
    #[pymodule_export]
    use crate::pool::{Pool, default_pool, set_default_pool};
    #[pymodule_export]
    use crate::stats::stats;
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::torch_calls::{empty_stack, empty_torch, find_or_move, lent_copy, to_torch};

    /// Runs the command line, and returns its exit status. `relaunch` starts it again.
    #[pyfunction]
    fn run_command(py: Python<'_>, args: Vec<OsString>, relaunch: Vec<OsString>) -> u8 {
        py.detach(|| tensorlend::cli::run(args, relaunch))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        tensorlend::register_backends().or_raise()?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
