//! Array libraries other than NumPy, of which only `treepack._arrays` knows anything.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use treepack_format::Library;

const MODULE: &str = "treepack._arrays.library";

/// The fields of `treepack._arrays.library.Layout`.
#[derive(FromPyObject)]
pub struct Layout<'py> {
    pub code: u8,
    /// A NumPy dtype, or the name of one that NumPy lacks.
    pub dtype: Bound<'py, PyAny>,
    pub shape: Vec<usize>,
    pub strides: Vec<isize>,
    pub device: i32,
    pub marks: u8,
    pub is_movable: bool,
}

/// What makes the library's arrays from NumPy's, unless on the host they are NumPy's.
#[inline]
pub fn wrapper(py: Python<'_>, library: Library) -> PyResult<Option<Bound<'_, PyAny>>> {
    static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if matches!(library, Library::NUMPY | Library::NUMPY_SCALAR) {
        return Ok(None);
    }
    let wrap = LOOKUP.import(py, MODULE, "with_code")?.call1((library.0,))?;
    let wrap = wrap.getattr(pyo3::intern!(py, "wrap"))?;
    Ok((!wrap.is_none()).then_some(wrap))
}

/// Whether `owner` still keeps these addresses valid.
pub fn holds(library: Library, owner: &Bound<PyAny>, addresses: Range<usize>) -> PyResult<bool> {
    static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let library = LOOKUP.import(owner.py(), MODULE, "with_code")?.call1((library.0,))?;
    let arguments = (owner, addresses.start, addresses.end);
    library.call_method1(pyo3::intern!(owner.py(), "holds"), arguments)?.is_truthy()
}

/// The name of the class of its arrays. This imports no library.
pub fn class_name(py: Python<'_>, library: Library) -> PyResult<Bound<'_, PyAny>> {
    py.import(MODULE)?.call_method1("class_name", (library.0,))
}
