//! Builds the objects of native kinds.
//!
//! Where a frame stores the states in the kind's own shape, the objects are built straight from the
//! states' parts. Otherwise the functions here return `false` before they build anything. The walk
//! then builds the states like any other tuples or dicts, and `customs` passes them to
//! `join_states`. That happens for a class whose fields have changed, and for shared objects.

use std::sync::Arc;

use pyo3::prelude::*;
use smallvec::SmallVec;
use treepack_format::cost::Budget;
use treepack_format::grow::Grow;
use treepack_format::{BlobKind, Flavor, Form, Group, IntSlice, MAX_NUMBERS, Objects, Role, Visit};

use super::Decoder;
use crate::errors::{BoxedError, Result};
use crate::raw::{self, Object};
use crate::runtime::Interrupts;
use crate::types::{Kind, Native, Numbers, Runs, StateParts};

/// How many objects have their stored ints widened to `i64` at a time.
const BATCH: usize = 32;

impl<'a> Decoder<'a, '_> {
    /// How many of the objects' first parts are ints that [`Self::all_objects`] will read straight
    /// from the frame, such as the three of a `timedelta`. The walk skips those columns, and so
    /// makes no Python ints of them.
    pub fn numbers_of(&mut self, objects: &Objects) -> Result<usize> {
        if objects.flavor != Flavor::Value || objects.visit.span.count() == 1 {
            return Ok(0);
        }
        let Some(kind) = self.matching_kind(objects)? else { return Ok(0) };
        let count = kind.native().map_or(0, |native| native.shape.numbers);
        Ok(self.number_columns(objects, count).map_or(0, |_| count))
    }

    /// Builds `objects` from their parts, such as the fields of dataclasses, which the walk has
    /// left on top of `values`. The objects replace the parts there.
    pub fn all_objects(&mut self, objects: &Objects, budget: &mut Budget) -> Result<bool> {
        let Some(kind) = self.matching_kind(objects)? else { return Ok(false) };
        let Some(native) = kind.native() else { return Ok(false) };
        let (py, rows) = (self.py, objects.visit.span.count());
        let visited = &objects.parts[objects.unread..];
        let start = self.values.len() - visited.iter().map(|part| part.span.count()).sum::<usize>();
        self.reserve_made(rows)?;
        // After an error, the length of `made` tells which object failed.
        if objects.unread == 0 {
            let columns = matching_parts(native, Some(objects.group), &self.values[start..]);
            let Some(columns) = columns else { return Ok(false) };
            with_collector_for(native, &self.interrupts, || {
                for row in 0..rows {
                    self.interrupts.check(2 + native.shape.objects())?;
                    let parts =
                        StateParts { columns: columns.get(row..).unwrap_or_default(), rows };
                    self.made.push(native.join_parts(py, parts, budget)?);
                }
                Ok(())
            })?;
        } else {
            // These columns can differ from what `numbers_of` saw only if the frame was changed
            // meanwhile, which the walk then reports.
            let ints = self.number_columns(objects, objects.unread);
            let Some(ints) = ints.filter(|ints| ints.len() == native.shape.numbers) else {
                return Ok(false);
            };
            let mut batch = [[0; BATCH]; MAX_NUMBERS];
            for first in (0..rows).step_by(BATCH) {
                let count = BATCH.min(rows - first);
                self.interrupts.check(2 * count)?;
                for (column, widened) in ints.iter().zip(&mut batch) {
                    column.widen(first, &mut widened[..count]);
                }
                for row in first..first + count {
                    let numbers: Numbers = std::array::from_fn(|part| batch[part][row % BATCH]);
                    let columns = self.values.get(start + row..).unwrap_or_default();
                    let parts = StateParts { columns, rows };
                    self.made.push(native.converter.join(py, &numbers, parts)?);
                }
            }
        }
        self.replace(start).map(|()| true)
    }

    /// Builds an object from each of `ints` and pushes it on `values`, if the type is stored as one
    /// int, as `date` is. `name` is the byte offset in the frame of the type's name.
    pub fn join_ints(&mut self, name: usize, ints: &IntSlice) -> Result<bool> {
        let kind =
            self.kind((Flavor::Value, self.reader.first_blob(name, BlobKind::Str)?), name)?;
        let is_one_int =
            |native: &&Native| native.shape.numbers == 1 && native.shape.group.is_none();
        let native = kind.as_ref().and_then(|kind| kind.native()).filter(is_one_int);
        let Some(native) = native.filter(|_| !ints.is_u64()) else { return Ok(false) };
        self.leaf_start = Some(self.values.len());
        self.values.checked_reserve(ints.count)?;
        ints.try_for_each(|int| {
            self.values.push(native.converter.join(self.py, &[int], StateParts::single(&[]))?);
            Ok::<_, BoxedError>(self.interrupts.check(2)?)
        })?;
        self.leaf_start = None;
        Ok(true)
    }

    /// Pushes an object on `made` for each state in `values[start..]`. The caller has reserved the
    /// capacity.
    pub fn join_states(&mut self, native: &Native, start: usize, budget: &mut Budget) -> Result {
        if native.shape.group.is_some() {
            // A record may call the user's default factories.
            self.interrupts.resume_collector();
        }
        with_collector_for(native, &self.interrupts, || {
            for state in &self.values[start..] {
                self.interrupts.check(2 + native.shape.objects())?;
                self.made.push(native.join_state(state, budget)?);
            }
            Ok(())
        })
    }

    /// The kind of `objects`, if it is native and the stored states have the form that it expects,
    /// such as a tuple of nine for `datetime`.
    fn matching_kind(&mut self, objects: &Objects) -> Result<Option<Arc<Kind>>> {
        let name = self.reader.first_blob(objects.name, BlobKind::Str)?;
        if objects.visit.role == Role::Shared || !self.may_skip_states(objects.flavor) {
            return Ok(None);
        }
        let matches = |native: &Native| native.shape.group == Some(objects.group);
        let kind = self.kind((objects.flavor, name), objects.name)?;
        Ok(kind.filter(|kind| kind.native().is_some_and(matches)))
    }

    /// Whether objects of this flavor may bypass `customs`. They may not if a reference could point
    /// to them, since `customs` is what remembers those. Registered types are never native.
    #[inline]
    fn may_skip_states(&self, flavor: Flavor) -> bool {
        let may_be_referenced = self.frame.header().references && flavor != Flavor::Value;
        !may_be_referenced && flavor != Flavor::Registered
    }

    /// Loads the stored columns of the objects' first `count` parts, such as the years, months and
    /// days of datetimes. Returns `None` unless each holds only ints that fit in an `i64`.
    fn number_columns(
        &self,
        objects: &Objects,
        count: usize,
    ) -> Option<SmallVec<[IntSlice<'a>; MAX_NUMBERS]>> {
        let load = |part: &Visit| match self.reader.column(part.span).ok()?.form {
            Form::Int(ints) => {
                ints.load(&self.reader, part.span.items()).ok().filter(|ints| !ints.is_u64())
            }
            _ => None,
        };
        objects.parts.get(..count)?.iter().map(load).collect()
    }
}

/// `values` holds a record's stored field names, if any, and then the parts. Returns the parts, or
/// `None` if the names or `group` differ from the kind's, as when a class has gained a field.
#[inline]
fn matching_parts<'v, 'py>(
    native: &Native,
    group: Option<Group>,
    values: &'v [Object<'py>],
) -> Option<&'v [Object<'py>]> {
    let (keys, parts) = values.split_at_checked(native.shape.names.len())?;
    let is_same = |(key, name): (&Object, &Py<PyAny>)| raw::same_key(key, name.bind(key.py()));
    (native.shape.group == group && keys.iter().zip(&native.shape.names).all(is_same))
        .then_some(parts)
}

/// Calls `join`, with the garbage collector enabled for any Python code that the kind can run.
#[inline(always)]
pub(super) fn with_collector_for<T>(
    native: &Native,
    interrupts: &Interrupts,
    join: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let was_paused = native.join_runs != Runs::NoPython && interrupts.resume_collector();
    let result = join();
    if was_paused && native.join_runs == Runs::LibraryCode {
        interrupts.pause_collector();
    }
    result
}
