//! The kinds of column, and how each is parsed.

use std::ops::Range;

use crate::cost::Budget;
use crate::layout::terms::kind;
use crate::read::reader::Cursor;
use crate::read::rows::{self, Row};
use crate::{
    Arrays, BlobKind, Error, Extensions, Flavor, HEADER_SIZE, Ints, Links, Mixed, Offsets, Ranges,
    Reader, Result, SequenceKind, Span, Tokens, Value,
};

/// A parsed column: a sequence of `count` values, its *items*, that are stored in the same form.
#[derive(Debug, Clone, Copy)]
pub struct Column {
    pub position: usize,
    pub count: usize,
    pub form: Form,
}

impl Column {
    /// The error for a column that parses differently the second time, because another thread or
    /// process rewrote the frame.
    pub fn changed(&self) -> Error {
        Error::damaged("it changed while it was being read", self.position)
    }

    /// Converts a stored integer of a bool column, which must be 0 or 1.
    #[inline]
    pub fn truth(&self, bit: i64) -> Result<bool> {
        match bit {
            0 | 1 => Ok(bit == 1),
            _ => Err(Error::damaged("a bool is neither 0 nor 1", self.position)),
        }
    }
}

/// The fields of a column, by kind. Links are resolved to positions. Vectors are only located, and
/// are read on demand.
#[derive(Debug, Clone, Copy)]
pub enum Form {
    None,
    Bool(Ints),
    Int(Ints),
    Float {
        at: usize,
    },
    Blobs(Blobs),
    /// Dictionary encoding: item `i` is item `codes[i]` of the column at `words`.
    Coded {
        words: usize,
        codes: Ints,
    },
    Arrays(Arrays),
    Sequence {
        kind: SequenceKind,
        inner: usize,
        offsets: Offsets,
    },
    Tuple(Links),
    /// Dicts with the same keys. The links are to the key columns, and then to as many value
    /// columns.
    Record(Links),
    /// Dicts with any keys. `offsets` gives the range of `keys` and `values` that each dict takes.
    Map {
        keys: usize,
        values: usize,
        offsets: Offsets,
    },
    Mixed(Mixed),
    Custom {
        flavor: Flavor,
        name: usize,
        state: usize,
        extra: Option<usize>,
    },
    Reference {
        positions: Ints,
        indices: Ints,
    },
    /// Tagged values, each of which can be of any type.
    Row(Row),
}

impl Form {
    #[inline]
    pub fn is_leaf(&self) -> bool {
        use Form::{Arrays, Blobs, Bool, Float, Int, None};
        matches!(self, None | Bool(_) | Int(_) | Float { .. } | Blobs(_) | Arrays(_))
    }
}

/// A column of byte strings, which are stored back to back just before the column.
#[derive(Debug, Clone, Copy)]
pub struct Blobs {
    pub kind: BlobKind,
    at: usize,
    size: usize,
    offsets: Offsets,
}

impl Blobs {
    /// A column of the one blob at these positions.
    pub(crate) fn single(kind: BlobKind, bytes: Range<usize>, origin: usize) -> Self {
        let (at, size) = (bytes.start, bytes.len());
        Self { kind, at, size, offsets: Offsets::single(size, origin) }
    }

    /// Returns the bytes of all of `items`, and the range of each item within those bytes.
    #[inline]
    pub fn load<'a>(
        &self,
        reader: &Reader<'a>,
        items: Range<usize>,
    ) -> Result<(&'a [u8], Ranges<'a>)> {
        let ranges = self.ranges(reader, items)?;
        Ok((reader.read(self.at + ranges.extent.start, ranges.extent.len())?, ranges))
    }

    #[inline]
    pub fn ranges<'a>(&self, reader: &Reader<'a>, items: Range<usize>) -> Result<Ranges<'a>> {
        let ranges = self.offsets.load(reader, items)?;
        if ranges.extent.end > self.size {
            return Err(Error::damaged("a string runs past its blob", self.at + self.size));
        }
        Ok(ranges)
    }
}

