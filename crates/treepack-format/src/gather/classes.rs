//! Sorting values from many frames into classes, each of which can be one column.

use foldhash::HashMap;

use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::{BlobKind, Column, Form, Kind, Reader, Result, Span, Value};

/// Some adjacent items of a column in one of the sources.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Run {
    pub source: usize,
    pub span: Span,
}

/// A run that is not in a coded, a mixed or a reference column.
#[derive(Debug, Clone, Copy)]
pub struct Part {
    pub run: Run,
    pub column: Column,
    /// It is a word of a coded column, and so may be met many times.
    pub is_word: bool,
    /// It is one custom object that a reference named.
    pub is_target: bool,
}

#[derive(Default)]
pub struct Sorter {
    /// What the values of a class have in common: of the part in hand, and of the one before.
    mark: Vec<u8>,
    last: Vec<u8>,
    /// Spans yet to be followed, each with the form that led to it, if that matters.
    pending: Vec<(Span, Via)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Link,
    Code,
    Reference,
}

impl Sorter {
    /// The parts of each class and, if there are several, the class of each value.
    pub fn sort(
        &mut self,
        sources: &[(Reader, Span)],
        runs: &[Run],
        budget: &mut Budget,
        reading: &mut usize,
    ) -> Result<(Vec<Vec<Part>>, Vec<usize>)> {
        let (mut classes, mut tags) = (Vec::<Vec<Part>>::new(), Vec::new());
        let (mut known, mut tag, mut values) = (HashMap::<Vec<u8>, usize>::default(), 0, 0);
        for &Run { source, span } in runs {
            *reading = source;
            let (reader, mut next) = (&sources[source].0, Some((span, Via::Link)));
            while let Some((span, via)) = next.take().or_else(|| self.pending.pop()) {
                if span.count() == 0 {
                    continue;
                }
                budget.charge(span.count().saturating_mul(8).saturating_add(size_of::<Run>()))?;
                let column = reader.column(span)?;
                if matches!(
                    column.form,
                    Form::Mixed(_) | Form::Coded { .. } | Form::Reference { .. }
                ) {
                    self.follow(reader, &column, span, budget)?;
                    continue;
                }
                let is_target = via == Via::Reference && matches!(column.form, Form::Custom { .. });
                let part = Part {
                    run: Run { source, span },
                    column,
                    is_word: via == Via::Code,
                    is_target,
                };
                self.mark.clear();
                mark(reader, &part, &mut self.mark, budget)?;
                if classes.is_empty() {
                    classes.push(Vec::new());
                    classes[0].checked_reserve(runs.len())?;
                    std::mem::swap(&mut self.mark, &mut self.last);
                } else if self.mark != self.last {
                    known.try_reserve(2).map_err(no_memory)?;
                    if known.is_empty() {
                        known.insert(grow::collect(self.last.iter().copied())?, 0);
                        tags = grow::filled(0, values)?;
                    }
                    let mark = grow::collect(self.mark.iter().copied())?;
                    tag = *known.entry(mark).or_insert(classes.len());
                    if tag == classes.len() {
                        classes.add(Vec::new())?;
                    }
                    std::mem::swap(&mut self.mark, &mut self.last);
                }
                classes[tag].add(part)?;
                values += span.count();
                if classes.len() > 1 {
                    tags.checked_reserve(span.count())?;
                    tags.resize(values, tag);
                }
            }
        }
        Ok((classes, tags))
    }

