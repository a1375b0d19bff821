//! Reading dicts, and making many with the same keys.
//!
//! Where the layout of a dict's table is known, its entries are read and set in place: a call for
//! each would take as long as all the rest. Importing the module checks that layout.

use std::ops::Range;
use std::ptr;

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;

use super::gil::with_locked;
use crate::errors::Result;
use crate::raw::{AHEAD, Object, Row, new_dict, prefetch, same_key, set_entry, spread};
use crate::runtime::Interrupts;

/// The start of the table in CPython 3.11 to 3.14. An index follows it, and then the entries.
#[repr(C)]
struct Head {
    references: isize,
    log2_size: u8,
    log2_index_size: u8,
    /// 0 if each entry starts with a hash.
    kind: u8,
    version: u32,
    usable: isize,
    entries: usize,
}

/// The entries of a dict, removed ones included. Valid until the dict changes.
#[derive(Clone, Copy)]
struct Table {
    first_key: *mut *mut PyObject,
    /// In pointers. A value follows its key.
    step: usize,
    length: usize,
}

impl Table {
    /// `None` unless it is an exact dict that holds its own keys, as that of an instance may not.
    #[inline(always)]
    fn of(dict: &Object) -> Option<Self> {
        if cfg!(any(Py_3_15, Py_GIL_DISABLED)) || dict.get_type_ptr() != &raw mut ffi::PyDict_Type {
            return None;
        }
        // SAFETY: it is a dict, which always has a table, of the layout that was checked.
        unsafe {
            let dict = dict.as_ptr().cast::<ffi::PyDictObject>();
            let head = (*dict).ma_keys.cast::<Head>();
            let hashes = usize::from((*head).kind == 0);
            let entries = head.add(1).byte_add(1 << (*head).log2_index_size);
            let first_key = entries.cast::<*mut PyObject>().wrapping_add(hashes);
            let table = Self { first_key, step: 2 + hashes, length: (*head).entries };
            (*dict).ma_values.is_null().then_some(table)
        }
    }

    #[inline(always)]
    fn entry(self, index: usize) -> *mut [*mut PyObject; 2] {
        self.first_key.wrapping_add(index * self.step).cast()
    }
}

/// Fails unless dicts are laid out as this file takes them to be.
pub fn check_dicts(py: Python) -> PyResult<()> {
    let value = py.Ellipsis().into_bound(py);
    let keys = [pyo3::intern!(py, "key").clone().into_any(), py.None().into_bound(py)];
    keys.iter().try_for_each(|key| {
        let dict = new_dict(py)?;
        set_entry(&dict, key, &value)?;
        let is_right = |table: Table| {
            // SAFETY: the entry is only read if the head is as expected.
            table.length == 1 && unsafe { *table.entry(0) } == [key.as_ptr(), value.as_ptr()]
        };
        let unknown = || PyImportError::new_err("treepack does not know the dicts of this CPython");
        Table::of(&dict).is_none_or(is_right).then_some(()).ok_or_else(unknown)
    })
}

/// The size of an exact dict; 0 for anything else.
#[inline]
pub fn dict_len(object: &Object) -> usize {
    if object.get_type_ptr() != &raw mut ffi::PyDict_Type {
        return 0;
    }
    // SAFETY: it is a dict.
    unsafe { (*object.as_ptr().cast::<ffi::PyDictObject>()).ma_used as usize }
}

/// The key and the value at `position` or after it, lent until any Python code runs.
#[inline(always)]
fn next_entry(
    dict: &Object,
    table: Option<Table>,
    position: &mut usize,
) -> Option<[*mut PyObject; 2]> {
    let Some(table) = table else {
        let ([mut key, mut value], at) = ([ptr::null_mut(); 2], ptr::from_mut(position).cast());
        // SAFETY: the call checks the type and the position.
        let found = unsafe { ffi::PyDict_Next(dict.as_ptr(), at, &raw mut key, &raw mut value) };
        return (found != 0).then_some([key, value]);
    };
    while *position < table.length {
        // SAFETY: the table is the dict's present one, and has that entry.
        let entry = unsafe { *table.entry(*position) };
        *position += 1;
        if !entry[1].is_null() {
            return Some(entry);
        }
    }
    None
}

