//! What is needed to store single objects of a native kind in a row, prepared once for each class.
//! That is the type's name and, for a record such as a dataclass, a *template* of its field names
//! and defaults. Each instance then stores a *mask*, with a bit for each field that differs from
//! its default, and only those fields.

use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFrozenSet, PyList, PySet, PyTuple};
use treepack_format::grow::Grow;
use treepack_format::{
    FieldDefault, Flavor, Group, MAX_RECORD_FIELDS, Scalar, SequenceKind, TemplateBytes,
};

use super::converter::{Converter, Numbers, StateParts, split_one};
use crate::errors::{Result, unreadable};
use crate::raw::{self, Builtin, Object, Text};
use crate::runtime::Interrupts;

/// A class is stored only in columns if it has more than `MAX_FIELDS` fields, or if its name and
/// field names total more than `MAX_NAMES_SIZE` bytes.
const MAX_FIELDS: usize = 256;
const MAX_NAMES_SIZE: usize = 16 << 10;
/// A `str` or `bytes` default of more bytes than this is left out of the template, and is stored in
/// each record that has it.
const MAX_DEFAULT_SIZE: usize = 255;

pub struct RowForm {
    pub flavor: Flavor,
    /// The stored name of the type, in UTF-8.
    pub name: Vec<u8>,
    /// `None` unless it is a record with at most [`MAX_RECORD_FIELDS`] fields, one for each bit of
    /// a mask.
    pub template: Option<TemplateBytes>,
    /// The default of each field, as the template stores it.
    defaults: Vec<Py<PyAny>>,
    /// A bit for each default that is mutable, so that every instance needs a new one.
    mutable: u64,
}

impl RowForm {
    /// `fields` has a record's field names, and `defaults` the constant default of each, or `None`.
    pub(super) fn new(
        (flavor, name): (Flavor, &Object),
        group: Option<Group>,
        fields: &[Py<PyAny>],
        defaults: &[Py<PyAny>],
    ) -> PyResult<Option<Self>> {
        let py = name.py();
        let names: Vec<_> = fields.iter().map(|field| utf8(field.bind(py))).collect();
        let name = utf8(name);
        let size = name.len() + names.iter().map(Vec::len).sum::<usize>();
        if fields.len() > MAX_FIELDS || size > MAX_NAMES_SIZE {
            return Ok(None);
        }
        let mut form = Self { flavor, name, template: None, defaults: Vec::new(), mutable: 0 };
        if !matches!(group, Some(Group::Record(..=MAX_RECORD_FIELDS))) {
            return Ok(Some(form));
        }
        let mut stored = Vec::new();
        for (field, (name, default)) in names.iter().zip(defaults).enumerate() {
            let value = stored_default(default.bind(py));
            form.defaults.push(match value {
                None => py.None(),
                Some(FieldDefault::Scalar(_)) => default.clone_ref(py),
                // The class's own container could be filled later, so keep one that nothing shares.
                Some(empty) => {
                    form.mutable |= 1 << field;
                    new_empty(py, empty)?.unbind()
                }
            });
            stored.push((&name[..], value.unwrap_or(FieldDefault::Scalar(Scalar::None))));
        }
        form.template = Some(TemplateBytes::new(flavor, &form.name, &stored).map_err(unreadable)?);
        Ok(Some(form))
    }

    /// Pushes the fields of `record` that do not have their defaults, and returns a mask of them.
    /// An empty container counts as a default only if `omits_containers` is set.
    #[inline(always)]
    pub fn split<'py>(
        &self,
        (converter, record): (&dyn Converter, &Object<'py>),
        omits_containers: bool,
        stack: &mut Vec<Object<'py>>,
        interrupts: &Interrupts,
    ) -> Result<u64> {
        let first = stack.len();
        stack.checked_reserve(self.defaults.len())?;
        let slots = converter.slots().filter(|_| omits_containers);
        let pushed = slots.and_then(|slots| slots.push_slots_unless(record, &self.defaults, stack));
        let mut mask = match pushed {
            Some(mask) => mask,
            None => self.push_all(converter, record, (stack, first), interrupts)?,
        };
        let (fields, mut left, mut kept) = (&mut stack[first..], mask, 0);
        for index in 0..fields.len() {
            let field = left.trailing_zeros() as usize;
            left &= left.wrapping_sub(1);
            let (value, default) = (&fields[index], self.defaults[field].bind(record.py()));
            if value.get_type_ptr() == default.get_type_ptr()
                && is_equal(value, default, omits_containers)
            {
                mask &= !(1 << field);
            } else {
                fields.swap(kept, index);
                kept += 1;
            }
        }
        stack.truncate(first + kept);
        Ok(mask)
    }

    /// Replaces `stack[first..]` with all the fields of `record`, and returns their mask.
    #[inline(never)]
    fn push_all<'py>(
        &self,
        converter: &dyn Converter,
        record: &Object<'py>,
        (stack, first): (&mut Vec<Object<'py>>, usize),
        interrupts: &Interrupts,
    ) -> Result<u64> {
        stack.truncate(first);
        split_one(
            (converter, self.defaults.len()),
            record,
            &mut Numbers::default(),
            stack,
            interrupts,
        )?;
        Ok(u64::MAX.checked_shr(u64::BITS - self.defaults.len() as u32).unwrap_or(0))
    }

