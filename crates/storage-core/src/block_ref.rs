//! The counted pointer to a [`Block`]. Each thread reuses the heap allocations of dropped blocks,
//! because `malloc` and `free` would take a third of the time of passing a tensor on.
#![allow(unsafe_code, reason = "reuses an allocation after dropping its value")]

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ops::Deref;

// This `Arc` has no weak count, so its last holder needs no atomic write.
use triomphe::{Arc, UniqueArc};

use crate::block::Block;

/// This many spares take a quarter of a megabyte, and cover a large batch of tensors.
const MAX_SPARES: usize = 2048;

type Spare = UniqueArc<MaybeUninit<Block>>;

thread_local!(static SPARES: RefCell<Vec<Spare>> = const { RefCell::new(Vec::new()) });

#[derive(Clone)]
pub(crate) struct BlockRef(ManuallyDrop<Arc<Block>>);

impl BlockRef {
    /// Calls `make` once there is room, so that the block is written in place.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> Block) -> Self {
        let spare = SPARES.try_with(|spares| spares.borrow_mut().pop());
        let mut place = spare.ok().flatten().unwrap_or_else(UniqueArc::new_uninit);
        place.write(make());
        // SAFETY: the line above initialised `place`.
        Self(ManuallyDrop::new(unsafe { UniqueArc::assume_init(place) }.shareable()))
    }

    /// How many pointers there are. The load acquires, so the dropped ones' accesses are over.
    pub fn count(&self) -> usize {
        Arc::count(&self.0)
    }
}

impl Deref for BlockRef {
    type Target = Block;

    #[inline]
    fn deref(&self) -> &Block {
        &self.0
    }
}

impl Drop for BlockRef {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self.0` is not used again.
        let Ok(last) = Arc::try_unique(unsafe { ManuallyDrop::take(&mut self.0) }) else { return };
        // SAFETY: `MaybeUninit<Block>` has the layout of `Block`. This undoes `assume_init`.
        let mut place = unsafe { mem::transmute::<UniqueArc<Block>, Spare>(last) };
        // SAFETY: `place` holds a block that nobody else can reach, and will not drop it again.
        unsafe { place.assume_init_drop() };
        // `try_with` fails only while the thread exits, and the allocation is then freed.
        let _ = SPARES.try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MAX_SPARES {
                spares.push(place);
            }
        });
    }
}
