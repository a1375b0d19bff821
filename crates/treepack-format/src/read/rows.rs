//! Random access to the values of a row column.
//!
//! A value inside a row has no column of its own. So that views and `gather` need no second way to
//! follow a tree, each such value gets an *address*: a number that stands in for a column's
//! position. [`Reader::column`] presents the value at an address as a column of one item.

use std::ops::Range;

use crate::cost::Budget;
use crate::grow::NoMemory;
use crate::layout::tags::{MAX_ROW_POSITION, MAX_ROW_SIZE};
use crate::read::reader::Cursor;
use crate::{
    BlobKind, Blobs, Error, Extensions, Form, Ints, Links, MAX_TUPLE_WIDTH, Offsets, Reader,
    Result, Scalar, SequenceKind, Span, Template, Token, Tokens,
};

// An address is, from its low bits up: the position of the row column, the distance from the value
// to that position, which part of the value is meant, and a bit that no real position has.
const DISTANCE_SHIFT: u32 = MAX_ROW_POSITION.ilog2();
const PART_SHIFT: u32 = DISTANCE_SHIFT + MAX_ROW_SIZE.ilog2();
const IS_ADDRESS: usize = 1 << 63;

/// Skipping this many tokens is charged as one byte, which bounds the time that skipping can take.
const TOKENS_PER_CHARGE: usize = 4;

/// What an address stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    /// The value itself.
    Value,
    /// The items of a sequence, as a column.
    Items,
    /// The state of a record: a dict of its fields.
    Fields,
}

#[inline(always)]
pub(crate) fn is_address(position: usize) -> bool {
    position & IS_ADDRESS != 0
}

/// The position in the frame that `position` refers to, whether or not it is an address.
pub(crate) fn real_position(position: usize) -> usize {
    if is_address(position) { position % MAX_ROW_POSITION } else { position }
}

/// The values of a row column. `cursor` has just read their `count`.
#[inline(always)]
pub(crate) fn content<'a>(
    mut cursor: Cursor,
    reader: &Reader<'a>,
    count: usize,
) -> Result<Tokens<'a>> {
    if !reader.header.extensions.has(Extensions::ROWS) {
        return Err(cursor.damaged("a column kind is unknown"));
    }
    let (size, end) = (cursor.varint(reader)?, cursor.origin);
    if count > size || size >= MAX_ROW_SIZE || end >= MAX_ROW_POSITION {
        return Err(cursor.damaged("a row's size is impossible"));
    }
    Ok(Tokens { rest: reader.read(end.saturating_sub(size), size)?, end })
}

impl<'a> Tokens<'a> {
    /// A cursor on the token that `address` refers to.
    #[inline(always)]
    pub(crate) fn at(reader: &Reader<'a>, address: usize) -> Result<Self> {
        let (end, distance) = (real_position(address), (address >> DISTANCE_SHIFT) % MAX_ROW_SIZE);
        Ok(Self { rest: reader.read(end.wrapping_sub(distance), distance)?, end })
    }

    /// Moves past `count` values, and charges for the time that this takes.
    #[inline(always)]
    pub(crate) fn advance(&mut self, count: usize, budget: &mut Budget) -> Result<()> {
        if count > 0 {
            let mut tokens = *self;
            budget.charge(tokens.skip(count)? / TOKENS_PER_CHARGE)?;
            *self = tokens;
        }
        Ok(())
    }

    /// The address of the next value.
    #[inline]
    pub(crate) fn address(&self) -> usize {
        self.address_of(Part::Value)
    }

    /// The address of the dict of fields of the next value, which is a record.
    #[inline]
    pub(crate) fn fields_address(&self) -> usize {
        self.address_of(Part::Fields)
    }

    /// Moves past the next value, and returns where it is stored.
    #[inline(always)]
    pub(crate) fn next_item(&mut self, budget: &mut Budget) -> Result<Span> {
        let start = *self;
        match self.token()? {
            Token::Link(column) => return Ok(Span::item(column, 0)),
            Token::Scalar(_) | Token::LinkedList { .. } => {}
            _ => {
                *self = start;
                self.advance(1, budget)?;
            }
        }
        Ok(Span::item(start.address(), 0))
    }

    /// The error for a token that parses differently the second time, because another thread or
    /// process rewrote the frame.
    pub(crate) fn changed(&self) -> Error {
        self.damaged("it changed while it was being read")
    }

    #[inline]
    fn address_of(&self, part: Part) -> usize {
        IS_ADDRESS | (part as usize) << PART_SHIFT | self.rest.len() << DISTANCE_SHIFT | self.end
    }

    /// The column whose item 0 is the next value: a stored one if the value is a link.
    #[inline]
    fn column(mut self) -> Result<usize> {
        let address = self.address();
        if self.rest.first() != Some(&crate::layout::tags::LINK) {
            return Ok(address);
        }
        Ok(if let Token::Link(column) = self.token()? { column } else { address })
    }
}

/// Values that are stored one after another: the items of a row column, or of a sequence in one.
#[derive(Debug, Clone, Copy)]
pub struct Row {
    /// The address of the first value.
    pub(crate) first: usize,
}

impl Row {
    /// Calls `each` with a span for each of `items`, in order.
    pub fn pick(
        self,
        reader: &Reader,
        items: Range<usize>,
        budget: &mut Budget,
        mut each: impl FnMut(Span) -> Result<(), NoMemory>,
    ) -> Result<()> {
        let mut tokens = Tokens::at(reader, self.first)?;
        tokens.advance(items.start, budget)?;
        let mut values = RowLinks::of(tokens);
        for _ in items {
            each(Span::item(values.next_column()?, 0))?;
        }
        budget.charge(values.cost())
    }
}

