//! Counts of this process's messages and copies.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use storage_channel::{Message, Receipt};

static SENT: AtomicU64 = AtomicU64::new(0);
static RECEIVED: AtomicU64 = AtomicU64::new(0);
static COPIES: AtomicU64 = AtomicU64::new(0);
static COPIED_BYTES: AtomicU64 = AtomicU64::new(0);
static COPIES_RECEIVED: AtomicU64 = AtomicU64::new(0);

pub fn count_copy(bytes: usize) {
    COPIES.fetch_add(1, Relaxed);
    COPIED_BYTES.fetch_add(bytes as u64, Relaxed);
}

pub fn count_sent(receipt: &Receipt) {
    SENT.fetch_add(1, Relaxed);
    receipt.copies.iter().for_each(|copy| count_copy(copy.nbytes));
}

pub fn count_received(message: &Message) {
    RECEIVED.fetch_add(1, Relaxed);
    COPIES_RECEIVED.fetch_add(message.copied.len() as u64, Relaxed);
}

pub fn add_to(stats: &Bound<'_, PyDict>) -> PyResult<()> {
    stats.set_item("messages_sent", SENT.load(Relaxed))?;
    stats.set_item("messages_received", RECEIVED.load(Relaxed))?;
    stats.set_item("copies", COPIES.load(Relaxed))?;
    stats.set_item("copied_bytes", COPIED_BYTES.load(Relaxed))?;
    stats.set_item("copies_received", COPIES_RECEIVED.load(Relaxed))
}