    /// Pushes what the items stand for, so that the first is on top.
    #[inline(never)]
    fn follow(
        &mut self,
        reader: &Reader,
        column: &Column,
        span: Span,
        budget: &mut Budget,
    ) -> Result<()> {
        let (start, pending) = (self.pending.len(), &mut self.pending);
        match &column.form {
            Form::Mixed(mixed) => mixed.pick(reader, span.items(), budget, |item| {
                match pending[start..].last_mut() {
                    Some((last, _)) if (last.column, last.end) == (item.column, item.start) => {
                        last.end = item.end;
                    }
                    _ => pending.add((item, Via::Link))?,
                }
                Ok(())
            })?,
            Form::Coded { words, codes } => codes
                .load(reader, span.items())?
                .try_for_each(|code| pending.add((Span::item(*words, code as usize), Via::Code)))?,
            _ => column.for_each_child(reader, span.items(), budget, |target, _| {
                pending.add((target, Via::Reference))
            })?,
        }
        self.pending[start..].reverse();
        Ok(())
    }
}

/// Writes what tells the class of `part` from every other.
#[inline]
fn mark(reader: &Reader, part: &Part, out: &mut Vec<u8>, budget: &mut Budget) -> Result<()> {
    match &part.column.form {
        _ if part.is_target => out.push(0),
        Form::Bool(_) => out.push(1),
        Form::Int(ints) => {
            let ints = ints.load(reader, part.run.span.items())?;
            out.extend([2, (ints.is_u64() && ints.bounds().0 < 0).into()]);
        }
        Form::Float { .. } => out.push(3),
        Form::Blobs(blobs) => out.extend([4, blobs.kind as u8]),
        Form::Arrays(arrays) => {
            let (style, description) = (arrays.style, arrays.description(reader)?);
            out.extend([
                5,
                style.library.0,
                style.flags,
                style.rank,
                style.device.is_some().into(),
            ]);
            out.extend(style.device.unwrap_or(0).to_le_bytes());
            match arrays.plain_dtype() {
                Some(plain) => out.push(plain.code()),
                None => mark_bytes(out, 0, description, budget)?,
            }
            if let Some(axes) = style.axes {
                out.extend(axes.order(style.rank.into()).map(|axis| axis as u8));
            }
        }
        Form::Sequence { kind, .. } => out.extend([6, *kind as u8]),
        Form::Tuple(links) => mark_bytes(out, 7, &links.count.to_le_bytes(), budget)?,
        Form::Map { .. } => out.push(8),
        Form::Custom { flavor, name, .. } => {
            out.push(9);
            mark_bytes(out, *flavor as u8, reader.first_blob(*name, BlobKind::Str)?, budget)?;
        }
        Form::Record(links) => {
            out.push(10);
            for key in links.iter(reader).take(links.count / 2) {
                mark_key(reader, Run { span: Span::item(key?, 0), ..part.run }, out, budget)?;
            }
        }
        Form::None | Form::Coded { .. } | Form::Mixed(_) | Form::Reference { .. } => out.push(11),
    }
    Ok(())
}

/// Writes what tells the one item of `key` from every other key.
#[inline]
pub fn mark_key(reader: &Reader, key: Run, out: &mut Vec<u8>, budget: &mut Budget) -> Result<()> {
    let Span { column, start, .. } = key.span;
    if start == 0
        && let Ok(name) = reader.first_blob(column, BlobKind::Str)
    {
        return mark_bytes(out, BlobKind::Str as u8, name, budget);
    }
    match Value::at(*reader, key.span)?.kind()? {
        Kind::Blob(kind, name) => mark_bytes(out, kind as u8, name, budget),
        Kind::Int(number) => mark_bytes(out, 0, &number.to_le_bytes(), budget),
        // Any other key is known to equal only itself.
        _ => {
            let place = [key.source, column, start].map(usize::to_le_bytes);
            mark_bytes(out, 1, place.as_flattened(), budget)
        }
    }
}

#[inline]
fn mark_bytes(out: &mut Vec<u8>, kind: u8, bytes: &[u8], budget: &mut Budget) -> Result<()> {
    budget.charge(bytes.len() + 9)?;
    out.checked_reserve(bytes.len() + 9)?;
    out.push(kind);
    out.extend_from_slice(&bytes.len().to_le_bytes());
    out.extend_from_slice(bytes);
    Ok(())
}
