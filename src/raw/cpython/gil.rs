//! Everything that depends on the GIL, with its replacement for free-threaded builds.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::mem;

use pyo3::ffi;
use pyo3::prelude::*;

use crate::raw::Object;

/// A static that the GIL protects. In a free-threaded build, each thread has its own copy.
pub struct GilCell<T>(UnsafeCell<T>);

// SAFETY: the value is only accessed with the GIL held. Without a GIL, it is only copied.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T: 'static> GilCell<T> {
    /// Only for statics, whose constant initial value cannot own any resource.
    pub const fn new(value: T) -> Self {
        Self(UnsafeCell::new(value))
    }

    #[cfg(not(Py_GIL_DISABLED))]
    #[inline(always)]
    fn pointer(&'static self) -> *mut T {
        self.0.get()
    }

    #[cfg(Py_GIL_DISABLED)]
    fn pointer(&'static self) -> *mut T {
        thread_local! {
            /// This thread's copies, keyed by the address of each static.
            static OWN: RefCell<Vec<(usize, Box<dyn std::any::Any>)>> = RefCell::default();
        }
        // SAFETY: the static is never written to, and owns nothing, so each copy stands alone.
        let fresh = || Box::new(UnsafeCell::new(unsafe { self.0.get().read() }));
        let find = |own: &RefCell<Vec<(usize, Box<dyn std::any::Any>)>>| {
            let (mut own, key) = (own.borrow_mut(), self.0.get().addr());
            let index = own.iter().position(|entry| entry.0 == key).unwrap_or_else(|| {
                own.push((key, fresh()));
                own.len() - 1
            });
            own[index].1.downcast_ref::<UnsafeCell<T>>().map(UnsafeCell::get)
        };
        // An exiting thread may have destroyed its copies already.
        OWN.try_with(find).ok().flatten().unwrap_or_else(|| Box::leak(fresh()).get())
    }

    /// # Safety
    /// `access` runs no Python code, and does not come back to this cell.
    #[inline(always)]
    pub(in crate::raw) unsafe fn with<R>(
        &'static self,
        _: Python,
        access: impl FnOnce(&mut T) -> R,
    ) -> R {
        // SAFETY: no other thread can reach the value meanwhile, so this is the only borrow.
        access(unsafe { &mut *self.pointer() })
    }
}

impl<T> GilCell<RefCell<T>> {
    /// No Python code may run during a borrow: it could switch to a thread whose borrow would
    /// panic.
    #[inline(always)]
    pub fn get<'py>(&'static self, _: Python<'py>) -> &'py RefCell<T> {
        // SAFETY: the reference cannot leave this thread, or be used while the thread is detached.
        unsafe { &*self.pointer() }
    }
}

/// Keeps other threads from changing `container` during `read`, which must run no Python code. With
/// the GIL, this costs nothing.
#[inline(always)]
pub(in crate::raw) fn with_locked<R>(container: &Object, read: impl FnOnce() -> R) -> R {
    pyo3::sync::critical_section::with_critical_section(container, read)
}

/// Keeps an empty vector's allocation from one call for the next. It serves any item type with the
/// size and alignment of `T`.
///
/// Allocating its vectors would take a tenth of a small message's time. A call owns the vector that
/// it takes, so a nested or concurrent call just gets a new one.
pub struct Spare<T>(GilCell<Vec<T>>);

impl<T: 'static> Spare<T> {
    /// In bytes. A larger vector is freed and not kept.
    const MAX_KEPT: usize = 2 << 20;

    pub const fn new() -> Self {
        Self(GilCell::new(Vec::new()))
    }

    /// Returns the kept vector, or a new one. Either is empty.
    #[inline]
    pub fn take<U>(&'static self, py: Python) -> Vec<U> {
        // SAFETY: this only moves the vector.
        retype(unsafe { self.0.with(py, mem::take) })
    }

    /// Drops the items, and keeps the allocation for the next `take`.
    #[inline]
    pub fn give<U>(&'static self, py: Python, mut vector: Vec<U>) {
        if !vector.is_empty() {
            vector.clear();
        }
        if (1..=Self::MAX_KEPT).contains(&(vector.capacity() * size_of::<U>())) {
            // SAFETY: the vector that this frees is empty.
            unsafe { self.0.with(py, |kept| *kept = retype(vector)) };
        }
    }
}

/// Keeps one value from a call for the next. A nested or concurrent call finds none.
pub struct Kept<T>(GilCell<Option<Box<T>>>);

impl<T: Send + 'static> Kept<T> {
    pub const fn new() -> Self {
        Self(GilCell::new(None))
    }

    #[inline(always)]
    pub fn take(&'static self, py: Python) -> Option<Box<T>> {
        // SAFETY: this only moves the box.
        unsafe { self.0.with(py, Option::take) }
    }

    #[inline(always)]
    pub fn give(&'static self, py: Python, value: Box<T>) {
        // SAFETY: this only moves the boxes. One that a nested call left is dropped afterwards.
        drop(unsafe { self.0.with(py, |kept| kept.replace(value)) });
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
    // In a free-threaded build the reference count is two numbers, which cannot be read atomically.
    // SAFETY: the object is alive.
    cfg!(Py_GIL_DISABLED) || unsafe { ffi::Py_REFCNT(object.as_ptr()) > 2 }
}

/// Pauses the garbage collector, a setting of the whole process. It is resumed before other code or
/// threads can run. In a free-threaded build they always can, so it is never paused.
#[derive(Default)]
pub struct Collector(Cell<bool>);

impl Collector {
    #[inline]
    pub fn pause(&self, _: Python) {
        // SAFETY: the GIL is held.
        self.0.set(cfg!(not(Py_GIL_DISABLED)) && unsafe { ffi::PyGC_Disable() } != 0);
    }

    /// Returns whether the collector was paused.
    #[inline]
    pub fn resume(&self, _: Python) -> bool {
        // SAFETY: the GIL is held.
        self.0.take().then(|| unsafe { ffi::PyGC_Enable() }).is_some()
    }
}

/// Runs pending signal handlers. If one raised, returns true and leaves its exception set.
pub fn run_signal_handlers(_: Python) -> bool {
    // SAFETY: the thread is attached to the interpreter.
    unsafe { ffi::PyErr_CheckSignals() != 0 }
}
