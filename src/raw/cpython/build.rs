//! Fast constructors for CPython's built-in objects. They raise `MemoryError` where PyO3's would
//! panic.

use std::{ptr, slice};

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyIterator;
use treepack_format::text::Wide;

use crate::raw::Object;
use crate::runtime::Interrupts;

/// With `as_u64`, the bits of `value` are read as unsigned.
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

pub fn new_wide_int(py: Python<'_>, value: u128) -> PyResult<Object<'_>> {
    let bytes = value.to_le_bytes();
    // SAFETY: the call reads those 16 bytes, and returns a new reference or an error.
    unsafe {
        #[cfg(Py_3_13)]
        let int = ffi::PyLong_FromUnsignedNativeBytes(
            bytes.as_ptr().cast(),
            bytes.len(),
            ffi::Py_ASNATIVEBYTES_LITTLE_ENDIAN,
        );
        #[cfg(not(Py_3_13))]
        let int = super::private::int_from_bytes(&bytes);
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

/// An empty dict that is about to get `entries` entries.
pub fn new_dict_for(py: Python<'_>, entries: usize) -> PyResult<Object<'_>> {
    super::private::presized_dict(py, entries).unwrap_or_else(|| new_dict(py))
}

/// A `str` of `bytes`, or `None` if they are not ASCII.
#[inline]
pub fn new_ascii<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    // Most other text shows itself at once, and the rest is found in the copy.
    if bytes
        .first_chunk()
        .is_some_and(|&start| u64::from_le_bytes(start) & 0x8080_8080_8080_8080 != 0)
        || (bytes.len() >= 1024 && !bytes.is_ascii())
    {
        return Ok(None);
    }
    // SAFETY: the new string holds one byte per character, and is not yet shared.
    unsafe {
        let string =
            Bound::from_owned_ptr_or_err(py, ffi::PyUnicode_New(bytes.len() as isize, 0x7f))?;
        let characters = ffi::PyUnicode_DATA(string.as_ptr()).cast::<u8>();
        ptr::copy_nonoverlapping(bytes.as_ptr(), characters, bytes.len());
        // It is the copy that counts: another thread may be changing the source.
        Ok(is_ascii(slice::from_raw_parts(characters, bytes.len())).then_some(string))
    }
}

/// Like `[u8]::is_ascii`, which is slow on short strings since it checks the tail byte by byte.
#[inline(always)]
fn is_ascii(bytes: &[u8]) -> bool {
    #[inline(always)]
    fn by_blocks<const N: usize>(bytes: &[u8]) -> bool {
        let last = bytes.last_chunk::<N>().copied().unwrap_or([0; N]);
        let all = (bytes.as_chunks::<N>().0.iter())
            .fold(last, |all, block| std::array::from_fn(|at| all[at] | block[at]));
        all.iter().fold(0, |all, byte| all | byte) < 0x80
    }
    match bytes.len() {
        0 => true,
        size @ 1..4 => bytes[0] | bytes[size / 2] | bytes[size - 1] < 0x80,
        4..8 => by_blocks::<4>(bytes),
        8..16 => by_blocks::<8>(bytes),
        16..1024 => by_blocks::<16>(bytes),
        _ => bytes.is_ascii(),
    }
}

/// A `str` of the code points. `widest` is their bitwise OR.
#[inline]
pub fn new_text<'py>(py: Python<'py>, points: &[u32], widest: u32) -> PyResult<Object<'py>> {
    /// # Safety
    /// `to` is valid for `points.len()` writes.
    unsafe fn store<T>(to: *mut T, points: &[u32], narrow: impl Fn(u32) -> T) {
        for (index, &point) in points.iter().enumerate() {
            // SAFETY: the caller guarantees that `to` is large enough.
            unsafe { to.add(index).write(narrow(point)) };
        }
    }
    // SAFETY: the new string holds that many characters of the width that `widest` selects, and is
    // not yet shared.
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

/// A `str` of text that is stored as fixed-width code points.
pub fn new_wide<'py>(py: Python<'py>, Wide { width, bytes }: Wide) -> PyResult<Object<'py>> {
    let (length, widest) =
        (bytes.len() / usize::from(width), if width == 1 { 0xff } else { 0xffff });
    // SAFETY: the new string holds `length` characters of that width, and is not yet shared.
    unsafe {
        let string = Bound::from_owned_ptr_or_err(py, ffi::PyUnicode_New(length as isize, widest))?;
        let characters = ffi::PyUnicode_DATA(string.as_ptr());
        ptr::copy_nonoverlapping(bytes.as_ptr(), characters.cast(), length * usize::from(width));
        // A `str` must use the narrowest width that fits, or equal strings would compare unequal.
        let needs_width = match width {
            1 => !slice::from_raw_parts(characters.cast::<u8>(), length).is_ascii(),
            _ => {
                length > 0
                    && slice::from_raw_parts(characters.cast::<u16>(), length)
                        .iter()
                        .any(|&point| point > 0xff)
            }
        };
        if needs_width || length == 0 {
            return Ok(string);
        }
        let narrow = ffi::PyUnicode_FromKindAndData(width.into(), characters, length as isize);
        Bound::from_owned_ptr_or_err(py, narrow)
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
/// If `items` has fewer than `count`.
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

/// Like [`new_list`], for a tuple.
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

/// Moves the last `count` objects of `stack` into a new list, or with `as_tuple` a new tuple.
///
/// # Panics
/// If there are fewer.
#[inline(always)]
pub fn pop_sequence<'py>(
    py: Python<'py>,
    stack: &mut Vec<Object<'py>>,
    count: usize,
    as_tuple: bool,
) -> PyResult<Object<'py>> {
    let start = stack.len().checked_sub(count).expect("too few items");
    // SAFETY: the new sequence has `count` empty slots. Each takes over one reference from the
    // stack, which then forgets it.
    unsafe {
        let new = if as_tuple { ffi::PyTuple_New } else { ffi::PyList_New };
        let sequence = Bound::from_owned_ptr_or_err(py, new(count as isize))?;
        let slots = if as_tuple {
            (&raw mut (*sequence.as_ptr().cast::<ffi::PyTupleObject>()).ob_item).cast()
        } else {
            (*sequence.as_ptr().cast::<ffi::PyListObject>()).ob_item
        };
        for (index, object) in stack[start..].iter().enumerate() {
            // A volatile write keeps this a plain loop, which beats `memcpy` on a few items.
            slots.add(index).write_volatile(object.as_ptr());
        }
        stack.set_len(start);
        Ok(sequence)
    }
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
    interrupts: &Interrupts,
) -> PyResult<Object<'py>> {
    // SAFETY: the calls return a new reference or an error, and a frozenset may be filled for as
    // long as nobody else has it, which `PySet_Add` checks.
    unsafe {
        let new = if frozen { ffi::PyFrozenSet_New } else { ffi::PySet_New };
        let set = Bound::from_owned_ptr_or_err(py, new(ptr::null_mut()))?;
        for member in members {
            interrupts.check(1)?;
            if ffi::PySet_Add(set.as_ptr(), member.as_ptr()) != 0 {
                return Err(PyErr::fetch(py));
            }
        }
        Ok(set)
    }
}

