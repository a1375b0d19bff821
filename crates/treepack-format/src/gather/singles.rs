//! A short cut for one item from each of many like columns, which is what a batch of rows is.
//!
//! It writes nothing until it has read all. At anything unusual or wrong it declines, and the
//! general way does the work or finds the error.

use std::ops::Range;

use super::classes::SourceSpan;
use super::gathered::{BorrowedArray, prefetch};
use super::leaves::{Leaves, running_totals};
use crate::cost::Budget;
use crate::grow::{self, Grow};
use crate::layout::terms::kind;
use crate::read::arrays::{BUFFER_ALIGNMENT, STACKED};
use crate::read::fields::Fields;
use crate::{ArrayLayout, BlobKind, DtypeField, Extensions, Form, HEADER_SIZE, Reader, Span};

/// One item, and the fields of its column.
struct Item<'a> {
    fields: Fields<'a>,
    count: usize,
    index: usize,
    /// Whether the item is a word that a coded column led to.
    is_word: bool,
}

pub struct Singles<'s, 'a> {
    sources: &'s [(Reader<'a>, Span)],
    spans: &'s [SourceSpan],
    kind: u8,
}

impl<'s, 'a> Singles<'s, 'a> {
    pub fn new(sources: &'s [(Reader<'a>, Span)], spans: &'s [SourceSpan]) -> Option<Self> {
        let start = |items: &SourceSpan| sources[items.source].0.structure.get(items.span.column..);
        prefetch(spans.iter().filter_map(start));
        let first = spans.first()?;
        let kind = match *start(first)?.first()? {
            kind::CODED => Item::word(&sources[first.source].0, first.span)?.0,
            kind => kind,
        };
        Some(Self { sources, spans, kind })
    }

    /// If they are records with the same short strings as keys: the spans of each field.
    pub fn fields(&self, budget: &mut Budget) -> Option<Vec<Vec<SourceSpan>>> {
        (self.kind == kind::RECORD && self.spans.iter().all(|items| items.span.count() == 1))
            .then_some(())?;
        let (reader, mut keys) = (&self.sources[self.spans[0].source].0, Vec::new());
        let Form::Record(links) = reader.column(self.spans[0].span).ok()?.form else { return None };
        let width = links.count / 2;
        let size = self.spans.len().checked_mul(width)?.checked_mul(size_of::<SourceSpan>())?;
        budget.try_charge(size).then_some(())?;
        for key in links.iter(reader).take(width) {
            // The string, and then its whole column.
            let key = key.ok()?;
            let &[kind::STR, 1, size @ 0..0x80, 0, end] = reader.structure.get(key..key + 5)?
            else {
                return None;
            };
            let start = key.checked_sub(size.into()).filter(|_| size == end)?;
            keys.add(reader.structure.get(start..key + 5)?).ok()?;
        }
        let mut fields = grow::filled(Vec::new(), width).ok()?;
        fields.iter_mut().try_for_each(|spans| spans.checked_reserve(self.spans.len())).ok()?;
        self.each(|reader, items, Item { fields: mut links, .. }| {
            (links.varint()? == width).then_some(())?;
            for &key in &keys {
                let end = links.link()? + 5;
                let start = end.checked_sub(key.len()).filter(|&start| start >= HEADER_SIZE)?;
                is_same(reader.structure.get(start..end)?, key).then_some(())?;
            }
            for spans in &mut fields {
                spans.push(SourceSpan {
                    span: Span { column: links.link()?, ..items.span },
                    ..*items
                });
            }
            Some(())
        })?;
        Some(fields)
    }

    /// If they are numbers, strings or stacked arrays: writes their column.
    pub fn write(&self, leaves: &mut Leaves<'a>, budget: &mut Budget) -> Option<usize> {
        match self.kind {
            kind::BOOL => Some(leaves.writer.bools(&self.collect(|_, item| item.int())?)),
            kind::INT => Some(leaves.writer.ints(&self.collect(|_, item| item.int())?, false)),
            kind::FLOAT => {
                let bits = self.collect(|_, item| item.get().map(i64::from_le_bytes))?;
                Some(leaves.writer.floats(&bits))
            }
            kind::STR => self.blobs(BlobKind::Str, leaves, budget),
            kind::BYTES => self.blobs(BlobKind::Bytes, leaves, budget),
            kind::ARRAY => self.arrays(leaves, budget),
            _ => None,
        }
    }

    fn blobs(&self, kind: BlobKind, leaves: &mut Leaves, budget: &mut Budget) -> Option<usize> {
        let mut was_coded = false;
        let texts = self.collect(|reader, mut item| {
            was_coded |= item.is_word;
            let (end, size) = (item.fields.origin, item.fields.varint()?);
            let start = end.checked_sub(size).filter(|&start| start >= HEADER_SIZE)?;
            reader.structure.get(start..end)?.get(item.range()?)
        })?;
        // If this fails, the general path fails in the same way, and reports the error.
        leaves.strings(&texts, kind, was_coded, budget).ok()
    }

    fn arrays(&self, leaves: &mut Leaves<'a>, budget: &mut Budget) -> Option<usize> {
        let (reader, items) = (&self.sources[self.spans[0].source].0, &self.spans[0]);
        let Form::Arrays(first) = reader.column(items.span).ok()?.form else { return None };
        let plain = first.plain_dtype()?;
        let shape = first.stack(reader, items.span.items(), plain.item_size()).ok()??.0.shape;
        let (style, trailing) = (first.style, &shape[1..]);
        let row_size = Some(trailing.iter().product::<usize>() * plain.item_size());
        let row_size = row_size.filter(|&size| size > 0 && style.device.is_none())?;
        let head = [style.flags | STACKED, style.library.0, 0, plain.code(), style.rank];
        let rows = self.collect(|reader, mut item| {
            // A reference may name one of them.
            (*item.fields.rest.split_off(..5)? == head && !reader.header.references)
                .then_some(())?;
            let base = item.fields.varint().filter(|it| it.is_multiple_of(BUFFER_ALIGNMENT))?;
            item.has_dims(trailing)?;
            let (rows, place) =
                (item.range()?, |row: usize| row.checked_mul(row_size)?.checked_add(base));
            Some((rows.len(), reader.data(place(rows.start)?..place(rows.end)?).ok()?))
        })?;
        let ends = running_totals(rows.iter().map(|&(count, _)| count)).ok()?;
        let size = ends.last()?.checked_mul(row_size).filter(|&size| budget.try_charge(size))?;
        let start = leaves.arrays.len();
        leaves.arrays.checked_reserve(rows.len()).ok()?;
        leaves.arrays.extend(rows.iter().map(|&(_, bytes)| BorrowedArray::new(bytes)));
        let base = leaves.writer.place_adjacent(&mut leaves.arrays[start..], size);
        let layout = ArrayLayout::Stacked { trailing, ends: &ends };
        Some(leaves.writer.arrays(style, DtypeField::Plain(plain), base, layout))
    }

    #[inline(always)]
    fn collect<T>(
        &self,
        mut read: impl FnMut(&Reader<'a>, Item<'a>) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut all = Vec::new();
        all.checked_reserve(self.spans.len()).ok()?;
        self.each(|reader, _, item| read(reader, item).map(|it| all.push(it)))?;
        Some(all)
    }

    #[inline(always)]
    fn each(
        &self,
        mut each: impl FnMut(&Reader<'a>, &SourceSpan, Item<'a>) -> Option<()>,
    ) -> Option<()> {
        for items @ SourceSpan { source, span } in self.spans {
            let reader = &self.sources[*source].0;
            let item = match Item::at(reader, *span)? {
                (kind, item) if kind == self.kind => item,
                (kind::CODED, _) => Item::word(reader, *span).filter(|word| word.0 == self.kind)?.1,
                _ => return None,
            };
            each(reader, items, item)?;
        }
        Some(())
    }
}

