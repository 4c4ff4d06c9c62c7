//! torch, through its Python objects. Nothing here depends on its C++ ABI.
//!
//! | Module | Job |
//! |---|---|
//! | `api` | The objects that we need of torch |
//! | `import` | Its tensors as ours |
//! | `export` | Ours as its tensors |
//! | `moving` | Moving its storages into a pool, in place |
//! | `readers` | Who is still reading the memory that a move leaves |

pub mod api;
pub mod export;
pub mod import;
pub mod moving;
mod readers;
