//! Reading and writing the slots and `__dict__` of instances directly, without descriptors.

use std::ffi::CStr;
use std::ptr;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyType};

use super::gil::with_locked;
use crate::raw::Object;

/// A Python class derived from `object`, `tuple` or msgspec's `Struct`, with the offsets of some of
/// its `__slots__`.
pub struct Instances {
    pub(super) class: Py<PyType>,
    pub(super) offsets: Vec<usize>,
    pub(super) is_tuple: bool,
}

impl Instances {
    /// `slots` are member descriptors.
    pub fn new(class: &Bound<PyType>, slots: &[Object]) -> PyResult<Self> {
        static PLAIN_CLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();
        let refusal = || PyTypeError::new_err("its instances hold more than Python objects");
        let plain_class = PLAIN_CLASS.get_or_try_init(class.py(), || {
            let made = class.py().get_type::<PyType>().call1(("", (), PyDict::new(class.py())))?;
            PyResult::Ok(made.cast_into::<PyType>()?.unbind())
        })?;
        // SAFETY: the classes are alive, and so are the bases and the descriptors.
        unsafe {
            let (own, mut base) = (class.as_type_ptr(), class.as_type_ptr());
            // Every class made by a `class` statement has the same `tp_dealloc`. A C class may have
            // it too, but `refuse_native_bases` has rejected those.
            let destructor = |class: *mut ffi::PyTypeObject| {
                (*class).tp_dealloc.map(|function| function as usize)
            };
            let is_named =
                |class: *mut ffi::PyTypeObject, name| CStr::from_ptr((*class).tp_name) == name;
            // A `Struct` with `gc=False` has another `tp_dealloc`, but the layout of a Python
            // class.
            let is_struct = |class: *mut ffi::PyTypeObject| {
                let mut metaclass = ffi::Py_TYPE(class.cast());
                while !metaclass.is_null() && !is_named(metaclass, c"msgspec._core.StructMeta") {
                    metaclass = (*metaclass).tp_base;
                }
                !metaclass.is_null()
            };
            while destructor(base) == destructor(plain_class.as_ptr().cast()) || is_struct(base) {
                base = (*base).tp_base;
            }
            let is_tuple = base == &raw mut ffi::PyTuple_Type;
            // With a base that inherits `object.__new__`, such as `typing.Generic`, an instance
            // starts as zeroed memory too.
            let constructor =
                |class: *mut ffi::PyTypeObject| (*class).tp_new.map(|function| function as usize);
            let is_empty = constructor(base) == constructor(&raw mut ffi::PyBaseObject_Type)
                || (is_named(base, c"msgspec._core._StructMixin")
                    && (*base).tp_basicsize == size_of::<PyObject>() as isize);
            if base == own || !(is_tuple || is_empty) {
                return Err(refusal());
            }
            let offset = |slot: &Object| {
                let is_member = slot.get_type_ptr() == &raw mut ffi::PyMemberDescr_Type;
                let slot = &*is_member.then(|| slot.as_ptr().cast::<ffi::PyMemberDescrObject>())?;
                let member = &*slot.d_member;
                (ffi::PyType_IsSubtype(own, slot.d_common.d_type) != 0
                    && (member.type_code, member.flags) == (ffi::Py_T_OBJECT_EX, 0))
                    .then_some(member.offset as usize)
            };
            let offsets = slots.iter().map(offset).collect::<Option<_>>().ok_or_else(refusal)?;
            Ok(Self { class: class.clone().unbind(), offsets, is_tuple })
        }
    }

    /// Each slot's value: `None` if the slot is unset, or `object` is not exactly of this class.
    #[inline(always)]
    pub fn slots<'py>(&self, object: &Object<'py>) -> impl Iterator<Item = Option<Object<'py>>> {
        self.offsets.iter().map(|&offset| {
            // SAFETY: at that offset, an instance of the class holds null or a live object.
            let read = || unsafe {
                let slot = object.as_ptr().byte_add(offset).cast::<*mut PyObject>();
                Bound::from_borrowed_ptr_or_opt(object.py(), *slot)
            };
            with_locked(object, || self.has(object).then(read))?
        })
    }

    /// The object's `__dict__`, or `None` if it is not exactly of this class.
    #[inline(always)]
    pub fn dict<'py>(&self, object: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        // SAFETY: the call returns a new reference or an error.
        let get = || unsafe {
            let dict = ffi::PyObject_GenericGetDict(object.as_ptr(), ptr::null_mut());
            Bound::from_owned_ptr_or_err(object.py(), dict)
        };
        self.has(object).then(get).transpose()
    }

    /// A new instance whose slot or tuple item `i` is `value(i)`, for each `i` below `count`.
    ///
    /// # Panics
    /// If the class has fewer than `count` slots.
    #[inline(always)]
    pub fn make<'py>(
        &self,
        py: Python<'py>,
        count: usize,
        mut value: impl FnMut(usize) -> Object<'py>,
    ) -> PyResult<Object<'py>> {
        // SAFETY: `new` checked the class, and each slot or item is given one reference.
        unsafe {
            let owned = allocate(self.class.bind(py), self.is_tuple.then_some(count))?;
            let object = owned.as_ptr();
            for index in 0..count {
                let value = value(index).into_ptr();
                if self.is_tuple {
                    ffi::PyTuple_SET_ITEM(object, index as isize, value);
                } else {
                    object.byte_add(self.offsets[index]).cast::<*mut PyObject>().write(value);
                }
            }
            Ok(owned)
        }
    }

    #[inline(always)]
    pub fn set_dict(object: &Object, dict: &Object) -> PyResult<()> {
        // SAFETY: either call checks its arguments, and takes its own reference to the dict.
        match unsafe {
            if cfg!(all(Py_3_13, not(Py_3_14))) {
                // In 3.13, `PyObject_GenericSetDict` leaves attribute lookups reading the object's
                // empty inline values.
                let name = pyo3::intern!(object.py(), "__dict__");
                ffi::PyObject_GenericSetAttr(object.as_ptr(), name.as_ptr(), dict.as_ptr())
            } else {
                ffi::PyObject_GenericSetDict(object.as_ptr(), dict.as_ptr(), ptr::null_mut())
            }
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(object.py())),
        }
    }

    /// Whether `object` is exactly of this class now. A hook or destructor can assign to
    /// `__class__`.
    #[inline(always)]
    pub fn has(&self, object: &Object) -> bool {
        object.get_type_ptr().cast() == self.class.as_ptr()
    }
}

/// A new instance whose slots are unset. `items` is its length, if it is a tuple.
///
/// # Safety
/// [`Instances::new`] accepted the class. The caller sets every item before other code can run.
#[inline(always)]
pub(super) unsafe fn allocate<'py>(
    class: &Bound<'py, PyType>,
    items: Option<usize>,
) -> PyResult<Object<'py>> {
    // SAFETY: this allocation of zeroed memory is all that `object.__new__`, `tuple.__new__` and
    // msgspec do.
    unsafe {
        let object = ffi::PyType_GenericAlloc(class.as_type_ptr(), items.unwrap_or(0) as isize);
        let owned = Bound::from_owned_ptr_or_err(class.py(), object)?;
        #[cfg(Py_3_14)]
        if items.is_some() {
            (*object.cast::<ffi::PyTupleObject>()).ob_hash = -1;
        }
        Ok(owned)
    }
}