impl<'a> Item<'a> {
    /// The only item of `span`, with the kind of its column.
    #[inline(always)]
    fn at(reader: &Reader<'a>, span: Span) -> Option<(u8, Self)> {
        let (&kind, rest) = reader.structure.get(span.column..)?.split_first()?;
        let mut fields = Fields { origin: span.column, rest };
        let count = fields.varint()?;
        let is_one = span.count() == 1 && span.end <= count && span.column >= HEADER_SIZE;
        is_one.then_some((kind, Self { fields, count, index: span.start, is_word: false }))
    }

    /// The string or bytes that the only item of `span`, in a coded column, stands for.
    #[inline(never)]
    fn word(reader: &Reader<'a>, span: Span) -> Option<(u8, Self)> {
        let (_, mut code) = Self::at(reader, span)?;
        let words = code.fields.link()?;
        let (kind, word) = Self::at(reader, Span::item(words, code.int()?.try_into().ok()?))?;
        let is_allowed = kind == kind::STR
            || (kind == kind::BYTES && reader.header.extensions.has(Extensions::CODED_BYTES));
        is_allowed.then_some((kind, Self { is_word: true, ..word }))
    }

    /// Of a vector that is all that is left of the fields.
    #[inline(always)]
    fn get<const N: usize>(&self) -> Option<[u8; N]> {
        self.fields.rest.as_chunks().0.get(..self.count)?.get(self.index).copied()
    }

