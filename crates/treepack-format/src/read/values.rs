//! A lazy sequence of values, represented as spans of columns.

use foldhash::HashMap;

use crate::cost::{Budget, SLOT};
use crate::grow::{self, Grow, NoMemory, no_memory};
use crate::{Column, Error, Form, Reader, Result, Span};

/// A sequence of values that have not been read, such as the items of a list, a slice, or one field
/// of many rows.
#[derive(Debug, Clone)]
pub struct Values {
    spans: Vec<Span>,
    /// The running total of the spans' lengths.
    ends: Vec<usize>,
}

/// Why a field cannot be read from every row.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Missing {
    /// The row with this index is not a dict or a record.
    Record(usize),
    /// A row lacks a key. Holds the index of the row, and the index of the key among those
    /// requested.
    Key(usize, usize),
}

impl Values {
    pub fn new(mut spans: Vec<Span>) -> Result<Self> {
        spans.retain(|span| span.count() > 0);
        let ends = spans.iter().scan(0_usize, |end, span| {
            *end = end.saturating_add(span.count());
            Some(*end)
        });
        Ok(Self { ends: grow::collect(ends)?, spans })
    }

    pub fn len(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    pub fn item(&self, index: usize) -> Option<Span> {
        let at = self.ends.partition_point(|&end| end <= index);
        self.spans.get(at).map(|span| Span::item(span.column, span.end - (self.ends[at] - index)))
    }

    /// A slice of at most `count` values, which begins at `start` and advances by `step`.
    pub fn select(&self, reader: &Reader, start: usize, step: isize, count: usize) -> Result<Self> {
        if step != 1 {
            reader.budget().charge(count.saturating_mul(SLOT))?;
            let index = |taken: usize| start.wrapping_add_signed(step.wrapping_mul(taken as isize));
            return Self::new(grow::collect(
                (0..count).map_while(|taken| self.item(index(taken))),
            )?);
        }
        let clip = |(span, &end): (&Span, &usize)| {
            let first = end - span.count();
            let at = |index: usize| span.start + (index.clamp(first, end) - first);
            Span::new(span.column, at(start)..at(start.saturating_add(count)))
        };
        Self::new(grow::collect(self.spans.iter().zip(&self.ends).map(clip))?)
    }

    /// Calls `each` on consecutive spans of the values, with mixed and reference columns resolved.
    /// If `each` returns a span, that span is visited next, in place of the one it was given.
    /// `progress` works as in [`crate::verify()`].
    pub fn for_each_span<E: From<Error> + From<NoMemory>>(
        &self,
        reader: &Reader,
        budget: &mut Budget,
        progress: impl Fn(usize) -> Result<(), E>,
        mut each: impl FnMut(&Column, Span, &mut Budget) -> Result<Option<Span>, E>,
    ) -> Result<(), E> {
        const CHUNK: usize = 4096;
        let (mut pending, mut resolved) =
            (grow::collect(self.spans.iter().rev().copied())?, Vec::new());
        while let Some(mut span) = pending.pop() {
            let column = reader.column(span)?;
            let is_direct =
                !matches!(column.form, Form::Mixed(_) | Form::Reference { .. } | Form::Row(_));
            // A row is not split, because each chunk would skip all the values before it.
            if !is_direct && !matches!(column.form, Form::Row(_)) && span.count() > CHUNK {
                pending.push(Span { start: span.start + CHUNK, ..span });
                span.end = span.start + CHUNK;
            }
            let steps = if is_direct { 1 } else { span.count() };
            budget.charge(steps * SLOT)?;
            progress(4 * steps)?;
            match &column.form {
                Form::Mixed(mixed) => {
                    mixed.pick(reader, span.items(), budget, |item| extend(&mut resolved, item))?;
                }
                Form::Reference { .. } | Form::Row(_) => {
                    column.for_each_child(reader, span.items(), budget, |target, _| {
                        extend(&mut resolved, target)
                    })?;
                }
                _ => resolved.extend(each(&column, span, budget)?),
            }
            pending.checked_reserve(resolved.len())?;
            pending.extend(resolved.drain(..).rev());
        }
        Ok(())
    }

    /// Treats the values as rows, and finds `count` fields of every row in one pass. `identify`
    /// maps each of some stored keys to its index among the requested keys, or to `None` if it was
    /// not requested.
    pub fn fields<E: From<Error> + From<NoMemory>>(
        &self,
        reader: &Reader,
        count: usize,
        progress: impl Fn(usize) -> Result<(), E>,
        mut identify: impl FnMut(&Self, &mut Budget) -> Result<Vec<Option<usize>>, E>,
    ) -> Result<Result<Vec<Self>, Missing>, E> {
        let (mut found, mut rows, mut missing) = (grow::filled(Vec::new(), count)?, 0, None);
        // Maps the position of each record column seen so far to its value column for each
        // requested key.
        let mut known: HashMap<usize, Vec<usize>> = HashMap::default();
        let mut places = grow::filled(None, count)?;
        self.for_each_span(reader, &mut reader.budget(), &progress, |column, span, budget| {
            match &column.form {
                _ if missing.is_some() => {}
                Form::Record(links) => {
                    if !known.contains_key(&column.position) {
                        let mut keys = column.children(reader, span.items(), budget)?;
                        let values = grow::collect(keys.drain(links.count / 2..))?;
                        if let Some(key) =
                            locate(&identify(&Self::new(keys)?, budget)?, &mut places)
                        {
                            missing = Some(Missing::Key(rows, key));
                            return Ok(None);
                        }
                        let columns = places.iter().flatten().map(|&place| values[place].column);
                        known.try_reserve(1).map_err(no_memory)?;
                        known.insert(column.position, grow::collect(columns)?);
                    }
                    progress(count)?;
                    for (spans, &column) in found.iter_mut().zip(&known[&column.position]) {
                        extend(spans, Span { column, ..span })?;
                    }
                }
                Form::Map { keys, values, offsets } => {
                    let ranges = offsets.load(reader, span.items())?;
                    let entries = ranges.extent.clone();
                    let identities =
                        identify(&Self::new(vec![Span::new(*keys, entries.clone())])?, budget)?;
                    for (range, row) in ranges.zip(rows..) {
                        let range = range?;
                        if let Some(key) = locate(&identities[range.clone()], &mut places) {
                            missing = Some(Missing::Key(row, key));
                            break;
                        }
                        for (spans, place) in found.iter_mut().zip(places.iter().flatten()) {
                            extend(
                                spans,
                                Span::item(*values, entries.start + range.start + place),
                            )?;
                        }
                    }
                }
                _ => match column.content(reader)? {
                    Some(content) => return Ok(Some(Span { column: content, ..span })),
                    None => missing = Some(Missing::Record(rows)),
                },
            }
            rows += span.count();
            Ok(None)
        })?;
        Ok(missing.map_or(Ok(grow::try_collect(found.into_iter().map(Self::new))?), Err))
    }
}

/// Sets `places[key]` to the index of each requested key among a row's keys. Returns the first
/// requested key that the row lacks.
fn locate(identities: &[Option<usize>], places: &mut [Option<usize>]) -> Option<usize> {
    places.fill(None);
    for (place, key) in identities.iter().enumerate() {
        if let Some(slot) = key.and_then(|key| places.get_mut(key)) {
            slot.get_or_insert(place);
        }
    }
    places.iter().position(Option::is_none)
}

/// Appends `span`, and merges it with the last span if the two are adjacent.
fn extend(spans: &mut Vec<Span>, span: Span) -> Result<(), NoMemory> {
    match spans.last_mut() {
        Some(last) if last.column == span.column && last.end == span.start => last.end = span.end,
        _ => spans.add(span)?,
    }
    Ok(())
}
