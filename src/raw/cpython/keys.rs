//! Caches of short strings and of dict key sets. A cached string needs no allocation or hashing.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use pyo3::prelude::*;
use treepack_format::ShortString;

use super::gil::GilCell;
use crate::raw::{Builtin, Object, Template, Text, builtin, dict_len, entries, new_ascii};

const SLOTS: usize = 1024;
/// Longer string values seldom repeat, so they are not cached.
const LONGEST_WORD: usize = 12;
const TEMPLATE_SLOTS: usize = 256;
const WIDEST_TEMPLATE: usize = 32;

type Strings = [Option<(ShortString, Py<PyAny>)>; SLOTS];

/// Dict keys. There is no mutex, which would take longer than the lookup.
static KEYS: GilCell<Strings> = GilCell::new([const { None }; SLOTS]);
/// String values. They have their own cache, so that unique values do not evict keys.
static WORDS: GilCell<Strings> = GilCell::new([const { None }; SLOTS]);
/// Each slot has the hash of the last key set seen, and a template once a set is seen twice in a
/// row.
static TEMPLATES: GilCell<[(u64, Option<Template>); TEMPLATE_SLOTS]> =
    GilCell::new([const { (0, None) }; TEMPLATE_SLOTS]);

/// Makes the kernel provide the caches' memory now. Otherwise the first `unpack` would take a page
/// fault for nearly every key.
pub fn prepare_caches(py: Python) {
    // SAFETY: this runs no Python code. Each entry is put back as it was.
    unsafe {
        for strings in [&KEYS, &WORDS] {
            strings.with(py, |slots| {
                for slot in slots {
                    *slot = std::hint::black_box(slot.take());
                }
            });
        }
        BY_STORED_KEYS.with(py, allocate_slots);
    }
}

fn allocate_slots(slots: &mut Vec<StoredKeys>) {
    if slots.is_empty() && slots.try_reserve_exact(NARROW_SLOTS + WIDE_SLOTS).is_ok() {
        slots.resize_with(NARROW_SLOTS + WIDE_SLOTS, StoredKeys::default);
    }
}

/// Like [`new_ascii`], through the cache of keys.
#[inline(always)]
pub fn ascii_key<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Option<Object<'py>>> {
    recent(py, bytes, &KEYS)
}

/// Like [`new_ascii`], through the cache of values.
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
    let Some(short) = ShortString::of(bytes, 1) else { return new_ascii(py, bytes) };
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
    // Key the entry by the new string's bytes, since the frame may have changed.
    let entry = key
        .as_ref()
        .and_then(|key| Some((ShortString::of(Text::of(key)?.bytes, 1)?, key.clone().unbind())));
    // SAFETY: this only moves the entries.
    let old = unsafe { strings.with(py, |slots| std::mem::replace(&mut slots[index], entry)) };
    if let Some((_, old)) = old {
        old.drop_ref(py);
    }
    Ok(key)
}

/// The cached template for exactly these key objects, if they are distinct short strings that
/// recur.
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
            let known = template.as_ref().filter(|template| template.is_of(py, keys));
            (known.map(|template| template.clone_ref(py)), std::mem::replace(last, hash) == hash)
        })
    };
    if known.is_none() && recurs { remember_template(py, keys, index) } else { Ok(known) }
}

#[inline(never)]
fn remember_template(py: Python, keys: &[Object], index: usize) -> PyResult<Option<Template>> {
    let is_short = |key| builtin(key) == Builtin::Str && key.len().is_ok_and(|length| length <= 24);
    if keys.len() > WIDEST_TEMPLATE || !keys.iter().all(is_short) {
        return Ok(None);
    }
    let template =
        Some(Template::new(py, keys)?).filter(|template| template.width(py) == keys.len());
    let kept = template.as_ref().map(|template| template.clone_ref(py));
    // SAFETY: this only moves the templates.
    drop(unsafe { TEMPLATES.with(py, |slots| std::mem::replace(&mut slots[index].1, kept)) });
    Ok(template)
}

/// The template for some keys as a row stores them.
#[derive(Default)]
struct StoredKeys {
    /// The hash of the keys that were last looked up in this slot, and were not there.
    last_miss: u64,
    cached: Option<(Vec<u8>, Template)>,
}

// Templates by their keys' stored bytes. Wide ones take much more memory, so fewer are kept. Full,
// the two tables take under 8 MB.
const NARROW_SLOTS: usize = 2048;
const WIDE_SLOTS: usize = 32;
const MAX_NARROW: (usize, usize) = (16, 256);
const MAX_WIDE: (usize, usize) = (MAX_CACHED_KEYS, 16 << 10);
pub const MAX_CACHED_KEYS: usize = 256;
static BY_STORED_KEYS: GilCell<Vec<StoredKeys>> = GilCell::new(Vec::new());

pub enum Lookup {
    Found(Template),
    /// These keys also missed the last time, so they are worth [`remember_stored_keys`].
    Recurring,
    New,
}

/// The slot and the hash of `count` keys, unless they are too many or too long to cache.
#[inline(always)]
fn slot_of(keys: &[u8], count: usize) -> Option<(usize, u64)> {
    let fits = |(max_count, max_size)| count <= max_count && keys.len() <= max_size;
    let (first, slots) = if fits(MAX_NARROW) {
        (0, NARROW_SLOTS)
    } else if fits(MAX_WIDE) {
        (NARROW_SLOTS, WIDE_SLOTS)
    } else {
        return None;
    };
    let hash = FixedState::default().hash_one(keys);
    Some((first + (hash as usize & (slots - 1)), hash))
}

/// Looks up the template for a dict whose `count` keys are stored as the bytes `keys`.
#[inline(always)]
pub fn stored_keys_template(py: Python, keys: &[u8], count: usize) -> Lookup {
    let Some((index, hash)) = slot_of(keys, count) else { return Lookup::New };
    let find = |slots: &mut Vec<StoredKeys>| {
        let Some(slot) = slots.get_mut(index) else { return Lookup::Recurring };
        match &slot.cached {
            Some((bytes, template)) if bytes == keys && template.width(py) == count => {
                Lookup::Found(template.clone_ref(py))
            }
            _ if std::mem::replace(&mut slot.last_miss, hash) == hash => Lookup::Recurring,
            _ => Lookup::New,
        }
    };
    // SAFETY: comparing bytes and taking a reference run no code.
    unsafe { BY_STORED_KEYS.with(py, find) }
}

/// Caches a template of the keys of `dict`, which were parsed from the bytes `keys`.
pub fn remember_stored_keys(keys: Vec<u8>, dict: &Object) -> PyResult<()> {
    let (py, Some((index, _))) = (dict.py(), slot_of(&keys, dict_len(dict))) else { return Ok(()) };
    let objects: Vec<_> = entries(dict)?.map(|(key, _)| key).collect();
    let cached = Some((keys, Template::new(py, &objects)?));
    let replace = |slots: &mut Vec<StoredKeys>| {
        allocate_slots(slots);
        match slots.get_mut(index) {
            Some(slot) => std::mem::replace(&mut slot.cached, cached),
            None => cached,
        }
    };
    // SAFETY: this only moves templates. The evicted one is dropped afterwards.
    drop(unsafe { BY_STORED_KEYS.with(py, replace) });
    Ok(())
}
