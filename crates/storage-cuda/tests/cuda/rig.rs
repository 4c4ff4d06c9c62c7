//! Shorthands, and a peer that reports what it receives.

use std::slice;

use cuda_sim::Gate;
use storage_channel::{Connection, Message, Options, Receipt};
use storage_core::backend::Exported;
use storage_core::{Device, Pool, Storage, Stream, Tensor};
use storage_cuda::Gpu;
use test_support::{Child, LONG, Link, spawn};

pub const LEN: usize = 4096;

pub fn profile(name: &str) {
    cuda_sim::set_env("CUDA_SIM_PROFILE", name);
}

pub fn cuda() -> Device {
    storage_cuda::device(0).unwrap()
}

pub fn gpu() -> &'static Gpu {
    Gpu::of(cuda()).unwrap()
}

pub fn pool() -> Pool {
    Pool::builder(cuda()).idle_timeout(None).build().unwrap()
}

pub fn holding(pool: &Pool, byte: u8) -> Storage {
    let mut storage = pool.allocate(LEN).unwrap();
    storage.write(0, &[byte; LEN]).unwrap();
    storage.share_writable()
}

/// The one value that every byte has.
#[track_caller]
pub fn value(storage: &Storage) -> u8 {
    let bytes = Tensor::from(storage.clone()).to_vec::<u8>().unwrap();
    assert!(bytes.iter().all(|byte| *byte == bytes[0]), "the bytes differ");
    bytes[0]
}

pub fn address(storage: &Storage) -> u64 {
    storage.device_address().unwrap().unwrap()
}

pub fn export(route: &str, storage: &Storage) -> Exported {
    // SAFETY: no byte is touched.
    let (memory, _) = unsafe { storage.memory() }.unwrap();
    cuda().route(route).unwrap().export(memory, None).unwrap()
}

/// A new stream, held up until the gate is dropped.
pub fn blocked_stream() -> (Stream, Gate) {
    let stream = gpu().create_stream().unwrap();
    (stream, Gate::close(stream.as_raw() as usize))
}

/// Does not record the stream.
pub fn fill(storage: &Storage, byte: u8, stream: Stream) {
    // SAFETY: the tests keep the storage, or record the stream.
    unsafe { gpu().fill(address(storage), byte, storage.len(), stream) }.unwrap();
}

pub fn send(connection: &Connection, storage: &Storage) -> Receipt {
    let tensor = Tensor::from(storage.clone());
    connection.send_timeout(&Message::new([], slice::from_ref(&tensor)), LONG).unwrap()
}

pub fn receive(connection: &Connection) -> Storage {
    connection.recv_timeout(LONG).unwrap().tensors[0].storage().clone()
}

/// Starts `role`, which is to call [`join`], and connects to it.
pub fn connect(options: Options, role: fn(Link)) -> (Connection, Child) {
    let ((ours, theirs), child) = (options.pair().unwrap(), spawn(role));
    child.send(b"end", &[theirs.unused_fd().unwrap()]);
    (ours, child)
}

pub fn join(parent: &Link) -> Connection {
    storage_cuda::register().unwrap();
    Options::new().open_connection(parent.recv().1.remove(0)).unwrap()
}

/// Answers each message with its first tensor's value and route.
pub fn reporter(parent: Link) {
    let connection = join(&parent);
    while let Ok(message) = connection.recv() {
        let storage = message.tensors[0].storage();
        let report = format!("{} by {}", value(storage), storage.route().unwrap_or("copy"));
        drop(message);
        parent.say(report);
    }
}

/// How often the stand-in was called by any of `names`.
pub fn calls(names: &[&str]) -> u64 {
    names.iter().map(|name| cuda_sim::calls(name)).sum()
}
