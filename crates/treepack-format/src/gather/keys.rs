//! Numbering the distinct lists of keys among the dicts of one column.

use std::ops::Range;

use foldhash::HashMap;

use super::classes::SourceSpan;
use crate::cost::Budget;
use crate::grow::{self, Grow, no_memory};
use crate::read::reader::Cursor;
use crate::{BlobKind, Kind, Reader, Result, Scalar, Span, Tokens, Value};

/// What comparing a string key charges to the budget, in bytes, on top of the key's length.
const KEY_COST: usize = 9;

/// What identifies a dict's key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Key<'a> {
    Blob(BlobKind, &'a [u8]),
    Int(i64),
    /// Any other key is not compared by value, but by its source, its column and its index there.
    Stored([usize; 3]),
}

impl<'a> Key<'a> {
    /// Reads the key that is stored at `key`, a span of one item.
    #[inline(always)]
    pub fn at(reader: &Reader<'a>, key: SourceSpan) -> Result<Self> {
        if key.span.start == 0
            && let Ok(name) = reader.first_blob(key.span.column, BlobKind::Str)
        {
            return Ok(Self::Blob(BlobKind::Str, name));
        }
        Self::of_any_type(reader, key)
    }

    #[inline(never)]
    fn of_any_type(reader: &Reader<'a>, key: SourceSpan) -> Result<Self> {
        let stored = Self::Stored([key.source, key.span.column, key.span.start]);
        Ok(match Value::at(*reader, key.span)?.kind()? {
            Kind::Blob(kind, name) => Self::Blob(kind, name),
            Kind::Int(number) => number.try_into().map_or(stored, Self::Int),
            _ => stored,
        })
    }
}

/// Gives equal lists of keys the same number.
///
/// A dict usually has the keys of the one before it. So each key is compared with the previous
/// dict's as it is read, and the list is hashed only if one differs.
#[derive(Default)]
pub struct KeySets<'a> {
    /// Empty while only one list has been seen.
    numbers: HashMap<Vec<Key<'a>>, usize>,
    /// The previous dict's keys, which are overwritten by those of the current dict.
    keys: Vec<Key<'a>>,
    /// How many keys of the current dict have been added.
    added: usize,
    /// The number of the list in `keys`, or `None` if that list has changed.
    number: Option<usize>,
    /// If the previous dict was in a row, the stored bytes of its keys, with their tags. A dict
    /// that starts with the same bytes has the same keys, and needs no parsing. Otherwise empty.
    tagged: &'a [u8],
    /// The same shortcut for a previous dict that was in a record column. Set only if its keys are
    /// stored directly before that column.
    adjacent: Option<AdjacentKeys<'a>>,
}

/// The stored keys of a record column. `gather` writes them just before the record, so all groups of
/// a dataset have the same bytes there. Equal bytes are equal keys.
#[derive(Clone, Copy)]
struct AdjacentKeys<'a> {
    /// The bytes from the start of the first key to the position of the record.
    columns: &'a [u8],
    /// The record's links to those columns.
    links: &'a [u8],
}

impl<'a> AdjacentKeys<'a> {
    /// Returns `None` unless the `width` keys at `cursor` are strings that directly precede their
    /// record.
    fn at(reader: &Reader<'a>, mut cursor: Cursor, width: usize) -> Option<Self> {
        let (links, mut columns) = (cursor.at, None::<Range<usize>>);
        for _ in 0..width {
            let key = reader.extent_of_strings(cursor.link(reader).ok()?).ok()?;
            columns = match columns {
                Some(earlier) if earlier.end != key.start => return None,
                Some(earlier) => Some(earlier.start..key.end),
                None => Some(key),
            };
        }
        let columns = columns.filter(|columns| columns.end == cursor.origin)?;
        Some(Self {
            columns: reader.rest(columns.start)?.get(..columns.len())?,
            links: reader.rest(links)?.get(..cursor.at - links)?,
        })
    }

    /// Whether the record whose links are at `cursor` has these bytes too.
    #[inline(always)]
    fn are_at(&self, reader: &Reader, cursor: Cursor) -> bool {
        #[inline(always)]
        fn has(reader: &Reader, position: usize, bytes: &[u8]) -> bool {
            match reader.rest(position) {
                Some(rest) if rest.len() >= bytes.len() => are_equal(&rest[..bytes.len()], bytes),
                _ => false,
            }
        }
        has(reader, cursor.at, self.links)
            && has(reader, cursor.origin.wrapping_sub(self.columns.len()), self.columns)
    }
}

impl<'a> KeySets<'a> {
    /// Adds the next key of the current dict.
    #[inline(always)]
    pub fn add(&mut self, key: Key<'a>, budget: &mut Budget) -> Result<()> {
        let is_same = match (key, self.keys.get(self.added)) {
            (Key::Blob(kind, name), known) => {
                budget.charge(name.len() + KEY_COST)?;
                matches!(known, Some(&Key::Blob(known_kind, known_name))
                    if known_kind == kind && are_equal(known_name, name))
            }
            (_, known) => {
                budget.charge(size_of::<Key>())?;
                known == Some(&key)
            }
        };
        if !is_same {
            self.drop_remaining_keys()?;
            self.keys.add(key)?;
        }
        self.added += 1;
        Ok(())
    }

