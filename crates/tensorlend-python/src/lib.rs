//! `tensorlend._native`, the compiled half of the Python package.
//!
//! | Module | Job |
//! |---|---|
//! | `tensor`, `pool` | `Tensor`, `Pool` and the default pools |
//! | `channel` | Connections, listeners, queue ends and messages |
//! | `object` | Python objects to and from the object encoding |
//! | `interop` | Tensors to and from torch, NumPy and DLPack |
//! | `devices` | Devices as Python, torch and DLPack name them |
//! | `checkpoint` | Loading, saving and attaching safetensors |
//! | `gds` | GPUDirect Storage |
//! | `blocking`, `error`, `stats` | Waiting without the GIL, exceptions, counters |

mod blocking;
mod channel;
mod checkpoint;
mod devices;
mod error;
mod gds;
mod interop;
mod object;
mod pool;
mod stats;
mod tensor;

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
    use crate::devices::{
        adoption::adopt,
        binding::bind_torch,
        registry::{backends, devices_of, load_plugin},
    };
    #[pymodule_export]
    use crate::gds::{GdsFile, RegisteredBuffer, is_gds_available};
    #[pymodule_export]
    use crate::interop::torch::moving::find_or_move;
    #[pymodule_export]
    use crate::interop::torch::{empty_torch, lent_copy, note_torch_storage, to_torch};
    #[pymodule_export]
    use crate::pool::{Pool, default_pool, set_default_pool};
    #[pymodule_export]
    use crate::stats::stats;
    #[pymodule_export]
    use crate::tensor::{Tensor, copy_of, empty, find, view};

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