/// The keys and values that a dict has now. Taken one by one, a key could come twice.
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

/// The keys and values of a dict, which may change between two of them.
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
            (next_entry(self.dict, Table::of(self.dict), &mut self.position)?, self.dict.py());
        // SAFETY: the dict has just lent them.
        Some(unsafe { (Bound::from_borrowed_ptr(py, key), Bound::from_borrowed_ptr(py, value)) })
    }
}

/// If `dict` has just `keys`, in that order, pushes its values. Otherwise it may push a few.
#[inline(always)]
pub fn push_values<'py>(dict: &Object<'py>, keys: &[Object<'py>], row: &mut Row<'py>) -> bool {
    with_locked(dict, || push_unchanging_values(dict, keys, row))
}

#[inline(always)]
fn push_unchanging_values<'py>(
    dict: &Object<'py>,
    keys: &[Object<'py>],
    row: &mut Row<'py>,
) -> bool {
    let (table, mut position) = (Table::of(dict), 0);
    dict_len(dict) == keys.len()
        && keys.iter().all(|expected| {
            let Some(entry) = next_entry(dict, table, &mut position) else { return false };
            // SAFETY: the dict has just lent them.
            let [key, value] = entry.map(|it| unsafe { Borrowed::from_ptr(dict.py(), it) });
            let is_same = key.as_ptr() == expected.as_ptr() || same_key(&key, expected);
            is_same.then(|| row.push(value.to_owned())).is_some()
        })
}

/// If every dict in `stack[dicts]` has just the keys in `stack[keys]`, in that order, pushes their
/// values: first all those of the first key, and so on.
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

/// Makes dicts of some keys. A copy of one has its table ready-made.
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

    /// Quicker than a drop, which must ask whether the thread holds the GIL.
    #[inline]
    pub fn release(self, py: Python) {
        self.0.drop_ref(py);
    }

    /// Of distinct keys.
    #[inline]
    pub fn width(&self, py: Python) -> usize {
        dict_len(self.0.bind(py))
    }

    /// Whether its keys are these very objects.
    #[inline]
    pub fn is_of(&self, py: Python, keys: &[Object]) -> bool {
        let (dict, mut position) = (self.0.bind(py), 0);
        let table = Table::of(dict);
        let mut next_key = || next_entry(dict, table, &mut position).map(|[key, _]| key);
        dict_len(dict) == keys.len() && keys.iter().all(|key| next_key() == Some(key.as_ptr()))
    }

    /// A dict with what `value` gives for the number of each key.
    #[inline(always)]
    pub fn fill<'a, 'py: 'a>(
        &self,
        py: Python<'py>,
        value: impl Fn(usize) -> &'a Object<'py>,
    ) -> PyResult<Object<'py>> {
        // SAFETY: the call returns a new reference or an error.
        let dict = unsafe { Bound::from_owned_ptr_or_err(py, ffi::PyDict_Copy(self.0.as_ptr())) }?;
        let Some(table) = Table::of(&dict).filter(|it| it.length == dict_len(&dict)) else {
            let mut keys = entries(self.0.bind(py))?.enumerate();
            keys.try_for_each(|(field, (key, _))| set_entry(&dict, &key, value(field)))?;
            return Ok(dict);
        };
        let mut flags = 0;
        // SAFETY: nobody else has the dict, and none of its entries is a removed one. Each gives up
        // a reference to `None`, which runs no code. As in CPython, a dict that may be part of a
        // cycle is tracked.
        unsafe {
            for field in 0..table.length {
                let value = value(field);
                flags |= ffi::PyType_HasFeature(value.get_type_ptr(), ffi::Py_TPFLAGS_HAVE_GC);
                let slot = &raw mut (*table.entry(field))[1];
                ffi::Py_DECREF(slot.replace(value.clone().into_ptr()));
            }
            if flags != 0 && ffi::PyObject_GC_IsTracked(dict.as_ptr()) == 0 {
                ffi::PyObject_GC_Track(dict.as_ptr().cast());
            }
        }
        Ok(dict)
    }
}
