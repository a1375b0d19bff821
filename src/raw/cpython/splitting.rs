//! Taking apart lists, tuples and dicts for a row.
//!
//! The leading values that are [plain scalars](plain_scalar), or tiny lists of them, are written
//! straight from the container. The others are pushed on a stack, since writing them can run Python
//! code that changes the container. Nothing here runs any.

use pyo3::ffi::PyObject;
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use treepack_format::{BlobKind, RowWriter};

use super::dicts::next_entry;
use super::gil::with_locked;
use super::private::{DictTable, int_digits};
use crate::raw::{Object, Sequence, Text, dict_len, entries, plain_scalar, small_int};

/// A dict with a longer key goes in a column. So does one that has a key of 32 bytes or more after
/// `MAX_KEYS_SIZE` bytes of keys.
const MAX_KEY_SIZE: usize = 16 << 10;
const MAX_KEYS_SIZE: usize = 128 << 10;

/// A list or a tuple is *tiny* if it has only a few plain scalars, and takes few bytes in a row.
const MAX_TINY_ITEMS: usize = 7;
pub const MAX_TINY_SIZE: usize = 64;

/// What becomes of the values that are not plain scalars.
pub struct Rest<'a, 'py> {
    /// It must have the capacity for all of them.
    pub stack: &'a mut Vec<Object<'py>>,
    /// Whether a tiny list or tuple is written like a scalar.
    pub writes_tiny: bool,
}

#[inline(always)]
pub(super) fn write_leading<'a, 'py: 'a>(
    mut values: impl Iterator<Item = Borrowed<'a, 'py, PyAny>>,
    out: &mut RowWriter,
    Rest { stack, writes_tiny }: Rest<'_, 'py>,
) {
    while let Some(value) = values.next() {
        if let Some(scalar) = plain_scalar(&value) {
            out.scalar(scalar);
        } else if !(writes_tiny && Sequence::of(&value).is_some_and(|list| write_tiny(list, out))) {
            stack.push(value.to_owned());
            for value in values {
                stack.push(value.to_owned());
            }
            return;
        }
    }
}

/// Writes a list or a tuple, if it is tiny.
#[inline(never)]
fn write_tiny(sequence: Sequence, out: &mut RowWriter) -> bool {
    // Without the GIL, CPython unlocks the container while it waits to lock this sequence, and
    // another thread could then free what the caller has borrowed.
    if cfg!(Py_GIL_DISABLED) || sequence.len() > MAX_TINY_ITEMS {
        return false;
    }
    // SAFETY: reading and writing scalars run no code.
    let (items, start) = (unsafe { sequence.items() }, out.mark());
    out.sequence(sequence.kind(), items.len());
    for item in items {
        let written = plain_scalar(item).map(|scalar| out.scalar(scalar));
        if written.is_none() || out.size() - start.size > MAX_TINY_SIZE {
            out.rewind(start);
            return false;
        }
    }
    true
}

/// Starts a list or a tuple. Returns false, having done nothing, unless it has `count` items.
#[inline(never)]
pub fn split_sequence<'py>(
    sequence: Sequence<'_, 'py>,
    count: usize,
    out: &mut RowWriter,
    rest: Rest<'_, 'py>,
) -> bool {
    let split = |items: &[Object<'py>]| {
        if items.len() == count {
            out.sequence(sequence.kind(), count);
            let ints = if count < 8 { 0 } else { out.naturals(items.iter().map_while(one_digit)) };
            write_leading(items[ints..].iter().map(Bound::as_borrowed), out, rest);
        }
        items.len() == count
    };
    // SAFETY: writing scalars and taking references run no code.
    unsafe { sequence.with_items(split) }
}

/// The value of an exact `int` from 0 to 2^30, if its digits can be read directly.
#[inline(always)]
fn one_digit(object: &Object) -> Option<u32> {
    match int_digits(object)? {
        (&[digit], false) => Some(digit),
        (digits, _) => digits.is_empty().then_some(0),
    }
}

/// Starts a dict, with all its keys. Returns false, with nothing pushed, unless it has `count` keys
/// and a row can store them. Some may then have been written.
#[inline(never)]
pub fn split_dict<'py>(
    dict: &Object<'py>,
    count: usize,
    out: &mut RowWriter,
    rest: Rest<'_, 'py>,
) -> bool {
    with_locked(dict, || {
        if dict_len(dict) != count {
            return false;
        }
        out.dict(count);
        let Some(table) = DictTable::of(dict).filter(|table| table.length == count) else {
            return split_any_dict(dict, out, rest);
        };
        // SAFETY: the dict is locked, and its table has no deleted entries.
        unsafe { split_entries(dict.py(), (0..count).map(|index| *table.entry(index)), out, rest) }
    })
}

/// [`split_dict`] for a locked dict whose table cannot simply be read from end to end.
#[inline(never)]
fn split_any_dict<'py>(dict: &Object<'py>, out: &mut RowWriter, rest: Rest<'_, 'py>) -> bool {
    let (table, mut position) = (DictTable::of(dict), 0);
    let entries = std::iter::from_fn(move || next_entry(dict, table, &mut position));
    // SAFETY: the dict is locked.
    unsafe { split_entries(dict.py(), entries, out, rest) }
}

/// # Safety
/// The `entries` are keys and values that stay alive as long as no Python code runs.
#[inline(always)]
unsafe fn split_entries<'py>(
    py: Python<'py>,
    entries: impl Iterator<Item = [*mut PyObject; 2]> + Clone,
    out: &mut RowWriter,
    rest: Rest<'_, 'py>,
) -> bool {
    // SAFETY: the caller guarantees that it is alive.
    let borrow = |object| unsafe { Borrowed::from_ptr_or_opt(py, object).unwrap_unchecked() };
    let end = out.size() + MAX_KEYS_SIZE;
    for [key, _] in entries.clone() {
        let key = borrow(key);
        match Text::of(&key) {
            Some(text) if text.is_plain() && text.bytes.len() < 32 => {
                out.blob(BlobKind::Str, text.bytes);
            }
            _ if out.size() < end && write_other_key(&key, out) => {}
            _ => return false,
        }
    }
    write_leading(entries.map(|[_, value]| borrow(value)), out, rest);
    true
}

/// Returns false if a row cannot store the key.
#[inline(never)]
fn write_other_key(key: &Object, out: &mut RowWriter) -> bool {
    if let Some(int) = small_int(key) {
        out.int(int);
        return true;
    }
    let Some(text) = stored_key(key) else { return false };
    if key.is_exact_instance_of::<PyBytes>() {
        out.bytes_key(text.bytes);
    } else {
        write_text(out, BlobKind::Str, text);
    }
    true
}

fn stored_key<'a>(key: &'a Object) -> Option<Text<'a>> {
    Text::stored(key).filter(|text| text.bytes.len() <= MAX_KEY_SIZE)
}

/// Whether a dict is empty, or a row can store its first key.
pub fn starts_with_plain_key(dict: &Object) -> bool {
    let is_plain = |key: &Object| stored_key(key).is_some() || small_int(key).is_some();
    entries(dict).is_ok_and(|mut entries| entries.next().is_none_or(|(key, _)| is_plain(&key)))
}

/// Writes a string as UTF-8, or bytes as they are.
#[inline(never)]
pub fn write_text(out: &mut RowWriter, kind: BlobKind, text: Text) {
    out.begin_blob(kind, text.encoded_size());
    text.encode(|bytes| out.append(bytes));
}
