//! The kinds of column, and how each is parsed.

use std::ops::Range;

use crate::cost::Budget;
use crate::layout::address;
use crate::layout::terms::kind;
use crate::read::reader::Cursor;
use crate::{
    Arrays, BlobKind, Error, Extensions, Flavor, HEADER_SIZE, Ints, Links, Mixed, Offsets, Ranges,
    Reader, Result, Row, SequenceKind, Span, Tokens,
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
    #[inline(always)]
    pub fn load<'a>(
        &self,
        reader: &Reader<'a>,
        items: Range<usize>,
    ) -> Result<(&'a [u8], Ranges<'a>)> {
        let ranges = self.ranges(reader, items)?;
        Ok((reader.read(self.at + ranges.extent.start, ranges.extent.len())?, ranges))
    }

    #[inline(always)]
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

    /// Parses the column of `span`, and checks that the span's items exist.
    #[inline]
    pub fn column(&self, span: Span) -> Result<Column> {
        self.with_column(span, Ok)
    }

    /// Parses a column as [`Reader::column`] does, and passes it to `then`.
    ///
    /// Each common kind of column has its own call of `then`. If that call is inlined, its `match` on
    /// the form disappears, and the column's fields stay in registers.
    #[inline(always)]
    pub(crate) fn with_column<T>(
        &self,
        span: Span,
        then: impl FnOnce(Column) -> Result<T>,
    ) -> Result<T> {
        let (position, mut cursor) = (span.column, Cursor { origin: span.column, at: span.column });
        let has_items = |count| {
            if span.start > span.end || span.end > count || count > isize::MAX as usize {
                return Err(Error::damaged("a column has too few items", position));
            }
            Ok(count)
        };
        let (count, form) = if address::is_address(position) {
            let (count, form) = self.column_in_row(position)?;
            (has_items(count)?, form)
        } else {
            if position < HEADER_SIZE {
                return Err(cursor.damaged("a column lies inside the header"));
            }
            let kind = cursor.byte(self)?;
            let count = has_items(cursor.varint(self)?)?;
            let (column, fields) = (|form| Column { position, count, form }, &mut cursor);
            match kind {
                kind::INT => return then(column(Form::Int(Ints::parse(fields, self, count)?))),
                kind::FLOAT => {
                    return then(column(Form::Float { at: fields.skip(self, count, 8)? }));
                }
                kind::STR => {
                    return then(column(Form::Blobs(self.blobs(fields, BlobKind::Str, count)?)));
                }
                kind::ARRAY => {
                    return then(column(Form::Arrays(Arrays::parse(fields, self, count)?)));
                }
                kind::SEQUENCE => {
                    return then(column(Form::Sequence {
                        kind: match fields.byte(self)? {
                            0 => SequenceKind::List,
                            1 => SequenceKind::Tuple,
                            2 => SequenceKind::Set,
                            3 => SequenceKind::FrozenSet,
                            _ => return Err(fields.damaged("a sequence type is unknown")),
                        },
                        inner: fields.link(self)?,
                        offsets: Offsets::parse(fields, self, count)?,
                    }));
                }
                kind::RECORD => {
                    let width = fields.varint(self)?;
                    return then(column(Form::Record(
                        cursor.links(self, width.saturating_mul(2))?,
                    )));
                }
                _ => (count, self.other_form(cursor, kind, count)?),
            }
        };
        then(Column { position, count, form })
    }

    /// The kind byte of the stored column at `position`.
    #[inline(always)]
    pub(crate) fn kind_at(&self, position: usize) -> Result<u8> {
        Cursor { origin: position, at: position }.byte(self)
    }

    /// If the items of `span` are tagged values, returns a cursor on the first.
    #[inline(always)]
    pub(crate) fn tokens(&self, span: Span, budget: &mut Budget) -> Result<Option<Tokens<'a>>> {
        if address::is_address(span.column) {
            return self.tokens_in_row(span, budget);
        }
        let mut cursor = Cursor { origin: span.column, at: span.column };
        if span.column < HEADER_SIZE || cursor.byte(self)? != kind::ROW {
            return Ok(None);
        }
        let count = cursor.varint(self)?;
        let mut tokens = cursor.row(self, count)?;
        if span.start > span.end || span.end > count {
            return Err(cursor.damaged("a column has too few items"));
        }
        tokens.advance(span.start, budget)?;
        Ok(Some(tokens))
    }

    /// The bytes of the first item of the column at `position`, which must be of `kind`.
    #[inline(always)]
    pub fn first_blob(&self, position: usize, kind: BlobKind) -> Result<&'a [u8]> {
        if address::is_value(position) && kind == BlobKind::Str {
            return Tokens::at(self, position)?.name();
        }
        Ok(self.blobs_at(position, kind)?.0.load(self, 0..1)?.0)
    }

    /// The positions that the column of strings at `position` takes, with its blob.
    pub(crate) fn extent_of_strings(&self, position: usize) -> Result<Range<usize>> {
        self.blobs_at(position, BlobKind::Str).map(|(blobs, end)| blobs.at..end)
    }

    /// The column at `position`, which must be of `kind`, and the position just after it.
    #[inline(always)]
    fn blobs_at(&self, position: usize, kind: BlobKind) -> Result<(Blobs, usize)> {
        let mut cursor = Cursor { origin: position, at: position };
        if cursor.byte(self)? != kind as u8 {
            return Err(cursor.damaged("a name or a dtype is not a string"));
        }
        let count = cursor.varint(self)?;
        // Refuse what `column` refuses, since a copy of the frame reads a name as a column.
        if count > isize::MAX as usize {
            return Err(cursor.damaged("a column has too few items"));
        }
        Ok((self.blobs(&mut cursor, kind, count)?, cursor.at))
    }

    /// The bit patterns of `items` of the float column whose values are at `at`.
    #[inline(always)]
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

    /// The fields of a column of a kind that [`Reader::with_column`] does not parse itself.
    #[inline]
    fn other_form(&self, mut cursor: Cursor, kind: u8, count: usize) -> Result<Form> {
        let fields = &mut cursor;
        Ok(match kind {
            kind::NONE => Form::None,
            kind::BOOL => Form::Bool(Ints::parse(fields, self, count)?),
            kind::BIG_INT => Form::Blobs(self.blobs(fields, BlobKind::BigInt, count)?),
            kind::BYTES => Form::Blobs(self.blobs(fields, BlobKind::Bytes, count)?),
            kind::BYTE_ARRAY => Form::Blobs(self.blobs(fields, BlobKind::ByteArray, count)?),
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
            kind::TUPLE => {
                let width = fields.varint(self)?;
                Form::Tuple(cursor.links(self, width)?)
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
            kind::ROW => Form::Row(Row { first: cursor.row(self, count)?.address() }),
            _ => return Err(fields.damaged("a column kind is unknown")),
        })
    }

    #[inline(always)]
    fn blobs(&self, cursor: &mut Cursor, kind: BlobKind, count: usize) -> Result<Blobs> {
        let size = cursor.varint(self)?;
        match cursor.origin.checked_sub(size) {
            Some(at) if at >= HEADER_SIZE => {
                Ok(Blobs { kind, at, size, offsets: Offsets::parse(cursor, self, count)? })
            }
            _ => Err(cursor.damaged("a blob starts before the structure")),
        }
    }
}
