//! Built-in values whose conversion is one Python call in each direction, such as `Decimal`.
//!
//! A Python `Kind` could make the same calls. As native kinds, these values cost less in a small
//! message, and the encoder can deduplicate them by state.

use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyType};

use super::converter::{Converter, Numbers, Runs, StateParts};
use super::messages::damaged;
use crate::errors::Result;
use crate::raw::{Object, Row};

pub struct Functions {
    pub label: String,
    pub encode: Py<PyAny>,
    pub decode: Py<PyAny>,
    /// The exact class of every valid state.
    pub state_class: Py<PyType>,
    /// The exception with which `decode` rejects an invalid state.
    pub invalid: Option<Py<PyType>>,
    pub runs: Runs,
}

/// Whether calling `decode` runs Python code, which it does unless it is a C function.
pub fn code_of(decode: &Object) -> Runs {
    if decode.is_instance_of::<PyCFunction>() { Runs::NoPython } else { Runs::LibraryCode }
}

impl Converter for Functions {
    fn split<'py>(&self, object: &Object<'py>, _: &mut Numbers, parts: &mut Row<'py>) -> Result {
        parts.push(self.encode.bind(object.py()).call1((object,))?);
        Ok(())
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &[i64],
        parts: StateParts<'_, 'py>,
    ) -> Result<Object<'py>> {
        let state = parts.get(0);
        if !state.is_exact_instance(self.state_class.bind(py)) {
            return Err(damaged(&self.label));
        }
        self.decode.bind(py).call1((state,)).map_err(|error| match &self.invalid {
            Some(invalid) if error.is_instance(py, invalid.bind(py)) => damaged(&self.label),
            _ => error.into(),
        })
    }

    fn join_runs(&self) -> Runs {
        self.runs
    }
}
