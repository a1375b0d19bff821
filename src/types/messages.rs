//! The wording that the errors of native kinds share.

use pyo3::prelude::*;
use pyo3::types::{PySlice, PyString};

use crate::errors::{BoxedError, UnpackError};
use crate::raw::Object;

pub const USE_HOOKS: &str = "register the class with encode and decode hooks";
/// How many characters of a name from a frame are shown.
const SHOWN_LENGTH: usize = 200;

/// The error for a state that no object of the type `label` has.
#[cold]
pub fn damaged(label: &str) -> BoxedError {
    let cause = format!("the frame is damaged: it holds a {label} that no writer would produce");
    UnpackError::new_err(cause).into()
}

/// Shows a name from a frame. It may be very long, or not a string at all.
#[cold]
pub fn quote(name: &Object) -> PyResult<String> {
    if !name.is_exact_instance_of::<PyString>() {
        return Ok(format!("<{}>", name.get_type().name()?.to_string_lossy()));
    }
    let start = name.get_item(PySlice::new(name.py(), 0, SHOWN_LENGTH as isize, 1))?;
    let ellipsis = if name.len()? > SHOWN_LENGTH { "..." } else { "" };
    Ok(format!("{}{ellipsis}", start.repr()?.to_string_lossy()))
}
