//! Array libraries other than NumPy, of which only `treepack._arrays` knows anything.

use std::ops::Range;

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use treepack_format::Library;
use treepack_format::grow::Grow;

use crate::errors::out_of_memory;
use crate::raw::{self, Object};

const MODULE: &str = "treepack._arrays.library";

/// The fields of `treepack._arrays.library.Layout`.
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

fn with_code(py: Python<'_>, code: u8) -> PyResult<Object<'_>> {
    static LOOKUP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    LOOKUP.import(py, MODULE, "with_code")?.call1((code,))
}

/// What makes the library's arrays from NumPy's, unless on the host they are NumPy's.
#[inline]
pub fn wrapper(py: Python<'_>, library: Library) -> PyResult<Option<Bound<'_, PyAny>>> {
    if matches!(library, Library::NUMPY | Library::NUMPY_SCALAR) {
        return Ok(None);
    }
    let wrap = with_code(py, library.0)?.getattr(pyo3::intern!(py, "wrap"))?;
    Ok((!wrap.is_none()).then_some(wrap))
}

/// Whether each owner still keeps its addresses valid.
pub fn holds<'py>(
    py: Python<'py>,
    code: u8,
    claims: &[(&Object<'py>, Range<usize>)],
) -> PyResult<bool> {
    let mut flat = Vec::new();
    flat.room(3 * claims.len()).map_err(out_of_memory)?;
    for &(owner, Range { start, end }) in claims {
        let [start, end] = [start, end].map(|address| raw::new_int(py, address as i64, true));
        flat.extend([owner.clone(), start?, end?]);
    }
    let column =
        |first| raw::new_list(py, &mut flat.iter().skip(first).step_by(3).cloned(), claims.len());
    with_code(py, code)?
        .call_method1(pyo3::intern!(py, "holds"), (column(0)?, column(1)?, column(2)?))?
        .is_truthy()
}

/// The name of the class of its arrays. This imports no library.
pub fn class_name(py: Python<'_>, library: Library) -> PyResult<Bound<'_, PyAny>> {
    py.import(MODULE)?.call_method1("class_name", (library.0,))
}
