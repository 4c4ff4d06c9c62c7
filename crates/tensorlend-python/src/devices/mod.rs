//! Devices other than the host.
//!
//! | Module | Job |
//! |---|---|
//! | `registry` | Plug-ins, and the list of devices |
//! | `naming` | Devices as Python callers and DLPack name them |
//! | `binding` | Which back ends torch knows, by what name, and its current streams |
//! | `streams` | Order between our work and another library's |
//! | `adoption` | Device memory that another library allocated |

pub mod adoption;
pub mod binding;
pub mod naming;
pub mod registry;
pub mod streams;
