//! Allocating and copying buffers, for the Python code that reads streams and stages GPU copies.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::raw::{Memory, Object, Output, Source};

/// Zeroed, aligned memory. A large allocation uses no physical memory until it is touched.
#[pyfunction]
pub fn allocate(size: usize) -> PyResult<Memory> {
    Memory::allocate(size, true)
}

/// A writable buffer over a new, uninitialised `bytes` object. The caller must write every byte
/// before it calls `finish` to get the object.
#[pyfunction]
pub fn draft(py: Python, size: usize) -> PyResult<Memory> {
    Memory::draft(py, size)
}

/// Copies a buffer to another of the same size. A large copy uses several threads, without the GIL.
#[pyfunction]
pub fn copy(destination: &Object, source: &Object) -> PyResult<()> {
    let (mut to, from) = (Source::writable(destination)?, Source::new(source)?);
    let (target, origin) = (to.addresses(), from.addresses());
    if target.len() != origin.len() || (target.start < origin.end && origin.start < target.end) {
        return Err(PyValueError::new_err("the buffers differ in size, or overlap"));
    }
    to.destination().copy_from(source.py(), from.bytes())
}
