//! Writing one column of the numbers, strings or arrays of many frames.

use std::collections::hash_map::Entry;

use foldhash::HashMap;

use super::classes::{Part, Run};
use super::gathered::Gathered;
use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::{ArrayStyle, Arrays, BlobKind, DtypeField, Error, Form, Layout, Reader, Result};
use crate::{Span, Writer};

pub struct Leaves<'a> {
    pub writer: Writer,
    /// The data section: each run of bytes after its offset there.
    pub data: Vec<(usize, &'a [u8])>,
    /// The column and the index of the copy of each array that a reference may name.
    ties: HashMap<Run, (usize, usize)>,
}

/// The parts of a class, as they are read.
struct Class<'s, 'a> {
    sources: &'s [(Reader<'a>, Span)],
    parts: &'s [Part],
    count: usize,
    budget: &'s mut Budget,
    reading: &'s mut usize,
}

impl<'a> Class<'_, 'a> {
    #[inline(always)]
    fn each(
        &mut self,
        mut each: impl FnMut(&Reader<'a>, &Part, &mut Budget) -> Result<()>,
    ) -> Result<()> {
        self.parts.iter().try_for_each(|part| {
            *self.reading = part.run.source;
            each(&self.sources[part.run.source].0, part, self.budget)
        })
    }
}

impl<'a> Leaves<'a> {
    pub fn new() -> Self {
        Self { writer: Writer::new(Vec::new()), data: Vec::new(), ties: HashMap::default() }
    }

    pub fn forget_ties(&mut self) {
        self.ties = HashMap::default();
    }

