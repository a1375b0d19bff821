//! Raising the package's errors, with the path to the value that they are about.

use std::collections::TryReserveError;
use std::fmt::Write;

use pyo3::exceptions::{PyException, PyMemoryError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use pyo3::{PyTypeInfo, import_exception, intern};

use crate::raw::Object;

import_exception!(treepack.errors, PackError);
import_exception!(treepack.errors, UnpackError);
import_exception!(treepack.errors, BufferTooSmallError);

/// A longer path loses its middle.
const SHOWN_STEPS: usize = 48;
const SHOWN_KEY_LENGTH: usize = 200;

/// One step from a container down to a value in it.
pub enum Step<'py> {
    Index(usize),
    Entry(Object<'py>),
    Attribute(Object<'py>),
    Key,
}

#[cold]
pub fn refusal(cause: impl Into<String>) -> PyErr {
    PackError::new_err(cause.into())
}

#[cold]
#[expect(clippy::needless_pass_by_value, reason = "made for `map_err`")]
pub fn unreadable(error: treepack_format::Error) -> PyErr {
    UnpackError::new_err(error.to_string())
}

#[cold]
pub fn out_of_memory(_: TryReserveError) -> PyErr {
    PyMemoryError::new_err(())
}

/// `error` as an `E` about the value at `path`. Interrupts and lack of memory stay what they are.
#[cold]
pub fn at_path<E: PyTypeInfo>(py: Python, error: PyErr, path: &[Step]) -> PyErr {
    if !error.is_instance_of::<PyException>(py) || error.is_instance_of::<PyMemoryError>(py) {
        return error;
    }
    let ours = error.is_instance_of::<PackError>(py) || error.is_instance_of::<UnpackError>(py);
    let cause = match error.value(py).getattr(intern!(py, "cause")) {
        Ok(cause) if ours => cause.to_string(),
        _ => error.to_string(),
    };
    let located = PyErr::new::<E, _>((cause, show(path)));
    located.set_cause(py, if ours { error.cause(py) } else { Some(error) });
    located
}

fn show(path: &[Step]) -> String {
    let mut text = String::from("tree");
    let hidden = SHOWN_STEPS / 2..path.len().saturating_sub(SHOWN_STEPS / 2);
    for (index, step) in path.iter().enumerate() {
        let _ = match step {
            _ if hidden.contains(&index) => {
                write!(text, "{}", if index == hidden.start { "..." } else { "" })
            }
            Step::Index(index) => write!(text, "[{index}]"),
            Step::Entry(key) => match key.cast_exact::<PyString>() {
                Ok(key) => write!(text, "[{:?}]", shorten(&key.to_string_lossy())),
                Err(_) => write!(
                    text,
                    "[{}]",
                    key.repr().map_or("?".into(), |key| shorten(&key.to_string_lossy()))
                ),
            },
            Step::Attribute(name) => match name.cast_exact::<PyString>() {
                Ok(name) => write!(text, ".{}", shorten(&name.to_string_lossy()).escape_debug()),
                Err(_) => write!(text, ".?"),
            },
            Step::Key => write!(text, ".keys()"),
        };
    }
    text
}

fn shorten(text: &str) -> String {
    match text.char_indices().nth(SHOWN_KEY_LENGTH) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text.into(),
    }
}