    #[inline(always)]
    fn unsigned(&self, width: u8) -> Option<u64> {
        match width {
            1 => self.get().map(u8::from_le_bytes).map(Into::into),
            2 => self.get().map(u16::from_le_bytes).map(Into::into),
            4 => self.get().map(u32::from_le_bytes).map(Into::into),
            8 => self.get().map(u64::from_le_bytes),
            _ => None,
        }
    }

    #[inline(always)]
    fn int(mut self) -> Option<i64> {
        match self.fields.byte()? {
            0 => self.fields.varint().map(|zigzag| (zigzag as i64 >> 1) ^ -(zigzag as i64 & 1)),
            width @ ..0x80 => self.unsigned(width)?.try_into().ok(),
            code => {
                let (bits, spare) = (self.unsigned(code - 0x80)?, 64 - 8 * (code - 0x80));
                Some((bits << spare).cast_signed() >> spare)
            }
        }
    }

    #[inline(always)]
    fn range(mut self) -> Option<Range<usize>> {
        let width = self.fields.byte()?;
        if width == 0 {
            let step = self.fields.varint()?;
            return Some(self.index.checked_mul(step)?..(self.index + 1).checked_mul(step)?);
        }
        let end = self.unsigned(width)? as usize;
        let Some(index) = self.index.checked_sub(1) else { return Some(0..end) };
        Some(Self { index, ..self }.unsigned(width)? as usize..end)
    }

    /// Passes over a vector, if it is `dims`.
    #[inline(always)]
    fn has_dims(&mut self, dims: &[usize]) -> Option<()> {
        let width = self.fields.byte()?;
        if width == 0 {
            let zigzag = self.fields.varint()?;
            return dims.iter().all(|&dim| zigzag == 2 * dim).then_some(());
        }
        let stored =
            |index| Self { fields: self.fields, count: dims.len(), index, ..*self }.unsigned(width);
        (0..dims.len()).all(|index| stored(index) == Some(dims[index] as u64)).then_some(())?;
        self.fields.rest.split_off(..dims.len() * usize::from(width)).map(drop)
    }
}

/// Of two slices of one length, which is 4 or more. For a few bytes, a call of `memcmp` takes longer.
#[inline(always)]
fn is_same(left: &[u8], right: &[u8]) -> bool {
    match left.len() {
        ..8 => {
            left.first_chunk::<4>() == right.first_chunk()
                && left.last_chunk::<4>() == right.last_chunk()
        }
        8..=16 => {
            left.first_chunk::<8>() == right.first_chunk()
                && left.last_chunk::<8>() == right.last_chunk()
        }
        _ => left == right,
    }
}
