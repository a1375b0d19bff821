//! Builds the values of a row column. A container's children are the last values on the stack.

use pyo3::types::PyBool;
use treepack_format::cost::Budget;
use treepack_format::grow::{self, Grow};
use treepack_format::{FieldDefault, Group, Keys, RowObject, Scalar, SequenceKind, Template, text};

use super::Decoder;
use super::containers::{bad_key, check_distinct, new_set};
use super::natives::with_collector_for;
use crate::errors::Result;
use crate::raw::{self, Object};
use crate::types::{StateParts, new_empty};

/// How many templates a read remembers the classes of.
const REMEMBERED_TEMPLATES: usize = 16;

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
            SequenceKind::List => raw::pop_list(self.py, &mut self.values, count)?,
            SequenceKind::Tuple => raw::pop_tuple(self.py, &mut self.values, count)?,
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
        let (py, start) = (self.py, self.values.len() - keys.count);
        let dict = match raw::stored_keys_template(py, keys.bytes, keys.count) {
            raw::Lookup::Found(template) => {
                let values = &self.values[start..];
                let dict = template.fill(py, |field| &values[field]);
                template.release(py);
                dict?
            }
            lookup => self.uncached_dict(keys, matches!(lookup, raw::Lookup::Recurring))?,
        };
        self.values.truncate(start);
        Ok(self.values.add(dict)?)
    }

    /// With `caches_keys`, the next dict with the same keys will be copied from a template.
    #[inline(never)]
    fn uncached_dict(&mut self, keys: Keys, caches_keys: bool) -> Result<Object<'py>> {
        // The cache must hold the very bytes that were parsed, and the frame can change.
        let copy = caches_keys.then(|| grow::collect(keys.bytes.iter().copied())).transpose()?;
        let (py, start) = (self.py, self.values.len() - keys.count);
        let (dict, mut is_cacheable) = (raw::new_dict(py)?, true);
        let stored = Keys { bytes: copy.as_deref().unwrap_or(keys.bytes), ..keys };
        for (index, key) in stored.scalars().enumerate() {
            let key = key?;
            // Whether these bytes are valid text depends on the frame's features.
            is_cacheable &= !matches!(key, Scalar::Str(bytes) if text::may_be_wide(bytes));
            let key = self.key(key, keys.row)?;
            raw::set_entry(&dict, &key, &self.values[start + index])
                .map_err(|error| bad_key(py, keys.row, error))?;
        }
        check_distinct(keys.row, raw::dict_len(&dict), keys.count)?;
        if let Some(bytes) = copy.filter(|_| is_cacheable) {
            raw::remember_stored_keys(bytes, &dict)?;
        }
        Ok(dict)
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

    #[inline(never)]
    pub fn row_object(&mut self, object: RowObject, budget: &mut Budget) -> Result {
        let RowObject { flavor, name, tuple, in_custom, row } = object;
        let (py, kind) = (self.py, self.kind((flavor, name), row)?);
        let start = self.values.len() - tuple.unwrap_or(1);
        self.interrupts.check(4)?;
        if let Some(native) = kind.as_ref().and_then(|kind| kind.native())
            && native.shape.group == tuple.map(Group::Tuple)
        {
            let parts = StateParts::single(&self.values[start..]);
            let join = || native.join_parts(py, parts, budget);
            let object = with_collector_for(native, &self.interrupts, join)?;
            self.values.truncate(start);
            return Ok(self.values.add(object)?);
        }
        if let Some(count) = tuple {
            self.row_sequence(SequenceKind::Tuple, count, row, budget)?;
        }
        self.made.checked_reserve(1)?;
        self.join_all(kind, (flavor, in_custom), (start, 1), budget)?;
        self.replace(start)
    }

    /// `mask` says which fields are on the stack. The others have the template's defaults.
    #[inline(never)]
    pub fn row_record(
        &mut self,
        template: &Template,
        mask: u64,
        in_custom: bool,
        budget: &mut Budget,
    ) -> Result {
        self.interrupts.check(4 + template.width)?;
        let (py, start) = (self.py, self.values.len() - mask.count_ones() as usize);
        let place = (template.position(), template.width);
        let known = self.templates.iter().position(|known| (known.0, known.1) == place);
        let Some(known) =
            known.map_or_else(|| self.match_template(template), |known| Ok(Some(known)))?
        else {
            return self.record_by_names(template, mask, in_custom, budget);
        };
        let native = self.templates[known].2.native();
        let Some((native, form)) = native.and_then(|native| Some((native, native.row_form()?)))
        else {
            unreachable!("only a kind with a template is matched");
        };
        let join =
            || form.join(py, &*native.converter, (&self.values[start..], mask), &mut self.made);
        let record = with_collector_for(native, &self.interrupts, join)?;
        self.values.truncate(start);
        Ok(self.values.add(record)?)
    }

    /// If the class that `template` names has the very same template here, adds its kind to
    /// `templates`, and returns its index there. Then no field name or default needs to be read from the frame.
    #[inline(never)]
    fn match_template(&mut self, template: &Template) -> Result<Option<usize>> {
        let Some(kind) = self.kind(template.class()?, template.position())? else {
            return Ok(None);
        };
        let own = kind.native().and_then(|native| native.row_form()?.template.as_ref());
        if !own.is_some_and(|own| own.matches(template)) {
            return Ok(None);
        }
        if self.templates.len() == REMEMBERED_TEMPLATES {
            self.templates.pop();
        }
        self.templates.push((template.position(), template.width, kind));
        Ok(Some(self.templates.len() - 1))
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
        self.made.checked_reserve(1)?;
        self.join_all(kind, (class.0, in_custom), (start, 1), budget)?;
        self.replace(start)
    }
}
