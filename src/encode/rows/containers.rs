//! Lists, tuples, sets and dicts in a row.

use pyo3::prelude::*;
use treepack_format::grow::Grow;
use treepack_format::{RowWriter, SequenceKind};

use super::choice::{self, MAX_SET_MEMBERS, MAX_UNLIKE_ITEMS};
use super::{Context, Holder, Outcome, Place, RowEncoder};
use crate::encode::builder::FrameBuilder;
use crate::encode::guard::{BYTES_PER_ITEM, CONTAINER_WEIGHT};
use crate::errors::{Result, changed_size};
use crate::key_work;
use crate::raw::{self, Builtin, Sequence};

/// Tagged ints are faster than tagged floats, so a list of them gets a column only from this length.
const MIN_INT_COLUMN: usize = 64;
/// The bytes that a column of numbers and a link to it take, besides the numbers.
const NUMBER_COLUMN_OVERHEAD: usize = 8;

impl<'py> RowEncoder<'py> {
    #[inline(never)]
    pub(super) fn sequence(
        &mut self,
        context: &mut Context<'_, 'py>,
        index: usize,
        place: Place,
    ) -> Result<Outcome> {
        let item = context.items[index].clone();
        let Some(sequence) = Sequence::of(&item) else { return Ok(Outcome::NeedsColumn) };
        let (count, frame) = (sequence.len(), &mut *context.frame);
        if count > 1 && !choice::sequence_prefers_row(sequence, frame)? {
            return Ok(Outcome::NeedsColumn);
        }
        frame.interrupts.check(count + CONTAINER_WEIGHT)?;
        if count >= frame.min_number_column() && self.number_list(frame, sequence, count)? {
            drop(item);
            return context
                .enter(index, place, 1, count + CONTAINER_WEIGHT)
                .map(|_| Outcome::Written);
        }
        context.items.checked_reserve(count)?;
        let (first, out) = (context.items.len(), &mut self.buffers.out);
        let start = out.mark();
        if !raw::split_sequence(sequence, count, out, context.rest(place.depth + 1)) {
            return Err(changed_size(item.py()));
        }
        drop(item);
        if context.items.len() > first + 1
            && raw::builtin(&context.items[first]).is_scalar()
            && choice::may_repeat_a_string(&context.items[first..])
        {
            out.rewind(start);
            context.items.truncate(first);
            return Ok(Outcome::NeedsColumn);
        }
        let children = context.enter(index, place, 1, count + CONTAINER_WEIGHT)?;
        let skipped = count - (context.items.len() - first);
        self.continue_container(
            context,
            (Holder::Sequence, start.size, children),
            (first, first, skipped),
        )
    }

    /// Writes a list of only ints or only floats as a column and a link to it. Returns false if it
    /// is another list, or if tagged values would be smaller.
    #[inline(never)]
    fn number_list(
        &mut self,
        frame: &mut FrameBuilder<'py>,
        list: Sequence<'_, 'py>,
        count: usize,
    ) -> Result<bool> {
        let Some(first) = list.get(0).filter(|_| list.kind() == SequenceKind::List) else {
            return Ok(false);
        };
        let kind = raw::builtin(&first);
        let is_long = count >= MIN_INT_COLUMN || frame.will_be_gathered;
        if !(kind == Builtin::Float || (kind == Builtin::Int && is_long)) || list.len() != count {
            return Ok(false);
        }
        frame.reserve_numbers(first.py(), count)?;
        let numbers = &mut frame.numbers;
        let position = if kind == Builtin::Float {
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
        if count > MAX_SET_MEMBERS {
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
        if !choice::dict_prefers_row(dict, context.frame)? {
            return Ok(Outcome::NeedsColumn);
        }
        context.frame.interrupts.check(count + CONTAINER_WEIGHT)?;
        context.items.checked_reserve(count)?;
        let (dict, out) = (context.items[index].clone(), &mut self.buffers.out);
        let (first, start) = (context.items.len(), out.mark());
        if !raw::split_dict(&dict, count, out, context.rest(place.depth + 1)) {
            // Only a column can hold one of its keys.
            out.rewind(start);
            return Ok(Outcome::NeedsColumn);
        }
        drop(dict);
        // Keys can be long, so the bytes count too.
        let weight = count + CONTAINER_WEIGHT + (out.size() - start.size) / BYTES_PER_ITEM;
        let children = context.enter(index, place, 1, weight)?;
        let skipped = count - (context.items.len() - first);
        self.continue_container(
            context,
            (Holder::Dict, start.size, children),
            (first, first, skipped),
        )
    }
}

/// A column stores every int at the width of the widest, which wastes space if most are small.
fn are_smaller_with_tags(ints: &[i64]) -> bool {
    let size = |magnitude: i64| RowWriter::natural_size(magnitude.cast_unsigned());
    let magnitudes = ints.iter().map(|&int| int ^ (int >> 63));
    let (widest, tagged) =
        magnitudes.fold((0, 0), |(widest, sum), int| (widest | int, sum + size(int)));
    let width = if widest < 0x80 { 1 } else { (size(widest) - 1).max(2) };
    tagged < NUMBER_COLUMN_OVERHEAD + width * ints.len()
}
