//! Unpacking into an expected type: a visitor that stands before the decoder.
//!
//! The walk announces each container before its children. So a value is compared with its node
//! before anything in it is built, and a column only once for all its items. What fits is passed on
//! to the decoder, but for records and enums, whose classes come from the type and never from a
//! name in the frame.

mod arrays;
mod columns;
mod records;
mod rows;

use foldhash::HashMap;
use pyo3::prelude::*;
use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{
    Column, Flavor, IntSlice, Keys, Objects, RowObject, Scalar, SequenceKind, Span, Template,
    Visit, Visitor, Walk,
};

use super::Decoder;
use crate::decode::built::Built;
use crate::decode::expected::{Expected, Member, SKIPPED, Slot, Sort};
use crate::errors::{BoxedError, Result};
use crate::raw::{Object, Spare};

static OPEN: Spare<[usize; size_of::<Open>() / 8]> = Spare::new();
static SLOTS: Spare<Slot> = Spare::new();

/// Walks `roots` with the `decoder`. An error may come with the index of the item that failed.
#[inline(never)]
pub fn run(
    decoder: &mut Decoder,
    expected: &Object,
    (walk, roots): (&mut Walk, &[Span]),
    budget: &mut Budget,
) -> Result<(), (BoxedError, Option<usize>)> {
    let expected = Expected::of(expected).map_err(|error| (error.into(), None))?;
    let (py, reader) = (decoder.py, decoder.reader);
    let mut typed = Typed {
        decoder,
        expected,
        open: OPEN.take(py),
        slots: SLOTS.take(py),
        own_template: None,
        shared: None,
        failed_item: None,
    };
    let begun = typed.begin_alike(Job::Redirect, expected.root);
    let walked = begun.and_then(|()| walk.run(&reader, roots, budget, &mut typed));
    let checked = walked.and_then(|()| match &expected.check {
        Some(check) => typed.run_check(check, typed.decoder.values.len(), false),
        None => Ok(()),
    });
    OPEN.give(py, typed.open);
    SLOTS.give(py, typed.slots);
    checked.map_err(|error| (error, typed.failed_item))
}

struct Typed<'t, 'a, 'py> {
    decoder: &'t mut Decoder<'a, 'py>,
    expected: &'t Expected,
    /// The containers whose children are being visited, outermost first. The first holds the roots.
    open: Vec<Open<'t>>,
    /// What is expected of the children of each open container whose cursor is `Listed`.
    slots: Vec<Slot>,
    /// The position of the last template that was its class's own, its node, and that class.
    own_template: Option<(usize, u32, &'t Member)>,
    /// By node, the objects that a reference may point to. Another node builds its own.
    shared: Option<HashMap<u32, Built<Object<'py>>>>,
    failed_item: Option<usize>,
}

/// The slot of the next child.
#[derive(Clone, Copy)]
enum Cursor<'t> {
    /// All the children have this one.
    Alike(Slot),
    /// The children are those of a class's fields whose bits are still set in the mask.
    Fields(&'t [Slot], u64),
    /// It is `slots[next]`, which the `repeat` children after it have too.
    Listed { next: usize, repeat: usize },
}

#[derive(Clone, Copy)]
struct Open<'t> {
    job: Job<'t>,
    /// Where its children start in the decoder's `values`, and in `slots`.
    first_value: usize,
    first_slot: usize,
    cursor: Cursor<'t>,
}

