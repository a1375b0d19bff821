//! Recent short strings, and recent sets of keys. What is found here needs no hashing, and a
//! string no memory.

use pyo3::prelude::*;

use super::gil::GilCell;
use crate::raw::{Builtin, Object, Template, Text, builtin, new_ascii};
use crate::short::Short;

const SLOTS: usize = 1024;
/// A longer value is seldom one of a few that recur.
const LONGEST_WORD: usize = 12;
const TEMPLATE_SLOTS: usize = 256;
const WIDEST_TEMPLATE: usize = 32;

type Strings = [Option<(Short, Py<PyAny>)>; SLOTS];

/// A mutex would take longer than the lookup.
static KEYS: GilCell<Strings> = GilCell::new([const { None }; SLOTS]);
/// Apart from the keys, which values that never recur would push out.
static WORDS: GilCell<Strings> = GilCell::new([const { None }; SLOTS]);
/// The hash of the keys last seen, and a template once some have been seen twice running.
static TEMPLATES: GilCell<[(u64, Option<Template>); TEMPLATE_SLOTS]> =
    GilCell::new([const { (0, None) }; TEMPLATE_SLOTS]);

/// As [`new_ascii`].
#[inline(always)]
pub fn ascii_key<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    recent(py, bytes, &KEYS)
}

/// As [`new_ascii`].
#[inline(always)]
pub fn ascii_word<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    if bytes.len() > LONGEST_WORD { new_ascii(py, bytes) } else { recent(py, bytes, &WORDS) }
}

#[inline(always)]
fn recent<'py>(
    py: Python<'py>,
    bytes: &[u8],
    strings: &'static GilCell<Strings>,
) -> PyResult<Option<Object<'py>>> {
    let Some(short) = Short::of(bytes, 1) else { return new_ascii(py, bytes) };
    let index = short.slot(SLOTS);
    let find = |known: &mut Strings| {
        known[index].as_ref().filter(|slot| slot.0 == short).map(|slot| slot.1.bind(py).clone())
    };
    // SAFETY: taking a reference runs no code.
    unsafe { strings.with(py, find) }
        .map_or_else(|| remember(py, bytes, strings, index), |key| Ok(Some(key)))
}

#[inline(never)]
fn remember<'py>(
    py: Python<'py>,
    bytes: &[u8],
    strings: &'static GilCell<Strings>,
    index: usize,
) -> PyResult<Option<Object<'py>>> {
    let key = new_ascii(py, bytes)?;
    // From the string itself, as the frame may have changed.
    let entry = key
        .as_ref()
        .and_then(|key| Some((Short::of(Text::of(key)?.bytes, 1)?, key.clone().unbind())));
    // SAFETY: this only moves the entries.
    let old = unsafe { strings.with(py, |it| std::mem::replace(&mut it[index], entry)) };
    if let Some((_, old)) = old {
        old.drop_ref(py);
    }
    Ok(key)
}

/// A template of these very keys, if they are distinct short strings that keep coming together.
#[inline(always)]
pub fn recent_template(py: Python, keys: &[Object]) -> PyResult<Option<Template>> {
    let mix = |hash: u64, key: &Object| {
        (hash.rotate_left(5) ^ key.as_ptr().addr() as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15)
    };
    let hash = keys.iter().fold(0, mix);
    let index = (hash >> 32) as usize % TEMPLATE_SLOTS;
    // SAFETY: comparing addresses and taking a reference run no code.
    let (known, recurs) = unsafe {
        TEMPLATES.with(py, |templates| {
            let (last, template) = &mut templates[index];
            let known = template.as_ref().filter(|it| it.is_of(py, keys));
            (known.map(|it| it.clone_ref(py)), std::mem::replace(last, hash) == hash)
        })
    };
    if known.is_none() && recurs { remember_template(py, keys, index) } else { Ok(known) }
}

#[inline(never)]
fn remember_template(py: Python, keys: &[Object], index: usize) -> PyResult<Option<Template>> {
    let is_short = |key| builtin(key) == Builtin::Str && key.len().is_ok_and(|it| it <= 24);
    if keys.len() > WIDEST_TEMPLATE || !keys.iter().all(is_short) {
        return Ok(None);
    }
    let template = Some(Template::new(py, keys)?).filter(|it| it.width(py) == keys.len());
    let kept = template.as_ref().map(|it| it.clone_ref(py));
    // SAFETY: this only moves the templates.
    drop(unsafe { TEMPLATES.with(py, |it| std::mem::replace(&mut it[index].1, kept)) });
    Ok(template)
}
