//! Built-in values that one function turns into a state, and another back.

use pyo3::prelude::*;
use pyo3::types::{PyCFunction, PyType};

use super::native::{Hooks, Native, Numbers, Parts, Shape};
use crate::errors::tolerate;
use crate::raw::{Object, Row};

struct Called {
    encode: Py<PyAny>,
    decode: Py<PyAny>,
    state: Py<PyType>,
}

pub fn native(
    encode: Object,
    decode: Object,
    state: Bound<PyType>,
    cost_per_character: usize,
) -> Native {
    let runs_python = !decode.is_instance_of::<PyCFunction>();
    let hooks = Called { encode: encode.unbind(), decode: decode.unbind(), state: state.unbind() };
    Native::new(Shape { cost_per_character, runs_python, ..Shape::of(None) }, hooks)
}

impl Hooks for Called {
    fn split<'py>(
        &self,
        object: &Object<'py>,
        _: &mut Numbers,
        parts: &mut Row<'py>,
    ) -> PyResult<bool> {
        parts.push(self.encode.bind(object.py()).call1((object,))?);
        Ok(true)
    }

    fn join<'py>(
        &self,
        py: Python<'py>,
        _: &Numbers,
        parts: Parts<'_, 'py>,
    ) -> PyResult<Option<Object<'py>>> {
        let state = Some(parts.get(0)).filter(|it| it.is_exact_instance(self.state.bind(py)));
        let decode = self.decode.bind(py);
        let decoded = state.map(|state| decode.call1((state,))).transpose();
        // A C function may be stricter than its kind, and runs no signal handler.
        if decoded.is_err() && decode.is_instance_of::<PyCFunction>() {
            return Ok(tolerate(py, decoded)?.flatten());
        }
        decoded
    }
}