/// What is done with a container once its children have been built.
#[derive(Clone, Copy)]
enum Job<'t> {
    /// It is in a field that the type does not have, and `None` takes its place.
    Skip,
    /// Its children are the items: the roots, or those of a coded, mixed or reference column.
    Redirect,
    /// Its state, which was built for this slot, is the value.
    Unwrap(Slot),
    /// The decoder builds it.
    Decode(&'t Member),
    /// A dict in a row, whose keys have been checked and come before its values.
    Keyed(&'t Member),
    /// A record, from the fields that its slots name.
    Record(&'t Member),
    /// A record in a row that has its class's own template.
    OwnRecord(&'t Member),
    Enum(&'t Member),
}

impl<'t> Typed<'t, '_, '_> {
    #[inline(always)]
    fn cursor(&mut self) -> Result<&mut Cursor<'t>> {
        Ok(&mut self.open.last_mut().ok_or_else(changed)?.cursor)
    }

    /// What is expected of the next child. The cursor moves past it.
    #[inline(always)]
    fn take(&mut self) -> Result<Slot> {
        match self.cursor()? {
            Cursor::Alike(slot) => Ok(*slot),
            Cursor::Fields(slots, mask) => {
                let slot = slots.get(mask.trailing_zeros() as usize);
                *mask &= mask.wrapping_sub(1);
                slot.copied().ok_or_else(changed)
            }
            &mut Cursor::Listed { next, repeat } => self.take_listed(next, repeat),
        }
    }

    /// Once the slots run out, a record adds those of its values, since its keys have been built.
    /// Any other container starts over, as a column of fixed tuples does at each item.
    #[inline(never)]
    fn take_listed(&mut self, mut next: usize, repeat: usize) -> Result<Slot> {
        if next == self.slots.len()
            && let Some(&Open { job, first_value, first_slot, .. }) = self.open.last()
        {
            match job {
                Job::Record(member) => self.add_field_slots(member, first_value)?,
                _ => next = first_slot,
            }
        }
        *self.cursor()? = match repeat.checked_sub(1) {
            Some(repeat) => Cursor::Listed { next, repeat },
            None => Cursor::Listed { next: next + 1, repeat },
        };
        self.slots.get(next).copied().ok_or_else(changed)
    }

    fn peek(&mut self) -> Result<Slot> {
        let (cursor, slot) = (*self.cursor()?, self.take());
        *self.cursor()? = cursor;
        slot
    }

    #[inline(always)]
    fn begin_with(&mut self, job: Job<'t>, cursor: Cursor<'t>) -> Result {
        let (first_value, first_slot) = (self.decoder.values.len(), self.slots.len());
        Ok(self.open.add(Open { job, first_value, first_slot, cursor })?)
    }

    /// Opens a container. The caller then adds its children's slots.
    fn begin(&mut self, job: Job<'t>) -> Result {
        self.begin_with(job, Cursor::Listed { next: self.slots.len(), repeat: 0 })
    }

    /// Opens a container whose children all have one slot.
    #[inline(always)]
    fn begin_alike(&mut self, job: Job<'t>, slot: Slot) -> Result {
        self.begin_with(job, Cursor::Alike(slot))
    }

    #[inline(always)]
    fn add_slots(&mut self, slots: &[Slot]) -> Result {
        self.slots.checked_reserve(slots.len())?;
        self.slots.extend_from_slice(slots);
        Ok(())
    }

    /// Closes the innermost container, after `build` has replaced its children with `count` items.
    /// `build` returns the member whose check applies to them.
    #[inline(always)]
    fn end(
        &mut self,
        count: usize,
        build: impl FnOnce(&mut Self, Open<'t>) -> Result<Option<&'t Member>>,
    ) -> Result {
        let open = self.open.pop().ok_or_else(changed)?;
        if let Job::Skip = open.job {
            self.decoder.values.truncate(open.first_value);
            self.skip(count)?;
        } else if let Some(member) = build(self, open)? {
            self.check(member, count)?;
        }
        self.slots.truncate(open.first_slot);
        Ok(())
    }

    fn skip(&mut self, count: usize) -> Result {
        let (py, values) = (self.decoder.py, &mut self.decoder.values);
        values.checked_reserve(count)?;
        values.resize(values.len() + count, py.None().into_bound(py));
        Ok(self.decoder.interrupts.check(1 + count / 8)?)
    }

    /// Passes each of the last `count` values through the member's check, if it has one.
    #[inline(always)]
    fn check(&mut self, member: &Member, count: usize) -> Result {
        let Some(check) = &member.check else { return Ok(()) };
        self.run_check(check, count, member.fields.is_some())
    }

    /// A record's check `is_users` code, which may leave objects that have a `__del__`.
    #[inline(never)]
    fn run_check(&mut self, check: &Py<PyAny>, count: usize, is_users: bool) -> Result {
        let Decoder { py, values, interrupts, .. } = &mut *self.decoder;
        let was_paused = interrupts.resume_collector();
        let start = values.len().checked_sub(count).ok_or_else(changed)?;
        for (index, value) in values[start..].iter_mut().enumerate() {
            self.failed_item = Some(index);
            interrupts.check(8)?;
            *value = check.bind(*py).call1((&*value,))?;
        }
        self.failed_item = None;
        if was_paused && !is_users {
            interrupts.pause_collector();
        }
        Ok(())
    }

    /// Has `build` push `count` scalars of one sort, if they fit.
    #[inline(always)]
    fn scalars(
        &mut self,
        (slot, sort): (Slot, Sort),
        count: usize,
        build: impl FnOnce(&mut Decoder) -> Result,
    ) -> Result {
        if slot.node() == SKIPPED {
            return self.skip(count);
        }
        let member = self.expected.member(slot, sort)?;
        build(self.decoder)?;
        self.check(member, count)
    }

    #[inline(never)]
    fn unusual_scalar(&mut self, slot: Slot, scalar: Scalar, row: usize) -> Result {
        self.scalars((slot, Sort::of_scalar(scalar)), 1, |decoder| decoder.scalar(scalar, row))
    }

    /// Whether the next child is of the built-in type `name`, and needs no check.
    fn expects_plain(&mut self, name: &[u8]) -> Result<bool> {
        let member = self.expected.named(self.peek()?, (Flavor::Value, name));
        Ok(member.is_some_and(|member| member.check.is_none()))
    }

    /// The built-in type whose states are the innermost container.
    fn built_in_parent(&self) -> Option<&'t Member> {
        match self.open.last_chunk()? {
            [Open { job: Job::Decode(member), .. }, Open { job: Job::Decode(_), .. }] => {
                Some(member)
            }
            _ => None,
        }
    }
}

#[cold]
fn changed() -> BoxedError {
    crate::errors::UnpackError::new_err("the frame was changed while it was being read").into()
}

impl Visitor for Typed<'_, '_, '_> {
    type Error = BoxedError;
    const TAKES_PARTS: bool = true;
    const LOOKS_AHEAD: bool = true;

    #[inline(always)]
    fn begin_values(&mut self, count: usize) {
        if let Some(Open { cursor: Cursor::Listed { repeat, .. }, .. }) = self.open.last_mut() {
            *repeat = count - 1;
        }
    }

    #[inline(always)]
    fn scalar(&mut self, scalar: Scalar, row: usize) -> Result {
        let slot = self.take()?;
        if !slot.is_plain(Sort::of_scalar(scalar).bit()) {
            return self.unusual_scalar(slot, scalar, row);
        }
        self.decoder.scalar(scalar, row)
    }

    #[inline(always)]
    fn begin_sequence(&mut self, kind: SequenceKind, count: usize) -> Result<bool> {
        self.begin_row_sequence(kind, count)
    }

    #[inline(always)]
    fn sequence(
        &mut self,
        kind: SequenceKind,
        count: usize,
        row: usize,
        budget: &mut Budget,
    ) -> Result {
        self.end(
            1,
            #[inline(always)]
            |typed, open| {
                let Job::Decode(member) = open.job else { return Err(changed()) };
                typed.decoder.row_sequence(kind, count, row, budget).map(|()| Some(member))
            },
        )
    }

    #[inline(always)]
    fn begin_dict(&mut self, keys: Keys) -> Result {
        self.begin_row_dict(keys)
    }

    #[inline(always)]
    fn dict(&mut self, keys: Keys) -> Result {
        self.end_row_dict(keys)
    }

    #[inline(always)]
    fn begin_object(&mut self, object: &RowObject) -> Result {
        self.begin_row_object(object)
    }

    #[inline(always)]
    fn object(&mut self, object: &RowObject, in_custom: bool, budget: &mut Budget) -> Result {
        self.end_row_object(object, in_custom, budget)
    }

    fn utc(&mut self) -> Result {
        let (slot, named) = (self.take()?, (Flavor::Value, &b"timezone"[..]));
        match self.expected.named(slot, named) {
            Some(member) => self.decoder.utc().and_then(|()| self.check(member, 1)),
            None if slot.node() == SKIPPED => self.skip(1),
            None => Err(self.expected.wrong_name(slot, named)),
        }
    }

    #[inline(always)]
    fn begin_record(&mut self, template: &Template, mask: u64) -> Result {
        self.begin_row_record(template, mask)
    }

    #[inline(always)]
    fn record(
        &mut self,
        template: &Template,
        fields: (u64, usize),
        _: bool,
        budget: &mut Budget,
    ) -> Result {
        self.end_row_record(template, fields, budget)
    }

    fn leaf(&mut self, column: &Column, visit: Visit, budget: &mut Budget) -> Result {
        self.leaf_column(column, visit, budget)
    }

    fn begin_branch(&mut self, column: &Column, visit: Visit) -> Result<bool> {
        self.begin_column(column, visit)
    }

    fn branch(
        &mut self,
        column: &Column,
        visit: Visit,
        children: &[Visit],
        budget: &mut Budget,
    ) -> Result {
        self.end_column(column, visit, children, budget)
    }

    fn revisit(&mut self, target: Visit, budget: &mut Budget) -> Result<bool> {
        self.revisit_column(target, budget)
    }

    fn values_of_ints(&mut self, name: usize, ints: &IntSlice) -> Result<bool> {
        let text = self.decoder.reader.first_blob(name, treepack_format::BlobKind::Str)?;
        let is_built = self.expects_plain(text)? && self.decoder.join_ints(name, ints)?;
        if is_built {
            self.take()?;
        }
        Ok(is_built)
    }

    fn parts_read_directly(&mut self, objects: &Objects) -> Result<usize> {
        self.built_in_parent().map_or(Ok(0), |_| self.decoder.numbers_of(objects))
    }

    fn objects(&mut self, objects: &Objects, budget: &mut Budget) -> Result<bool> {
        let Some(member) = self.built_in_parent() else { return Ok(false) };
        if !self.decoder.all_objects(objects, budget)? {
            return Ok(false);
        }
        let count = objects.visit.span.count();
        self.end(count, |_, _| Ok(None))?;
        self.end(count, |_, _| Ok(Some(member))).map(|()| true)
    }
}
