//! The one parser of the tagged values in a row column.

use crate::cost::Budget;
use crate::layout::address::{self, Part};
use crate::layout::tags;
use crate::{Error, Flavor, HEADER_SIZE, Result, SequenceKind, Span};

/// A value that holds no other.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scalar<'a> {
    None,
    Bool(bool),
    Int(i64),
    /// The bits of an unsigned 64-bit int.
    Unsigned(i64),
    Float([u8; 8]),
    /// Not yet checked to be valid text.
    Str(&'a [u8]),
    Bytes(&'a [u8]),
    ByteArray(&'a [u8]),
}

/// One tag and its fields. The values inside a container follow as further tokens.
#[derive(Debug, Clone, Copy)]
pub enum Token<'a> {
    Scalar(Scalar<'a>),
    Sequence(SequenceKind, usize),
    /// The number of entries. All the keys follow, and then all the values.
    Dict(usize),
    /// An object of a custom type. The type's name follows, and then the object's state.
    Object(Flavor),
    /// An object with fields. A value follows for each bit of `mask`. The other fields have the
    /// defaults in the [`Template`](crate::Template) at that position.
    Record {
        template: usize,
        mask: u64,
    },
    /// Item 0 of the column at this position.
    Link(usize),
    /// A list of the first `count` items of a column.
    LinkedList {
        column: usize,
        count: usize,
    },
}

/// A cursor over the values of a row column, or over the last of them.
#[derive(Debug, Clone, Copy)]
pub struct Tokens<'a> {
    /// The bytes that are left.
    pub(crate) rest: &'a [u8],
    /// The position at which those bytes end: that of their column.
    pub(crate) end: usize,
}

impl<'a> Tokens<'a> {
    /// The position of the next token.
    #[inline(always)]
    pub fn position(&self) -> usize {
        self.end - self.rest.len()
    }

    #[inline(always)]
    pub fn token(&mut self) -> Result<Token<'a>> {
        match self.parse() {
            Some(token) => Ok(token),
            None => Err(self.damaged("a row's value is cut short or impossible")),
        }
    }

    /// Moves past the next value and returns it, if it is a valid scalar.
    #[inline(always)]
    pub fn next_if_scalar(&mut self) -> Option<Scalar<'a>> {
        let mut after = *self;
        let Token::Scalar(scalar) = after.parse()? else { return None };
        *self = after;
        Some(scalar)
    }

    /// The next value, which must be a scalar.
    #[inline(always)]
    pub fn scalar(&mut self) -> Result<Scalar<'a>> {
        if let Some(text) = self.short_str() {
            return Ok(Scalar::Str(text));
        }
        self.other_scalar()
    }

    /// The next value, which must be a string that names a type.
    #[inline(always)]
    pub fn name(&mut self) -> Result<&'a [u8]> {
        match self.scalar()? {
            Scalar::Str(name) => Ok(name),
            _ => Err(self.damaged("a name or a dtype is not a string")),
        }
    }

    /// Moves past `count` scalars, and returns their bytes.
    #[inline(always)]
    pub fn keys(&mut self, count: usize) -> Result<&'a [u8]> {
        let start = self.rest;
        for _ in 0..count {
            self.scalar()?;
        }
        Ok(&start[..start.len() - self.rest.len()])
    }

    /// Moves past `count` whole values. Returns the number of tokens in them.
    pub fn skip(&mut self, mut count: usize) -> Result<usize> {
        let mut tokens = 0;
        while count > 0 {
            tokens += 1;
            count -= 1;
            count += match self.token()? {
                Token::Sequence(_, items) => items,
                Token::Dict(entries) => 2 * entries,
                Token::Object(_) => 2,
                Token::Record { mask, .. } => mask.count_ones() as usize,
                Token::Scalar(_) | Token::Link(_) | Token::LinkedList { .. } => 0,
            };
        }
        Ok(tokens)
    }

    #[inline(always)]
    pub(crate) fn damaged(&self, what: &'static str) -> Error {
        Error::damaged(what, self.end)
    }

    #[inline(always)]
    fn short_str(&mut self) -> Option<&'a [u8]> {
        let (&tag @ tags::SHORT_STR..tags::SHORT_LIST, rest) = self.rest.split_first()? else {
            return None;
        };
        let (text, rest) = rest.split_at_checked(usize::from(tag - tags::SHORT_STR))?;
        self.rest = rest;
        Some(text)
    }

    /// Takes a copy of the cursor, so that the caller's can stay in registers.
    #[inline(always)]
    fn other_scalar(&mut self) -> Result<Scalar<'a>> {
        #[inline(never)]
        fn parse(mut tokens: Tokens<'_>) -> Result<(Scalar<'_>, &[u8])> {
            match tokens.token()? {
                Token::Scalar(scalar) => Ok((scalar, tokens.rest)),
                _ => Err(tokens.damaged("a key or a name in a row is not a scalar")),
            }
        }
        let (scalar, rest) = parse(*self)?;
        self.rest = rest;
        Ok(scalar)
    }

    #[inline(always)]
    fn parse(&mut self) -> Option<Token<'a>> {
        let position = self.position();
        let [tag] = self.fixed()?;
        let scalar = match tag {
            ..=tags::LAST_SMALL_INT | tags::FIRST_NEGATIVE_INT.. => {
                Scalar::Int(tag.cast_signed().into())
            }
            tags::SHORT_STR..tags::SHORT_LIST => {
                Scalar::Str(self.rest.split_off(..usize::from(tag - tags::SHORT_STR))?)
            }
            tags::SHORT_LIST..tags::SHORT_DICT => {
                return Some(Token::Sequence(SequenceKind::List, (tag - tags::SHORT_LIST).into()));
            }
            tags::SHORT_DICT..tags::SHORT_TUPLE => {
                return Some(Token::Dict((tag - tags::SHORT_DICT).into()));
            }
            tags::SHORT_TUPLE..tags::NONE => {
                let count = (tag - tags::SHORT_TUPLE).into();
                return Some(Token::Sequence(SequenceKind::Tuple, count));
            }
            tags::NONE => Scalar::None,
            tags::FALSE => Scalar::Bool(false),
            tags::TRUE => Scalar::Bool(true),
            tags::FLOAT => Scalar::Float(self.fixed()?),
            tags::U8 => Scalar::Int(u8::from_le_bytes(self.fixed()?).into()),
            tags::U16 => Scalar::Int(u16::from_le_bytes(self.fixed()?).into()),
            tags::U32 => Scalar::Int(u32::from_le_bytes(self.fixed()?).into()),
            tags::U64 => Scalar::Unsigned(i64::from_le_bytes(self.fixed()?)),
            tags::I8 => Scalar::Int(i8::from_le_bytes(self.fixed()?).into()),
            tags::I16 => Scalar::Int(i16::from_le_bytes(self.fixed()?).into()),
            tags::I32 => Scalar::Int(i32::from_le_bytes(self.fixed()?).into()),
            tags::I64 => Scalar::Int(i64::from_le_bytes(self.fixed()?)),
            tags::STR => Scalar::Str(self.blob()?),
            tags::BYTES => Scalar::Bytes(self.blob()?),
            tags::DICT => return Some(Token::Dict(self.count()?)),
            tags::BYTE_ARRAY => Scalar::ByteArray(self.blob()?),
            tags::LIST => return Some(Token::Sequence(SequenceKind::List, self.count()?)),
            tags::TUPLE => return Some(Token::Sequence(SequenceKind::Tuple, self.count()?)),
            tags::SET => return Some(Token::Sequence(SequenceKind::Set, self.count()?)),
            tags::FROZEN_SET => {
                return Some(Token::Sequence(SequenceKind::FrozenSet, self.count()?));
            }
            tags::OBJECT => {
                let flavor = Flavor::from_code(u8::from_le_bytes(self.fixed()?));
                return flavor.filter(|&flavor| flavor != Flavor::Container).map(Token::Object);
            }
            tags::RECORD => {
                let template = self.link(position)?;
                return Some(Token::Record { template, mask: self.varint()? as u64 });
            }
            tags::LINK => return Some(Token::Link(self.link(position)?)),
            tags::LINKED_LIST => {
                let column = self.link(position)?;
                return Some(Token::LinkedList { column, count: self.varint()? });
            }
        };
        Some(Token::Scalar(scalar))
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*bytes)
    }

    #[inline(always)]
    fn varint(&mut self) -> Option<usize> {
        let (mut value, mut shift) = (0, 0);
        loop {
            let [byte] = self.fixed()?;
            if shift == 63 && byte > 1 {
                return None;
            }
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
            shift += 7;
        }
    }

    /// Each value takes at least a byte, which bounds a container's length.
    #[inline(always)]
    fn count(&mut self) -> Option<usize> {
        self.varint().filter(|&count| count <= self.rest.len())
    }

    #[inline(always)]
    fn blob(&mut self) -> Option<&'a [u8]> {
        let size = self.varint()?;
        self.rest.split_off(..size)
    }

    /// A link points before its own token, so links cannot form a cycle.
    #[inline(always)]
    fn link(&mut self, token_position: usize) -> Option<usize> {
        self.varint().filter(|target| (HEADER_SIZE..token_position).contains(target))
    }
}

