//! Writing one leaf column (numbers, strings or arrays) from the items of many source columns.

use super::classes::{Member, SourceSpan};
use super::gathered::{BorrowedArray, Gathered, prefetch};
use crate::cost::Budget;
use crate::grow::{self, Grow, NoMemory};
use crate::{ArrayColumn, Arrays, BlobKind, DtypeField, Error, Form, Reader, Result, Retention};
use crate::{Blobs, Column, Ending, IntSlice, SeenArrays, Span, Writer, deduplicate};

/// The frame that is being gathered.
pub struct Leaves<'a> {
    pub writer: Writer,
    /// The content of the data section, in order.
    pub arrays: Vec<BorrowedArray<'a>>,
    /// The copied arrays of source frames that have references, and so may repeat an array.
    pub seen: SeenArrays<SourceSpan>,
    retention: Retention,
}

/// The members of one class, and the state that reading them updates.
struct Class<'s, 'a> {
    sources: &'s [(Reader<'a>, Span)],
    members: &'s [Member],
    /// The number of items in all the members.
    count: usize,
    budget: &'s mut Budget,
    current_source: &'s mut usize,
}

impl<'a> Class<'_, 'a> {
    #[inline(always)]
    fn each(
        &mut self,
        mut each: impl FnMut(&Reader<'a>, &Member, &mut Budget) -> Result<()>,
    ) -> Result<()> {
        self.members.iter().try_for_each(|member| {
            *self.current_source = member.items.source;
            each(&self.sources[member.items.source].0, member, self.budget)
        })
    }
}

impl<'a> Leaves<'a> {
    pub fn new(retention: Retention) -> Self {
        let writer = Writer::new(Vec::new());
        Self { writer, arrays: Vec::new(), seen: SeenArrays::default(), retention }
    }