impl<'a> Reader<'a> {
    pub fn root(&self) -> Span {
        // A position this large is outside any structure, and must not pass for an address.
        Span::item(self.header.root.min(isize::MAX as usize), 0)
    }

    /// The items of the root value, which must be a list.
    #[inline]
    pub fn list(&self) -> Result<Span> {
        let (column, index) = Value::at(*self, self.root())?.place();
        match column.form {
            Form::Sequence { kind: SequenceKind::List, inner, offsets } => {
                Ok(Span::new(inner, offsets.load(self, index..index + 1)?.extent))
            }
            _ => Err(Error::damaged("it does not hold a list", self.header.root)),
        }
    }

    /// Parses the column of `span`, and checks that the span's items exist.
    #[inline]
    pub fn column(&self, span: Span) -> Result<Column> {
        let mut cursor = Cursor { origin: span.column, at: span.column };
        let has_items = |count| {
            if span.start > span.end || span.end > count || count > isize::MAX as usize {
                return Err(Error::damaged("a column has too few items", span.column));
            }
            Ok(count)
        };
        if rows::is_address(span.column) {
            let (count, form) = self.column_in_row(span.column)?;
            return Ok(Column { position: span.column, count: has_items(count)?, form });
        }
        if span.column < HEADER_SIZE {
            return Err(cursor.damaged("a column lies inside the header"));
        }
        let kind = cursor.byte(self)?;
        let count = has_items(cursor.varint(self)?)?;
        Ok(Column { position: span.column, count, form: self.form(cursor, kind, count)? })
    }

    /// The kind byte of the stored column at `position`.
    #[inline(always)]
    pub(crate) fn kind_at(&self, position: usize) -> Result<u8> {
        Cursor { origin: position, at: position }.byte(self)
    }

