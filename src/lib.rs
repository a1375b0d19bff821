//! `treepack._native`: Python objects to and from the frames of `treepack_format`.

#![deny(unsafe_code)]

mod buffers;
#[cfg(target_os = "linux")]
mod channel;
#[cfg(target_os = "linux")]
mod descriptors;
mod dtypes;
mod errors;
mod key_work;
mod outline;
mod pack;
#[allow(unsafe_code)]
mod raw;
mod registry;
mod short;
mod unpack;
mod view;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;

#[pymodule(gil_used = true)]
fn _native(module: &Bound<PyModule>) -> PyResult<()> {
    let py = module.py();
    if py.import("sys")?.getattr("int_info")?.getattr("bits_per_digit")?.ne(30)? {
        return Err(PyImportError::new_err(
            "treepack needs a CPython whose ints have 30-bit digits",
        ));
    }
    let gil = py.import("sys")?.getattr("flags")?.getattr_opt("gil")?;
    if gil.map(|gil| gil.eq(0)).transpose()? == Some(true) {
        return Err(PyImportError::new_err("treepack needs the GIL: run without PYTHON_GIL=0"));
    }
    raw::import_numpy(py)?;
    // An interrupt in the import that a first error makes would be a panic.
    py.import("treepack.errors")?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("HEADER_SIZE", treepack_format::HEADER_SIZE)?;
    module.add_function(wrap_pyfunction!(pack::pack, module)?)?;
    module.add_function(wrap_pyfunction!(pack::pack_into, module)?)?;
    module.add_function(wrap_pyfunction!(pack::pack_parts, module)?)?;
    module.add_function(wrap_pyfunction!(unpack::unpack_buffer, module)?)?;
    module.add_function(wrap_pyfunction!(unpack::verify, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::allocate, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::copy, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::draft, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::frame_length, module)?)?;
    module.add_function(wrap_pyfunction!(buffers::map_file, module)?)?;
    module.add_class::<outline::Outline>()?;
    module.add_class::<pack::PendingFrame>()?;
    module.add_class::<raw::Memory>()?;
    module.add_class::<view::Items>()?;
    #[cfg(target_os = "linux")]
    channel::register(module)?;
    Ok(())
}
