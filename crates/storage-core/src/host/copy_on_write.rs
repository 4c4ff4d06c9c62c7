//! Writable views of frozen storage that nobody else sees.
#![allow(unsafe_code, reason = "wraps part of a mapping as memory")]

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use super::PrivateMemory;
use crate::internal::zeroed;
use crate::lending::SegmentId;
use crate::{Device, Error, Result, Sharing, Storage, StorageMut};

/// Writable views of frozen host storages from pools. A page stays shared until it is first
/// written; then this process gets its own copy, and no other view or process sees the change.
///
/// Each call makes one mapping per segment. The views are private memory, which cannot be lent.
/// Drivers refuse to map a DMA-BUF in this way, so a storage in one is copied at once.
pub fn copy_on_write<'a>(storages: impl IntoIterator<Item = &'a Storage>) -> Result<Vec<Storage>> {
    let mut mappings = BTreeMap::new();
    let view = |storage: &Storage| {
        let block = storage.block()?;
        let shared = block.backing().memory().shared_memory();
        let Some(shared) = shared.filter(|_| block.is_host && storage.sharing() == Sharing::Frozen)
        else {
            return Err(Error::invalid("storage", "it is not frozen, shared host memory"));
        };
        if shared.is_dma_buf() {
            let mut copy = zeroed::<u8>(block.len)?;
            block.read(0, &mut copy)?;
            return Ok(StorageMut::adopt(PrivateMemory::from(copy), Device::CPU)?.share_writable());
        }
        let mapping = match mappings.entry(SegmentId::of(storage)?) {
            Entry::Occupied(known) => Arc::clone(known.get()),
            Entry::Vacant(new) => new.insert(Arc::new(shared.map_privately()?)).clone(),
        };
        // SAFETY: the block lies inside its segment, all of which the mapping covers. The owner
        // keeps the mapping alive and the bytes beneath it from reuse, and the view is shared as
        // writable, so it never gives a slice.
        let memory = unsafe {
            let start = mapping.bytes().cast::<u8>().add(block.offset);
            PrivateMemory::from_raw_parts(start, block.len, (mapping, storage.clone()))
        };
        Ok(StorageMut::adopt(memory, Device::CPU)?.share_writable())
    };
    storages.into_iter().map(view).collect()
}
