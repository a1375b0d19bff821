//! The containers in a row.

use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{
    FieldDefault, Flavor, Group, Keys, RowObject, SequenceKind, Template, Visitor,
};

use super::{Cursor, Job, Open, Typed, changed};
use crate::decode::decoder::containers::{bad_key, check_distinct};
use crate::decode::decoder::natives::with_collector_for;
use crate::decode::expected::{Member, SCALARS, SKIPPED, Slot, Sort};
use crate::errors::{Result, UnpackError};
use crate::raw;

impl<'t> Typed<'t, '_, '_> {
    /// Returns whether any int fits as an item.
    #[inline(always)]
    pub fn begin_row_sequence(&mut self, kind: SequenceKind, count: usize) -> Result<bool> {
        let slot = self.take()?;
        if slot.node() == SKIPPED {
            return self.begin_alike(Job::Skip, slot).map(|()| true);
        }
        let member = self.expected.member(slot, Sort::of_sequence(kind))?;
        if member.is_fixed {
            return self.begin_tuple(slot, member, count).map(|()| false);
        }
        let item = member.children[0];
        self.begin_alike(Job::Decode(member), item)?;
        Ok(item.is_plain(Sort::Int.bit()))
    }

    /// Opens a fixed tuple, which was stored with `width` items.
    pub fn begin_tuple(&mut self, slot: Slot, member: &'t Member, width: usize) -> Result {
        if width != member.children.len() {
            return Err(self.expected.mismatch(slot, &format!("a tuple of length {width}")));
        }
        self.begin(Job::Decode(member))?;
        self.add_slots(&member.children)
    }

    #[inline(always)]
    pub fn begin_row_dict(&mut self, keys: Keys) -> Result {
        let slot = self.take()?;
        if slot.node() == SKIPPED {
            return self.begin_alike(Job::Skip, slot);
        }
        let member = self.expected.member(slot, Sort::Dict)?;
        if member.fields.is_some() {
            return self.begin_fields(member, keys.scalars().map(|key| key.map(Some)), keys.row);
        }
        let (key, value) = (member.children[0], member.children[1]);
        let is_plain = |scalar| key.is_plain(Sort::of_scalar(scalar).bit());
        if key.is_plain(SCALARS) || keys.scalars().all(|key| key.is_ok_and(is_plain)) {
            return self.begin_alike(Job::Decode(member), value);
        }
        self.begin_keyed(member, keys)
    }

