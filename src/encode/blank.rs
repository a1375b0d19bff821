//! A placeholder for an array that the sender will write directly into the frame.

use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use treepack_format::dtype::Plain;
use treepack_format::{MAX_RANK, Shape};

use crate::errors::refusal;
use crate::raw::{self, Object};

pub const MISPLACED: &str = "a Blank has no content: it belongs in the tree of `reserve`";

/// In the tree passed to `reserve`, a placeholder for an array to be written in place.
#[pyclass(frozen, module = "treepack")]
pub struct Blank {
    pub shape: Shape,
    #[pyo3(get, name = "_dtype")]
    dtype: Py<PyArrayDescr>,
    pub plain: Option<Plain>,
}

#[pymethods]
impl Blank {
    #[new]
    fn new(shape: &Object, dtype: &Object) -> PyResult<Self> {
        let sizes: Vec<i64> = if shape.is_instance_of::<PyTuple>() || shape.len().is_ok() {
            shape
                .try_iter()?
                .take(MAX_RANK + 1)
                .map(|size| size?.extract())
                .collect::<PyResult<_>>()?
        } else {
            vec![shape.extract()?]
        };
        if dtype.is_none() {
            return Err(PyTypeError::new_err("a Blank needs a dtype, not None"));
        }
        let mut dtype = PyArrayDescr::new(shape.py(), dtype)?;
        if dtype.has_object() {
            return Err(PyTypeError::new_err("the items of a Blank cannot be pointers to objects"));
        }
        let impossible =
            || PyValueError::new_err(format!("a Blank cannot have the shape {sizes:?}"));
        let sizes = sizes.iter().map(|&size| usize::try_from(size).map_err(|_| impossible()));
        let mut shape = sizes.collect::<PyResult<Shape>>()?;
        while dtype.has_subarray() {
            shape.extend(dtype.shape());
            dtype = dtype.base();
        }
        // Limit the size to 2^48 bytes, so that no offset in the frame can overflow.
        let bound = shape
            .iter()
            .try_fold(dtype.itemsize().max(1), |bytes, &dim| bytes.checked_mul(dim.max(1)));
        if shape.len() > MAX_RANK || bound.is_none_or(|bytes| bytes >> 48 != 0) {
            return Err(impossible());
        }
        Ok(Self { shape, plain: raw::plain_dtype(&dtype), dtype: dtype.unbind() })
    }

    #[getter(_shape)]
    fn get_shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    fn __repr__(&self, py: Python) -> PyResult<String> {
        Ok(format!("Blank({}, '{}')", self.get_shape(py)?.repr()?, self.dtype.bind(py).str()?))
    }

    #[expect(clippy::unused_self, reason = "pickle calls it on an instance")]
    fn __reduce__(&self) -> PyResult<()> {
        Err(refusal(MISPLACED))
    }
}
