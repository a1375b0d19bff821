//! Recent ASCII keys of records. One that is found here needs neither memory nor hashing.

use foldhash::fast::FixedState;
use pyo3::prelude::*;

use super::gil::GilCell;
use super::{Object, Text, new_ascii};
use crate::short::Short;

const SLOTS: usize = 1024;

type Slot = Option<(Short, Py<PyAny>)>;

/// A mutex would take longer than the lookup.
static KEYS: GilCell<[Slot; SLOTS]> = GilCell::new([const { None }; SLOTS]);

/// As [`new_ascii`].
#[inline]
pub fn ascii_key<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    let Some(short) = Short::of(bytes, 1) else { return new_ascii(py, bytes) };
    let index = short.hash(&FixedState::default()) as usize % SLOTS;
    let find = |keys: &mut [Slot; SLOTS]| {
        keys[index].as_ref().filter(|slot| slot.0 == short).map(|slot| slot.1.bind(py).clone())
    };
    // SAFETY: taking a reference runs no code.
    unsafe { KEYS.with(py, find) }.map_or_else(|| remember(py, bytes, index), |key| Ok(Some(key)))
}

#[inline(never)]
fn remember<'py>(py: Python<'py>, bytes: &[u8], index: usize) -> PyResult<Option<Object<'py>>> {
    let key = new_ascii(py, bytes)?;
    // From the string itself, as the frame may have changed.
    let entry = key
        .as_ref()
        .and_then(|key| Some((Short::of(Text::of(key)?.bytes, 1)?, key.clone().unbind())));
    // SAFETY: freeing the string that was there runs no code.
    unsafe { KEYS.with(py, |keys| keys[index] = entry) };
    Ok(key)
}