    pub fn finish(self, root: usize, checksum: bool) -> Result<Gathered<'a>> {
        let cost = self.writer.cost();
        let (header, head) = self.writer.finish(root, checksum)?;
        Ok(Gathered { header, head, data: self.data, cost })
    }

    /// Returns the position of the column of `parts`, which have `count` items in all.
    pub fn write(
        &mut self,
        sources: &[(Reader<'a>, Span)],
        parts: &[Part],
        count: usize,
        budget: &mut Budget,
        reading: &mut usize,
    ) -> Result<usize> {
        let class = Class { sources, parts, count, budget, reading };
        match parts[0].column.form {
            Form::Bool(_) | Form::Int(_) | Form::Float { .. } => self.numbers(class),
            Form::Blobs(blobs) => self.blobs(class, blobs.kind),
            Form::Arrays(arrays) => self.arrays(class, &arrays),
            _ => Ok(self.writer.nones(count)),
        }
    }

    fn numbers(&mut self, mut class: Class) -> Result<usize> {
        let (mut numbers, mut at, mut any_u64) = (grow::filled(0, class.count)?, 0, false);
        class.each(|reader, Part { run, column, .. }, _| {
            let out = &mut numbers[at..at + run.span.count()];
            at += out.len();
            match column.form {
                Form::Bool(ints) | Form::Int(ints) => {
                    let ints = ints.load(reader, run.span.items())?;
                    ints.widen(0, out);
                    any_u64 |= ints.is_u64() && out.iter().any(|&number| number < 0);
                }
                Form::Float { at } => {
                    let floats = reader.floats(at, run.span.items())?;
                    out.iter_mut().zip(floats).for_each(|(out, &it)| *out = i64::from_le_bytes(it));
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(match class.parts[0].column.form {
            Form::Bool(_) => self.writer.bools(&numbers),
            Form::Int(_) => self.writer.ints(&numbers, any_u64),
            _ => self.writer.floats(&numbers),
        })
    }

    fn blobs(&mut self, mut class: Class<'_, 'a>, kind: BlobKind) -> Result<usize> {
        // What was stored once for many items stays so.
        let is_coded = class.parts.iter().any(|part| part.is_word);
        let (mut texts, mut ends, mut end) = (Vec::new(), Vec::new(), 0);
        let (mut words, mut codes) = (HashMap::<&[u8], usize>::default(), Vec::new());
        ends.checked_reserve(class.count)?;
        codes.checked_reserve(if is_coded { class.count } else { 0 })?;
        class.each(|reader, Part { run, column, .. }, budget| {
            let Form::Blobs(blobs) = column.form else { return Ok(()) };
            let (bytes, ranges) = blobs.load(reader, run.span.items())?;
            for range in ranges {
                let text = &bytes[range?];
                if is_coded {
                    words.try_reserve(1).map_err(no_memory)?;
                    codes.push(*words.entry(text).or_insert(ends.len()));
                    if words.len() == ends.len() {
                        continue;
                    }
                }
                budget.charge(text.len())?;
                end += text.len();
                ends.push(end);
                texts.add(text)?;
            }
            Ok(())
        })?;
        super::gathered::prefetch(texts.iter().copied());
        for text in texts {
            self.writer.append(text);
        }
        let position = self.writer.blobs(kind, &ends);
        Ok(if is_coded { self.writer.coded(Some(kind), position, &codes) } else { position })
    }

    fn arrays(&mut self, mut class: Class<'_, 'a>, first: &Arrays) -> Result<usize> {
        let (reader, style) = (&class.sources[class.parts[0].run.source].0, first.style);
        let item_size = first.dtype(reader)?.item_size();
        let dtype = if let Some(plain) = first.plain_dtype() {
            DtypeField::Plain(plain)
        } else {
            let description = first.description(reader)?;
            self.writer.append(description);
            let size = description.len();
            DtypeField::Described { position: self.writer.blobs(BlobKind::Bytes, &[size]), size }
        };
        let (position, start) = (self.writer.position(), self.data.len());
        let rank = usize::from(style.rank);
        let (mut dims, mut repeats) = (Vec::new(), Vec::new());
        class.budget.charge(class.count.saturating_mul(8 * rank + 32))?;
        dims.checked_reserve(class.count * rank)?;
        self.data.checked_reserve(class.count)?;
        class.each(|reader, Part { run, column, .. }, budget| {
            let (Form::Arrays(arrays), mut index) = (&column.form, run.span.start) else {
                return Ok(());
            };
            arrays.try_for_each(reader, run.span.items(), item_size, |shape, bytes| {
                let (item, new) = (Span::item(column.position, index), self.data.len() - start);
                index += 1;
                if reader.header.references {
                    self.ties.try_reserve(1).map_err(no_memory)?;
                    match self.ties.entry(Run { span: item, ..*run }) {
                        Entry::Vacant(room) => drop(room.insert((position, new))),
                        Entry::Occupied(it) => {
                            return Ok(repeats.add((new + repeats.len(), *it.get()))?);
                        }
                    }
                }
                budget.charge(bytes.len())?;
                dims.extend(shape.iter().copied());
                self.data.push((0, reader.data(bytes)?));
                Ok::<_, Error>(())
            })
        })?;
        if self.data.len() > start {
            self.place(start, (style, dtype, item_size), &dims)?;
        }
        if repeats.is_empty() {
            return Ok(position);
        }
        let mut tags = grow::filled(0, class.count)?;
        for &(item, _) in &repeats {
            tags[item] = 1;
            self.writer.reuse_array(style.rank, dtype);
        }
        let positions = grow::collect(repeats.iter().map(|(_, target)| target.0))?;
        let indices = grow::collect(repeats.iter().map(|(_, target)| target.1))?;
        let references = self.writer.references(&positions, &indices);
        let is_mixed = repeats.len() < class.count;
        Ok(if is_mixed { self.writer.mixed(&tags, &[position, references]) } else { references })
    }

    /// Gives the arrays from `start` on their offsets, and writes their column.
    fn place(
        &mut self,
        start: usize,
        (style, dtype, item_size): (ArrayStyle, DtypeField, usize),
        dims: &[usize],
    ) -> Result<()> {
        let (data, rank) = (&mut self.data[start..], usize::from(style.rank));
        let mut places = grow::filled(0, data.len())?;
        let stackable = rank > 0 && style.is_c_order();
        let (base, layout);
        if let Some(size) =
            stackable.then(|| Layout::stack(dims, rank, item_size, &mut places)).flatten()
        {
            base = self.writer.reserve(size);
            data.iter_mut().fold(base, |at, (offset, bytes)| {
                *offset = at;
                at + bytes.len()
            });
            layout = Layout::Stacked { trailing: &dims[1..rank], ends: &places };
        } else {
            base = self.writer.reserve(data[0].1.len());
            for (index, ((offset, bytes), place)) in data.iter_mut().zip(&mut places).enumerate() {
                *offset = if index == 0 { base } else { self.writer.reserve_item(bytes.len()) };
                *place = *offset - base;
            }
            layout = Layout::Placed { dims, starts: &places };
        }
        self.writer.arrays(style, dtype, base, layout);
        Ok(())
    }
}
