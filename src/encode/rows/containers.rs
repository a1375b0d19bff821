//! Lists, tuples, sets and dicts in a row.

use pyo3::prelude::*;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, RowWriter, SequenceKind};

use super::choice::{self, MAX_KEYS, MAX_UNLIKE_ITEMS};
use super::{Context, Holder, Outcome, Place, RowEncoder, write_text};
use crate::encode::guard::CONTAINER_WEIGHT;
use crate::errors::{Result, changed_size};
use crate::key_work;
use crate::raw::{self, Builtin, Key, Sequence};

/// The bytes that a column of numbers and a link to it take, besides the numbers.
const NUMBER_COLUMN_OVERHEAD: usize = 8;

impl<'py> RowEncoder<'py> {
    #[inline(never)]
    pub(super) fn sequence(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
        kind: SequenceKind,
    ) -> Result<Outcome> {
        let item = &context.items[index];
        let (py, count) = (item.py(), Sequence::of(item).map_or(0, Sequence::len));
        if count > 1 && !choice::sequence_prefers_row(item, &mut context.frame.kinds)? {
            return Ok(Outcome::NeedsColumn);
        }
        context.frame.interrupts.check(count + CONTAINER_WEIGHT)?;
        let children = context.enter(index, place, 1, count + CONTAINER_WEIGHT)?;
        if count >= context.frame.min_number_column()
            && kind == SequenceKind::List
            && self.number_list(context, index, count)?
        {
            return Ok(Outcome::Written);
        }
        context.items.checked_reserve(count)?;
        let (item, out) = (context.items[index].clone(), &mut self.buffers.out);
        let (first, start) = (context.items.len(), out.size());
        out.sequence(kind, count);
        let split = |sequence: Sequence<'_, 'py>| {
            sequence.split(count, context.items, |scalar| out.scalar(scalar))
        };
        if !Sequence::of(&item).is_some_and(split) {
            return Err(changed_size(py));
        }
        let skipped = count - (context.items.len() - first);
        self.continue_container(
            context,
            (Holder::Sequence, start, children),
            (first, first, skipped),
        )
    }

    /// Writes a list of only ints or only floats as a column and a link to it. Returns false if it
    /// is another list, or if tagged values would be smaller.
    #[inline(never)]
    fn number_list(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        count: usize,
    ) -> Result<bool> {
        let (item, frame) = (&context.items[index], &mut *context.frame);
        let Some(list) = Sequence::of(item).filter(|list| list.len() == count) else {
            return Ok(false);
        };
        let kind = list.get(0).as_ref().map(raw::builtin);
        if !matches!(kind, Some(Builtin::Int | Builtin::Float)) {
            return Ok(false);
        }
        frame.reserve_numbers(item.py(), count)?;
        let numbers = &mut frame.numbers;
        let position = if kind == Some(Builtin::Float) {
            if !list.append_floats(0..count, numbers) {
                return Ok(false);
            }
            frame.writer.floats(numbers)
        } else {
            if !list.append_ints(0..count, numbers)
                || (!frame.will_be_gathered && are_smaller_with_tags(numbers))
            {
                return Ok(false);
            }
            frame.writer.ints(numbers, false)
        };
        self.buffers.out.linked_list(position, count);
        Ok(true)
    }

    #[inline(never)]
    pub(super) fn set(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
        kind: SequenceKind,
    ) -> Result<Outcome> {
        let count = context.items[index].len()?;
        if count > MAX_KEYS {
            return Ok(Outcome::NeedsColumn);
        }
        context.frame.interrupts.check(count + CONTAINER_WEIGHT)?;
        let children = context.enter(index, place, 1, count + CONTAINER_WEIGHT)?;
        let first = context.items.len();
        // Creating the iterator can start a garbage collection, whose destructors can change the set.
        for member in context.items[index].try_iter()?.take(MAX_UNLIKE_ITEMS + 1) {
            context.items.add(member?)?;
        }
        let members = &context.items[first..];
        if members.len() > MAX_UNLIKE_ITEMS {
            return Err(changed_size(members[0].py()));
        }
        context.frame.writer.charge(key_work::of(members, &context.frame.interrupts)?);
        let start = self.buffers.out.size();
        self.buffers.out.sequence(kind, members.len());
        self.write_children(context, (Holder::Sequence, start, children), first)
    }

    #[inline(never)]
    pub(super) fn dict(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
    ) -> Result<Outcome> {
        let dict = &context.items[index];
        let count = raw::dict_len(dict);
        if !choice::dict_prefers_row(dict, &mut context.frame.kinds)? {
            return Ok(Outcome::NeedsColumn);
        }
        context.frame.interrupts.check(count + CONTAINER_WEIGHT)?;
        context.items.checked_reserve(count)?;
        let (dict, out) = (context.items[index].clone(), &mut self.buffers.out);
        let (first, start) = (context.items.len(), out.size());
        out.dict(count);
        if !raw::split_dict((&dict, count), context.items, out, write_key, RowWriter::scalar) {
            // Only a column can hold one of its keys.
            out.truncate(start);
            return Ok(Outcome::NeedsColumn);
        }
        drop(dict);
        let children = context.enter(index, place, 1, count + CONTAINER_WEIGHT)?;
        let skipped = count - (context.items.len() - first);
        self.continue_container(context, (Holder::Dict, start, children), (first, first, skipped))
    }
}

#[inline(always)]
fn write_key(out: &mut RowWriter, key: Key) {
    match key {
        Key::Str(text) if text.is_plain() => out.blob(BlobKind::Str, text.bytes),
        Key::Str(text) => write_text(out, BlobKind::Str, text),
        Key::Bytes(bytes) => out.bytes_key(bytes),
        Key::Int(value) => out.int(value),
    }
}

/// A column stores every int at the width of the widest, which wastes space if most are small.
fn are_smaller_with_tags(ints: &[i64]) -> bool {
    let widest = ints.iter().fold(0, |bits, &int| bits | (int ^ (int >> 63)));
    let width = match widest {
        ..0x80 => 1,
        0x80..0x1_0000 => 2,
        0x1_0000..0x1_0000_0000 => 4,
        _ => 8,
    };
    // Every tagged int takes a byte, so most lists are decided by their first half.
    let (mut tagged, column) = (ints.len(), NUMBER_COLUMN_OVERHEAD + width * ints.len());
    ints.iter().all(|&int| {
        tagged += RowWriter::int_size(int) - 1;
        tagged < column
    })
}
