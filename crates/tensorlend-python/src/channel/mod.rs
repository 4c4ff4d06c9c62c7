//! The Python classes over `storage-channel`.

mod closable;
pub mod connection;
pub mod event;
pub mod listener;
pub mod message;
mod object;
pub mod options;
pub mod packet_queue;
pub mod pickles;
pub mod plain;
pub mod queue;
pub mod token;
pub mod topic;
