//! Chooses between a row and columns for a container.
//!
//! A column has a fixed cost, and pays it back only over many like values. The limits here are the
//! lengths at which the two forms take about the same time.

use std::hash::BuildHasher;

use foldhash::fast::FixedState;
use pyo3::prelude::*;
use pyo3::types::PyTzInfo;
use smallvec::SmallVec;
use treepack_format::MAX_TUPLE_WIDTH;

use crate::encode::builder::FrameBuilder;
use crate::errors::Result;
use crate::raw::{self, Builtin, Object, Sequence, Text};
use crate::types::KindCache;

/// The longest list or tuple in a row, and the largest set.
pub(super) const MAX_UNLIKE_ITEMS: usize = 1024;
pub(super) const MAX_SET_MEMBERS: usize = 256;
/// The most keys of a dict in a row.
const MAX_KEYS: usize = 1024;
/// The most containers of one type in a row.
const MAX_LIKE_CONTAINERS: usize = 32;
/// The same if they are [`Content::Plain`], and `gather` will not copy them.
const MAX_PLAIN_CONTAINERS: usize = 64;
/// The most bytes of strings side by side in a row. A column copies them only once.
const MAX_LIKE_TEXT: usize = 32 << 10;
/// The most keys, or scalars of one type, in a row that `gather` will copy.
const MAX_GATHERED: usize = 256;
/// The most scalars in a row if they repeat, as labels do.
const MAX_REPEATING: usize = 256;
/// A column stores the keys of like dicts once, which pays for even a few of this size.
const LONG_KEY: usize = 128;
/// A column deduplicates the strings of its rows, which pays for even a few of this size.
const LONG_STRING: usize = 1024;
/// How many values of a list's first item are searched by [`content_of`].
const MAX_SEARCHED: usize = 12;

/// Whether a column of these few `items` should be a row column.
#[inline]
pub fn prefers_row(items: &[Object], frame: &mut FrameBuilder) -> Result<bool> {
    let Some(first) = items.first() else { return Ok(false) };
    let fits = match (raw::builtin(first), Sequence::of(first)) {
        (_, Some(sequence)) => sequence_prefers_row(sequence, frame)?,
        (Builtin::Dict, _) => raw::starts_with_plain_key(first) && dict_prefers_row(first, frame)?,
        (Builtin::Other, _) => frame.kinds.with_row_form(first)?.is_some(),
        (Builtin::Array, _) => false,
        _ => text_size(first) < LONG_STRING,
    };
    Ok(fits
        && (items.len() == 1
            || !(content_of(first, &mut frame.kinds)? == Content::ForColumn
                || may_repeat_a_string(items))))
}

#[inline(always)]
pub(super) fn sequence_prefers_row(sequence: Sequence, frame: &mut FrameBuilder) -> Result<bool> {
    let (count, Some(first)) = (sequence.len(), sequence.get(0)) else { return Ok(true) };
    match raw::builtin(&first) {
        _ if count == 1 => Ok(true),
        Builtin::Int | Builtin::Float => Ok(count <= MAX_UNLIKE_ITEMS),
        _ if count > MAX_UNLIKE_ITEMS => Ok(false),
        kind if kind.is_scalar() && count > MAX_REPEATING && has_repeats(sequence) => Ok(false),
        _ => {
            let mut samples = [1, count / 2, count - 1].into_iter();
            values_prefer_row(&first, count, &mut || sequence.get(samples.next()?), frame)
        }
    }
}

#[inline(always)]
pub(super) fn dict_prefers_row(dict: &Object, frame: &mut FrameBuilder) -> Result<bool> {
    let count = raw::dict_len(dict);
    if count <= MAX_LIKE_CONTAINERS {
        return Ok(true);
    }
    if count > if frame.will_be_gathered { MAX_GATHERED } else { MAX_KEYS } {
        return Ok(false);
    }
    let mut values = raw::entries(dict)?.map(|(_, value)| value).take(4);
    let Some(first) = values.next() else { return Ok(true) };
    values_prefer_row(&first, count, &mut || values.next(), frame)
}

/// Whether `count` values belong in a row, judging by the `first` and by a few others.
#[inline(never)]
fn values_prefer_row<'py>(
    first: &Object<'py>,
    count: usize,
    next_sample: &mut dyn FnMut() -> Option<Object<'py>>,
    frame: &mut FrameBuilder,
) -> Result<bool> {
    let mut samples = std::iter::from_fn(next_sample);
    let is_few = if raw::builtin(first).is_scalar() {
        count * text_size(first) <= MAX_LIKE_TEXT
            && (count <= MAX_GATHERED || !frame.will_be_gathered)
    } else {
        match content_of(first, &mut frame.kinds)? {
            Content::ForColumn => {
                return Ok(count <= MAX_LIKE_CONTAINERS
                    && !samples.any(|sample| are_alike(first, &sample)));
            }
            Content::Plain if !frame.will_be_gathered => {
                if count > MAX_PLAIN_CONTAINERS && is_sparse_record(first, &mut frame.kinds)? {
                    return samples.try_fold(true, |all, sample| {
                        Ok(all && is_sparse_record(&sample, &mut frame.kinds)?)
                    });
                }
                count <= MAX_PLAIN_CONTAINERS
            }
            _ => count <= MAX_LIKE_CONTAINERS,
        }
    };
    Ok(is_few || samples.any(|sample| !are_alike(first, &sample)))
}

