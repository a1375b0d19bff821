//! A received block of shared memory, as a Python buffer.

use std::ffi::c_int;

use pyo3::ffi;
use pyo3::prelude::*;
use treepack_shm::Lease;

/// A message in shared memory. Its block is reused once nothing refers to this.
#[pyclass(frozen, module = "treepack._native")]
pub struct Block(pub Lease);

#[pymethods]
impl Block {
    unsafe fn __getbuffer__(
        slf: &Bound<Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = slf.get().0.as_ptr();
        // SAFETY: Python passes a view to fill, which will hold `slf` and so the lease. A message
        // has one recipient, which may write to it.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(
                view,
                slf.as_ptr(),
                bytes.as_ptr().cast(),
                bytes.len() as isize,
                0,
                flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(slf.py())) }
    }
}
