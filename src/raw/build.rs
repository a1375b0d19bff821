//! Making CPython's built-in objects with no step that is not needed. Where PyO3's
//! constructors would panic for lack of memory, these raise `MemoryError`.

use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use super::{Object, Pulse};

/// With `as_u64`, a value that reads as negative stands for 2^63 or more.
#[inline]
pub fn new_int(py: Python<'_>, value: i64, as_u64: bool) -> PyResult<Object<'_>> {
    // SAFETY: both calls return a new reference or an error.
    unsafe {
        let int = if as_u64 && value < 0 {
            ffi::PyLong_FromUnsignedLongLong(value as u64)
        } else {
            ffi::PyLong_FromLongLong(value)
        };
        Bound::from_owned_ptr_or_err(py, int)
    }
}

#[inline]
pub fn new_float(py: Python<'_>, value: f64) -> PyResult<Object<'_>> {
    // SAFETY: the call returns a new reference or an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyFloat_FromDouble(value)) }
}

#[inline]
pub fn new_dict(py: Python<'_>) -> PyResult<Object<'_>> {
    // SAFETY: the call returns a new reference or an error.
    unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyDict_New()) }
}

/// The string of `bytes`, unless they are not ASCII.
#[inline]
pub fn new_ascii<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    if !bytes.is_ascii() {
        return Ok(None);
    }
    // SAFETY: the new string has room for one byte a character, and nobody else has it yet.
    unsafe {
        let string =
            Bound::from_owned_ptr_or_err(py, ffi::PyUnicode_New(bytes.len() as isize, 0x7f))?;
        let characters = ffi::PyUnicode_DATA(string.as_ptr()).cast::<u8>();
        ptr::copy_nonoverlapping(bytes.as_ptr(), characters, bytes.len());
        // The source may have changed since it was checked.
        Ok(slice::from_raw_parts(characters, bytes.len()).is_ascii().then_some(string))
    }
}

/// The string of `points`; `widest` is all of them or-ed together.
#[inline]
pub fn new_text<'py>(py: Python<'py>, points: &[u32], widest: u32) -> PyResult<Object<'py>> {
    /// # Safety
    /// `to` has room for the points.
    unsafe fn store<T>(to: *mut T, points: &[u32], narrow: impl Fn(u32) -> T) {
        for (index, &point) in points.iter().enumerate() {
            // SAFETY: the caller promised the room.
            unsafe { to.add(index).write(narrow(point)) };
        }
    }
    // SAFETY: the new string has room for the points at the width that `widest` selects, and
    // nobody else has it yet.
    unsafe {
        let string = ffi::PyUnicode_New(points.len() as isize, widest.min(0x10_ffff));
        let string = Bound::from_owned_ptr_or_err(py, string)?;
        let characters = ffi::PyUnicode_DATA(string.as_ptr());
        match widest {
            0..=0xff => store(characters.cast(), points, |point| point as u8),
            0x100..=0xffff => store(characters.cast(), points, |point| point as u16),
            _ => store(characters.cast(), points, |point| point),
        }
        Ok(string)
    }
}

#[inline]
pub fn new_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    // SAFETY: the call copies that many bytes.
    unsafe {
        let object = ffi::PyBytes_FromStringAndSize(bytes.as_ptr().cast(), bytes.len() as isize);
        Bound::from_owned_ptr_or_err(py, object)
    }
}

/// A list of the next `count` of `items`.
///
/// # Panics
/// If there are fewer.
#[inline]
pub fn new_list<'py>(
    py: Python<'py>,
    items: &mut impl Iterator<Item = Object<'py>>,
    count: usize,
) -> PyResult<Object<'py>> {
    // SAFETY: each of the new list's empty slots is given one reference.
    unsafe {
        let list = Bound::from_owned_ptr_or_err(py, ffi::PyList_New(count as isize))?;
        let slots = (*list.as_ptr().cast::<ffi::PyListObject>()).ob_item;
        for index in 0..count {
            slots.add(index).write(items.next().expect("too few items").into_ptr());
        }
        Ok(list)
    }
}

