//! How a Python kind asks for its native half.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};
use treepack_format::Group;

use super::native::{Native, Numbers, Parts};
use super::{called, enums, records, times, uuids};
use crate::raw::Object;

#[pymethods]
impl Native {
    /// With `slots`, one for each name; else the fields are the items of a tuple, or a `__dict__`.
    #[staticmethod]
    fn record(
        owner: &Bound<PyType>,
        names: &Bound<PyTuple>,
        slots: &Bound<PyTuple>,
        has_dict: bool,
        encode: Py<PyAny>,
    ) -> PyResult<Option<Self>> {
        records::native(owner, names, slots, has_dict, encode)
    }

    /// The record whose fields are `values`, for a class that Python cannot make an empty one of.
    fn build<'py>(&self, values: &Bound<'py, PyTuple>) -> PyResult<Option<Object<'py>>> {
        if self.shape.group != Some(Group::Record(values.len())) {
            return Ok(None);
        }
        let parts = Parts { columns: values.as_slice(), rows: 1 };
        self.hooks.join(values.py(), &Numbers::default(), parts)
    }

    #[staticmethod]
    fn enumeration(members: &Bound<PyDict>) -> Self {
        enums::native(members)
    }

    #[staticmethod]
    fn time(owner: &Bound<PyType>) -> PyResult<Self> {
        times::native(owner)
    }

    #[staticmethod]
    fn uuid(owner: &Bound<PyType>, safety: &Bound<PyAny>) -> PyResult<Option<Self>> {
        uuids::native(owner, safety)
    }

    /// `decode` is given only states of the class `state`.
    #[staticmethod]
    #[pyo3(signature = (encode, decode, state, cost_per_character=0))]
    fn called(
        encode: Object,
        decode: Object,
        state: Bound<PyType>,
        cost_per_character: usize,
    ) -> Self {
        called::native(encode, decode, state, cost_per_character)
    }
}
