//! Every use of CPython's private layouts and functions.
//!
//! Each has a public equivalent, which callers use whenever a function here gives `None`: on a
//! CPython newer than 3.14, and on one whose layout fails the probe at import.

use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use pyo3::ffi::{self, PyObject, PyTypeObject};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use crate::raw::Object;

/// The `dict` and `int` types once their layouts are verified, and otherwise null. Comparing an
/// object's type with one of these checks both the type and the layout.
static VERIFIED_DICT: AtomicPtr<PyTypeObject> = AtomicPtr::new(ptr::null_mut());
static VERIFIED_INT: AtomicPtr<PyTypeObject> = AtomicPtr::new(ptr::null_mut());

/// Turns on the direct access to dicts and ints, where this interpreter lays them out as expected.
pub fn probe_layouts(py: Python) -> PyResult<()> {
    if cfg!(Py_3_15) {
        return Ok(());
    }
    if py.import("sys")?.getattr("int_info")?.getattr("bits_per_digit")?.eq(DIGIT_BITS)? {
        VERIFIED_INT.store(&raw mut ffi::PyLong_Type, Relaxed);
    }
    // A table of string keys has shorter entries than any other.
    if cfg!(not(Py_GIL_DISABLED))
        && DictTable::finds(pyo3::intern!(py, "key"))?
        && DictTable::finds(py.None().bind(py))?
    {
        VERIFIED_DICT.store(&raw mut ffi::PyDict_Type, Relaxed);
    }
    Ok(())
}

/// The header of a dict's table in CPython 3.11 to 3.14. A hash index follows, then the entries.
#[repr(C)]
struct TableHeader {
    references: isize,
    log2_size: u8,
    log2_index_size: u8,
    /// 0 if each entry starts with a hash.
    kind: u8,
    version: u32,
    usable: isize,
    entries: usize,
}

/// The entries of a dict, deleted ones included. Valid until the dict changes.
///
/// With `PyDict_SetItem` instead, unpacking a list of small dicts takes 1.8 times as long.
#[derive(Clone, Copy)]
pub(super) struct DictTable {
    first_key: *mut *mut PyObject,
    /// The distance between entries, in pointers. A value follows its key.
    step: usize,
    pub length: usize,
}

impl DictTable {
    /// `None` unless `dict` is an exact dict with its own table. Instances share their keys.
    #[inline(always)]
    pub fn of(dict: &Object) -> Option<Self> {
        if dict.get_type_ptr() != VERIFIED_DICT.load(Relaxed) {
            return None;
        }
        // SAFETY: it is a dict, and the layout was verified.
        unsafe { Self::unverified(dict) }
    }

    /// # Safety
    /// `dict` is a dict, and its table starts with a [`TableHeader`].
    #[inline(always)]
    unsafe fn unverified(dict: &Object) -> Option<Self> {
        // SAFETY: a dict always has a table. Only its header is read.
        unsafe {
            let dict = dict.as_ptr().cast::<ffi::PyDictObject>();
            let header = (*dict).ma_keys.cast::<TableHeader>();
            let hashes = usize::from((*header).kind == 0);
            let entries = header.add(1).wrapping_byte_add(1 << (*header).log2_index_size);
            let first_key = entries.cast::<*mut PyObject>().wrapping_add(hashes);
            let table = Self { first_key, step: 2 + hashes, length: (*header).entries };
            (*dict).ma_values.is_null().then_some(table)
        }
    }

    /// Whether a dict of just `key` has its entry where it is expected.
    fn finds(key: &Object) -> PyResult<bool> {
        let (dict, value) = (PyDict::new(key.py()), key.py().Ellipsis());
        dict.set_item(key, &value)?;
        // SAFETY: every CPython's table is at least as large as the header. The entry is read only
        // if the header's count is right.
        Ok(unsafe { Self::unverified(&dict) }.is_some_and(|table| {
            // SAFETY: as above.
            table.length == 1 && unsafe { *table.entry(0) } == [key.as_ptr(), value.as_ptr()]
        }))
    }

    /// The address of an entry's key and value.
    #[inline(always)]
    pub fn entry(self, index: usize) -> *mut [*mut PyObject; 2] {
        self.first_key.wrapping_add(index * self.step).cast()
    }
}

pub(super) const DIGIT_BITS: u32 = 30;

/// The digits of an exact `int`, least significant first, and whether it is negative.
///
/// With `PyLong_AsLongLong` instead, packing lists of ints takes twice as long.
#[inline(always)]
pub(super) fn int_digits<'a>(object: &'a Object) -> Option<(&'a [u32], bool)> {
    #[repr(C)]
    struct Long {
        header: PyObject,
        size: isize,
        digits: [u32; 0],
    }
    if object.get_type_ptr() != VERIFIED_INT.load(Relaxed) {
        return None;
    }
    let long = object.as_ptr().cast::<Long>();
    // SAFETY: this is the layout of an int in CPython 3.11 to 3.14, and ints are immutable.
    unsafe {
        let size = (*long).size;
        let (count, negative) = if cfg!(Py_3_12) {
            (size as usize >> 3, size & 3 == 2)
        } else {
            (size.unsigned_abs(), size < 0)
        };
        Some((slice::from_raw_parts((&raw const (*long).digits).cast::<u32>(), count), negative))
    }
}

/// An empty dict with capacity for `entries`, if that is worth having.
///
/// Letting the dict grow instead makes unpacking one of 50,000 keys take 1.15 times as long.
#[cfg(not(any(Py_3_15, windows)))]
pub(super) fn presized_dict(py: Python<'_>, entries: usize) -> Option<PyResult<Object<'_>>> {
    unsafe extern "C" {
        fn _PyDict_NewPresized(entries: ffi::Py_ssize_t) -> *mut PyObject;
    }
    // SAFETY: CPython 3.11 to 3.14 export this call, which returns a new reference or an error.
    (entries >= 1024)
        .then(|| unsafe { Bound::from_owned_ptr_or_err(py, _PyDict_NewPresized(entries as isize)) })
}

/// On Windows, PyO3 links only the functions that it declares.
#[cfg(any(Py_3_15, windows))]
pub(super) fn presized_dict(_: Python<'_>, _: usize) -> Option<PyResult<Object<'_>>> {
    None
}

/// A new unsigned int from its little-endian bytes, or null. From 3.13 on, a public call does this.
///
/// Parsing hex digits instead takes four times as many instructions, for each UUID.
///
/// # Safety
/// The thread is attached to the interpreter.
#[cfg(not(Py_3_13))]
pub(super) unsafe fn int_from_bytes(bytes: &[u8]) -> *mut PyObject {
    // SAFETY: the call reads only those bytes.
    unsafe { ffi::_PyLong_FromByteArray(bytes.as_ptr(), bytes.len(), 1, 0) }
}
