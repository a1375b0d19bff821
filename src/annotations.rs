//! The cache of the annotations that `type=` was last given.

use pyo3::prelude::*;

use crate::raw::{Kept, Object};
use crate::{callbacks, revision};

/// An annotation, what it compiled to, and the number of `register` calls at that time.
type Compiled = (Py<PyAny>, Py<PyAny>, usize);

/// The `Expected` for an annotation, or `None` for `None`. The last few are kept by identity, since
/// even Python's own cache takes a third of the time of a tiny message.
#[inline(always)]
pub fn compile<'py>(annotation: &Object<'py>) -> PyResult<Option<Object<'py>>> {
    static RECENT: Kept<[Option<Compiled>; 8]> = Kept::new();
    if annotation.is_none() {
        return Ok(None);
    }
    let (py, revision) = (annotation.py(), revision::current());
    let mut recent = RECENT.take(py).unwrap_or_default();
    let is_current = |entry: &&Compiled| entry.0.is(annotation) && entry.2 == revision;
    let compiled = match recent.iter().flatten().find(is_current) {
        Some(entry) => entry.1.bind(py).clone(),
        None => callbacks::compile_type(annotation).inspect(|compiled| {
            recent.rotate_right(1);
            recent[0] = Some((annotation.clone().unbind(), compiled.clone().unbind(), revision));
        })?,
    };
    RECENT.give(py, recent);
    Ok(Some(compiled))
}