    /// Builds and checks the keys of a dict now, and leaves them under its values.
    #[inline(never)]
    fn begin_keyed(&mut self, member: &'t Member, keys: Keys) -> Result {
        self.begin_alike(Job::Keyed(member), member.children[1])?;
        for key in keys.scalars() {
            let (key, slot) = (key?, member.children[0]);
            let sort = Sort::of_scalar(key);
            if self.expected.member(slot, sort).is_err() {
                return Err(self.expected.mismatch(slot, &format!("{} as a key", sort.name())));
            }
            self.unusual_scalar(slot, key, keys.row)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn end_row_dict(&mut self, keys: Keys) -> Result {
        self.end(
            1,
            #[inline(always)]
            |typed, open| {
                let (Job::Decode(member) | Job::Keyed(member) | Job::Record(member)) = open.job
                else {
                    return Err(changed());
                };
                match open.job {
                    Job::Decode(_) => typed.decoder.row_dict(keys)?,
                    Job::Keyed(_) => typed.keyed_dict(open.first_value, keys)?,
                    _ if typed.is_stored_dict(member, open.first_slot) => {
                        typed.decoder.row_dict(keys)?;
                    }
                    _ => typed.one_record(member, open.first_value, open.first_slot)?,
                }
                Ok(Some(member))
            },
        )
    }

    #[inline(never)]
    fn keyed_dict(&mut self, start: usize, Keys { count, row, .. }: Keys) -> Result {
        let (py, values) = (self.decoder.py, &mut self.decoder.values);
        let dict = raw::new_dict(py)?;
        for (key, value) in values[start..].iter().zip(&values[start + count..]) {
            raw::set_entry(&dict, key, value).map_err(|error| bad_key(py, row, error))?;
        }
        check_distinct(row, raw::dict_len(&dict), count)?;
        values.truncate(start);
        Ok(values.add(dict)?)
    }

    #[inline(always)]
    pub fn begin_row_object(&mut self, object: &RowObject) -> Result {
        let (slot, named) = (self.take()?, (object.flavor, object.name));
        if slot.node() == SKIPPED {
            return self.begin_alike(Job::Skip, slot);
        }
        let wrong = || self.expected.wrong_name(slot, named);
        let member = self.expected.named(slot, named).ok_or_else(wrong)?;
        match (object.flavor, object.group, &member.fields) {
            (_, Some(Group::Record(_)), Some(_)) => {
                let keys = object.keys;
                self.begin_fields(member, keys.scalars().map(|key| key.map(Some)), keys.row)
            }
            (_, None, Some(fields)) => {
                let state = self.expected.slot(fields.node);
                self.begin_alike(Job::Unwrap(state), state)
            }
            (Flavor::Enum, None, _) => self.begin_alike(Job::Enum(member), member.children[0]),
            (Flavor::Value, None, _) => self.begin_alike(Job::Decode(member), member.children[0]),
            (Flavor::Value, Some(Group::Tuple(_)), _) => {
                let state = self.expected.member(member.children[0], Sort::Tuple)?;
                self.begin_alike(Job::Decode(member), state.children[0])
            }
            _ => Err(wrong()),
        }
    }

    #[inline(always)]
    pub fn end_row_object(
        &mut self,
        object: &RowObject,
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        self.end(
            1,
            #[inline(always)]
            |typed, open| match open.job {
                Job::Decode(member) => {
                    typed.decoder.row_object(object, in_custom, budget).map(|()| Some(member))
                }
                Job::Enum(member) => {
                    typed.enums(member, open.first_value, budget).map(|()| Some(member))
                }
                Job::Record(member) => typed
                    .one_record(member, open.first_value, open.first_slot)
                    .map(|()| Some(member)),
                _ => Ok(None),
            },
        )
    }

    #[inline(always)]
    pub fn begin_row_record(&mut self, template: &Template, mask: u64) -> Result {
        let slot = self.take()?;
        let member = match self.own_template {
            Some((position, node, member))
                if (position, node) == (template.position(), slot.node()) =>
            {
                member
            }
            _ if slot.node() == SKIPPED => return self.begin_alike(Job::Skip, slot),
            _ => {
                let named = template.class()?;
                let wrong = || self.expected.wrong_name(slot, named);
                let member = self.expected.named(slot, named).ok_or_else(wrong)?;
                let own = member.native().and_then(|native| native.row_form()?.template.as_ref());
                if !own.is_some_and(|own| own.has_fields_of(template)) {
                    return self.begin_other_record(member, template, mask);
                }
                self.own_template = Some((template.position(), slot.node(), member));
                member
            }
        };
        // The width is compared again, since the frame can change.
        let fits = member.fields.as_ref().is_some_and(|fields| fields.unfit_defaults & !mask == 0);
        if !fits || template.width != member.children.len() {
            return self.begin_other_record(member, template, mask);
        }
        self.begin_with(Job::OwnRecord(member), Cursor::Fields(&member.children, mask))
    }

    /// Opens a record whose class has other fields or defaults than the sender's.
    #[inline(never)]
    fn begin_other_record(&mut self, member: &'t Member, template: &Template, mask: u64) -> Result {
        let stored = template.fields()?.enumerate();
        let names = stored.map(|(index, field)| Ok((mask >> index & 1 != 0).then_some(field?.0)));
        self.begin_fields(member, names, template.position())
    }

    #[inline(always)]
    pub fn end_row_record(
        &mut self,
        template: &Template,
        fields: (u64, usize),
        budget: &mut Budget,
    ) -> Result {
        if let Some(&Open { job: Job::Record(member), .. }) = self.open.last() {
            self.visit_defaults(member, (template, fields.0), budget)?;
        }
        self.end(
            1,
            #[inline(always)]
            |typed, open| match open.job {
                Job::OwnRecord(member) => {
                    let native = member.native().ok_or_else(changed)?;
                    let (form, decoder) =
                        (native.row_form().ok_or_else(changed)?, &mut *typed.decoder);
                    decoder.interrupts.check(4 + template.width)?;
                    let join =
                        || form.pop(decoder.py, &*native.converter, fields, &mut decoder.values);
                    let record = with_collector_for(native, &decoder.interrupts, join)?;
                    decoder.values.add(record)?;
                    Ok(Some(member))
                }
                Job::Record(member) => typed
                    .one_record(member, open.first_value, open.first_slot)
                    .map(|()| Some(member)),
                _ => Err(changed()),
            },
        )
    }

    /// Visits the sender's default of each field that is not in `mask`, as if it had been stored.
    #[inline(never)]
    fn visit_defaults(
        &mut self,
        member: &'t Member,
        (template, mask): (&Template, u64),
        budget: &mut Budget,
    ) -> Result {
        let row = template.position();
        for (index, field) in template.fields()?.enumerate() {
            let (name, default) = field?;
            if mask >> index & 1 != 0 {
                continue;
            }
            let slot = self.field_slot(member, name, (index, row))?;
            self.add_slots(&[slot])?;
            let no_keys = Keys { bytes: &[], count: 0, row };
            let visited = match default {
                FieldDefault::Scalar(scalar) => {
                    self.take().and_then(|_| self.unusual_scalar(slot, scalar, row))
                }
                FieldDefault::EmptySequence(kind) => {
                    self.begin_sequence(kind, 0).and_then(|_| self.sequence(kind, 0, row, budget))
                }
                FieldDefault::EmptyDict => {
                    self.begin_dict(no_keys).and_then(|()| self.dict(no_keys))
                }
            };
            let fields = member.fields.as_ref();
            let name = fields.and_then(|fields| fields.texts.get(slot.field()));
            visited.map_err(|error| in_field(self.decoder.py, name, error.into()))?;
        }
        Ok(())
    }
}

/// Names the field in an error about a value that the frame does not store, and so has no path to.
#[cold]
fn in_field(py: pyo3::Python, name: Option<&String>, error: pyo3::PyErr) -> pyo3::PyErr {
    match name {
        Some(name) if error.is_instance_of::<UnpackError>(py) => {
            UnpackError::new_err(format!("{} in the field '{name}'", error.value(py)))
        }
        _ => error,
    }
}
