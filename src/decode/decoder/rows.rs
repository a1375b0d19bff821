//! Builds the values of a row column. A container's children are the last values on the stack.

use pyo3::prelude::*;
use pyo3::types::PyBool;
use treepack_format::cost::Budget;
use treepack_format::grow::{self, Grow};
use treepack_format::{
    FieldDefault, Flavor, Group, Keys, RowObject, Scalar, SequenceKind, Template, text,
};

use super::Decoder;
use super::containers::{bad_key, check_distinct, new_set};
use super::natives::with_collector_for;
use crate::errors::Result;
use crate::raw::{self, Object};
use crate::types::{Native, StateParts, new_empty};

impl<'py> Decoder<'_, 'py> {
    /// `row` is the position of the row, for error messages.
    #[inline(always)]
    pub fn scalar_value(&mut self, scalar: Scalar, row: usize) -> Result<Object<'py>> {
        let py = self.py;
        Ok(match scalar {
            Scalar::Str(bytes) => match raw::ascii_word(py, bytes)? {
                Some(word) => word,
                None => self.other_text(bytes, row)?,
            },
            Scalar::Int(value) => raw::new_int(py, value, false)?,
            Scalar::Float(bits) => raw::new_float(py, f64::from_le_bytes(bits))?,
            Scalar::None => py.None().into_bound(py),
            Scalar::Bool(truth) => PyBool::new(py, truth).to_owned().into_any(),
            Scalar::Unsigned(bits) => raw::new_int(py, bits, true)?,
            Scalar::Bytes(bytes) => raw::new_bytes(py, bytes)?,
            Scalar::ByteArray(bytes) => raw::new_bytearray(py, bytes)?,
        })
    }

    #[inline(never)]
    fn other_text(&mut self, bytes: &[u8], row: usize) -> Result<Object<'py>> {
        self.text(bytes, row)
    }

    #[inline(always)]
    pub fn row_sequence(
        &mut self,
        kind: SequenceKind,
        count: usize,
        row: usize,
        budget: &mut Budget,
    ) -> Result {
        self.interrupts.check(1 + count)?;
        let sequence = match kind {
            SequenceKind::List | SequenceKind::Tuple => {
                raw::pop_sequence(self.py, &mut self.values, count, kind == SequenceKind::Tuple)?
            }
            SequenceKind::Set | SequenceKind::FrozenSet => {
                let start = self.values.len() - count;
                let members = &self.values[start..];
                let set = new_set(self.py, (kind, members), row, budget, &self.interrupts)?;
                self.values.truncate(start);
                set
            }
        };
        Ok(self.values.add(sequence)?)
    }

    #[inline(always)]
    pub fn row_dict(&mut self, keys: Keys) -> Result {
        self.interrupts.check(1 + keys.count)?;
        let dict = match raw::stored_keys_template(self.py, keys.bytes, keys.count) {
            raw::Lookup::Found(template) => {
                let dict = template.pop(self.py, &mut self.values);
                template.release(self.py);
                dict?
            }
            lookup => self.uncached_dict(keys, matches!(lookup, raw::Lookup::Recurring))?,
        };
        Ok(self.values.add(dict)?)
    }

    /// With `caches_keys`, the next dict with the same keys will be copied from a template.
    #[inline(never)]
    fn uncached_dict(&mut self, keys: Keys, caches_keys: bool) -> Result<Object<'py>> {
        if keys.count > raw::MAX_CACHED_KEYS {
            return self.wide_dict(keys);
        }
        // The cache must hold the very bytes that were parsed, and the frame can change.
        let copy = caches_keys.then(|| grow::collect(keys.bytes.iter().copied())).transpose()?;
        let (dict, start) = (raw::new_dict(self.py)?, self.values.len() - keys.count);
        let stored = Keys { bytes: copy.as_deref().unwrap_or(keys.bytes), ..keys };
        let is_cacheable = self.set_entries(&dict, stored, start)?;
        check_distinct(keys.row, raw::dict_len(&dict), keys.count)?;
        if let Some(bytes) = copy.filter(|_| is_cacheable) {
            raw::remember_stored_keys(bytes, &dict)?;
        }
        self.values.truncate(start);
        Ok(dict)
    }

    /// Builds a dict that has too many keys for the cache, from a dict of its first ones.
    fn wide_dict(&mut self, keys: Keys) -> Result<Object<'py>> {
        let ((first, others), start) =
            (keys.split_at(raw::MAX_CACHED_KEYS)?, self.values.len() - keys.count);
        // `row_dict` takes its values from the top of the stack, and leaves the dict there.
        self.values[start..].rotate_left(first.count);
        self.row_dict(first)?;
        let dict = self.values.swap_remove(start + others.count);
        self.set_entries(&dict, others, start)?;
        check_distinct(keys.row, raw::dict_len(&dict), keys.count)?;
        self.values.truncate(start);
        Ok(dict)
    }

    /// Gives `keys` the values from `start` on. Returns whether the same bytes would be the same keys
    /// in any frame. Wide text is valid only in a frame that has that feature.
    fn set_entries(&mut self, dict: &Object<'py>, keys: Keys, start: usize) -> Result<bool> {
        let mut has_wide_text = false;
        for (index, key) in keys.scalars().enumerate() {
            let key = key?;
            has_wide_text |= matches!(key, Scalar::Str(bytes) if text::may_be_wide(bytes));
            let key = self.key(key, keys.row)?;
            raw::set_entry(dict, &key, &self.values[start + index])
                .map_err(|error| bad_key(self.py, keys.row, error))?;
        }
        Ok(!has_wide_text)
    }

    #[inline(always)]
    fn key(&mut self, key: Scalar, row: usize) -> Result<Object<'py>> {
        if let Scalar::Str(bytes) = key
            && let Some(key) = raw::ascii_key(self.py, bytes)?
        {
            return Ok(key);
        }
        self.other_scalar(key, row)
    }

    #[inline(never)]
    fn other_scalar(&mut self, scalar: Scalar, row: usize) -> Result<Object<'py>> {
        self.scalar_value(scalar, row)
    }

    #[inline(always)]
    pub fn row_object(
        &mut self,
        object: &RowObject,
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        self.interrupts.check(4 + object.stacked)?;
        let native = self.native((object.flavor, object.name), object.keys.row)?;
        let native = native.as_ref().map(Bound::get).filter(|native| native.takes_parts_of(object));
        let Some(native) = native else { return self.object_by_state(object, in_custom, budget) };
        let (py, start) = (self.py, self.values.len() - object.stacked);
        let parts = StateParts::single(&self.values[start..]);
        budget.charge(native.cost(parts))?;
        let join = || native.converter.join(py, object.numbers, parts);
        let object = with_collector_for(native, &self.interrupts, join)?;
        self.values.truncate(start);
        Ok(self.values.add(object)?)
    }

    /// Builds the object's whole state, and then the object. This is for a type that is unknown or
    /// not native, or whose state has another shape than it has here.
    #[inline(never)]
    fn object_by_state(
        &mut self,
        object: &RowObject,
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        let (start, row) = (self.values.len() - object.stacked, object.keys.row);
        let kind = self.kind((object.flavor, object.name), row)?;
        for &number in object.numbers {
            self.values.add(raw::new_int(self.py, number, false)?)?;
        }
        self.values[start..].rotate_right(object.numbers.len());
        match object.group {
            Some(Group::Tuple(count)) => {
                self.row_sequence(SequenceKind::Tuple, count, row, budget)?;
            }
            Some(Group::Record(_)) => self.row_dict(object.keys)?,
            None => {}
        }
        self.reserve_made(1)?;
        self.join_all(kind, (object.flavor, in_custom), (start, 1), budget)?;
        self.replace(start)
    }

    /// `fields` is a mask of the fields that are on the stack, and their number. The others have
    /// the template's defaults.
    #[inline(always)]
    pub fn row_record(
        &mut self,
        template: &Template,
        fields: (u64, usize),
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        self.interrupts.check(4 + template.width)?;
        if self.last_record.as_ref().is_none_or(|last| last.0 != template.position()) {
            self.last_record = self.match_template(template)?;
        }
        // The width is compared again, since the frame can change.
        let native = self.last_record.as_ref().map(|last| last.1.get());
        let native = native.filter(|native| native.shape.names.len() == template.width);
        let Some((native, form)) = native.and_then(|native| Some((native, native.row_form()?)))
        else {
            return self.record_by_names(template, fields.0, in_custom, budget);
        };
        let join = || form.pop(self.py, &*native.converter, fields, &mut self.values);
        let record = with_collector_for(native, &self.interrupts, join)?;
        Ok(self.values.add(record)?)
    }

    /// The template's position and the kind that it names, if that class has the very same template
    /// here. Then no field name or default needs to be read from the frame.
    #[inline(always)]
    fn match_template(
        &mut self,
        template: &Template,
    ) -> Result<Option<(usize, Bound<'py, Native>)>> {
        let matches = |native: &Bound<Native>| {
            let own = native.get().row_form().and_then(|form| form.template.as_ref());
            own.is_some_and(|own| own.matches(template))
        };
        let native = self.native(template.class()?, template.position())?;
        Ok(native.filter(matches).map(|native| (template.position(), native)))
    }

    /// Like [`Self::kind`], if the kind is native.
    #[inline(never)]
    fn native(
        &mut self,
        named: (Flavor, &[u8]),
        position: usize,
    ) -> Result<Option<Bound<'py, Native>>> {
        match self.kinds.native_named(self.py, named) {
            None => self.look_up_native(named, position),
            cached => Ok(cached),
        }
    }

    #[inline(never)]
    fn look_up_native(
        &mut self,
        named: (Flavor, &[u8]),
        position: usize,
    ) -> Result<Option<Bound<'py, Native>>> {
        Ok(self.kind(named, position)?.and_then(|kind| kind.bound_native(self.py)))
    }

    /// Builds a record from a dict of its fields. This is for a class that is unknown, is not
    /// native, or has other fields or defaults than it had for the writer.
    #[inline(never)]
    fn record_by_names(
        &mut self,
        template: &Template,
        mask: u64,
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        let (py, row) = (self.py, template.position());
        let start = self.values.len() - mask.count_ones() as usize;
        let (state, mut next) = (raw::new_dict(py)?, start);
        for (index, field) in template.fields()?.enumerate() {
            let (name, default) = field?;
            let value = match default {
                _ if mask >> index & 1 != 0 => {
                    // Invalid text is damage even in a default that this record does not use.
                    if let FieldDefault::Scalar(text @ Scalar::Str(bytes)) = default
                        && !bytes.is_ascii()
                    {
                        self.other_scalar(text, row)?;
                    }
                    next += 1;
                    self.values[next - 1].clone()
                }
                FieldDefault::Scalar(scalar) => self.other_scalar(scalar, row)?,
                empty => new_empty(py, empty)?,
            };
            let name = self.key(name, row)?;
            raw::set_entry(&state, &name, &value).map_err(|error| bad_key(py, row, error))?;
        }
        check_distinct(row, raw::dict_len(&state), template.width)?;
        self.values.truncate(start);
        self.values.add(state)?;
        let class = template.class()?;
        let kind = self.kind(class, row)?;
        self.reserve_made(1)?;
        self.join_all(kind, (class.0, in_custom), (start, 1), budget)?;
        self.replace(start)
    }
}
