//! Mixed columns: finding which items of which variants a range of items is.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::reader::Cursor;
use crate::{Error, IntSlice, Ints, Links, Reader, Result, Span};

/// There is a row of ranks every this many items per variant.
pub(crate) const BLOCK_PER_VARIANT: usize = 64;

#[derive(Debug, Clone, Copy)]
pub struct Mixed {
    tags: Ints,
    ranks: Ints,
    pub variants: Links,
    origin: usize,
}

impl Mixed {
    pub(crate) fn parse(mut cursor: Cursor, reader: &Reader, count: usize) -> Result<Self> {
        let variants = cursor.varint(reader)?;
        if variants == 0 {
            return Err(cursor.damaged("a mixed column has no variants"));
        }
        let rows = count.saturating_sub(1) / variants.saturating_mul(BLOCK_PER_VARIANT);
        Ok(Self {
            tags: Ints::parse(&mut cursor, reader, count)?,
            ranks: Ints::parse(&mut cursor, reader, rows * variants)?,
            variants: cursor.links(reader, variants)?,
            origin: cursor.origin,
        })
    }

    pub fn tags<'a>(&self, reader: &Reader<'a>, items: Range<usize>) -> Result<IntSlice<'a>> {
        self.tags.load(reader, items)
    }

    /// For each variant, those of its items that lie in `items`; there may be none.
    pub fn split(&self, reader: &Reader, items: Range<usize>) -> Result<SmallVec<[Span; 8]>> {
        let variants = self.variants.count;
        let block = variants * BLOCK_PER_VARIANT;
        let mut ranks: SmallVec<[usize; 8]> = smallvec![0; variants];
        let mut spans = SmallVec::with_capacity(variants);
        let first_block = if items.is_empty() { 0 } else { items.start / block };
        if first_block > 0 {
            let row = self.row(reader, first_block)?;
            ranks.iter_mut().enumerate().for_each(|(tag, rank)| *rank = row.size(tag));
        }
        if !items.is_empty() {
            self.tally(reader, first_block * block..items.start, &mut ranks)?;
        }
        for (link, &rank) in self.variants.iter(reader).zip(&ranks) {
            spans.push(Span::new(link?, rank..rank));
        }
        let mut at = items.start;
        while at < items.end {
            let end = (at / block + 1).saturating_mul(block).min(items.end);
            self.tally(reader, at..end, &mut ranks)?;
            // Otherwise a lazy read and a full one could give different values.
            if end < items.end {
                let row = self.row(reader, end / block)?;
                if ranks.iter().enumerate().any(|(tag, &rank)| row.size(tag) != rank) {
                    return Err(self.bad_ranks());
                }
            }
            at = end;
        }
        spans.iter_mut().zip(ranks).for_each(|(span, rank): (&mut Span, _)| span.end = rank);
        Ok(spans)
    }

    pub fn bad_tag(&self) -> Error {
        Error::damaged("a tag names no variant", self.origin)
    }

    fn bad_ranks(&self) -> Error {
        Error::damaged("ranks disagree with their tags", self.origin)
    }

    fn row<'a>(&self, reader: &Reader<'a>, block: usize) -> Result<IntSlice<'a>> {
        let variants = self.variants.count;
        self.ranks.load(reader, (block - 1) * variants..block * variants)
    }

    fn tally(&self, reader: &Reader, items: Range<usize>, ranks: &mut [usize]) -> Result<()> {
        self.tags(reader, items)?.try_for_each(|tag| {
            let rank = ranks.get_mut(tag as usize).ok_or_else(|| self.bad_tag())?;
            *rank = rank.checked_add(1).ok_or_else(|| self.bad_ranks())?;
            Ok(())
        })
    }
}
