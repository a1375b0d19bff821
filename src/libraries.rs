//! Calls the methods of the Python class `Library`, which describes an array library such as torch.

use std::ops::Range;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use treepack_format::Library;
use treepack_format::grow::Grow;

use crate::callbacks;
use crate::errors::out_of_memory;
use crate::raw::{self, Exchange, Object};

/// In place of a device number, for an array that has no memory yet.
pub const NOWHERE: i32 = -2;

/// The fields of the Python class `Style`: what the arrays of one column have in common.
pub struct Style<'py> {
    pub library: Library,
    /// A NumPy dtype, or the name of a dtype that NumPy lacks.
    pub dtype: Object<'py>,
    /// The CUDA device, or `None` for the host.
    pub device: Option<u32>,
    /// Flag bits whose meaning is up to the library, such as `requires_grad`.
    pub marks: u8,
    /// Whether the array can lose its memory while it is alive. See [`holds`].
    pub is_movable: bool,
    /// Whether the array has no memory yet, and will be written in place in the frame.
    pub is_blank: bool,
}

impl<'py> Style<'py> {
    pub fn new(style: &Object<'py>) -> PyResult<Self> {
        let (code, dtype, device, marks, is_movable): (_, _, i32, _, _) = style.extract()?;
        Ok(Self {
            library: Library(code),
            dtype,
            device: device.try_into().ok(),
            marks,
            is_movable,
            is_blank: device == NOWHERE,
        })
    }
}

/// The function that converts NumPy arrays to the library's. `None` if the library's arrays come
/// back as NumPy arrays when they are unpacked on the host.
#[inline]
pub fn wrapper(py: Python<'_>, library: Library) -> PyResult<Option<Bound<'_, PyAny>>> {
    if matches!(library, Library::NUMPY | Library::NUMPY_SCALAR) {
        return Ok(None);
    }
    let wrap = callbacks::library_with_code(py, library)?.getattr(intern!(py, "wrap"))?;
    Ok((!wrap.is_none()).then_some(wrap))
}

/// The library's [`Exchange`], if it offers one. The first call for a library imports it.
#[inline]
pub fn exchange(py: Python, library: Library) -> PyResult<Option<&'static Exchange>> {
    static BY_CODE: [PyOnceLock<Option<Py<Exchange>>>; 256] = [const { PyOnceLock::new() }; 256];
    let cached = &BY_CODE[usize::from(library.0)];
    if cached.get(py).is_none() {
        // Import outside `get_or_init`, because Python code could call treepack again.
        let exchange = callbacks::library_with_code(py, library)?.getattr("exchange")?.extract()?;
        cached.get_or_init(py, || exchange);
    }
    Ok(cached.get(py).and_then(Option::as_ref).map(Py::get))
}

/// The code of a Python `Library`.
pub fn code(library: &Object) -> PyResult<Library> {
    library.getattr(intern!(library.py(), "code"))?.extract().map(Library)
}

/// Raises an error if the library's arrays cannot be on a GPU.
pub fn check_has_devices(library: &Object) -> PyResult<()> {
    library.call_method0(intern!(library.py(), "check_has_devices")).map(drop)
}

/// How to convert NumPy arrays to those of the library that the option `arrays=` names.
pub struct Conversion<'py> {
    pub library: Library,
    pub wrap: Object<'py>,
    pub needs_writable: bool,
}

/// `None` if the library does not support `dtype`, so that the arrays stay NumPy's. `dtype` is as in
/// [`Style`].
pub fn conversion<'py>(library: &Object<'py>, dtype: &Object) -> PyResult<Option<Conversion<'py>>> {
    let py = library.py();
    if !library.call_method1(intern!(py, "supports_dtype"), (dtype,))?.is_truthy()? {
        return Ok(None);
    }
    Ok(Some(Conversion {
        library: code(library)?,
        wrap: library.getattr(intern!(py, "wrap"))?,
        needs_writable: library.getattr(intern!(py, "needs_writable"))?.is_truthy()?,
    }))
}

/// Whether each of the `claims`, an array and an address range, is still true. A tensor that is
/// resized after the encoder saw it has moved to other memory.
pub fn holds<'py>(
    py: Python<'py>,
    code: u8,
    claims: &[(&Object<'py>, Range<usize>)],
) -> PyResult<bool> {
    let owners = raw::new_list(py, &mut claims.iter().map(|claim| claim.0.clone()), claims.len())?;
    let column = |address: fn(&Range<usize>) -> usize| {
        let mut ints = Vec::new();
        ints.checked_reserve(claims.len()).map_err(out_of_memory)?;
        for (_, range) in claims {
            ints.push(raw::new_int(py, address(range) as i64, true)?);
        }
        raw::new_list(py, &mut ints.into_iter(), claims.len())
    };
    let (starts, ends) = (column(|range| range.start)?, column(|range| range.end)?);
    callbacks::library_with_code(py, Library(code))?
        .call_method1(intern!(py, "still_owns"), (owners, starts, ends))?
        .is_truthy()
}
