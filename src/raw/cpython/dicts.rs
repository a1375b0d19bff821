//! Reading dicts, and making many with the same keys.

use std::ops::Range;
use std::ptr;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::gil::with_locked;
use super::private::DictTable;
use crate::errors::Result;
use crate::raw::{AHEAD, Object, Row, new_dict, prefetch, same_key, set_entry, spread};
use crate::runtime::Interrupts;

/// The size of an exact dict; 0 for anything else.
#[inline]
pub fn dict_len(object: &Object) -> usize {
    if object.get_type_ptr() != &raw mut ffi::PyDict_Type {
        return 0;
    }
    // SAFETY: it is a dict.
    unsafe { (*object.as_ptr().cast::<ffi::PyDictObject>()).ma_used as usize }
}

/// The first entry at or after `position`. The references are borrowed, and valid until Python code
/// runs.
#[inline(always)]
pub(super) fn next_entry(
    dict: &Object,
    table: Option<DictTable>,
    position: &mut usize,
) -> Option<[*mut PyObject; 2]> {
    let Some(table) = table else {
        let ([mut key, mut value], at) = ([ptr::null_mut(); 2], ptr::from_mut(position).cast());
        // SAFETY: the call checks the type and the position.
        let found = unsafe { ffi::PyDict_Next(dict.as_ptr(), at, &raw mut key, &raw mut value) };
        return (found != 0).then_some([key, value]);
    };
    while *position < table.length {
        // SAFETY: the dict has not changed since the table was taken, and the index is in range.
        let entry = unsafe { *table.entry(*position) };
        *position += 1;
        if !entry[1].is_null() {
            return Some(entry);
        }
    }
    None
}

/// A snapshot of a dict's entries. If another thread changed it between steps, a key could come
/// twice.
#[cfg(Py_GIL_DISABLED)]
pub fn entries<'py>(dict: &Object<'py>) -> PyResult<impl Iterator<Item = Entry<'py>>> {
    let mut all = smallvec::SmallVec::<[_; 16]>::new();
    with_locked(dict, || {
        let left = dict_len(dict);
        all.try_reserve(left).map(|()| all.extend(Entries { dict, position: 0, left }))
    })
    .map_err(crate::errors::out_of_memory)?;
    Ok(all.into_iter())
}

/// Iterates over a dict's entries. The dict may change between steps.
#[cfg(not(Py_GIL_DISABLED))]
#[inline(always)]
#[expect(clippy::unnecessary_wraps, reason = "without the GIL it allocates")]
pub fn entries<'py>(dict: &Object<'py>) -> PyResult<impl Iterator<Item = Entry<'py>>> {
    Ok(Entries { dict, position: 0, left: dict_len(dict) })
}

type Entry<'py> = (Object<'py>, Object<'py>);

struct Entries<'a, 'py> {
    dict: &'a Object<'py>,
    position: usize,
    left: usize,
}

impl<'py> Iterator for Entries<'_, 'py> {
    type Item = Entry<'py>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let ([key, value], py) =
            (next_entry(self.dict, DictTable::of(self.dict), &mut self.position)?, self.dict.py());
        // SAFETY: the dict holds both, and no Python code has run since they were read.
        Some(unsafe { (Bound::from_borrowed_ptr(py, key), Bound::from_borrowed_ptr(py, value)) })
    }
}

/// If `dict` has exactly `keys`, in that order, pushes its values and returns true. Otherwise the
/// row may be partly filled.
#[inline(always)]
pub fn push_values<'py>(dict: &Object<'py>, keys: &[Object<'py>], row: &mut Row<'py>) -> bool {
    with_locked(dict, || push_locked_values(dict, keys, row))
}

#[inline(always)]
fn push_locked_values<'py>(dict: &Object<'py>, keys: &[Object<'py>], row: &mut Row<'py>) -> bool {
    let (table, mut position) = (DictTable::of(dict), 0);
    dict_len(dict) == keys.len()
        && keys.iter().all(|expected| {
            let Some(entry) = next_entry(dict, table, &mut position) else { return false };
            // SAFETY: the dict holds both, and no Python code has run since they were read.
            let [key, value] = entry.map(|object| unsafe { Borrowed::from_ptr(dict.py(), object) });
            let is_same = key.as_ptr() == expected.as_ptr() || same_key(&key, expected);
            is_same.then(|| row.push(value.to_owned())).is_some()
        })
}

/// If every dict in `stack[dicts]` has exactly the keys in `stack[keys]`, in that order, pushes
/// their values as one column per key.
pub fn spread_values(
    stack: &mut Vec<Object>,
    dicts: Range<usize>,
    keys: Range<usize>,
    interrupts: &Interrupts,
) -> Result<bool> {
    spread(stack, dicts.len(), keys.len(), interrupts, |stack, row, out| {
        prefetch(stack, dicts.start + row + AHEAD);
        Ok(push_values(&stack[dicts.start + row], &stack[keys.clone()], out))
    })
}

