//! Tensors to and from other libraries, none of which is linked or required.

mod array_struct;
pub mod deferring;
pub mod dlpack;
pub mod foreign;
mod library;
pub mod numpy;
pub mod owner;
pub mod torch;