    pub fn finish(mut self, root: usize) -> Result<Gathered<'a>> {
        let (checksum, extra_cost) = match self.retention {
            Retention::Stored { checksum, extra_cost } => (checksum, extra_cost),
            Retention::Temporary => (false, 0),
        };
        self.writer.charge(extra_cost);
        let (mut layout, head) = self.writer.finish(root, Ending::Long { checksum })?;
        // These buffers are stacks of small arrays. Compressing each as a block of its own makes
        // writing a dataset 10% slower, and reading no faster.
        layout.large_buffers.clear();
        Ok(Gathered { layout, head, arrays: self.arrays })
    }

    /// Writes the `count` items of `members` as one column, and returns its position.
    pub fn write(
        &mut self,
        sources: &[(Reader<'a>, Span)],
        members: &[Member],
        count: usize,
        budget: &mut Budget,
        current_source: &mut usize,
    ) -> Result<usize> {
        let class = Class { sources, members, count, budget, current_source };
        match members[0].column.form {
            Form::Bool(_) | Form::Int(_) | Form::Float { .. } => self.numbers(class),
            Form::Blobs(blobs) => self.blobs(class, blobs.kind),
            Form::Arrays(arrays) => self.array_column(class, &arrays),
            _ => Ok(self.writer.nones(count)),
        }
    }

    fn numbers(&mut self, mut class: Class) -> Result<usize> {
        let (mut numbers, mut at, mut any_u64) = (grow::filled(0, class.count)?, 0, false);
        class.each(|reader, Member { items, column, .. }, _| {
            let out = &mut numbers[at..at + items.span.count()];
            at += out.len();
            match column.form {
                Form::Bool(ints) | Form::Int(ints) => {
                    let ints = ints.load(reader, items.span.items())?;
                    ints.widen(0, out);
                    any_u64 |= ints.is_u64() && out.iter().any(|&number| number < 0);
                }
                Form::Float { at } => {
                    for (out, &bits) in out.iter_mut().zip(reader.floats(at, items.span.items())?) {
                        *out = i64::from_le_bytes(bits);
                    }
                }
                _ => {}
            }
            Ok(())
        })?;
        Ok(match class.members[0].column.form {
            Form::Bool(_) => self.writer.bools(&numbers),
            Form::Int(_) => self.writer.ints(&numbers, any_u64),
            _ => self.writer.floats(&numbers),
        })
    }

    fn blobs(&mut self, mut class: Class<'_, 'a>, kind: BlobKind) -> Result<usize> {
        let mut strings = Vec::new();
        strings.checked_reserve(class.count)?;
        class.each(|reader, Member { items, column, codes, .. }, _| {
            let Form::Blobs(blobs) = column.form else { return Ok(()) };
            if let Some(codes) = codes {
                let codes = codes.load(reader, items.span.items())?;
                return push_words(reader, column, &blobs, &codes, &mut strings);
            }
            let (bytes, mut ranges) = blobs.load(reader, items.span.items())?;
            ranges.try_for_each(|range| range.map(|range| strings.push(&bytes[range])))
        })?;
        let was_coded = class.members.iter().any(|member| member.codes.is_some());
        self.strings(&strings, kind, was_coded, class.budget)
    }

    /// Writes a column of `strings`, or nothing if they exceed the budget. `was_coded` says whether
    /// any of them comes from a coded column.
    pub fn strings(
        &mut self,
        strings: &[&[u8]],
        kind: BlobKind,
        was_coded: bool,
        budget: &mut Budget,
    ) -> Result<usize> {
        prefetch(strings.iter().copied());
        let mut codes = Vec::new();
        if (was_coded || self.retention != Retention::Temporary)
            && let Some(words) = deduplicate(strings, kind, &mut codes)?
        {
            let words = grow::collect(words.iter().map(|word| strings[word.index]))?;
            let words = self.plain_strings(&words, kind, budget)?;
            return Ok(self.writer.coded(Some(kind), words, &codes));
        }
        self.plain_strings(strings, kind, budget)
    }

    fn plain_strings(
        &mut self,
        strings: &[&[u8]],
        kind: BlobKind,
        budget: &mut Budget,
    ) -> Result<usize> {
        let ends = running_totals(strings.iter().map(|string| string.len()))?;
        budget.charge(ends.last().copied().unwrap_or(0))?;
        for string in strings {
            self.writer.append(string);
        }
        Ok(self.writer.blobs(kind, &ends))
    }

    /// `first` is the column of the first member. All members have its style and dtype.
    fn array_column(&mut self, mut class: Class<'_, 'a>, first: &Arrays) -> Result<usize> {
        let reader = &class.sources[class.members[0].items.source].0;
        let item_size = first.dtype(reader)?.item_size();
        let dtype = match first.plain_dtype() {
            Some(plain) => DtypeField::Plain(plain),
            None => self.writer.dtype_description(first.description(reader)?),
        };
        let mut output = ArrayColumn::new(&self.writer, first.style, dtype, item_size);
        let (start, rank, mut dims) =
            (self.arrays.len(), usize::from(first.style.rank), Vec::new());
        class.budget.charge(class.count.saturating_mul(8 * rank + 32))?;
        dims.checked_reserve(class.count * (rank + 1))?;
        self.arrays.checked_reserve(class.count)?;
        class.each(|reader, Member { items, column, .. }, budget| {
            let (Form::Arrays(arrays), mut index) = (&column.form, items.span.start) else {
                return Ok(());
            };
            arrays.try_for_each(reader, items.span.items(), item_size, |shape, bytes| {
                let key = SourceSpan { span: Span::item(column.position, index), ..*items };
                index += 1;
                if output.add(&mut self.seen, reader.header.references.then_some(key))? {
                    budget.charge(bytes.len())?;
                    dims.extend(shape.iter().copied());
                    self.arrays.push(BorrowedArray::new(reader.data(bytes)?));
                }
                Ok::<_, Error>(())
            })
        })?;
        Ok(output.finish(&mut self.writer, &mut self.arrays[start..], &mut dims, false)?)
    }
}

/// Pushes the word of each of `codes` onto `out`. `blobs` is the form of the column of `words`.
fn push_words<'a>(
    reader: &Reader<'a>,
    words: &Column,
    blobs: &Blobs,
    codes: &IntSlice,
    out: &mut Vec<&'a [u8]>,
) -> Result<()> {
    let load = |code| Ok(blobs.load(reader, Span::item(words.position, code).items())?.0);
    // Locate each word only once, unless there are more words than items to read.
    let count = if words.count <= codes.count { words.count } else { 0 };
    let located = grow::try_collect::<_, Error>((0..count).map(load))?;
    codes.try_for_each(|code| {
        let code = code as usize;
        out.push(located.get(code).map_or_else(|| load(code), |&word| Ok(word))?);
        Ok(())
    })
}

/// Where each of some adjacent ranges ends, given their sizes.
pub fn running_totals(sizes: impl Iterator<Item = usize>) -> Result<Vec<usize>, NoMemory> {
    let mut end = 0_usize;
    grow::collect(sizes.map(|size| {
        end = end.saturating_add(size);
        end
    }))
}
