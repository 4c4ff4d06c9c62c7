//! One target for each kind of input. A target panics if the library does, or breaks a promise.
//!
//! Some targets make files and sockets in the current directory.

mod checkpoint;
mod connection;
mod handle;
mod object;
mod queue;
mod serving;
mod shared_queue;
mod token;
mod topic;

use std::fmt::Display;

use tensorlend::storage::host::PrivateMemory;
use tensorlend::{Device, Handle, Message, Sharing, Storage, StorageMut, Tensor};

/// Every target.
pub const ALL: &[Target] = &[
    Target { name: "handle", run: handle::run, seeds: handle::seeds },
    Target { name: "connection", run: connection::run, seeds: connection::seeds },
    Target { name: "topic", run: topic::run, seeds: topic::seeds },
    Target { name: "queue", run: queue::run, seeds: queue::seeds },
    Target { name: "shared_queue", run: shared_queue::run, seeds: shared_queue::seeds },
    Target { name: "object", run: object::run, seeds: object::seeds },
    Target { name: "checkpoint", run: checkpoint::run, seeds: checkpoint::seeds },
    Target { name: "serving", run: serving::run, seeds: serving::seeds },
    Target { name: "token", run: token::run, seeds: token::seeds },
];

/// A way to feed any bytes to some of the library's decoders.
#[derive(Debug)]
pub struct Target {
    /// The target's name for `cargo xtask fuzz`.
    pub name: &'static str,
    /// Tries one input.
    pub run: fn(&[u8]) -> Outcome,
    /// Makes the inputs that fuzzing starts from.
    pub seeds: fn() -> Vec<Seed>,
}

/// A well-formed input.
#[derive(Debug)]
pub struct Seed {
    /// The input's bytes.
    pub input: Vec<u8>,
    /// The expected [`Outcome::accepted`], which shows that the seed still reaches the code it is
    /// for.
    pub accepted: usize,
}

/// What the library made of an input.
#[derive(Debug, Default)]
pub struct Outcome {
    /// How many handles, messages, values or files the library accepted.
    pub accepted: usize,
    /// The errors that the library gave.
    pub refusals: Vec<String>,
}

impl Outcome {
    fn note<T>(&mut self, result: Result<T, impl Display>) -> Option<T> {
        self.accepted += usize::from(result.is_ok());
        result.map_err(|error| self.refusals.push(error.to_string())).ok()
    }
}

/// Uses a storage that was accepted. Its first and last bytes must be readable.
fn use_storage(storage: &Storage) {
    let mut bytes = vec![0; storage.len().min(64)];
    for offset in [0, storage.len() - bytes.len()] {
        let read = storage.read(offset, &mut bytes);
        assert!(read.is_ok() || !storage.device().is_host(), "{read:?}");
        if storage.sharing() == Sharing::Writable {
            let _ = storage.write(offset, &bytes);
        }
    }
    assert!(storage.read(storage.len(), &mut [0]).is_err());
    let _ = storage.holders();
}

fn use_tensor(tensor: &Tensor) {
    assert!(tensor.span().end <= tensor.storage().len(), "{tensor:?}");
    use_storage(tensor.storage());
    // With a stride of zero, a few bytes can stand for any number.
    if tensor.nbytes().max(tensor.span().len()) <= 4096 {
        let read = tensor.read(&mut vec![0; tensor.nbytes()]);
        let may_fail = !tensor.dtype().bits().is_multiple_of(8) || !tensor.device().is_host();
        assert!(read.is_ok() || may_fail, "{tensor:?}: {read:?}");
    }
    let _ = tensor.as_bytes();
}

fn use_message(message: &Message) {
    message.tensors.iter().for_each(use_tensor);
    assert!(message.copied.iter().all(|&position| position < message.tensors.len()));
}

/// Forwards `storages`, which writes to ledgers that the input may have overwritten.
fn forward(storages: &[Storage]) {
    if let Ok(again) = Handle::export(storages).and_then(|handle| handle.open()) {
        assert!(again.iter().map(Storage::len).eq(storages.iter().map(Storage::len)));
    }
}

/// A tensor that a send has to copy.
fn private_tensor() -> Tensor {
    StorageMut::adopt(PrivateMemory::from(vec![1u8; 64]), Device::CPU).unwrap().freeze().into()
}