/// The keys of a dict in a row. Dicts whose keys have equal bytes have equal keys.
#[derive(Debug, Clone, Copy)]
pub struct Keys<'a> {
    pub bytes: &'a [u8],
    pub count: usize,
    /// The position of the row, for error messages.
    pub row: usize,
}

impl<'a> Keys<'a> {
    pub fn scalars(&self) -> impl Iterator<Item = Result<Scalar<'a>>> + use<'a> {
        let mut tokens = Tokens { rest: self.bytes, end: self.row };
        (0..self.count).map(move |_| tokens.scalar())
    }
}

impl Tokens<'_> {
    /// Moves past `count` values, and charges a byte for each token, which bounds the time that
    /// skipping can take.
    #[inline(always)]
    pub(crate) fn advance(&mut self, count: usize, budget: &mut Budget) -> Result<()> {
        if count > 0 {
            let mut tokens = *self;
            budget.charge(tokens.skip(count)?)?;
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
    pub(crate) fn address_of(&self, part: Part) -> usize {
        address::new(self.end, self.rest.len(), part)
    }

    /// The column whose item 0 is the next value: a stored one if the value is a link.
    #[inline]
    pub(crate) fn column(mut self) -> Result<usize> {
        let address = self.address();
        if self.rest.first() != Some(&tags::LINK) {
            return Ok(address);
        }
        Ok(if let Token::Link(column) = self.token()? { column } else { address })
    }
}
