//! Records that keep their fields at fixed offsets, in slots or as the items of a tuple. They move
//! straight between those places and a row.

use std::mem::offset_of;

use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList, PyType};
use treepack_format::{RowWriter, TemplateBytes};

use super::gil::with_locked;
use super::instances::{Instances, allocate};
use super::splitting::{Rest, write_leading};
use crate::raw::{Builtin, Object, builtin, float_bits, same_key, small_int};

/// The fields of a class, of which there are at most 64. A *mask* has a bit for each.
pub struct Fields {
    class: Py<PyType>,
    is_tuple: bool,
    all: Box<[Field]>,
}

struct Field {
    offset: usize,
    default: Py<PyAny>,
}

impl Fields {
    /// The slots of `instances`, or if they are tuples their items, as the fields of a record that
    /// has these `defaults`. `None` if the numbers do not match.
    pub fn of(py: Python, instances: &Instances, defaults: &[Py<PyAny>]) -> Option<Self> {
        let Instances { ref class, ref offsets, is_tuple } = *instances;
        let field = |(index, default): (usize, &Py<PyAny>)| {
            let item = offset_of!(ffi::PyTupleObject, ob_item) + index * size_of::<usize>();
            Field {
                offset: if is_tuple { item } else { offsets[index] },
                default: default.clone_ref(py),
            }
        };
        ((is_tuple || offsets.len() == defaults.len()) && defaults.len() <= 64).then(|| Self {
            class: class.clone_ref(py),
            is_tuple,
            all: defaults.iter().enumerate().map(field).collect(),
        })
    }

    /// Starts a record whose `template` is at `position`. Then writes or pushes the fields that do
    /// not have their defaults, as [`splitting`](super::splitting) does the items of a list.
    ///
    /// Returns their mask. Returns `None`, having done nothing, unless `record` is exactly of this
    /// class and has every field.
    #[inline(never)]
    pub fn split<'py>(
        &self,
        record: &Object<'py>,
        (template, position): (&TemplateBytes, usize),
        out: &mut RowWriter,
        rest: Rest<'_, 'py>,
    ) -> Option<u64> {
        let py = record.py();
        // SAFETY: the record is locked and no Python code runs, so its fields stay as `changed` found
        // them: all set.
        with_locked(record, || unsafe {
            let mask = self.changed(record)?;
            out.record(template, position, mask);
            let value = |field: &Field| Borrowed::from_ptr(py, *field.of(record.as_ptr()));
            write_leading(self.picked(mask).map(value), out, rest);
            Some(mask)
        })
    }

    /// The fields that are not the very objects that are their defaults. There are none unless
    /// `record` is exactly of this class.
    #[inline(always)]
    pub fn set_in<'py>(&self, record: &Object<'py>) -> impl Iterator<Item = Object<'py>> {
        let mut fields = self.all.iter();
        // SAFETY: the record is locked and checked, and taking a reference runs no code.
        let mut next = move || unsafe {
            let value = |field: &Field| *field.of(record.as_ptr());
            let is_set = |field: &&Field| value(field) != field.default.as_ptr();
            let field = self.has(record).then(|| fields.find(is_set))??;
            Bound::from_borrowed_ptr_or_opt(record.py(), value(field))
        };
        std::iter::from_fn(move || with_locked(record, &mut next))
    }

    #[inline(always)]
    fn has(&self, record: &Object) -> bool {
        record.get_type_ptr().cast() == self.class.as_ptr()
            // SAFETY: it is a tuple.
            && (!self.is_tuple || unsafe { ffi::Py_SIZE(record.as_ptr()) } as usize == self.all.len())
    }

    /// # Safety
    /// Nothing changes the record meanwhile.
    #[inline(always)]
    unsafe fn changed(&self, record: &Object) -> Option<u64> {
        let (py, object) = (record.py(), record.as_ptr());
        if !self.has(record) {
            return None;
        }
        // SAFETY: it is of this class, so it holds null or an object for each field.
        unsafe {
            let mut mask = 0;
            for field in self.all.iter().rev() {
                let (value, default) = (*field.of(object), field.default.bind(py));
                mask <<= 1;
                if value != default.as_ptr() {
                    let value = Borrowed::from_ptr_or_opt(py, value)?;
                    mask |= u64::from(!is_default(&value, default));
                }
            }
            Some(mask)
        }
    }

    /// Moves the last objects of `stack` into a new record, one for each field in `mask`. The other
    /// fields get their defaults.
    ///
    /// # Panics
    /// If there are too few.
    #[inline(always)]
    pub fn pop<'py>(
        &self,
        py: Python<'py>,
        stack: &mut Vec<Object<'py>>,
        mask: u64,
    ) -> PyResult<Object<'py>> {
        // The stack gives the last field first. Its bit is moved to the sign, which is quick to test.
        let mut bits = mask.cast_signed().wrapping_shl(64 - self.all.len() as u32);
        // SAFETY: each field of the new record is given one reference.
        unsafe {
            let record = allocate(self.class.bind(py), self.is_tuple.then_some(self.all.len()))?;
            for field in self.all.iter().rev() {
                let value = if bits < 0 {
                    stack.pop().expect("too few items")
                } else {
                    field.default.bind(py).clone()
                };
                field.of(record.as_ptr()).write(value.into_ptr());
                bits <<= 1;
            }
            Ok(record)
        }
    }

    /// # Safety
    /// Each bit of `mask` is a field's.
    #[inline(always)]
    unsafe fn picked(&self, mut mask: u64) -> impl Iterator<Item = &Field> {
        std::iter::from_fn(move || {
            let bit = std::num::NonZero::new(mask)?.trailing_zeros();
            mask &= mask - 1;
            // SAFETY: the caller guarantees it.
            Some(unsafe { self.all.get_unchecked(bit as usize) })
        })
    }
}

impl Field {
    #[inline(always)]
    fn of(&self, record: *mut PyObject) -> *mut *mut PyObject {
        record.wrapping_byte_add(self.offset).cast()
    }
}

/// Whether `value` would be stored exactly as `default` is, which is a scalar or an empty built-in
/// container. It runs no Python code.
#[inline(always)]
pub fn is_default(value: &Object, default: &Object) -> bool {
    #[inline(never)]
    fn is_equal(value: &Object, default: &Object) -> bool {
        match builtin(value) {
            Builtin::Float => float_bits(value) == float_bits(default),
            Builtin::Int => small_int(value) == small_int(default),
            Builtin::Str | Builtin::Bytes => same_key(value, default),
            Builtin::None | Builtin::Bool => value.is(default),
            _ => is_empty(value),
        }
    }
    value.get_type_ptr() == default.get_type_ptr() && is_equal(value, default)
}

/// Whether `container` is exactly a list, tuple, dict, set or frozenset, with nothing in it.
#[inline(always)]
pub fn is_empty(container: &Object) -> bool {
    if let Ok(list) = container.cast_exact::<PyList>() {
        return list.is_empty();
    }
    if let Ok(dict) = container.cast_exact::<PyDict>() {
        return dict.is_empty();
    }
    matches!(builtin(container), Builtin::Tuple | Builtin::Set | Builtin::FrozenSet)
        && container.len().is_ok_and(|length| length == 0)
}
