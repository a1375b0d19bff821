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
pub enum Missing {
    /// It is no dict or record.
    Record(usize),
    /// With the number of the key, among those asked for.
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
            pending.checked_reserve(runs.len())?;
            pending.extend(runs.drain(..).rev());
        }
        Ok(())
    }

    /// What each of them has under each of `count` keys, found in one pass. `identify` says which of
    /// those keys each of some stored keys is, if any.
    pub fn fields<E: From<Error> + From<NoMemory>>(
        &self,
        reader: &Reader,
        count: usize,
        progress: impl Fn(usize) -> Result<(), E>,
        mut identify: impl FnMut(&Self, &mut Budget) -> Result<Vec<Option<usize>>, E>,
    ) -> Result<Result<Vec<Self>, Missing>, E> {
        let (mut found, mut rows, mut lack) = (grow::filled(Vec::new(), count)?, 0, None);
        // For each record column so far, its column of values under each key.
        let mut known: HashMap<usize, Vec<usize>> = HashMap::default();
        let mut places = grow::filled(None, count)?;
        self.for_each_run(reader, &mut reader.budget(), &progress, |column, span, budget| {
            match &column.form {
                _ if lack.is_some() => {}
                Form::Record(links) => {
                    if !known.contains_key(&column.position) {
                        let mut keys = column.children(reader, span.items(), budget)?;
                        let values = grow::collect(keys.drain(links.count / 2..))?;
                        if let Some(key) =
                            locate(&identify(&Self::new(keys)?, budget)?, &mut places)
                        {
                            lack = Some(Missing::Key(rows, key));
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
                            lack = Some(Missing::Key(row, key));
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
                    None => lack = Some(Missing::Record(rows)),
                },
            }
            rows += span.count();
            Ok(None)
        })?;
        Ok(lack.map_or(Ok(grow::try_collect(found.into_iter().map(Self::new))?), Err))
    }
}

/// Sets the place of each wanted key among a row's. Returns the first key that the row lacks.
fn locate(identities: &[Option<usize>], places: &mut [Option<usize>]) -> Option<usize> {
    places.fill(None);
    for (place, key) in identities.iter().enumerate() {
        if let Some(slot) = key.and_then(|key| places.get_mut(key)) {
            slot.get_or_insert(place);
        }
    }
    places.iter().position(Option::is_none)
}

/// Appends `span`, as part of the last one if it goes on from that.
fn extend(spans: &mut Vec<Span>, span: Span) -> Result<(), NoMemory> {
    match spans.last_mut() {
        Some(last) if last.column == span.column && last.end == span.start => last.end = span.end,
        _ => spans.add(span)?,
    }
    Ok(())
}
