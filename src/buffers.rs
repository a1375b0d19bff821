//! Allocating buffers, for the Python code that reads streams and packs in the background.

use pyo3::prelude::*;

use crate::raw::Memory;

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
