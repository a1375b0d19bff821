//! Recent ASCII keys of records. One that is found here needs neither memory nor hashing.

use std::cell::UnsafeCell;

use foldhash::fast::FixedState;
use pyo3::prelude::*;

use super::{Object, Text, new_ascii};
use crate::short::Short;

const SLOTS: usize = 1024;

type Slot = Option<(Short, Py<PyAny>)>;

/// A mutex would take longer than the lookup.
struct Keys(UnsafeCell<[Slot; SLOTS]>);

// SAFETY: only `ascii_key` touches it, with the GIL held; the module declares that it uses the GIL.
unsafe impl Sync for Keys {}

static KEYS: Keys = Keys(UnsafeCell::new([const { None }; SLOTS]));

/// As [`new_ascii`].
#[inline]
pub fn ascii_key<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    let Some(short) = Short::of(bytes, 1) else { return new_ascii(py, bytes) };
    let index = short.hash(&FixedState::default()) as usize % SLOTS;
    // SAFETY: the GIL is held, and no other code runs during the borrow.
    match unsafe { &(*KEYS.0.get())[index] } {
        Some((known, key)) if *known == short => Ok(Some(key.bind(py).clone())),
        _ => remember(py, bytes, index),
    }
}

#[inline(never)]
fn remember<'py>(py: Python<'py>, bytes: &[u8], index: usize) -> PyResult<Option<Object<'py>>> {
    let key = new_ascii(py, bytes)?;
    // From the string itself, as the frame may have changed.
    let entry = key
        .as_ref()
        .and_then(|key| Some((Short::of(Text::of(key)?.bytes, 1)?, key.clone().unbind())));
    // SAFETY: the GIL is held, and freeing the string that was there runs no code.
    unsafe { (*KEYS.0.get())[index] = entry };
    Ok(key)
}
