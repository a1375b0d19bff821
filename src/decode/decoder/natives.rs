//! Objects that a native kind joins straight from the parts of their states.

use std::sync::Arc;

use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Flavor, Form, Group, IntSlice, Objects, Role};

use super::Decoder;
use crate::errors::Result;
use crate::raw::{self, Object};
use crate::runtime::Interrupts;
use crate::types::{Kind, MAX_NUMBERS, Native, Numbers, Parts};

/// How many rows of numbers are widened at a time.
const BLOCK: usize = 32;

impl<'a> Decoder<'a, '_> {
    /// One object, from the last values.
    #[inline]
    pub fn one_object(
        &mut self,
        named: (Flavor, &[u8]),
        group: Option<Group>,
        budget: &mut Budget,
    ) -> Result<bool> {
        let Some(kind) = self.native_kind(named)? else { return Ok(false) };
        let Some(native) = kind.native() else { return Ok(false) };
        let (py, start) = (self.py, self.values.len() - group.map_or(1, Group::values));
        let (values, whole) = (&self.values[start..], native.shape.group.is_none());
        let state = match group {
            Some(Group::Tuple(width)) if whole => {
                Some([raw::new_tuple(py, &mut values.iter().cloned(), width)?])
            }
            _ => None,
        };
        let Some(parts) = state.as_ref().map(|it| &it[..]).or_else(|| parts(native, group, values))
        else {
            return Ok(false);
        };
        let join = || {
            join_objects(py, native, Parts { columns: parts, rows: 1 }, budget, &self.interrupts)
        };
        let Some(object) = with_pause(native, &self.interrupts, join)? else { return Ok(false) };
        self.values.truncate(start);
        self.values.add(object)?;
        Ok(true)
    }

    /// How many columns of numbers the kind of `objects` will read from the frame.
    pub fn numbers_of(&mut self, objects: &Objects) -> Result<usize> {
        if objects.flavor != Flavor::Value || objects.visit.span.count() == 1 {
            return Ok(0);
        }
        let Some(kind) = self.kind_of(objects)? else { return Ok(0) };
        let count = kind.native().map_or(0, |native| native.shape.numbers);
        Ok(self.number_columns(objects, count).map_or(0, |_| count))
    }

    pub fn all_objects(&mut self, objects: &Objects, budget: &mut Budget) -> Result<bool> {
        let Some(kind) = self.kind_of(objects)? else { return Ok(false) };
        let Some(native) = kind.native() else { return Ok(false) };
        let (py, rows, read) =
            (self.py, objects.visit.span.count(), &objects.parts[objects.unread..]);
        let start = self.values.len() - read.iter().map(|part| part.span.count()).sum::<usize>();
        self.made.checked_reserve(rows)?;
        if objects.unread == 0 {
            if !self.join_rows(native, Some(objects.group), rows, start, budget)? {
                return Ok(false);
            }
        } else {
            let columns = self.number_columns(objects, objects.unread);
            let Some(columns) = columns.filter(|it| it.len() == native.shape.numbers) else {
                return Ok(false);
            };
            let mut block = [[0; BLOCK]; MAX_NUMBERS];
            for first in (0..rows).step_by(BLOCK) {
                let count = BLOCK.min(rows - first);
                self.interrupts.check(2 * count)?;
                columns
                    .iter()
                    .zip(&mut block)
                    .for_each(|(it, out)| it.widen(first, &mut out[..count]));
                for row in first..first + count {
                    let numbers: Numbers = std::array::from_fn(|part| block[part][row % BLOCK]);
                    let columns = self.values.get(start + row..).unwrap_or_default();
                    let parts = Parts { columns, rows };
                    let object = match native.hooks.join(py, &numbers, parts) {
                        Ok(Some(object)) => object,
                        declined => {
                            self.interrupts.defer(declined)?;
                            self.interrupts.resume_collector();
                            join_in_python(py, &kind, native, &numbers, parts)?
                        }
                    };
                    self.made.push(object);
                }
            }
        }
        self.replace(start).map(|()| true)
    }

    /// Fills `made`, which has room, from the values from `start` on: the parts of `rows` states.
    /// If the kind declines any, nothing has been made or charged.
    pub fn join_rows(
        &mut self,
        native: &Native,
        group: Option<Group>,
        rows: usize,
        start: usize,
        budget: &mut Budget,
    ) -> Result<bool> {
        let Some(columns) = parts(native, group, &self.values[start..]) else { return Ok(false) };
        let (py, mut charged, made, interrupts) =
            (self.py, *budget, &mut self.made, &self.interrupts);
        let is_joined = with_pause(native, interrupts, || {
            for row in 0..rows {
                interrupts.check(2 + native.shape.objects())?;
                let parts = Parts { columns: columns.get(row..).unwrap_or_default(), rows };
                match join_objects(py, native, parts, &mut charged, interrupts)? {
                    Some(object) => made.push(object),
                    None => return Ok(false),
                }
            }
            Ok(true)
        })?;
        if is_joined {
            *budget = charged;
        } else {
            self.made.clear();
        }
        Ok(is_joined)
    }

    /// If it has states of that form, and no reference can name the objects.
    fn kind_of(&mut self, objects: &Objects) -> Result<Option<Arc<Kind>>> {
        let name = self.reader.first_blob(objects.name, BlobKind::Str)?;
        let is_apt = |kind: &Arc<Kind>| {
            objects.visit.role != Role::Shared
                && kind.native().is_some_and(|native| native.shape.group == Some(objects.group))
        };
        Ok(self.native_kind((objects.flavor, name))?.filter(is_apt))
    }

    /// An error is left for the general way, which finds it again and has its path.
    #[inline]
    fn native_kind(&mut self, named: (Flavor, &[u8])) -> Result<Option<Arc<Kind>>> {
        let may_be_target = self.frame.header().references && named.0 != Flavor::Value;
        if may_be_target || named.0 == Flavor::Registered {
            return Ok(None);
        }
        let kind = self.kind(named, 0).map_err(PyErr::from);
        Ok(self.interrupts.defer(kind)?.flatten())
    }

    /// The first `count` parts, if they are columns of ints.
    fn number_columns(
        &self,
        objects: &Objects,
        count: usize,
    ) -> Option<SmallVec<[IntSlice<'a>; MAX_NUMBERS]>> {
        let load = |part: &treepack_format::Visit| match self.reader.column(part.span).ok()?.form {
            Form::Int(ints) => {
                ints.load(&self.reader, part.span.items()).ok().filter(|it| !it.is_u64())
            }
            _ => None,
        };
        objects.parts.get(..count)?.iter().map(load).collect()
    }
}

