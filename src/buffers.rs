//! Memory for the Python layers that move frames: files, streams and device staging.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use pyo3::exceptions::{PyOSError, PyValueError};
use pyo3::prelude::*;

use crate::raw::{self, Memory, Object, Room, Source};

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

/// A private map of a file, or a copy of a small one. It holds no descriptor.
#[pyfunction]
pub fn map_file(path: &Object, writable: bool) -> PyResult<Memory> {
    let name: PathBuf = path.extract()?;
    let map = || {
        let file = File::open(name)?;
        Memory::of_file(&file, 0..file.metadata()?.len() as usize, writable)
    };
    path.py().detach(map).map_err(|error: io::Error| match error.raw_os_error() {
        Some(code) if error.kind() != io::ErrorKind::OutOfMemory => {
            let text = error.to_string().replace(&format!(" (os error {code})"), "");
            // On Windows the code is not an errno. There Python works one out from the last argument.
            PyOSError::new_err((code, text, path.clone().unbind(), code))
        }
        _ => error.into(),
    })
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

/// Turns off the kernel's read-ahead in a map.
#[pyfunction]
pub fn expect_random(buffer: &Object) -> PyResult<()> {
    Source::new(buffer).map(|it| raw::expect_random(it.bytes()))
}

/// Starts reading a part of a map from the disk.
#[pyfunction]
pub fn read_ahead(buffer: &Object) -> PyResult<()> {
    Source::new(buffer).map(|it| raw::read_ahead(it.bytes()))
}
