//! Columns, each of which is compared with its node once for all its items.

use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Column, Flavor, Form, Offsets, Visit, Visitor};

use super::{Job, Typed, changed};
use crate::decode::expected::{ANY, Member, SKIPPED, Slot, Sort};
use crate::errors::Result;

impl<'t> Typed<'t, '_, '_> {
    pub fn leaf_column(&mut self, column: &Column, visit: Visit, budget: &mut Budget) -> Result {
        let (slot, count) = (self.take()?, visit.span.count());
        let sort = match &column.form {
            Form::Arrays(_) if slot.node() == SKIPPED => return self.skip(count),
            Form::Arrays(arrays) => return self.arrays(slot, (column, arrays), visit, budget),
            Form::Bool(_) => Sort::Bool,
            Form::Int(_) => Sort::Int,
            Form::Float { .. } => Sort::Float,
            Form::Blobs(blobs) => Sort::of_blob(blobs.kind),
            _ => Sort::None,
        };
        self.scalars((slot, sort), count, |decoder| decoder.leaf(column, visit, budget))
    }

    /// Returns whether the items of the last child have different slots, or must not all be visited.
    pub fn begin_column(&mut self, column: &Column, visit: Visit) -> Result<bool> {
        let (slot, expected) = (self.take()?, self.expected);
        if slot.node() == SKIPPED {
            return self.begin_alike(Job::Skip, slot).map(|()| false);
        }
        match &column.form {
            Form::Sequence { kind, offsets, .. } => {
                let member = expected.member(slot, Sort::of_sequence(*kind))?;
                if member.is_fixed {
                    return self.begin_tuples(slot, member, (offsets, visit)).map(|()| true);
                }
                self.begin_alike(Job::Decode(member), member.children[0])?;
            }
            Form::Tuple(links) => match expected.member(slot, Sort::Tuple)? {
                member if member.is_fixed => self.begin_tuple(slot, member, links.count)?,
                member => self.begin_alike(Job::Decode(member), member.children[0])?,
            },
            Form::Record(links) => {
                self.begin_dicts(expected.member(slot, Sort::Dict)?, links.count / 2)?;
            }
            Form::Map { .. } => {
                let member = expected.member(slot, Sort::Dict)?;
                self.begin_dicts(member, 1)?;
                return Ok(member.fields.is_some());
            }
            Form::Custom { flavor, name, .. } => {
                let (job, slots) = self.job_for(slot, (*flavor, *name))?;
                self.begin(job)?;
                self.add_slots(&slots)?;
            }
            _ => {
                self.begin_alike(Job::Redirect, slot)?;
                // The words of a coded column that these items do not use may be of other fields.
                let is_part = visit.span.count() < column.count;
                let is_plain = slot.is_plain(Sort::Str.bit());
                return Ok(matches!(column.form, Form::Coded { .. }) && is_part && !is_plain);
            }
        }
        Ok(false)
    }

    /// Opens a sequence column whose items must be fixed tuples.
    fn begin_tuples(
        &mut self,
        slot: Slot,
        member: &'t Member,
        (offsets, visit): (&Offsets, Visit),
    ) -> Result {
        let mut width = member.children.len();
        for (item, range) in offsets.load(&self.decoder.reader, visit.span.items())?.enumerate() {
            self.decoder.interrupts.check(1)?;
            width = range?.len();
            if width != member.children.len() {
                self.failed_item = Some(item);
                break;
            }
        }
        self.begin_tuple(slot, member, width)
    }

    /// Opens a column of dicts, which has `width` children for the keys and as many for the values.
    fn begin_dicts(&mut self, member: &'t Member, width: usize) -> Result {
        // The slots of a record's values are added once its keys are known.
        let any_key = [self.expected.slot(ANY)];
        let (job, slots) = match member.fields {
            Some(_) => (Job::Record(member), &any_key[..]),
            None => (Job::Decode(member), &member.children[..]),
        };
        self.begin(job)?;
        for &slot in slots {
            self.slots.checked_reserve(width)?;
            self.slots.resize(self.slots.len() + width, slot);
        }
        Ok(())
    }

