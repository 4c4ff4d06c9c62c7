//! The C API. It converts and forwards to the facade, and `docs/reference/c.md` is its manual.
//!
//! The doc comments of the exported items become the comments of `include/tensorlend.h`. The rules
//! at the top of that header are the safety contract of every exported function.
#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(unsafe_code, reason = "every exported function takes C's word for its pointers")]

// The header lists its items in the order of these modules.
mod status;

mod arguments;
mod handle;

mod devices;
mod dtype;
mod tensor;

mod dlpack;
mod message;

mod dict;
mod options;

mod connection;
mod topic;

mod token;

mod serving;