/// Gives the columns of the children of a tuple, a dict or a record in a row, as stored links do.
pub(crate) struct RowLinks<'a> {
    own: Tokens<'a>,
    /// Whether `own` is still on the value that was given last.
    is_behind: bool,
    /// For a record: its template's field names and then defaults.
    template: Option<Tokens<'a>>,
    /// One bit for each child that is left, which is set if the child is in `own`.
    own_children: u128,
    skipped: usize,
}

impl<'a> RowLinks<'a> {
    fn of(own: Tokens<'a>) -> Self {
        Self { own, is_behind: false, template: None, own_children: 0, skipped: 0 }
    }

    /// For the container at `address`.
    pub fn new(reader: &Reader<'a>, address: usize) -> Result<Self> {
        let mut own = Tokens::at(reader, address)?;
        let Token::Record { template, mask } = own.token()? else { return Ok(Self::of(own)) };
        let template = Template::at(reader, template, mask)?;
        let own_children = u128::from(mask) << template.width;
        Ok(Self { template: Some(template.field_names()?), own_children, ..Self::of(own) })
    }

    #[inline]
    pub fn next_column(&mut self) -> Result<usize> {
        if let Some(template) = &mut self.template {
            let (address, is_own) = (template.address(), self.own_children & 1 != 0);
            // A field name or a default is one token.
            template.token()?;
            self.own_children >>= 1;
            if !is_own {
                return Ok(address);
            }
        }
        if std::mem::replace(&mut self.is_behind, true) {
            self.skipped += self.own.skip(1)?;
        }
        self.own.column()
    }

    /// What to charge for the tokens skipped so far.
    pub fn cost(&self) -> usize {
        self.skipped / TOKENS_PER_CHARGE
    }
}

impl<'a> Reader<'a> {
    /// [`Reader::tokens`] for a span whose column is an address.
    #[inline(never)]
    pub(crate) fn tokens_in_row(
        &self,
        span: Span,
        budget: &mut Budget,
    ) -> Result<Option<Tokens<'a>>> {
        let first = match self.column(span)?.form {
            Form::Row(row) => row.first,
            _ if is_value(span.column) => span.column,
            _ => return Ok(None),
        };
        let mut tokens = Tokens::at(self, first)?;
        tokens.advance(span.start, budget).map(|()| Some(tokens))
    }

    /// The number of items and the form of the column that `address` stands for.
    #[inline(never)]
    pub(crate) fn column_in_row(&self, address: usize) -> Result<(usize, Form)> {
        let start = Tokens::at(self, address)?;
        let (mut tokens, origin) = (start, start.end);
        let is = |part: Part| address == start.address_of(part);
        let links = |count| Links::in_row(address, count);
        let form = match tokens.token()? {
            Token::Sequence(_, count) if is(Part::Items) => {
                return Ok((count, Form::Row(Row { first: tokens.address() })));
            }
            Token::Record { template, mask } => {
                let template = Template::at(self, template, mask)?;
                if is(Part::Fields) {
                    Form::Record(links(2 * template.width))
                } else {
                    let (flavor, name) = template.flavor()?;
                    let state = start.address_of(Part::Fields);
                    Form::Custom { flavor, name: name.address(), state, extra: None }
                }
            }
            Token::Scalar(scalar) => scalar_form(scalar, tokens.position(), origin),
            Token::Sequence(SequenceKind::Tuple, count @ 1..=MAX_TUPLE_WIDTH) => {
                Form::Tuple(links(count))
            }
            Token::Sequence(kind, count) => {
                let offsets = Offsets::single(count, origin);
                Form::Sequence { kind, inner: start.address_of(Part::Items), offsets }
            }
            Token::Dict(entries) => Form::Record(links(2 * entries)),
            Token::Object(flavor) => {
                let name = tokens.address();
                tokens.name()?;
                Form::Custom { flavor, name, state: tokens.column()?, extra: None }
            }
            Token::Link(_) => Form::Row(Row { first: start.address() }),
            Token::LinkedList { column, count } => {
                let offsets = Offsets::single(count, origin);
                Form::Sequence { kind: SequenceKind::List, inner: column, offsets }
            }
        };
        Ok((1, form))
    }
}

/// Whether `position` is the address of a whole value, which a walk can read as tokens.
#[inline(always)]
pub(crate) fn is_value(position: usize) -> bool {
    position >> PART_SHIFT == IS_ADDRESS >> PART_SHIFT
}

/// Whether `position` is the address of a record's dict of fields.
#[inline(always)]
pub(crate) fn is_fields(position: usize) -> bool {
    position >> PART_SHIFT == IS_ADDRESS >> PART_SHIFT | Part::Fields as usize
}

/// `end` is the position just after the scalar.
fn scalar_form(scalar: Scalar, end: usize, origin: usize) -> Form {
    let blob =
        |kind, bytes: &[u8]| Form::Blobs(Blobs::single(kind, end - bytes.len()..end, origin));
    match scalar {
        Scalar::None => Form::None,
        Scalar::Bool(truth) => Form::Bool(Ints::single(truth.into(), origin)),
        Scalar::Int(value) => Form::Int(Ints::single(value, origin)),
        Scalar::Unsigned(_) => Form::Int(Ints::single_unsigned_at(end - 8, origin)),
        Scalar::Float(_) => Form::Float { at: end - 8 },
        Scalar::Str(bytes) => blob(BlobKind::Str, bytes),
        Scalar::Bytes(bytes) => blob(BlobKind::Bytes, bytes),
        Scalar::ByteArray(bytes) => blob(BlobKind::ByteArray, bytes),
    }
}