    /// Builds a record. Each field whose bit is set in `mask` takes the next value of `stored`, and
    /// the others take their defaults. `scratch` must be empty, and is left empty.
    #[inline(always)]
    pub fn join<'py>(
        &self,
        py: Python<'py>,
        converter: &dyn Converter,
        (stored, mask): (&[Object<'py>], u64),
        scratch: &mut Vec<Object<'py>>,
    ) -> Result<Object<'py>> {
        if self.mutable & !mask == 0
            && let Some(slots) = converter.slots()
        {
            let mut stored = stored.iter();
            return Ok(slots.make(py, self.defaults.len(), |field| {
                let value = if mask >> field & 1 == 0 { None } else { stored.next() };
                value.unwrap_or(self.defaults[field].bind(py)).clone()
            })?);
        }
        if stored.len() == self.defaults.len() {
            return converter.join(py, &Numbers::default(), StateParts::single(stored));
        }
        scratch.checked_reserve(self.defaults.len())?;
        let record = self
            .push_fields(py, (stored, mask), scratch)
            .map_err(Into::into)
            .and_then(|()| converter.join(py, &Numbers::default(), StateParts::single(scratch)));
        scratch.clear();
        record
    }

    /// Pushes all the fields of a record on `out`: the next value of `stored` if the field's bit is
    /// set in `mask`, and otherwise its default. `out` must have the capacity.
    #[inline(never)]
    fn push_fields<'py>(
        &self,
        py: Python<'py>,
        (stored, mask): (&[Object<'py>], u64),
        out: &mut Vec<Object<'py>>,
    ) -> PyResult<()> {
        let (first, mut stored) = (out.len(), stored.iter());
        out.extend(self.defaults.iter().enumerate().map(|(field, default)| {
            let value = if mask >> field & 1 == 0 { None } else { stored.next() };
            value.unwrap_or(default.bind(py)).clone()
        }));
        let mut shared = self.mutable & !mask;
        while shared != 0 {
            let field = &mut out[first + shared.trailing_zeros() as usize];
            *field = new_empty(py, stored_default(field).unwrap_or(FieldDefault::EmptyDict))?;
            shared &= shared - 1;
        }
        Ok(())
    }
}

/// A new empty container of the kind that `default` is.
pub fn new_empty<'py>(py: Python<'py>, default: FieldDefault) -> PyResult<Object<'py>> {
    Ok(match default {
        FieldDefault::EmptySequence(SequenceKind::List) => raw::list_of(py, &[])?,
        FieldDefault::EmptySequence(SequenceKind::Tuple) => PyTuple::empty(py).into_any(),
        FieldDefault::EmptySequence(SequenceKind::Set) => PySet::empty(py)?.into_any(),
        FieldDefault::EmptySequence(SequenceKind::FrozenSet) => PyFrozenSet::empty(py)?.into_any(),
        FieldDefault::EmptyDict | FieldDefault::Scalar(_) => raw::new_dict(py)?,
    })
}

/// `default` as a template stores it, if a template can.
fn stored_default<'a>(default: &'a Object) -> Option<FieldDefault<'a>> {
    let text = || {
        let text = Text::stored(default)?;
        (text.is_plain() && text.bytes.len() <= MAX_DEFAULT_SIZE).then_some(text.bytes)
    };
    let empty = |kind| is_empty(default).then_some(FieldDefault::EmptySequence(kind));
    Some(FieldDefault::Scalar(match raw::builtin(default) {
        Builtin::None => Scalar::None,
        Builtin::Bool => Scalar::Bool(default.is(PyBool::new(default.py(), true))),
        Builtin::Int => Scalar::Int(raw::small_int(default)?),
        Builtin::Float => Scalar::Float(raw::float_bits(default)?.to_le_bytes()),
        Builtin::Str => Scalar::Str(text()?),
        Builtin::Bytes => Scalar::Bytes(text()?),
        Builtin::List => return empty(SequenceKind::List),
        Builtin::Tuple => return empty(SequenceKind::Tuple),
        Builtin::Set => return empty(SequenceKind::Set),
        Builtin::FrozenSet => return empty(SequenceKind::FrozenSet),
        Builtin::Dict => return is_empty(default).then_some(FieldDefault::EmptyDict),
        _ => return None,
    }))
}

/// Whether `value` would be stored exactly as `default` is. They have the same type.
#[inline(always)]
fn is_equal(value: &Object, default: &Object, may_be_container: bool) -> bool {
    match raw::builtin(value) {
        Builtin::Float => raw::float_bits(value) == raw::float_bits(default),
        Builtin::Int => raw::small_int(value) == raw::small_int(default),
        Builtin::Str | Builtin::Bytes => raw::same_key(value, default),
        Builtin::None | Builtin::Bool => value.is(default),
        _ => may_be_container && is_empty(value),
    }
}

/// Whether `container` is a built-in one with nothing in it.
#[inline(always)]
fn is_empty(container: &Object) -> bool {
    if let Ok(list) = container.cast_exact::<PyList>() {
        return list.is_empty();
    }
    if let Ok(dict) = container.cast_exact::<PyDict>() {
        return dict.is_empty();
    }
    container.len().is_ok_and(|length| length == 0)
}

fn utf8(string: &Object) -> Vec<u8> {
    let mut bytes = Vec::new();
    if let Some(text) = Text::of(string) {
        text.encode(|piece| bytes.extend_from_slice(piece));
    }
    bytes
}
