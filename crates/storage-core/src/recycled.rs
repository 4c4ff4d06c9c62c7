//! A counted pointer whose allocations are kept for the thread's next.
//!
//! Each storage needs one, and `malloc` with `free` would be a third of a tensor's hand-off.
#![allow(unsafe_code, reason = "reuses an allocation after dropping its value")]

use std::cell::RefCell;
use std::mem::{self, ManuallyDrop, MaybeUninit};
use std::ops::Deref;
use std::thread::LocalKey;

// No weak count, so the last holder needs no atomic write.
use triomphe::{Arc, UniqueArc};

/// Enough for a large message, in a quarter of a megabyte.
const MOST_SPARES: usize = 2048;

pub(crate) type Spares<T> = RefCell<Vec<UniqueArc<MaybeUninit<T>>>>;

pub(crate) trait Recyclable: Sized + 'static {
    fn spares() -> &'static LocalKey<Spares<Self>>;
}

pub(crate) struct Recycled<T: Recyclable>(ManuallyDrop<Arc<T>>);

impl<T: Recyclable> Recycled<T> {
    /// `make` runs last, so that the value is written in place.
    #[inline(always)]
    pub fn new(make: impl FnOnce() -> T) -> Self {
        let spare = T::spares().try_with(|spares| spares.borrow_mut().pop());
        let mut place = spare.ok().flatten().unwrap_or_else(UniqueArc::new_uninit);
        place.write(make());
        // SAFETY: it was written on the line above.
        Self(ManuallyDrop::new(unsafe { UniqueArc::assume_init(place) }.shareable()))
    }
}

impl<T: Recyclable> Clone for Recycled<T> {
    #[inline]
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Recyclable> Deref for Recycled<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

impl<T: Recyclable> Drop for Recycled<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `self.0` is not used again.
        let Ok(last) = Arc::try_unique(unsafe { ManuallyDrop::take(&mut self.0) }) else { return };
        // SAFETY: both are a pointer to a count and a value, and `MaybeUninit<T>` has the layout
        // of `T`. This undoes `UniqueArc::assume_init`.
        let mut place = unsafe { mem::transmute::<UniqueArc<T>, UniqueArc<MaybeUninit<T>>>(last) };
        // SAFETY: it holds the value, which nobody else can reach, and which it now never drops.
        unsafe { place.assume_init_drop() };
        // Fails only while the thread exits, which frees the allocation.
        let _ = T::spares().try_with(|spares| {
            let mut spares = spares.borrow_mut();
            if spares.len() < MOST_SPARES {
                spares.push(place);
            }
        });
    }
}