/// What follows the keys in `values`, if they and the `group` are those of the kind's states.
#[inline]
fn parts<'v, 'py>(
    native: &Native,
    group: Option<Group>,
    values: &'v [Object<'py>],
) -> Option<&'v [Object<'py>]> {
    let (keys, parts) = values.split_at_checked(native.shape.names.len())?;
    let is_same = |(key, name): (&Object, &Py<PyAny>)| raw::same_key(key, name.bind(key.py()));
    (native.shape.group == group && keys.iter().zip(&native.shape.names).all(is_same))
        .then_some(parts)
}

/// From parts that are all objects, the numbers too.
#[inline(always)]
fn join_objects<'py>(
    py: Python<'py>,
    native: &Native,
    mut parts: Parts<'_, 'py>,
    budget: &mut Budget,
    interrupts: &Interrupts,
) -> Result<Option<Object<'py>>> {
    let mut numbers = Numbers::default();
    for number in &mut numbers[..native.shape.numbers] {
        let Some(value) = raw::small_int(parts.get(0)) else { return Ok(None) };
        (*number, parts.columns) = (value, parts.columns.get(parts.rows..).unwrap_or_default());
    }
    if budget.charge(native.cost(parts)).is_err() {
        return Ok(None);
    }
    Ok(interrupts.defer(native.hooks.join(py, &numbers, parts))?.flatten())
}

#[inline(always)]
fn with_pause<T>(
    native: &Native,
    interrupts: &Interrupts,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    if native.shape.runs_python { interrupts.unpaused(work) } else { work() }
}

/// For a row that the native kind declined, whose numbers are no objects yet.
#[cold]
fn join_in_python<'py>(
    py: Python<'py>,
    kind: &Kind,
    native: &Native,
    numbers: &Numbers,
    parts: Parts<'_, 'py>,
) -> Result<Object<'py>> {
    let numbers = numbers[..native.shape.numbers].iter().map(|&it| raw::new_int(py, it, false));
    let objects = (0..native.shape.objects()).map(|part| Ok(parts.get(part).clone()));
    let state = numbers.chain(objects).collect::<PyResult<Vec<_>>>()?;
    let state = raw::new_tuple(py, &mut state.iter().cloned(), state.len())?;
    Ok(kind.apply(kind.join.bind(py), &[state], false)?()?)
}
