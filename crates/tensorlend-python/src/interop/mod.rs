//! Tensors to and from other libraries, none of which is linked or required.
//!
//! | Module | Job |
//! |---|---|
//! | `foreign` | Another library's view, as lent or private storage |
//! | `library` | Looking a library up |
//! | `torch`, `numpy`, `dlpack` | One library or protocol each |

pub mod dlpack;
pub mod foreign;
mod library;
pub mod numpy;
pub mod torch;