    /// If the items of `span` are tagged values, returns a cursor on the first.
    #[inline(always)]
    pub(crate) fn tokens(&self, span: Span, budget: &mut Budget) -> Result<Option<Tokens<'a>>> {
        if rows::is_address(span.column) {
            return self.tokens_in_row(span, budget);
        }
        let mut cursor = Cursor { origin: span.column, at: span.column };
        if span.column < HEADER_SIZE || cursor.byte(self)? != kind::ROW {
            return Ok(None);
        }
        let count = cursor.varint(self)?;
        let mut tokens = rows::content(cursor, self, count)?;
        if span.start > span.end || span.end > count {
            return Err(cursor.damaged("a column has too few items"));
        }
        tokens.advance(span.start, budget)?;
        Ok(Some(tokens))
    }

    /// The bytes of the first item of the column at `position`, which must be of `kind`.
    #[inline]
    pub fn first_blob(&self, position: usize, kind: BlobKind) -> Result<&'a [u8]> {
        if rows::is_value(position) && kind == BlobKind::Str {
            return Tokens::at(self, position)?.name();
        }
        let mut cursor = Cursor { origin: position, at: position };
        if cursor.byte(self)? != kind as u8 {
            return Err(cursor.damaged("a name or a dtype is not a string"));
        }
        let count = cursor.varint(self)?;
        // Refuse what `column` refuses, since a copy of the frame reads a name as a column.
        if count > isize::MAX as usize {
            return Err(cursor.damaged("a column has too few items"));
        }
        Ok(self.blobs(cursor, kind, count)?.load(self, 0..1)?.0)
    }

    /// The bit patterns of `items` of the float column whose values are at `at`.
    pub fn floats(&self, at: usize, items: Range<usize>) -> Result<&'a [[u8; 8]]> {
        Ok(self.read(at + items.start * 8, items.len() * 8)?.as_chunks().0)
    }

    /// The target of item `index` of the reference column at `position`.
    pub fn target(
        &self,
        position: usize,
        positions: &Ints,
        indices: &Ints,
        index: usize,
    ) -> Result<Span> {
        let target = Span::item(positions.size(self, index)?, indices.size(self, index)?);
        if target.column < position
            && matches!(self.column(target)?.form, Form::Arrays(_) | Form::Custom { .. })
        {
            return Ok(target);
        }
        Err(Error::damaged("a reference has no valid target", position))
    }

    #[inline]
    fn form(&self, mut cursor: Cursor, kind: u8, count: usize) -> Result<Form> {
        let fields = &mut cursor;
        Ok(match kind {
            kind::NONE => Form::None,
            kind::BOOL => Form::Bool(Ints::parse(fields, self, count)?),
            kind::INT => Form::Int(Ints::parse(fields, self, count)?),
            kind::FLOAT => Form::Float { at: fields.skip(self, count, 8)? },
            kind::BIG_INT => Form::Blobs(self.blobs(cursor, BlobKind::BigInt, count)?),
            kind::STR => Form::Blobs(self.blobs(cursor, BlobKind::Str, count)?),
            kind::BYTES => Form::Blobs(self.blobs(cursor, BlobKind::Bytes, count)?),
            kind::BYTE_ARRAY => Form::Blobs(self.blobs(cursor, BlobKind::ByteArray, count)?),
            kind::CODED => {
                let words = fields.link(self)?;
                let has = |feature| self.header.extensions.has(feature);
                let flavor = || {
                    let mut cursor = Cursor { origin: words, at: words + 1 };
                    cursor.varint(self).and_then(|_| cursor.byte(self)).map(Flavor::from_code)
                };
                match self.read(words, 1)? {
                    [kind::STR] => {}
                    [kind::BYTES] if has(Extensions::CODED_BYTES) => {}
                    [kind::CUSTOM]
                        if has(Extensions::CODED_VALUES) && flavor()? == Some(Flavor::Value) => {}
                    _ => return Err(fields.damaged("coded words are not strings")),
                }
                Form::Coded { words, codes: Ints::parse(fields, self, count)? }
            }
            kind::ARRAY => Form::Arrays(Arrays::parse(fields, self, count)?),
            kind::SEQUENCE => Form::Sequence {
                kind: match fields.byte(self)? {
                    0 => SequenceKind::List,
                    1 => SequenceKind::Tuple,
                    2 => SequenceKind::Set,
                    3 => SequenceKind::FrozenSet,
                    _ => return Err(fields.damaged("a sequence type is unknown")),
                },
                inner: fields.link(self)?,
                offsets: Offsets::parse(fields, self, count)?,
            },
            kind::TUPLE => {
                let width = fields.varint(self)?;
                Form::Tuple(cursor.links(self, width)?)
            }
            kind::RECORD => {
                let width = fields.varint(self)?;
                Form::Record(cursor.links(self, width.saturating_mul(2))?)
            }
            kind::MAP => Form::Map {
                keys: fields.link(self)?,
                values: fields.link(self)?,
                offsets: Offsets::parse(fields, self, count)?,
            },
            kind::MIXED => Form::Mixed(Mixed::parse(cursor, self, count)?),
            kind::CUSTOM => {
                let flavor = Flavor::from_code(fields.byte(self)?)
                    .ok_or_else(|| fields.damaged("a custom flavor is unknown"))?;
                Form::Custom {
                    flavor,
                    name: fields.link(self)?,
                    state: fields.link(self)?,
                    extra: (flavor == Flavor::Container).then(|| fields.link(self)).transpose()?,
                }
            }
            kind::REFERENCE if self.header.references => Form::Reference {
                positions: Ints::parse(fields, self, count)?,
                indices: Ints::parse(fields, self, count)?,
            },
            kind::ROW => Form::Row(Row { first: rows::content(cursor, self, count)?.address() }),
            _ => return Err(fields.damaged("a column kind is unknown")),
        })
    }

    #[inline]
    fn blobs(&self, mut cursor: Cursor, kind: BlobKind, count: usize) -> Result<Blobs> {
        let size = cursor.varint(self)?;
        match cursor.origin.checked_sub(size) {
            Some(at) if at >= HEADER_SIZE => {
                Ok(Blobs { kind, at, size, offsets: Offsets::parse(&mut cursor, self, count)? })
            }
            _ => Err(cursor.damaged("a blob starts before the structure")),
        }
    }
}
