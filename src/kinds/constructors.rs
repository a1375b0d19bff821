//! How a Python kind asks for its native half.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple, PyType};

use super::native::Native;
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
