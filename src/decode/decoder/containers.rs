//! Builds lists, tuples, sets and dicts from their children, which are on the stack from `start`
//! on.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{Column, Error, Mixed, Ranges, SequenceKind, Visit};

use super::Decoder;
use crate::errors::{BoxedError, Result, out_of_memory, unreadable};
use crate::key_work;
use crate::raw::{self, Builtin, Object, Template};
use crate::runtime::Interrupts;

impl<'py> Decoder<'_, 'py> {
    pub fn sequences(
        &mut self,
        column: &Column,
        kind: SequenceKind,
        ranges: Ranges,
        start: usize,
        budget: &mut Budget,
    ) -> Result {
        let (py, mut members) = (self.py, self.values.drain(start..));
        if members.len() != ranges.extent.len() {
            return Err(column.changed().into());
        }
        for range in ranges {
            let count = range?.len();
            self.interrupts.check(1 + count / 8)?;
            self.made.push(match kind {
                SequenceKind::List => raw::new_list(py, &mut members, count)?,
                SequenceKind::Tuple => raw::new_tuple(py, &mut members, count)?,
                SequenceKind::Set | SequenceKind::FrozenSet => {
                    let own = (kind, &members.as_slice()[..count]);
                    let set = new_set(py, own, column.position, budget, &self.interrupts)?;
                    members.by_ref().take(count).for_each(drop);
                    set
                }
            });
        }
        Ok(())
    }

    pub fn tuples(&mut self, count: usize, width: usize, start: usize) -> Result {
        let fields = &self.values[start..];
        for row in 0..count {
            self.interrupts.check(1 + width)?;
            let mut members = (0..width).map(|field| fields[field * count + row].clone());
            self.made.push(raw::new_tuple(self.py, &mut members, width)?);
        }
        Ok(())
    }

    /// Builds one dict, or returns `None` if its keys are not distinct strings.
    #[inline(always)]
    pub fn one_record(&self, start: usize, width: usize) -> PyResult<Option<Object<'py>>> {
        let (py, (keys, values)) = (self.py, self.values[start..].split_at(width));
        if let Some(template) = raw::recent_template(py, keys)? {
            let dict = template.fill(py, |field| &values[field]);
            template.release(py);
            return dict.map(Some);
        }
        let dict = raw::new_dict(py)?;
        for (key, value) in keys.iter().zip(values) {
            if raw::builtin(key) != Builtin::Str {
                return Ok(None);
            }
            raw::set_entry(&dict, key, value)?;
        }
        Ok((raw::dict_len(&dict) == width).then_some(dict))
    }

    #[inline]
    pub fn records(
        &mut self,
        column: &Column,
        count: usize,
        width: usize,
        start: usize,
        budget: &mut Budget,
    ) -> Result {
        // A single row is not worth building a template for.
        if count == 1
            && let Some(dict) = self.one_record(start, width)?
        {
            self.made.push(dict);
            return Ok(self.interrupts.check(1 + width)?);
        }
        let (py, (keys, fields)) = (self.py, self.values[start..].split_at(width));
        key_work::charge(keys, count, budget, &self.interrupts)?;
        let template =
            Template::new(py, keys).map_err(|error| bad_key(py, column.position, error))?;
        check_distinct(column.position, template.width(py), width)?;
        for row in 0..count {
            self.interrupts.check(1 + width)?;
            self.made.push(template.fill(py, |field| &fields[field * count + row])?);
        }
        Ok(())
    }

    pub fn maps(
        &mut self,
        column: &Column,
        ranges: Ranges,
        start: usize,
        budget: &mut Budget,
    ) -> Result {
        let entries = &self.values[start..];
        let (keys, values) = entries.split_at(entries.len() / 2);
        if keys.len() != ranges.extent.len() {
            return Err(column.changed().into());
        }
        for range in ranges {
            let range = range?;
            let dict = raw::new_dict_for(self.py, range.len())?;
            key_work::charge(&keys[range.clone()], 1, budget, &self.interrupts)?;
            self.interrupts.check(1)?;
            for (key, value) in keys[range.clone()].iter().zip(&values[range.clone()]) {
                self.interrupts.check(2)?;
                raw::set_entry(&dict, key, value)
                    .map_err(|error| bad_key(self.py, column.position, error))?;
            }
            check_distinct(column.position, raw::dict_len(&dict), range.len())?;
            self.made.push(dict);
        }
        Ok(())
    }

    pub fn mixed(
        &mut self,
        mixed: &Mixed,
        visit: Visit,
        variants: &[Visit],
        start: usize,
    ) -> Result {
        let mut end = 0;
        let cursor = |variant: &Visit| {
            end += variant.span.count();
            end - variant.span.count()..end
        };
        let mut cursors = SmallVec::<[_; 8]>::new();
        cursors.try_reserve(variants.len()).map_err(out_of_memory)?;
        cursors.extend(variants.iter().map(cursor));
        let mut sorted = Vec::new();
        sorted.checked_reserve(self.values.len() - start)?;
        sorted.extend(self.values.drain(start..).map(Some));
        let cursors = cursors.as_mut_slice();
        mixed.tags(&self.reader, visit.span.items())?.try_for_each(|tag| {
            let item =
                cursors.get_mut(tag as usize).and_then(|cursor| sorted[cursor.next()?].take());
            self.made.push(item.ok_or_else(|| mixed.bad_tag())?);
            Ok(self.interrupts.check(1)?)
        })
    }
}

/// A set or a frozenset of `members`. `at` is their position, for error messages.
pub(super) fn new_set<'py>(
    py: Python<'py>,
    (kind, members): (SequenceKind, &[Object<'py>]),
    at: usize,
    budget: &mut Budget,
    interrupts: &Interrupts,
) -> Result<Object<'py>> {
    key_work::charge(members, 1, budget, interrupts)?;
    let set = raw::new_set(members, kind == SequenceKind::FrozenSet, py, interrupts);
    let set = set.map_err(|error| bad_key(py, at, error))?;
    check_distinct(at, set.len()?, members.len())?;
    Ok(set)
}

#[inline]
pub(super) fn check_distinct(at: usize, kept: usize, stored: usize) -> Result<(), Error> {
    if kept == stored {
        Ok(())
    } else {
        Err(Error::damaged("a key or a member is stored twice", at))
    }
}

#[cold]
pub(super) fn bad_key(py: Python, at: usize, error: PyErr) -> BoxedError {
    if !error.is_instance_of::<PyTypeError>(py) {
        return error.into();
    }
    let damaged = unreadable(Error::damaged("a key or a member is not hashable", at));
    damaged.set_cause(py, Some(error));
    damaged.into()
}