/// Whether a sample of a list's items is all scalars of one type, of which two seem to be equal.
#[inline(never)]
fn has_repeats(sequence: Sequence) -> bool {
    const SAMPLES: usize = 32;
    let items: [_; SAMPLES] =
        std::array::from_fn(|index| sequence.get(index * sequence.len() / SAMPLES));
    let class = |item: &Option<Object>| item.as_ref().map(PyAnyMethods::get_type_ptr);
    let mut hashes = items.each_ref().map(|item| item.as_ref().map_or(0, raw::key_hash));
    hashes.sort_unstable();
    items.iter().all(|item| class(item) == class(&items[0]))
        && hashes.windows(2).any(|pair| pair[0] == pair[1])
}

/// Whether `item` is a record with most fields at their defaults, which only a row leaves out.
fn is_sparse_record(item: &Object, kinds: &mut KindCache) -> Result<bool> {
    if raw::builtin(item) != Builtin::Other {
        return Ok(false);
    }
    let Some(kind) = kinds.with_row_form(item)? else { return Ok(false) };
    let native = kind.get();
    let fields = native.row_form().and_then(|form| form.fields.as_ref());
    Ok(fields.is_some_and(|fields| 2 * fields.set_in(item).count() < native.shape.names.len()))
}

/// Whether the two would be in one column, as far as a quick look can tell.
fn are_alike(left: &Object, right: &Object) -> bool {
    left.get_type_ptr() == right.get_type_ptr() && raw::dict_len(left) == raw::dict_len(right)
}

/// The bytes of a string or of `bytes`, and 0 for anything else.
#[inline(always)]
fn text_size(item: &Object) -> usize {
    Text::stored(item).map_or(0, |text| text.bytes.len())
}

/// Whether two of `items` may be equal strings that are large enough to deduplicate, which only a
/// column does. It compares just a 7-bit hash of each one's size and ends.
#[inline(never)]
pub(super) fn may_repeat_a_string(items: &[Object]) -> bool {
    let mut seen = 0u128;
    let texts = items.iter().filter_map(|item| Some(Text::stored(item)?.bytes));
    texts.filter(|text| text.len() >= treepack_format::LONG_STRING).any(|text| {
        let ends = (text.len(), text.first_chunk::<8>(), text.last_chunk::<8>());
        let before = seen;
        seen |= 1 << (FixedState::default().hash_one(ends) % 128);
        seen == before
    })
}

/// What an item is or holds, in order of how much its list gains from columns.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    /// Only containers, records and short scalars.
    Plain,
    /// An enum or a value such as a date, whose type a row names each time. Or a string that a column
    /// would deduplicate.
    Verbose,
    /// An array, which a column stores beside the others so that a view can give them as one. Or a
    /// long string or key, or a time zone other than UTC, which a column stores once. Or a value
    /// that only a column can store.
    ForColumn,
}

/// It looks at no more than [`MAX_SEARCHED`] values that are not short scalars.
fn content_of<'py>(item: &Object<'py>, kinds: &mut KindCache) -> Result<Content> {
    let mut pending = SmallVec::<[Object; MAX_SEARCHED]>::new();
    pending.push(item.clone());
    let (mut searched, mut content) = (0, Content::Plain);
    while let Some(value) = pending.get(searched).cloned() {
        searched += 1;
        let mut add = |child: &Object<'py>| {
            let is_searched = !raw::builtin(child).is_scalar()
                || text_size(child) >= treepack_format::LONG_STRING;
            if is_searched && pending.len() < MAX_SEARCHED {
                pending.push(child.clone());
            }
        };
        match raw::builtin(&value) {
            Builtin::Array => return Ok(Content::ForColumn),
            Builtin::Str | Builtin::Bytes if text_size(&value) >= LONG_STRING => {
                return Ok(Content::ForColumn);
            }
            Builtin::Str | Builtin::Bytes => content = Content::Verbose,
            Builtin::Dict => {
                for (key, child) in raw::entries(&value)?.take(MAX_KEYS) {
                    if text_size(&key) > LONG_KEY {
                        return Ok(Content::ForColumn);
                    }
                    add(&child);
                }
            }
            kind @ (Builtin::List | Builtin::Tuple) => {
                // The items of a list are mostly alike.
                let count = if kind == Builtin::List { 1 } else { MAX_TUPLE_WIDTH };
                let children = (0..count).map_while(|index| Sequence::of(&value)?.get(index));
                children.for_each(|child| add(&child));
            }
            Builtin::Other => {
                let kind = kinds.with_row_form(&value)?;
                let native = kind.as_ref().map(Bound::get);
                let Some((native, form)) = native.and_then(|own| Some((own, own.row_form()?)))
                else {
                    return Ok(Content::ForColumn);
                };
                if form.traits.repeats && !value.is(&*PyTzInfo::utc(value.py())?) {
                    return Ok(Content::ForColumn);
                }
                content = if form.template.is_some() { content } else { Content::Verbose };
                match &form.fields {
                    Some(fields) => fields.set_in(&value).for_each(|child| add(&child)),
                    None => native.converter.for_each_field(&value, &mut add)?,
                }
            }
            _ => {}
        }
    }
    Ok(content)
}
