//! The one parser of the tagged values in a row column.

use crate::cost::Budget;
use crate::layout::address::{self, Part};
use crate::layout::tags;
use crate::layout::varint::read_varint;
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
        self.next_if(Some).ok_or_else(|| self.impossible())
    }

    /// Moves past the next token if it is valid, and `pick` makes something of it.
    #[inline(always)]
    pub fn next_if<T>(&mut self, pick: impl FnOnce(Token<'a>) -> Option<T>) -> Option<T> {
        let (picked, after) = self.with_token(
            #[inline(always)]
            |token, after| Some((pick(token)?, after)),
        )??;
        *self = after;
        Some(picked)
    }

    /// Moves past the next token if it is an int with one of the tags for 0 to 2^32.
    #[inline(always)]
    pub(crate) fn natural(&mut self) -> Option<u32> {
        let int;
        (int, self.rest) = match *self.rest {
            [int @ ..=tags::LAST_SMALL_INT, ref rest @ ..] | [tags::U8, int, ref rest @ ..] => {
                (int.into(), rest)
            }
            [tags::U16, low, high, ref rest @ ..] => (u16::from_le_bytes([low, high]).into(), rest),
            [tags::U32, b0, b1, b2, b3, ref rest @ ..] => {
                (u32::from_le_bytes([b0, b1, b2, b3]), rest)
            }
            _ => return None,
        };
        Some(int)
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

    /// The error for a token that does not parse.
    #[inline(always)]
    pub(crate) fn impossible(&self) -> Error {
        self.damaged("a row's value is cut short or impossible")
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

    /// Parses the next token, and passes it to `then` with a cursor on what follows. Returns `None`
    /// if the token is not valid.
    ///
    /// Each tag has its own call of `then`. If that call is inlined, its `match` on the token
    /// disappears, and the token stays in registers.
    #[inline(always)]
    pub(crate) fn with_token<T>(mut self, then: impl FnOnce(Token<'a>, Self) -> T) -> Option<T> {
        use crate::SequenceKind::{FrozenSet, List, Set, Tuple};
        let int = |value: i64| Token::Scalar(Scalar::Int(value));
        let [tag] = self.fixed()?;
        // The commonest ranges of tags are tested first, each with one comparison.
        if tag.cast_signed() >= tags::FIRST_NEGATIVE_INT.cast_signed() {
            return Some(then(int(tag.cast_signed().into()), self));
        }
        if tag < tags::SHORT_LIST {
            let text = self.rest.split_off(..usize::from(tag - tags::SHORT_STR))?;
            return Some(then(Token::Scalar(Scalar::Str(text)), self));
        }
        if tag < tags::NONE {
            return Some(if tag < tags::SHORT_DICT {
                then(Token::Sequence(List, (tag - tags::SHORT_LIST).into()), self)
            } else if tag < tags::SHORT_TUPLE {
                then(Token::Dict((tag - tags::SHORT_DICT).into()), self)
            } else {
                then(Token::Sequence(Tuple, (tag - tags::SHORT_TUPLE).into()), self)
            });
        }
        Some(match tag {
            tags::NONE => then(Token::Scalar(Scalar::None), self),
            tags::FALSE => then(Token::Scalar(Scalar::Bool(false)), self),
            tags::TRUE => then(Token::Scalar(Scalar::Bool(true)), self),
            tags::FLOAT => then(Token::Scalar(Scalar::Float(self.fixed()?)), self),
            tags::U8 => then(int(u8::from_le_bytes(self.fixed()?).into()), self),
            tags::U16 => then(int(u16::from_le_bytes(self.fixed()?).into()), self),
            tags::U32 => then(int(u32::from_le_bytes(self.fixed()?).into()), self),
            tags::U64 => {
                then(Token::Scalar(Scalar::Unsigned(i64::from_le_bytes(self.fixed()?))), self)
            }
            tags::I8 => then(int(i8::from_le_bytes(self.fixed()?).into()), self),
            tags::I16 => then(int(i16::from_le_bytes(self.fixed()?).into()), self),
            tags::I32 => then(int(i32::from_le_bytes(self.fixed()?).into()), self),
            tags::I64 => then(int(i64::from_le_bytes(self.fixed()?)), self),
            tags::STR => then(Token::Scalar(Scalar::Str(self.blob()?)), self),
            tags::BYTES => then(Token::Scalar(Scalar::Bytes(self.blob()?)), self),
            tags::DICT => then(Token::Dict(self.count()?), self),
            tags::BYTE_ARRAY => then(Token::Scalar(Scalar::ByteArray(self.blob()?)), self),
            tags::LIST => then(Token::Sequence(List, self.count()?), self),
            tags::TUPLE => then(Token::Sequence(Tuple, self.count()?), self),
            tags::SET => then(Token::Sequence(Set, self.count()?), self),
            tags::FROZEN_SET => then(Token::Sequence(FrozenSet, self.count()?), self),
            tags::OBJECT => {
                let flavor = Flavor::from_code(u8::from_le_bytes(self.fixed()?));
                then(Token::Object(flavor.filter(|&flavor| flavor != Flavor::Container)?), self)
            }
            tags::RECORD => {
                then(Token::Record { template: self.link()?, mask: self.varint()? as u64 }, self)
            }
            tags::LINK => then(Token::Link(self.link()?), self),
            tags::LINKED_LIST => {
                then(Token::LinkedList { column: self.link()?, count: self.varint()? }, self)
            }
            _ => return None,
        })
    }

    #[inline(always)]
    fn fixed<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (bytes, rest) = self.rest.split_first_chunk()?;
        self.rest = rest;
        Some(*bytes)
    }

    #[inline(always)]
    fn varint(&mut self) -> Option<usize> {
        #[inline(never)]
        fn long(mut rest: &[u8]) -> Option<(usize, &[u8])> {
            let next = || rest.split_off_first().copied().ok_or(());
            Some((read_varint(next).ok()??, rest))
        }
        let value;
        (value, self.rest) = match *self.rest {
            [byte @ ..0x80, ref rest @ ..] => (byte.into(), rest),
            [low, high @ ..0x80, ref rest @ ..] => {
                (usize::from(low & 0x7f) | usize::from(high) << 7, rest)
            }
            _ => long(self.rest)?,
        };
        Some(value)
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

    /// The field just after a tag. It points before that tag, so links cannot form a cycle.
    #[inline(always)]
    fn link(&mut self) -> Option<usize> {
        let tag = self.position() - 1;
        self.varint().filter(|target| (HEADER_SIZE..tag).contains(target))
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

    /// The first `count` keys, and the others.
    pub fn split_at(&self, count: usize) -> Result<(Self, Self)> {
        let mut tokens = Tokens { rest: self.bytes, end: self.row };
        let first = Self { bytes: tokens.keys(count)?, count, ..*self };
        Ok((first, Self { bytes: tokens.rest, count: self.count - count, ..*self }))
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
