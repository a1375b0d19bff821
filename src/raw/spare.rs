//! The room of a stack, kept from one call for the next.
//!
//! Allocating their stacks takes a small message a tenth of its time, and a large one pays for
//! fresh pages. A call owns what it takes, so one that re-enters, or overlaps it, just finds none.

use std::cell::UnsafeCell;
use std::mem;

use pyo3::Python;

/// A larger vector is freed.
const MAX_KEPT: usize = 2 << 20;

/// Room for items of the size and alignment of `T`. Those with a lifetime go as plain words.
pub struct Spare<T>(UnsafeCell<Vec<T>>);

// SAFETY: it is only touched with the GIL held, and the module declares that it uses the GIL.
unsafe impl<T: Send> Sync for Spare<T> {}

impl<T> Spare<T> {
    pub const fn new() -> Self {
        Self(UnsafeCell::new(Vec::new()))
    }

    /// An empty vector.
    #[inline]
    pub fn take<U>(&self, _: Python) -> Vec<U> {
        // SAFETY: the GIL is held, and no other code runs during the borrow.
        retype(mem::take(unsafe { &mut *self.0.get() }))
    }

    /// Drops the items, and keeps their room.
    #[inline]
    pub fn give<U>(&self, _: Python, mut vector: Vec<U>) {
        vector.clear();
        if (1..=MAX_KEPT).contains(&(vector.capacity() * size_of::<U>())) {
            // SAFETY: as above; the vector that this frees is empty.
            unsafe { *self.0.get() = retype(vector) };
        }
    }
}

/// Collecting reuses the allocation of an empty vector, since the layouts agree.
#[inline]
fn retype<T, U>(empty: Vec<T>) -> Vec<U> {
    const { assert!(size_of::<T>() == size_of::<U>() && align_of::<T>() == align_of::<U>()) };
    empty.into_iter().map_while(|_| None).collect()
}