pub fn new_bytearray<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Object<'py>> {
    // SAFETY: the first call returns a new reference or an error, and the second allocates the
    // bytes that are then written.
    unsafe {
        // Created empty: if a sized one runs out of memory, CPython frees it half built and prints
        // an error.
        let array = ffi::PyByteArray_FromStringAndSize(ptr::null(), 0);
        let owned = Bound::from_owned_ptr_or_err(py, array)?;
        if ffi::PyByteArray_Resize(array, bytes.len() as isize) != 0 {
            return Err(PyErr::fetch(py));
        }
        let content = ffi::PyByteArray_AsString(array).cast::<u8>();
        content.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
        Ok(owned)
    }
}

#[inline]
pub fn list_of<'py>(py: Python<'py>, items: &[Object<'py>]) -> PyResult<Object<'py>> {
    new_list(py, &mut items.iter().cloned(), items.len())
}

/// The iterator's next item. Running out is an error, and so is a `StopIteration` from a hook.
#[inline]
pub fn next<'py>(py: Python<'py>, items: &Bound<'py, PyIterator>) -> PyResult<Object<'py>> {
    // SAFETY: an iterator has this slot, which returns a new reference or null.
    let next = unsafe {
        let next = (*items.get_type_ptr()).tp_iternext.map(|next| next(items.as_ptr()));
        Bound::from_owned_ptr_or_opt(py, next.unwrap_or_default())
    };
    let too_few = || PyValueError::new_err("split, join, describe or wrap gave too few results");
    next.ok_or_else(|| PyErr::take(py).unwrap_or_else(too_few))
}
