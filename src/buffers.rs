//! Memory for the Python layers that move frames: files, streams and device staging.

use std::fs::File;
use std::path::PathBuf;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::errors::file_error;
use crate::raw::{self, Memory, Object, Output, Source};

/// Zeroed, aligned memory. If large, it takes no room until it is touched.
#[pyfunction]
pub fn allocate(size: usize) -> PyResult<Memory> {
    Memory::allocate(size, true)
}

/// A writable buffer over a new `bytes` object, all of which must be written before `finish`.
#[pyfunction]
pub fn draft(py: Python, size: usize) -> PyResult<Memory> {
    Memory::draft(py, size)
}

/// A private map of a file, or a copy of a small one. It holds no descriptor. A `guarded` one turns
/// to zeros if a page of the file is gone.
#[pyfunction]
#[pyo3(signature = (path, writable, guarded=false))]
pub fn map_file(path: &Object, writable: bool, guarded: bool) -> PyResult<Memory> {
    let name: PathBuf = path.extract()?;
    let map = || {
        let file = File::open(&name)?;
        Memory::of_file(&file, 0..file.metadata()?.len() as usize, writable)
    };
    let mut memory = path.py().detach(map).map_err(|error| file_error(&name, error))?;
    if guarded {
        memory.guard();
    }
    Ok(memory)
}

/// Copies one buffer to another of its size, on several threads and without the GIL when large.
#[pyfunction]
pub fn copy(destination: &Object, source: &Object) -> PyResult<()> {
    let (mut to, from) = (Source::writable(destination)?, Source::new(source)?);
    let (own, other) = (to.addresses(), from.addresses());
    if own.len() != other.len() || (own.start < other.end && other.start < own.end) {
        return Err(PyValueError::new_err("the buffers differ in size, or overlap"));
    }
    to.destination().copy_from(source.py(), from.bytes())
}

/// Turns the kernel's read-ahead in a map off, or on again.
#[pyfunction]
pub fn expect_random(buffer: &Object, is_random: bool) -> PyResult<()> {
    Source::new(buffer).map(|it| raw::expect_random(it.bytes(), is_random))
}

/// Starts reading a part of a map from the disk.
#[pyfunction]
pub fn read_ahead(buffer: &Object) -> PyResult<()> {
    Source::new(buffer).map(|it| raw::read_ahead(it.bytes()))
}