    /// Ends the current dict, and returns the number that identifies its list of keys.
    #[inline(always)]
    pub fn finish(&mut self) -> Result<usize> {
        if self.added != self.keys.len() {
            self.drop_remaining_keys()?;
        }
        (self.added, self.tagged, self.adjacent) = (0, &[], None);
        self.number.map_or_else(|| self.look_up(), Ok)
    }

    /// Moves `links` past the `count` keys of a record column, and returns the number of their list.
    #[inline(always)]
    pub fn of_column(
        &mut self,
        (source, reader): (usize, &Reader<'a>),
        links: &mut Cursor,
        count: usize,
        budget: &mut Budget,
    ) -> Result<usize> {
        if let (Some(number), Some(keys)) = (self.number, &self.adjacent)
            && count == self.keys.len()
            && keys.are_at(reader, *links)
        {
            links.at += keys.links.len();
            return budget.charge(keys.columns.len()).map(|()| number);
        }
        let number;
        (number, *links) = self.parse_column((source, reader), *links, count, budget)?;
        Ok(number)
    }

    #[inline(never)]
    fn parse_column(
        &mut self,
        (source, reader): (usize, &Reader<'a>),
        first: Cursor,
        count: usize,
        budget: &mut Budget,
    ) -> Result<(usize, Cursor)> {
        let mut links = first;
        for _ in 0..count {
            let span = Span::item(links.link(reader)?, 0);
            self.add(Key::at(reader, SourceSpan { source, span })?, budget)?;
        }
        let number = self.finish()?;
        self.adjacent = AdjacentKeys::at(reader, first, count);
        Ok((number, links))
    }

    /// Moves `tokens` past the `count` keys of a dict in a row, and returns the number of their list.
    #[inline(always)]
    pub fn of_row(
        &mut self,
        source: usize,
        tokens: &mut Tokens<'a>,
        count: usize,
        budget: &mut Budget,
    ) -> Result<usize> {
        if let Some(number) = self.number
            && count == self.keys.len()
            && !self.tagged.is_empty()
            && let Some(rest) = tokens.rest.strip_prefix(self.tagged)
        {
            tokens.rest = rest;
            return budget.charge(self.tagged.len()).map(|()| number);
        }
        let number;
        (number, *tokens) = self.parse_row(source, *tokens, count, budget)?;
        Ok(number)
    }

    #[inline(never)]
    fn parse_row(
        &mut self,
        source: usize,
        mut tokens: Tokens<'a>,
        count: usize,
        budget: &mut Budget,
    ) -> Result<(usize, Tokens<'a>)> {
        let start = tokens.rest;
        for _ in 0..count {
            let address = tokens.address();
            let key = match tokens.scalar()? {
                Scalar::Str(name) => Key::Blob(BlobKind::Str, name),
                Scalar::Bytes(name) => Key::Blob(BlobKind::Bytes, name),
                Scalar::Int(number) | Scalar::Unsigned(number @ 0..) => Key::Int(number),
                _ => Key::Stored([source, address, 0]),
            };
            self.add(key, budget)?;
        }
        let number = self.finish()?;
        self.tagged = &start[..start.len() - tokens.rest.len()];
        Ok((number, tokens))
    }

    /// Called where the current dict's keys first differ from the previous dict's. Truncates `keys`
    /// to those that the two have in common so far.
    #[inline(never)]
    fn drop_remaining_keys(&mut self) -> Result<()> {
        if self.number.take().is_some() && self.numbers.is_empty() {
            self.remember()?;
        }
        self.keys.truncate(self.added);
        Ok(())
    }

    #[inline(never)]
    fn look_up(&mut self) -> Result<usize> {
        let number = match self.numbers.get(&self.keys) {
            Some(&number) => number,
            None if self.numbers.is_empty() => 0,
            None => self.remember()?,
        };
        Ok(*self.number.insert(number))
    }

    /// Gives the list in `keys` the next number.
    fn remember(&mut self) -> Result<usize> {
        let number = self.numbers.len();
        self.numbers.try_reserve(1).map_err(no_memory)?;
        self.numbers.insert(grow::collect(self.keys.iter().copied())?, number);
        Ok(number)
    }
}

/// Where each of the `count` keys at `tokens` is stored.
pub fn spans_in_row(source: usize, mut tokens: Tokens, count: usize) -> Result<Vec<SourceSpan>> {
    grow::try_collect((0..count).map(|_| {
        let span = Span::item(tokens.address(), 0);
        tokens.scalar().map(|_| SourceSpan { source, span })
    }))
}

/// The same as `==`. For the few bytes of most keys, a call of `memcmp` takes longer.
#[inline(always)]
fn are_equal(left: &[u8], right: &[u8]) -> bool {
    #[inline(always)]
    fn ends<const N: usize>(bytes: &[u8]) -> (Option<&[u8; N]>, Option<&[u8; N]>) {
        (bytes.first_chunk(), bytes.last_chunk())
    }
    left.len() == right.len()
        && match left.len() {
            2..4 => ends::<2>(left) == ends(right),
            4..8 => ends::<4>(left) == ends(right),
            8..=16 => ends::<8>(left) == ends(right),
            _ => left == right,
        }
}
