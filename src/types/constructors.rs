//! The Python methods of [`Native`]. Python describes a class once, and gets its native kind.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyFrozenSet, PyTuple, PyType};

use super::converter::StateShape;
use super::functions::{self, Functions};
use super::native::Native;
use super::records::{self, Description};
use super::{enums, times, uuids};
use crate::raw::Object;

#[pymethods]
impl Native {
    /// The kind of a record class. The arguments are the fields of `records::Description`.
    #[staticmethod]
    #[expect(clippy::too_many_arguments, reason = "they are keywords")]
    #[pyo3(signature = (owner, label, *, names, defaults, constants, slots, ignored, cleared))]
    fn record<'py>(
        owner: Bound<'py, PyType>,
        label: String,
        names: Bound<'py, PyTuple>,
        defaults: Bound<'py, PyDict>,
        constants: Vec<Py<PyAny>>,
        slots: Bound<'py, PyDict>,
        ignored: Bound<'py, PyFrozenSet>,
        cleared: Vec<Object<'py>>,
    ) -> PyResult<Self> {
        let class = owner;
        records::native(&Description {
            class,
            label,
            names,
            defaults,
            constants,
            slots,
            ignored,
            cleared,
        })
    }

    /// The kind of an enum that is not a flag.
    #[staticmethod]
    fn enumeration(owner: &Bound<PyType>, label: &str) -> PyResult<Self> {
        enums::members(owner, label)
    }

    /// The kind of a subclass of `enum.Flag`.
    #[staticmethod]
    fn flag(owner: Py<PyType>, label: &str) -> Self {
        enums::flags(owner, label)
    }

    /// The kind of `date`, `time`, `datetime` or `timedelta`.
    #[staticmethod]
    fn time(owner: &Bound<PyType>) -> PyResult<Self> {
        times::native(owner)
    }

    /// The kind of `UUID`. `safety` is the enum `SafeUUID`.
    #[staticmethod]
    fn uuid(owner: &Bound<PyType>, safety: &Bound<PyType>) -> PyResult<Self> {
        uuids::native(owner, safety)
    }

    /// A kind that calls `encode(obj)` and `decode(state)`. A frame is damaged if it has a state
    /// that is not exactly a `state_class`, or for which `decode` raises `invalid`.
    #[staticmethod]
    #[pyo3(signature = (label, encode, decode, state_class, *, invalid=None, cost_per_character=0))]
    fn from_functions(
        label: &str,
        encode: Py<PyAny>,
        decode: Object,
        state_class: Py<PyType>,
        invalid: Option<Py<PyType>>,
        cost_per_character: usize,
    ) -> Self {
        let (runs, decode) = (functions::code_of(&decode), decode.unbind());
        let converter =
            Functions { label: label.into(), encode, decode, state_class, invalid, runs };
        Self::new(label, StateShape { cost_per_character, ..StateShape::default() }, converter)
    }

    /// The state that `value` is stored as.
    fn state_of<'py>(&self, value: &Object<'py>) -> PyResult<Object<'py>> {
        Ok(self.state(value)?)
    }
}
