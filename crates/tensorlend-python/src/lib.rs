//! `tensorlend._native`, the compiled half of the Python package.
//!
//! The modules are `pub(crate)` so that `examples/with_mock_rocm.rs` can include this file.

pub(crate) mod allocation;
pub(crate) mod arguments;
pub(crate) mod blocking;
pub(crate) mod channel;
pub(crate) mod checkpoint;
pub(crate) mod creation;
pub(crate) mod devices;
pub(crate) mod error;
pub(crate) mod events;
pub(crate) mod exposure;
pub(crate) mod gds;
pub(crate) mod interop;
pub(crate) mod pinning;
pub(crate) mod pool;
pub(crate) mod records;
pub(crate) mod reports;
pub(crate) mod serving;
pub(crate) mod shared_pages;
pub(crate) mod snapshot;
pub(crate) mod source;
pub(crate) mod stats;
pub(crate) mod streaming;
pub(crate) mod tensor;
pub(crate) mod torch_calls;
pub(crate) mod torch_files;
pub(crate) mod views;

use pyo3::prelude::*;

#[pymodule(name = "_native", gil_used = true)]
mod native {
    use std::ffi::OsString;

    use pyo3::prelude::*;

    use crate::error::OrRaise;

    #[pymodule_export]
    use crate::channel::{
        connection::{Connection, open_connection, pipe},
        event::Flag,
        listener::{Listener, connect, listen},
        message::Message,
        packet_queue::Packet,
        pickles::{PickleWriter, unpickle},
        plain::{pack_plain, unpack_plain},
        queue::{Gauge, QueueEnd, descriptors_of, duplex, queue},
        token::Tokens,
        topic::{Publisher, Subscriber},
    };
    #[pymodule_export]
    use crate::checkpoint::{attach, load, save};
    #[pymodule_export]
    use crate::creation::{adopt, copy_of, empty, find, find_bytes, view};
    #[pymodule_export]
    use crate::devices::{
        registry::{backends, devices_of, load_plugin},
        torch::{bind_torch, torch_gpu_backend},
    };
    #[pymodule_export]
    use crate::events::{
        backlog::{pause_events, resume_events, take_events},
        subscriber::set_log_level,
    };
    #[pymodule_export]
    use crate::gds::{GdsFile, RegisteredBuffer, is_gds_available};
    #[pymodule_export]
    use crate::interop::torch::{
        moving::swap_onto,
        readers::{is_being_read, keep_former_memory},
    };
    #[pymodule_export]
    use crate::pinning::{FencePause, PinnedHold, may_pin, pin_in_place, use_pinnable_pool};
    #[pymodule_export]
    use crate::pool::{Pool, default_pool, set_default_pool};
    #[pymodule_export]
    use crate::records::{count_records, pack_records, read_record, set_list_class};
    #[pymodule_export]
    use crate::serving::Serving;
    #[pymodule_export]
    use crate::shared_pages::count_shared;
    #[pymodule_export]
    use crate::snapshot::snapshot;
    #[pymodule_export]
    use crate::stats::{count_copy, stats};
    #[pymodule_export]
    use crate::tensor::Tensor;
    #[pymodule_export]
    use crate::torch_calls::{empty_stack, empty_torch, find_or_move, lent_copy, to_torch};
    #[pymodule_export]
    use crate::torch_files::torch_files;
    #[pymodule_export]
    use crate::views::{as_bytes, copy_on_write, distinct};

    /// Runs the command line, and returns its exit status. `relaunch` is the command by which it
    /// can start copies of itself.
    #[pyfunction]
    fn run_command(py: Python<'_>, args: Vec<OsString>, relaunch: Vec<OsString>) -> u8 {
        py.detach(|| tensorlend::cli::run(args, relaunch))
    }

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        tensorlend::register_backends().or_raise()?;
        let finish_drops = wrap_pyfunction!(crate::interop::owner::finish_drops, module)?;
        module.py().import("atexit")?.call_method1("register", (finish_drops,))?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
