//! Lets a call without options skip the parsing of keyword arguments, which would take a tenth of
//! the time of a tiny message.

use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::ffi::{self, PyObject};
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

use crate::raw::Object;

/// For each function that [`with_plain_form`] made: its plain form, and its full one.
static FORMS: [OnceLock<[ffi::PyCFunctionFastWithKeywords; 2]>; 2] = [const { OnceLock::new() }; 2];

/// A function with the name and the docstring of `full`. A call with one positional argument goes
/// to `plain`, and any other call to `full`. Each function needs its own `SLOT`.
pub fn with_plain_form<'py, const SLOT: usize>(
    plain: &Bound<'py, PyCFunction>,
    full: &Bound<'py, PyCFunction>,
) -> PyResult<Object<'py>> {
    // SAFETY: both are built-in functions, whose definitions PyO3 keeps for the whole process. The
    // flags say which member of the union is set. The new definition is leaked, so it outlives the
    // new function.
    unsafe {
        let parts =
            |function: &Bound<PyCFunction>| &*function.as_ptr().cast::<ffi::PyCFunctionObject>();
        let definitions = [*parts(plain).m_ml, *parts(full).m_ml];
        let convention = ffi::METH_FASTCALL | ffi::METH_KEYWORDS;
        if definitions.iter().any(|definition| definition.ml_flags & convention != convention) {
            return Err(PyImportError::new_err("PyO3 made a function of an unexpected kind"));
        }
        FORMS[SLOT]
            .get_or_init(|| definitions.map(|form| form.ml_meth.PyCFunctionFastWithKeywords));
        let ml_meth = ffi::PyMethodDefPointer { PyCFunctionFastWithKeywords: dispatch::<SLOT> };
        let definition = Box::leak(Box::new(ffi::PyMethodDef { ml_meth, ..definitions[1] }));
        let function = ffi::PyCFunction_NewEx(definition, parts(full).m_self, parts(full).m_module);
        Bound::from_owned_ptr_or_err(full.py(), function)
    }
}

/// # Safety
/// As for any function that CPython calls with this convention.
unsafe extern "C" fn dispatch<const SLOT: usize>(
    receiver: *mut PyObject,
    arguments: *const *mut PyObject,
    count: ffi::Py_ssize_t,
    keywords: *mut PyObject,
) -> *mut PyObject {
    let Some(forms) = FORMS[SLOT].get() else { return std::ptr::null_mut() };
    let form = forms[usize::from(count != 1 || !keywords.is_null())];
    // SAFETY: either form has this convention, and gets the arguments unchanged.
    unsafe { form(receiver, arguments, count, keywords) }
}
