//! All that is sound only because the GIL is held. The module declares that it needs it.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem;

use pyo3::exceptions::PyImportError;
use pyo3::ffi;
use pyo3::prelude::*;

use super::Object;

pub fn check_interpreter(py: Python) -> PyResult<()> {
    if py.import("sys")?.getattr("int_info")?.getattr("bits_per_digit")?.ne(30)? {
        return Err(PyImportError::new_err(
            "treepack needs a CPython whose ints have 30-bit digits",
        ));
    }
    let gil = py.import("sys")?.getattr("flags")?.getattr_opt("gil")?;
    if gil.map(|gil| gil.eq(0)).transpose()? == Some(true) {
        return Err(PyImportError::new_err("treepack needs the GIL: run without PYTHON_GIL=0"));
    }
    Ok(())
}

/// A static that needs no lock.
pub struct GilCell<T>(UnsafeCell<T>);

// SAFETY: it is only touched with the GIL held.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    /// # Safety
    /// `access` runs no Python code, and does not come back to this cell.
    #[inline(always)]
    pub(super) unsafe fn with<R>(&self, _: Python, access: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: the GIL is held all the while, so this is the only borrow.
        access(unsafe { &mut *self.0.get() })
    }
}

impl<T> GilCell<RefCell<T>> {
    /// No Python code may run during a borrow, or another thread's would panic.
    #[inline(always)]
    pub fn get<'py>(&'static self, _: Python<'py>) -> &'py RefCell<T> {
        // SAFETY: the reference cannot leave this thread, or be used without the GIL.
        unsafe { &*self.0.get() }
    }
}

/// The room of a stack, kept from one call for the next, for items of the size and alignment of `T`.
///
/// Allocating their stacks takes a small message a tenth of its time, and a large one pays for
/// fresh pages. A call owns what it takes, so one that re-enters, or overlaps it, just finds none.
pub struct Spare<T>(GilCell<Vec<T>>);

impl<T> Spare<T> {
    /// A larger vector is freed.
    const MAX_KEPT: usize = 2 << 20;

    pub const fn new() -> Self {
        Self(GilCell::new(Vec::new()))
    }

    /// An empty vector.
    #[inline]
    pub fn take<U>(&self, py: Python) -> Vec<U> {
        // SAFETY: this only moves the vector.
        retype(unsafe { self.0.with(py, mem::take) })
    }

    /// Drops the items, and keeps their room.
    #[inline]
    pub fn give<U>(&self, py: Python, mut vector: Vec<U>) {
        vector.clear();
        if (1..=Self::MAX_KEPT).contains(&(vector.capacity() * size_of::<U>())) {
            // SAFETY: the vector that this frees is empty.
            unsafe { self.0.with(py, |kept| *kept = retype(vector)) };
        }
    }
}

/// Collecting reuses the allocation of an empty vector, since the layouts agree.
#[inline]
fn retype<T, U>(empty: Vec<T>) -> Vec<U> {
    const { assert!(size_of::<T>() == size_of::<U>() && align_of::<T>() == align_of::<U>()) };
    empty.into_iter().map_while(|_| None).collect()
}

/// Whether anything holds `object` besides the caller and the one container it came from.
#[inline]
pub fn is_aliased(object: &Object) -> bool {
    // SAFETY: the object is alive.
    unsafe { ffi::Py_REFCNT(object.as_ptr()) > 2 }
}

/// The cyclic collector's one switch. It is on again before other code or threads can see it off.
#[derive(Default)]
pub struct Collector(Cell<bool>);

impl Collector {
    #[inline]
    pub fn pause(&self, _: Python) {
        // SAFETY: the GIL is held.
        self.0.set(unsafe { ffi::PyGC_Disable() } != 0);
    }

    /// Returns whether it was paused.
    #[inline]
    pub fn resume(&self, _: Python) -> bool {
        // SAFETY: the GIL is held.
        self.0.take().then(|| unsafe { ffi::PyGC_Enable() }).is_some()
    }
}
