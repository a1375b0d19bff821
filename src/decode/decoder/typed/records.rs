//! Matching stored fields with those of an expected class, and building its instances.

use pyo3::prelude::*;
use treepack_format::cost::Budget;
use treepack_format::grow::{self, Grow};
use treepack_format::{Flavor, Ranges, Scalar};

use super::{Job, Open, Typed, changed};
use crate::decode::decoder::Decoder;
use crate::decode::decoder::natives::with_collector_for;
use crate::decode::expected::{Fields, Member, Slot};
use crate::errors::{BoxedError, Result, UnpackError};
use crate::raw::{self, Builtin, Object};
use crate::runtime::Interrupts;
use crate::types::StateParts;

impl<'t> Typed<'t, '_, '_> {
    /// Opens a record in the row at `row`. `names` has its stored field names, and `None` for a
    /// field that has no value.
    #[inline]
    pub fn begin_fields<'k>(
        &mut self,
        member: &'t Member,
        names: impl Iterator<Item = treepack_format::Result<Option<Scalar<'k>>>>,
        row: usize,
    ) -> Result {
        self.begin(Job::Record(member))?;
        for (index, name) in names.enumerate() {
            if let Some(name) = name? {
                let slot = self.field_slot(member, name, (index, row))?;
                self.add_slots(&[slot])?;
            }
        }
        Ok(())
    }

    /// The slot of the field `name`, which is most likely the class's `index`th too.
    #[inline(always)]
    pub fn field_slot(
        &mut self,
        member: &Member,
        name: Scalar,
        (index, row): (usize, usize),
    ) -> Result<Slot> {
        let Scalar::Str(bytes) = name else { return Ok(Slot::SKIPPED) };
        if fields_of(member)?.texts.get(index).is_some_and(|own| own.as_bytes() == bytes) {
            return Ok(member.children[index]);
        }
        slot_of_key(member, &self.decoder.text(bytes, row)?)
    }

    /// Adds a slot for each of the keys that are in the decoder's `values` from `start` on.
    pub fn add_field_slots(&mut self, member: &Member, start: usize) -> Result {
        for index in start..self.decoder.values.len() {
            self.decoder.interrupts.check(1)?;
            let slot = slot_of_key(member, &self.decoder.values[index])?;
            self.add_slots(&[slot])?;
        }
        Ok(())
    }

    /// Whether the record is built as a dict, and the stored one with the slots from `start` on
    /// will do. The decoder refuses a key that is stored twice.
    #[inline]
    pub fn is_stored_dict(&self, member: &Member, start: usize) -> bool {
        let (Some(fields), None) = (&member.fields, &member.kind) else { return false };
        let mut missing = fields.is_required.iter().filter(|&&is_required| is_required).count();
        for slot in &self.slots[start..] {
            let Some(&is_required) = fields.is_required.get(slot.field()) else {
                return false;
            };
            missing = missing.wrapping_sub(is_required.into());
        }
        missing == 0 && !fields.has_aliases
    }

    /// Replaces the children of a record in a row with the record.
    #[inline(never)]
    pub fn one_record(&mut self, member: &Member, first_value: usize, first_slot: usize) -> Result {
        let Decoder { py, values, interrupts, .. } = &mut *self.decoder;
        let parts = StateParts::single(&values[first_value..]);
        let record = build(*py, member, (&self.slots[first_slot..], parts), interrupts)?;
        values.truncate(first_value);
        Ok(values.add(record)?)
    }

    /// Replaces the `width` keys and the values of a record column with its `rows` records.
    pub fn record_column(
        &mut self,
        member: &Member,
        open: Open,
        (width, rows): (usize, usize),
    ) -> Result {
        self.decoder.reserve_made(rows)?;
        let Decoder { py, values, made, interrupts, .. } = &mut *self.decoder;
        let slots = &self.slots[open.first_slot + width..];
        for row in 0..rows {
            let columns = values.get(open.first_value + width + row..).unwrap_or_default();
            made.push(build(*py, member, (slots, StateParts { columns, rows }), interrupts)?);
        }
        self.decoder.replace(open.first_value)
    }

    /// Replaces the keys and the values of a map column with a record for each of its `ranges`.
    pub fn map_column(
        &mut self,
        member: &Member,
        open: Open,
        ranges: Ranges,
        rows: usize,
    ) -> Result {
        self.decoder.reserve_made(rows)?;
        let Decoder { py, values, made, interrupts, .. } = &mut *self.decoder;
        let slots = &self.slots[open.first_slot + 1..];
        let entries = values.get(open.first_value + slots.len()..).ok_or_else(changed)?;
        for range in ranges {
            let range = range?;
            let own = slots.get(range.clone()).zip(entries.get(range)).ok_or_else(changed)?;
            made.push(build(*py, member, (own.0, StateParts::single(own.1)), interrupts)?);
        }
        self.decoder.replace(open.first_value)
    }

    /// Replaces the states from `start` on with the members of an enum.
    pub fn enums(&mut self, member: &Member, start: usize, budget: &mut Budget) -> Result {
        if let (Some(native), [state]) = (member.native(), &mut self.decoder.values[start..]) {
            let join = || native.join_state(state, budget);
            *state = with_collector_for(native, &self.decoder.interrupts, join)?;
            return Ok(());
        }
        let count = self.decoder.values.len() - start;
        self.decoder.reserve_made(count)?;
        self.decoder.join_all(
            member.kind.clone(),
            (Flavor::Enum, false),
            (start, count),
            budget,
        )?;
        self.decoder.replace(start)
    }
}