    /// What to do with a custom column, and the slots of its state and its extra. `name` is the
    /// position of the type's name.
    fn job_for(&self, slot: Slot, (flavor, name): (Flavor, usize)) -> Result<(Job<'t>, [Slot; 2])> {
        let (expected, name) =
            (self.expected, self.decoder.reader.first_blob(name, BlobKind::Str)?);
        let unwrap = |slot: Slot| Ok((Job::Unwrap(slot), [slot, Slot::SKIPPED]));
        match (flavor, name) {
            (Flavor::Value | Flavor::Container, b"shared") => return unwrap(slot),
            // A model's `state_dict` is a dict to those who expect one.
            (Flavor::Container, b"OrderedDict" | b"defaultdict" | b"Counter")
                if expected.node(slot).by_sort[Sort::Dict as usize].is_some() =>
            {
                return unwrap(slot);
            }
            _ => {}
        }
        let wrong = || expected.wrong_name(slot, (flavor, name));
        let member = expected.named(slot, (flavor, name)).ok_or_else(wrong)?;
        if let Some(fields) = &member.fields {
            return unwrap(expected.slot(fields.node));
        }
        let job = if flavor == Flavor::Enum { Job::Enum(member) } else { Job::Decode(member) };
        Ok((job, [member.children[0], expected.slot(ANY)]))
    }

    pub fn end_column(
        &mut self,
        column: &Column,
        visit: Visit,
        children: &[Visit],
        budget: &mut Budget,
    ) -> Result {
        let rows = visit.span.count();
        self.end(rows, |typed, open| {
            let member = match open.job {
                Job::Decode(member) | Job::Record(member) | Job::Enum(member) => Some(member),
                _ => None,
            };
            match (open.job, &column.form) {
                (Job::Unwrap(slot), _) => typed.unwrap(slot.node(), open.first_value, visit)?,
                (Job::Enum(member), _) => typed.enums(member, open.first_value, budget)?,
                (Job::Record(member), Form::Record(links))
                    if !typed.is_stored_dict(member, open.first_slot + links.count / 2) =>
                {
                    typed.record_column(member, open, (links.count / 2, rows))?;
                }
                (Job::Record(member), Form::Map { offsets, .. }) => {
                    let ranges = offsets.load(&typed.decoder.reader, visit.span.items())?;
                    typed.map_column(member, open, ranges, rows)?;
                }
                _ => typed.decoder.branch(column, visit, children, budget)?,
            }
            Ok(member)
        })
    }

    /// Keeps the states from `start` on as the items, and drops any extras after them.
    fn unwrap(&mut self, node: u32, start: usize, visit: Visit) -> Result {
        let values = &mut self.decoder.values;
        values.truncate(start + visit.span.count());
        if self.decoder.frame.header().references {
            let items = values.get_mut(start..).ok_or_else(changed)?;
            self.shared
                .get_or_insert_default()
                .entry(node)
                .or_default()
                .merge(visit.span, items)?;
        }
        Ok(())
    }

    /// Returns false if the target has not been built for the node that is expected now.
    pub fn revisit_column(&mut self, target: Visit, budget: &mut Budget) -> Result<bool> {
        let (slot, column) = (self.peek()?, self.decoder.reader.column(target.span)?);
        self.decoder.values.checked_reserve(1)?;
        let is_built = match column.form {
            Form::Arrays(_) => return self.leaf_column(&column, target, budget).map(|()| true),
            _ if slot.node() == SKIPPED => self.skip(1).map(|()| true)?,
            Form::Custom { flavor, name, .. } => match self.job_for(slot, (flavor, name))?.0 {
                Job::Unwrap(state) if !self.expected.node(state).revisits => {
                    (self.shared.as_ref().and_then(|shared| shared.get(&state.node())))
                        .is_some_and(|built| built.append_to(target.span, &mut self.decoder.values))
                }
                _ => false,
            },
            _ => return Err(changed()),
        };
        if is_built {
            self.take()?;
        }
        Ok(is_built)
    }
}
