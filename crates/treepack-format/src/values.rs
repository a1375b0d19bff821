//! Many values of a frame at once, as runs of the items of columns.

use foldhash::HashMap;

use crate::cost::{Budget, SLOT};
use crate::grow::{self, Grow, NoMemory, no_memory};
use crate::{Column, Error, Form, Reader, Result, Span};

/// Some values in order, none of which has been read: the items of a list, a slice, or a column.
#[derive(Debug, Clone)]
pub struct Values {
    spans: Vec<Span>,
    /// How many values there are up to the end of each span.
    ends: Vec<usize>,
}

/// What the row of this number lacks, for there to be a column.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lack {
    /// It is no dict or record.
    Record(usize),
    Key(usize),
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

    /// `count` of them, from `start` on and `step` apart, or as many as there are.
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

    /// Calls `each` on runs of the values, in order, none in a mixed or reference column. If it
    /// returns a span, that is visited in place of the run. `progress` is as for [`crate::verify`].
    pub fn for_each_run<E: From<Error> + From<NoMemory>>(
        &self,
        reader: &Reader,
        budget: &mut Budget,
        progress: impl Fn(usize) -> Result<(), E>,
        mut each: impl FnMut(&Column, Span, &mut Budget) -> Result<Option<Span>, E>,
    ) -> Result<(), E> {
        const AT_ONCE: usize = 4096;
        let (mut pending, mut runs) =
            (grow::collect(self.spans.iter().rev().copied())?, Vec::new());
        while let Some(mut span) = pending.pop() {
            let column = reader.column(span)?;
            let is_direct = !matches!(column.form, Form::Mixed(_) | Form::Reference { .. });
            if !is_direct && span.count() > AT_ONCE {
                pending.push(Span { start: span.start + AT_ONCE, ..span });
                span.end = span.start + AT_ONCE;
            }
            let steps = if is_direct { 1 } else { span.count() };
            budget.charge(steps * SLOT)?;
            progress(4 * steps)?;
            match &column.form {
                Form::Mixed(mixed) => {
                    mixed.pick(reader, span.items(), budget, |item| extend(&mut runs, item))?;
                }
                Form::Reference { .. } => {
                    column.for_each_child(reader, span.items(), budget, |it, _| {
                        extend(&mut runs, it)
                    })?;
                }
                _ => runs.extend(each(&column, span, budget)?),
            }
            pending.room(runs.len())?;
            pending.extend(runs.drain(..).rev());
        }
        Ok(())
    }

    /// What each of them has under one key. `matches` says which of some keys are that one.
    pub fn field<E: From<Error> + From<NoMemory>>(
        &self,
        reader: &Reader,
        progress: impl Fn(usize) -> Result<(), E>,
        mut matches: impl FnMut(&Self, &mut Budget) -> Result<Vec<bool>, E>,
    ) -> Result<Result<Self, Lack>, E> {
        let (mut found, mut rows, mut lack) = (Vec::new(), 0, None);
        // For each record column so far, its column of values under the key.
        let mut known: HashMap<usize, Option<usize>> = HashMap::default();
        let place = |matches: &[bool]| matches.iter().position(|&is_match| is_match);
        self.for_each_run(reader, &mut reader.budget(), progress, |column, span, budget| {
            match &column.form {
                _ if lack.is_some() => {}
                Form::Record(links) => {
                    if !known.contains_key(&column.position) {
                        let mut keys = column.children(reader, span.items(), budget)?;
                        let values = grow::collect(keys.drain(links.count / 2..))?;
                        let place = place(&matches(&Self::new(keys)?, budget)?);
                        known.try_reserve(1).map_err(no_memory)?;
                        known.insert(column.position, place.map(|place| values[place].column));
                    }
                    match known[&column.position] {
                        Some(values) => extend(&mut found, Span { column: values, ..span })?,
                        None => lack = Some(Lack::Key(rows)),
                    }
                }
                Form::Map { keys, values, offsets } => {
                    let ranges = offsets.load(reader, span.items())?;
                    let entries = ranges.extent.clone();
                    let matches =
                        matches(&Self::new(vec![Span::new(*keys, entries.clone())])?, budget)?;
                    for (range, row) in ranges.zip(rows..) {
                        let range = range?;
                        let Some(place) = place(&matches[range.clone()]) else {
                            lack = Some(Lack::Key(row));
                            break;
                        };
                        extend(
                            &mut found,
                            Span::item(*values, entries.start + range.start + place),
                        )?;
                    }
                }
                _ => match column.content(reader)? {
                    Some(content) => return Ok(Some(Span { column: content, ..span })),
                    None => lack = Some(Lack::Record(rows)),
                },
            }
            rows += span.count();
            Ok(None)
        })?;
        Ok(lack.map_or(Ok(Self::new(found)?), Err))
    }
}

/// Appends `span`, as part of the last one if it goes on from that.
fn extend(spans: &mut Vec<Span>, span: Span) -> Result<(), NoMemory> {
    match spans.last_mut() {
        Some(last) if last.column == span.column && last.end == span.start => last.end = span.end,
        _ => spans.add(span)?,
    }
    Ok(())
}