/// As [`new_list`].
#[inline]
pub fn new_tuple<'py>(
    py: Python<'py>,
    items: &mut impl Iterator<Item = Object<'py>>,
    count: usize,
) -> PyResult<Object<'py>> {
    // SAFETY: each of the new tuple's empty slots is given one reference.
    unsafe {
        let tuple = Bound::from_owned_ptr_or_err(py, ffi::PyTuple_New(count as isize))?;
        for index in 0..count as isize {
            let item = items.next().expect("too few items");
            ffi::PyTuple_SET_ITEM(tuple.as_ptr(), index, item.into_ptr());
        }
        Ok(tuple)
    }
}

#[inline]
pub fn copy_dict<'py>(dict: &Object<'py>) -> PyResult<Object<'py>> {
    // SAFETY: the call checks the type, and returns a new reference or an error.
    unsafe { Bound::from_owned_ptr_or_err(dict.py(), ffi::PyDict_Copy(dict.as_ptr())) }
}

#[inline]
pub fn set_entry(dict: &Object, key: &Object, value: &Object) -> PyResult<()> {
    // SAFETY: the call checks the type, and takes its own references.
    match unsafe { ffi::PyDict_SetItem(dict.as_ptr(), key.as_ptr(), value.as_ptr()) } {
        0 => Ok(()),
        _ => Err(PyErr::fetch(dict.py())),
    }
}

/// A set or a frozenset of `members`.
pub fn new_set<'py>(
    members: &[Object<'py>],
    frozen: bool,
    py: Python<'py>,
    pulse: &Pulse,
) -> PyResult<Object<'py>> {
    // SAFETY: the calls return a new reference or an error, and a frozenset may be filled for as
    // long as nobody else has it, which `PySet_Add` checks.
    unsafe {
        let new = if frozen { ffi::PyFrozenSet_New } else { ffi::PySet_New };
        let set = Bound::from_owned_ptr_or_err(py, new(ptr::null_mut()))?;
        for member in members {
            pulse.tick(1)?;
            if ffi::PySet_Add(set.as_ptr(), member.as_ptr()) != 0 {
                return Err(PyErr::fetch(py));
            }
        }
        Ok(set)
    }
}

pub fn new_bytearray<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    // SAFETY: the first call returns a new reference or an error, and the second makes the room.
    unsafe {
        // Made at its size, one that finds no memory is freed half built, and CPython complains.
        let array = ffi::PyByteArray_FromStringAndSize(ptr::null(), 0);
        let owned = Bound::from_owned_ptr_or_err(py, array)?;
        if ffi::PyByteArray_Resize(array, bytes.len() as isize) != 0 {
            return Err(PyErr::fetch(py));
        }
        let room = ffi::PyByteArray_AsString(array).cast::<u8>();
        room.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(owned)
    }
}

#[inline]
pub fn list_of<'py>(py: Python<'py>, items: &[Object<'py>]) -> PyResult<Object<'py>> {
    new_list(py, &mut items.iter().cloned(), items.len())
}

/// The next item, which must be there. A `StopIteration` that a hook raised is an error like others.
#[inline]
pub fn next<'py>(py: Python<'py>, items: &Bound<'py, PyIterator>) -> PyResult<Object<'py>> {
    // SAFETY: an iterator has this slot, which returns a new reference or null.
    let next = unsafe {
        let next = (*items.get_type_ptr()).tp_iternext.map(|next| next(items.as_ptr()));
        Bound::from_owned_ptr_or_opt(py, next.unwrap_or_default())
    };
    let lack = || PyValueError::new_err("split, join, describe or wrap gave too few results");
    next.ok_or_else(|| PyErr::take(py).unwrap_or_else(lack))
}
