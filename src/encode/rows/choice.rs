//! Chooses between a row and columns for a container.
//!
//! A column has a fixed cost, and pays it back only over many like values. The limits here are the
//! lengths at which the two forms take about the same time.

use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::MAX_TUPLE_WIDTH;

use crate::errors::Result;
use crate::raw::{self, Builtin, Object, Sequence, Text};
use crate::types::KindCache;

/// The longest list or tuple in a row.
pub(super) const MAX_UNLIKE_ITEMS: usize = 1024;
/// The most keys of a dict, or members of a set, in a row.
pub(super) const MAX_KEYS: usize = 256;
/// The most values of one type in a row: for strings and other scalars, and for containers.
const MAX_LIKE_SCALARS: usize = 256;
const MAX_LIKE_CONTAINERS: usize = 32;
/// A column deduplicates strings, which pays for even a few of this size.
const LONG_STRING: usize = 1024;
/// How many values of a list's first item are searched by [`holds_column_value`].
const MAX_SEARCHED: usize = 12;

/// Whether a column of these few `items` should be a row column.
#[inline]
pub fn prefers_row(items: &[Object], kinds: &mut KindCache) -> Result<bool> {
    let Some(first) = items.first() else { return Ok(false) };
    let fits = match raw::builtin(first) {
        Builtin::Dict => raw::starts_with_plain_key(first) && dict_prefers_row(first, kinds)?,
        Builtin::List | Builtin::Tuple => sequence_prefers_row(first, kinds)?,
        Builtin::Other => kinds.with_row_form(first)?.is_some(),
        Builtin::Array => false,
        _ => !is_long_string(first),
    };
    Ok(fits
        && (items.len() == 1
            || !(holds_column_value(first, kinds)? || may_repeat_a_string(items.iter().cloned()))))
}

#[inline(always)]
pub(super) fn sequence_prefers_row(item: &Object, kinds: &mut KindCache) -> Result<bool> {
    let Some(sequence) = Sequence::of(item) else { return Ok(false) };
    let (count, Some(first)) = (sequence.len(), sequence.get(0)) else { return Ok(true) };
    match raw::builtin(&first) {
        _ if count == 1 => Ok(true),
        Builtin::Int | Builtin::Float => Ok(count <= MAX_UNLIKE_ITEMS),
        _ if count > MAX_UNLIKE_ITEMS => Ok(false),
        kind if kind.is_scalar()
            && may_repeat_a_string((0..count).map_while(|index| sequence.get(index))) =>
        {
            Ok(false)
        }
        _ => {
            let mut samples = [1, count / 2, count - 1].into_iter();
            values_prefer_row(&first, count, &mut || sequence.get(samples.next()?), kinds)
        }
    }
}

#[inline(always)]
pub(super) fn dict_prefers_row(dict: &Object, kinds: &mut KindCache) -> Result<bool> {
    let count = raw::dict_len(dict);
    if count > MAX_KEYS {
        return Ok(false);
    }
    if count <= MAX_LIKE_CONTAINERS {
        return Ok(true);
    }
    let mut values = raw::entries(dict)?.map(|(_, value)| value).take(4);
    let Some(first) = values.next() else { return Ok(true) };
    values_prefer_row(&first, count, &mut || values.next(), kinds)
}

/// Whether `count` values belong in a row, judging by the `first` and by a few others.
#[inline(never)]
fn values_prefer_row<'py>(
    first: &Object<'py>,
    count: usize,
    next_sample: &mut dyn FnMut() -> Option<Object<'py>>,
    kinds: &mut KindCache,
) -> Result<bool> {
    let max_like = match raw::builtin(first) {
        Builtin::Str | Builtin::Bytes if is_long_string(first) => 1,
        kind if kind.is_scalar() => MAX_LIKE_SCALARS,
        // A column stores the arrays of its rows side by side, so that a view can give them as one.
        // It also deduplicates their long strings.
        _ if holds_column_value(first, kinds)? => {
            let is_like = |sample: Object| are_alike(first, &sample);
            return Ok(
                count <= MAX_LIKE_CONTAINERS && !std::iter::from_fn(next_sample).any(is_like)
            );
        }
        _ => MAX_LIKE_CONTAINERS,
    };
    Ok(count <= max_like
        || std::iter::from_fn(next_sample).any(|sample| !are_alike(first, &sample)))
}

/// Whether the two would be in one column, as far as a quick look can tell.
fn are_alike(left: &Object, right: &Object) -> bool {
    left.get_type_ptr() == right.get_type_ptr() && raw::dict_len(left) == raw::dict_len(right)
}

fn is_long_string(item: &Object) -> bool {
    Text::stored(item).is_some_and(|text| text.bytes.len() >= LONG_STRING)
}

/// Whether two of `items` may be equal strings that are large enough to deduplicate, which only a
/// column does. It compares just their sizes, modulo 128.
#[inline(never)]
fn may_repeat_a_string<'py>(items: impl Iterator<Item = Object<'py>>) -> bool {
    let mut seen = 0u128;
    let sizes = items.filter_map(|item| Some(Text::stored(&item)?.bytes.len()));
    sizes.filter(|&size| size >= treepack_format::LONG_STRING).any(|size| {
        let before = seen;
        seen |= 1 << (size % 128);
        seen == before
    })
}

/// Whether `item` is or holds an array, a long string, or a value that only a column can store. It
/// looks at no more than [`MAX_SEARCHED`] values that are not short scalars.
fn holds_column_value<'py>(item: &Object<'py>, kinds: &mut KindCache) -> Result<bool> {
    let mut pending = SmallVec::<[Object; MAX_SEARCHED]>::new();
    pending.push(item.clone());
    let mut searched = 0;
    while let Some(value) = pending.get(searched).cloned() {
        searched += 1;
        let mut add = |child: &Object<'py>| {
            let is_searched = !raw::builtin(child).is_scalar() || is_long_string(child);
            if is_searched && pending.len() < MAX_SEARCHED {
                pending.push(child.clone());
            }
        };
        match raw::builtin(&value) {
            Builtin::Array => return Ok(true),
            Builtin::Str | Builtin::Bytes if is_long_string(&value) => return Ok(true),
            Builtin::Dict => {
                raw::entries(&value)?.take(MAX_KEYS).for_each(|(_, child)| add(&child));
            }
            kind @ (Builtin::List | Builtin::Tuple) => {
                // The items of a list are mostly alike.
                let count = if kind == Builtin::List { 1 } else { MAX_TUPLE_WIDTH };
                let children = (0..count).map_while(|index| Sequence::of(&value)?.get(index));
                children.for_each(|child| add(&child));
            }
            Builtin::Other => {
                match kinds.with_row_form(&value)?.as_ref().and_then(|kind| kind.native()) {
                    Some(native) => native.converter.for_each_field(&value, &mut add)?,
                    None => return Ok(true),
                }
            }
            _ => {}
        }
    }
    Ok(false)
}