/// Makes dicts that have the same keys, by copying one. A copy needs no hashing or resizing.
pub struct Template(Py<PyAny>);

impl Template {
    pub fn new(py: Python, keys: &[Object]) -> PyResult<Self> {
        // A dict of `None`s is not tracked by the collector.
        let (dict, none) = (new_dict(py)?, py.None().into_bound(py));
        keys.iter().try_for_each(|key| set_entry(&dict, key, &none))?;
        Ok(Self(dict.unbind()))
    }

    pub fn clone_ref(&self, py: Python) -> Self {
        Self(self.0.clone_ref(py))
    }

    /// Faster than dropping, which has to check whether the thread holds the GIL.
    #[inline]
    pub fn release(self, py: Python) {
        self.0.drop_ref(py);
    }

    /// The number of distinct keys.
    #[inline]
    pub fn width(&self, py: Python) -> usize {
        dict_len(self.0.bind(py))
    }

    /// Whether the template's keys are these same objects, in order.
    #[inline]
    pub fn is_of(&self, py: Python, keys: &[Object]) -> bool {
        let (dict, mut position) = (self.0.bind(py), 0);
        let table = DictTable::of(dict);
        let mut next_key = || next_entry(dict, table, &mut position).map(|[key, _]| key);
        dict_len(dict) == keys.len() && keys.iter().all(|key| next_key() == Some(key.as_ptr()))
    }

    /// A new dict in which key `i` has the value `value(i)`.
    #[inline(always)]
    pub fn fill<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        value: impl Fn(usize) -> &'a Object<'py>,
    ) -> PyResult<Object<'py>> {
        let (dict, table) = self.copy(py)?;
        match table {
            // SAFETY: the table is the new dict's, and each value is a new reference.
            Some(table) => unsafe { set_values(&dict, table, |key| value(key).clone().into_ptr()) },
            None => self.set_by_key(&dict, value)?,
        }
        Ok(dict)
    }

    /// Moves the last objects of `stack` into a new dict, one for each key.
    ///
    /// # Panics
    /// If there are too few.
    #[inline(always)]
    pub fn pop<'py>(&self, py: Python<'py>, stack: &mut Vec<Object<'py>>) -> PyResult<Object<'py>> {
        let (dict, table) = self.copy(py)?;
        let start = stack.len().checked_sub(dict_len(&dict)).expect("too few items");
        let Some(table) = table else {
            self.set_by_key(&dict, |key| &stack[start + key])?;
            stack.truncate(start);
            return Ok(dict);
        };
        // SAFETY: the table is the new dict's. Each entry takes over one reference from the stack,
        // which then forgets it.
        unsafe {
            set_values(&dict, table, |key| stack.get_unchecked(start + key).as_ptr());
            stack.set_len(start);
        }
        Ok(dict)
    }

    /// A new dict of `None`s, with its table if that can be written directly.
    #[inline(always)]
    fn copy<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Option<DictTable>)> {
        // SAFETY: the call returns a new reference or an error.
        let dict = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyDict_Copy(self.0.as_ptr())) }?;
        let table = DictTable::of(&dict).filter(|table| table.length == dict_len(&dict));
        Ok((dict, table))
    }

    #[inline(never)]
    fn set_by_key<'a, 'py: 'a>(
        &self,
        dict: &Object<'py>,
        value: impl Fn(usize) -> &'a Object<'py>,
    ) -> PyResult<()> {
        let mut keys = entries(self.0.bind(dict.py()))?.enumerate();
        keys.try_for_each(|(index, (key, _))| set_entry(dict, &key, value(index)))
    }
}

/// # Safety
/// `dict` and `table` come from [`Template::copy`], and `value` gives away a reference each time.
#[inline(always)]
unsafe fn set_values(dict: &Object, table: DictTable, value: impl Fn(usize) -> *mut PyObject) {
    let mut flags = 0;
    // SAFETY: the dict is not yet shared, and has no deleted entries. Each entry releases a
    // reference to `None`, which runs no code. As in CPython, a dict that could be part of a cycle
    // is tracked by the collector.
    unsafe {
        for key in 0..table.length {
            let value = value(key);
            flags |= ffi::PyType_HasFeature(ffi::Py_TYPE(value), ffi::Py_TPFLAGS_HAVE_GC);
            ffi::Py_DECREF((&raw mut (*table.entry(key))[1]).replace(value));
        }
        if flags != 0 && ffi::PyObject_GC_IsTracked(dict.as_ptr()) == 0 {
            ffi::PyObject_GC_Track(dict.as_ptr().cast());
        }
    }
}