#[inline(always)]
fn fields_of(member: &Member) -> Result<&Fields> {
    member.fields.as_ref().ok_or_else(changed)
}

fn slot_of_key(member: &Member, key: &Object) -> Result<Slot> {
    if raw::builtin(key) != Builtin::Str {
        return Ok(Slot::SKIPPED);
    }
    let fields = fields_of(member)?;
    Ok(match (fields.index_by_name.bind(key.py()).get_item(key)?, &fields.tag) {
        (Some(index), _) => member.children[index.extract::<usize>()?],
        (None, Some((tag, slot))) if key.eq(tag)? => *slot,
        (None, _) => Slot::SKIPPED,
    })
}

/// Builds one record from its stored fields, of which there is one for each of `slots`.
#[inline]
fn build<'py>(
    py: Python<'py>,
    member: &Member,
    (slots, parts): (&[Slot], StateParts<'_, 'py>),
    interrupts: &Interrupts,
) -> Result<Object<'py>> {
    interrupts.check(2 + slots.len() + member.children.len())?;
    let is_in_order = slots.len() == member.children.len()
        && slots.iter().zip(0..).all(|(slot, index)| slot.field() == index);
    match member.native() {
        Some(native) if is_in_order => {
            with_collector_for(native, interrupts, || native.converter.join(py, &[], parts))
        }
        _ => build_by_name(py, member, (slots, parts), interrupts),
    }
}

#[inline(never)]
fn build_by_name<'py>(
    py: Python<'py>,
    member: &Member,
    (slots, parts): (&[Slot], StateParts<'_, 'py>),
    interrupts: &Interrupts,
) -> Result<Object<'py>> {
    let (fields, label) = (fields_of(member)?, &member.label);
    let refuse = |problem: &str, field: usize| -> BoxedError {
        let name = &fields.texts[field];
        UnpackError::new_err(format!("expected {label}, found {problem} its field '{name}'")).into()
    };
    let known = || slots.iter().enumerate().filter(|(_, slot)| slot.field() < fields.names.len());
    let mut stored = grow::filled(None, fields.names.len())?;
    for (index, slot) in known() {
        if stored[slot.field()].replace(parts.get(index)).is_some() {
            return Err(refuse("two values for", slot.field()));
        }
    }
    let is_missing = |field: &usize| fields.is_required[*field] && stored[*field].is_none();
    if let Some(field) = (0..stored.len()).find(is_missing) {
        return Err(refuse("no value for", field));
    }
    let Some(native) = member.native() else {
        let dict = raw::new_dict(py)?;
        for (index, slot) in known() {
            raw::set_entry(&dict, fields.names[slot.field()].bind(py), parts.get(index))?;
        }
        return Ok(dict);
    };
    let value = |(stored, default): (Option<&Object<'py>>, &Option<Py<PyAny>>)| {
        if let Some(value) = stored {
            return Ok(value.clone());
        }
        // A default factory is the user's code.
        interrupts.resume_collector();
        Ok::<_, BoxedError>(default.as_ref().ok_or_else(changed)?.bind(py).call0()?)
    };
    let values = grow::try_collect(stored.into_iter().zip(&native.shape.defaults).map(value))?;
    let join = || native.converter.join(py, &[], StateParts::single(&values));
    with_collector_for(native, interrupts, join)
}
