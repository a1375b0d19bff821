//! Sorting values from many frames into *classes*. The values of a class can be stored in one
//! column: for example, dicts with the same keys, or arrays with the same dtype and rank.

use foldhash::HashMap;

use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::{BlobKind, Column, Form, Ints, Kind, Reader, Result, Span, Value};

/// A span of items in one of the source frames.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SourceSpan {
    pub source: usize,
    pub span: Span,
}

/// A span of values that belongs to a class. Mixed and reference columns are already resolved.
#[derive(Debug, Clone, Copy)]
pub struct Member {
    pub items: SourceSpan,
    pub column: Column,
    /// For coded strings or bytes, the codes. `column` is then the column of words.
    pub codes: Option<Ints>,
    /// Whether this is a single custom object that a reference pointed to.
    pub is_target: bool,
}

#[derive(Default)]
pub struct Sorter {
    /// The signature of the current member. Two members are of one class if their signatures are
    /// equal.
    signature: Vec<u8>,
    /// The signature of the previous member, which is usually the same and saves a hash lookup.
    last: Vec<u8>,
    /// The spans that remain to be classified, each with how it was reached.
    pending: Vec<(Span, Via)>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Via {
    Link,
    Reference,
}

impl Sorter {
    /// Returns the members of each class and, if there are several classes, the class of each
    /// value.
    pub fn sort(
        &mut self,
        sources: &[(Reader, Span)],
        spans: &[SourceSpan],
        budget: &mut Budget,
        current_source: &mut usize,
    ) -> Result<(Vec<Vec<Member>>, Vec<usize>)> {
        let (mut classes, mut tags) = (Vec::<Vec<Member>>::new(), Vec::new());
        let (mut known, mut tag, mut values) = (HashMap::<Vec<u8>, usize>::default(), 0, 0);
        for &SourceSpan { source, span } in spans {
            *current_source = source;
            let (reader, mut next) = (&sources[source].0, Some((span, Via::Link)));
            while let Some((span, via)) = next.take().or_else(|| self.pending.pop()) {
                if span.count() == 0 {
                    continue;
                }
                budget.charge(
                    span.count().saturating_mul(8).saturating_add(size_of::<SourceSpan>()),
                )?;
                let (mut column, mut codes) = (reader.column(span)?, None);
                if let Form::Coded { words, codes: own_codes } = column.form {
                    // A few bytes of codes can stand for any number of items.
                    budget.charge(span.count().saturating_mul(size_of::<SourceSpan>()))?;
                    let words = reader.column(Span::new(words, 0..0))?;
                    if matches!(words.form, Form::Blobs(_)) {
                        (column, codes) = (words, Some(own_codes));
                    }
                }
                if matches!(
                    column.form,
                    Form::Mixed(_) | Form::Coded { .. } | Form::Reference { .. } | Form::Row(_)
                ) {
                    self.follow(reader, &column, span, budget)?;
                    continue;
                }
                let is_target = via == Via::Reference && matches!(column.form, Form::Custom { .. });
                let member =
                    Member { items: SourceSpan { source, span }, column, codes, is_target };
                self.signature.clear();
                signature(reader, &member, &mut self.signature, budget)?;
                if classes.is_empty() {
                    classes.push(Vec::new());
                    classes[0].checked_reserve(spans.len())?;
                    std::mem::swap(&mut self.signature, &mut self.last);
                } else if self.signature != self.last {
                    known.try_reserve(2).map_err(no_memory)?;
                    if known.is_empty() {
                        known.insert(grow::collect(self.last.iter().copied())?, 0);
                        tags = grow::filled(0, values)?;
                    }
                    let signature = grow::collect(self.signature.iter().copied())?;
                    tag = *known.entry(signature).or_insert(classes.len());
                    if tag == classes.len() {
                        classes.add(Vec::new())?;
                    }
                    std::mem::swap(&mut self.signature, &mut self.last);
                }
                classes[tag].add(member)?;
                values += span.count();
                if classes.len() > 1 {
                    tags.checked_reserve(span.count())?;
                    tags.resize(values, tag);
                }
            }
        }
        Ok((classes, tags))
    }

    /// Resolves `span` of a mixed, coded or reference column. Pushes the results onto `pending` in
    /// reverse, so that they are popped in order.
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
                .try_for_each(|code| pending.add((Span::item(*words, code as usize), Via::Link)))?,
            Form::Row(row) => {
                row.pick(reader, span.items(), budget, |item| pending.add((item, Via::Link)))?;
            }
            _ => column.for_each_child(reader, span.items(), budget, |target, _| {
                pending.add((target, Via::Reference))
            })?,
        }
        self.pending[start..].reverse();
        Ok(())
    }
}

/// Appends the bytes that identify the class of `member`.
#[inline]
fn signature(
    reader: &Reader,
    member: &Member,
    out: &mut Vec<u8>,
    budget: &mut Budget,
) -> Result<()> {
    match &member.column.form {
        _ if member.is_target => out.push(0),
        Form::Bool(_) => out.push(1),
        Form::Int(ints) => {
            let ints = ints.load(reader, member.items.span.items())?;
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
                None => push_field(out, 0, description, budget)?,
            }
            if let Some(axes) = style.axes {
                out.extend(axes.order(style.rank.into()).map(|axis| axis as u8));
            }
        }
        Form::Sequence { kind, .. } => out.extend([6, *kind as u8]),
        Form::Tuple(links) => push_field(out, 7, &links.count.to_le_bytes(), budget)?,
        Form::Map { .. } => out.push(8),
        Form::Custom { flavor, name, .. } => {
            out.push(9);
            push_field(out, *flavor as u8, reader.first_blob(*name, BlobKind::Str)?, budget)?;
        }
        Form::Record(links) => {
            out.push(10);
            links.for_each(reader, links.count / 2, budget, |_, key, budget| {
                let key = SourceSpan { span: Span::item(key, 0), ..member.items };
                key_signature(reader, key, out, budget)
            })?;
        }
        Form::None
        | Form::Coded { .. }
        | Form::Mixed(_)
        | Form::Reference { .. }
        | Form::Row(_) => out.push(11),
    }
    Ok(())
}

/// Appends the bytes that identify a dict's key.
#[inline]
pub fn key_signature(
    reader: &Reader,
    key: SourceSpan,
    out: &mut Vec<u8>,
    budget: &mut Budget,
) -> Result<()> {
    let Span { column, start, .. } = key.span;
    if start == 0
        && let Ok(name) = reader.first_blob(column, BlobKind::Str)
    {
        return push_field(out, BlobKind::Str as u8, name, budget);
    }
    match Value::at(*reader, key.span)?.kind()? {
        Kind::Blob(kind, name) => push_field(out, kind as u8, name, budget),
        Kind::Int(number) => push_field(out, 0, &number.to_le_bytes(), budget),
        // Other keys are not compared by value, so identify the key by where it is stored.
        _ => {
            let place = [key.source, column, start].map(usize::to_le_bytes);
            push_field(out, 1, place.as_flattened(), budget)
        }
    }
}

/// Appends `bytes` with a kind and a length, so that different signatures cannot run together.
#[inline]
fn push_field(out: &mut Vec<u8>, kind: u8, bytes: &[u8], budget: &mut Budget) -> Result<()> {
    budget.charge(bytes.len() + 9)?;
    out.checked_reserve(bytes.len() + 9)?;
    out.push(kind);
    out.extend_from_slice(&bytes.len().to_le_bytes());
    out.extend_from_slice(bytes);
    Ok(())
}
