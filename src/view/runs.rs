//! Seeing through the storage form: which items of which columns some values really are.

use std::collections::hash_map::Entry;

use pyo3::exceptions::{PyKeyError, PyTypeError};
use pyo3::prelude::*;
use treepack_format::cost::Budget;
use treepack_format::grow::{self, Grow, NoMemory};
use treepack_format::{BlobKind, Column, Flavor, Form, Reader, Result, Span};

use crate::errors::{Done, out_of_memory, tolerate};
use crate::key_work;
use crate::raw::{Object, Pulse};
use crate::unpack::{Frame, Options, unpack_spans};

/// What following one item or one link costs. No more than a full read charges for either.
pub const STEP: usize = 16;

/// Calls `each` on runs of the items of `spans`, in order, none in a mixed or reference column.
/// If it returns a span, that is visited in place of the run.
pub fn for_each_run(
    py: Python,
    reader: &Reader,
    spans: &[Span],
    budget: &mut Budget,
    mut each: impl FnMut(&Column, Span, &mut Budget) -> Done<Option<Span>>,
) -> Done {
    let mut pending = grow::collect(spans.iter().rev().copied().filter(|span| span.count() > 0))?;
    let (mut runs, pulse) = (Vec::new(), Pulse::new(py));
    while let Some(span) = pending.pop() {
        let column = reader.column(span)?;
        match &column.form {
            Form::Mixed(mixed) => {
                budget.charge(span.count().saturating_mul(STEP))?;
                for part in pulse.parts(span.items()) {
                    mixed.pick(reader, part?, budget, |item| extend(&mut runs, item))?;
                }
            }
            Form::Reference { positions, indices } => {
                budget.charge(span.count().saturating_mul(STEP))?;
                for index in span.items() {
                    pulse.tick(1)?;
                    extend(&mut runs, reader.target(column.position, positions, indices, index)?)?;
                }
            }
            _ => {
                budget.charge(STEP)?;
                pulse.tick(4)?;
                runs.extend(each(&column, span, budget)?);
            }
        }
        pending.room(runs.len())?;
        pending.extend(runs.drain(..).rev());
    }
    Ok(())
}

/// Appends `span`, as part of the last one if it goes on from that.
fn extend(spans: &mut Vec<Span>, span: Span) -> Result<(), NoMemory> {
    match spans.last_mut() {
        Some(last) if last.column == span.column && last.end == span.start => last.end = span.end,
        _ => spans.add(span)?,
    }
    Ok(())
}

/// The column of the content, if `column` holds records or containers that a view opens.
fn content(reader: &Reader, column: &Column) -> Result<Option<usize>> {
    let Form::Custom { flavor, name, state, .. } = column.form else { return Ok(None) };
    let is_leaf = || {
        reader
            .first_blob(name, BlobKind::Str)
            .map(|name| matches!(name, b"Ragged" | b"numpy.objects"))
    };
    Ok((flavor.has_fields() || (flavor == Flavor::Container && !is_leaf()?)).then_some(state))
}

/// The keys, if it has any, and the values of a container.
pub type Parts = (Option<Vec<Span>>, Vec<Span>);

/// The parts of the one item of `span`, or `None` if it is a leaf.
pub fn parts(py: Python, frame: &Frame, span: Span) -> Done<Option<Parts>> {
    let (reader, mut parts) = (&frame.reader(), None);
    for_each_run(py, reader, &[span], &mut frame.budget(None), |column, span, budget| {
        let items = span.items();
        let mut fields = |links: &treepack_format::Links| {
            budget.charge(links.count.saturating_mul(4 * STEP))?;
            links.load(reader)
        };
        let row = |columns: &[usize]| {
            grow::collect(columns.iter().map(|&column| Span::new(column, span.items())))
        };
        parts = match &column.form {
            Form::Sequence { inner, offsets, .. } => {
                Some((None, vec![Span::new(*inner, offsets.load(reader, items)?.extent)]))
            }
            Form::Tuple(links) => Some((None, row(&fields(links)?)?)),
            Form::Record(links) => {
                let columns = fields(links)?;
                let (keys, values) = columns.split_at(links.count / 2);
                Some((
                    Some(grow::collect(keys.iter().map(|&key| Span::item(key, 0)))?),
                    row(values)?,
                ))
            }
            Form::Map { keys, values, offsets } => {
                let entries = offsets.load(reader, items)?.extent;
                Some((
                    Some(vec![Span::new(*keys, entries.clone())]),
                    vec![Span::new(*values, entries)],
                ))
            }
            _ => return Ok(content(reader, column)?.map(|state| Span::new(state, items))),
        };
        Ok(None)
    })?;
    // A length is only worth reporting if the items are there.
    for span in parts.iter().flat_map(|(_, values): &Parts| values).filter(|span| span.count() > 1)
    {
        reader.column(*span)?;
    }
    Ok(parts)
}

/// The value under `key` of every item of `spans`.
pub fn field(frame: &Frame, spans: &[Span], key: &Object) -> Done<Vec<Span>> {
    let (py, reader, options) = (key.py(), &frame.reader(), Options::viewing());
    let (mut found, mut rows) = (Vec::new(), 0);
    let (hash, pulse) = (key.hash()?, Pulse::new(py));
    let mut known = foldhash::HashMap::default();
    let index_among = |keys: &[Object], row: usize, budget: &mut Budget| {
        key_work::charge(keys, 1, budget, &pulse)?;
        pulse.tick(keys.len())?;
        for (index, candidate) in keys.iter().enumerate() {
            if tolerate(py, candidate.hash())? == Some(hash) && candidate.eq(key)? {
                return Ok(index);
            }
        }
        let error = PyKeyError::new_err((key.clone().unbind(),));
        error.add_note(py, format!("row {row} does not have it"))?;
        Err(error)
    };
    for_each_run(py, reader, spans, &mut frame.budget(None), |column, span, budget| {
        match &column.form {
            Form::Record(links) => {
                known.try_reserve(1).map_err(out_of_memory)?;
                if let Entry::Vacant(room) = known.entry(column.position) {
                    budget.charge(links.count.saturating_mul(4 * STEP))?;
                    let columns = links.load(reader)?;
                    let (keys, values) = columns.split_at(links.count / 2);
                    let keys = grow::collect(keys.iter().map(|&key| Span::item(key, 0)))?;
                    let keys = unpack_spans(py, frame, &keys, &options, budget)?;
                    room.insert(values[index_among(&keys, rows, budget)?]);
                }
                extend(&mut found, Span::new(known[&column.position], span.items()))?;
            }
            Form::Map { keys, values, offsets } => {
                let ranges = offsets.load(reader, span.items())?;
                let first = ranges.extent.start;
                let keys = unpack_spans(
                    py,
                    frame,
                    &[Span::new(*keys, ranges.extent.clone())],
                    &options,
                    budget,
                )?;
                for (range, row) in ranges.zip(rows..) {
                    let range = range?;
                    extend(
                        &mut found,
                        Span::item(
                            *values,
                            first + range.start + index_among(&keys[range], row, budget)?,
                        ),
                    )?;
                }
            }
            _ => {
                let state = content(reader, column)?;
                let state = state.ok_or_else(|| {
                    PyTypeError::new_err(format!("row {rows} is not a dict or a record"))
                })?;
                return Ok(Some(Span::new(state, span.items())));
            }
        }
        rows += span.count();
        Ok(None)
    })?;
    Ok(found)
}
