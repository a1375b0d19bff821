//! Lazy access to single values of a frame, which reads only the columns on the way to them.

use std::borrow::Cow;

use crate::cost::Budget;
use crate::dtype::Dtype;
use crate::text::Wide;
use crate::{
    ArrayStyle, BlobKind, Column, Error, Flavor, Form, Missing, Reader, Result, SequenceKind,
    Shape, Span, Values, grow,
};

/// The type of a value, with its content if the value is a scalar or a string.
#[derive(Debug, Clone, PartialEq)]
pub enum Kind<'a> {
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    /// The stored bytes of a string, a bytes object or a big int. A string has not been validated
    /// as UTF-8.
    Blob(BlobKind, &'a [u8]),
    /// A string that is not stored as UTF-8.
    Wide(Wide<'a>),
    Array {
        style: ArrayStyle,
        dtype: Dtype,
        shape: Shape,
    },
    Sequence(SequenceKind),
    Dict,
    /// An object that is rebuilt from its [`Value::state`], by the name of its type.
    Custom(Flavor, &'a [u8]),
}

impl Kind<'_> {
    /// The Python name of the type.
    pub fn name(&self) -> Cow<'_, str> {
        Cow::Borrowed(match self {
            Self::None => "None",
            Self::Bool(_) => "bool",
            Self::Int(_) | Self::Blob(BlobKind::BigInt, _) => "int",
            Self::Float(_) => "float",
            Self::Blob(BlobKind::Str, _) | Self::Wide(_) => "str",
            Self::Blob(BlobKind::Bytes, _) => "bytes",
            Self::Blob(BlobKind::ByteArray, _) => "bytearray",
            Self::Array { .. } => "array",
            Self::Sequence(SequenceKind::List) => "list",
            Self::Sequence(SequenceKind::Tuple) => "tuple",
            Self::Sequence(SequenceKind::Set) => "set",
            Self::Sequence(SequenceKind::FrozenSet) => "frozenset",
            Self::Dict => "dict",
            Self::Custom(_, name) => return String::from_utf8_lossy(name),
        })
    }
}

/// A handle on one value. Each method stays within the reader's memory limit.
#[derive(Clone, Copy)]
pub struct Value<'a> {
    reader: Reader<'a>,
    /// The column that holds the value itself. Coded, mixed and reference columns are already
    /// resolved.
    column: Column,
    index: usize,
}

impl<'a> Value<'a> {
    /// The value of `span`, which has exactly one item.
    #[inline]
    pub fn at(reader: Reader<'a>, mut span: Span) -> Result<Self> {
        let mut budget = reader.budget();
        loop {
            let column = reader.column(span)?;
            match &column.form {
                Form::Mixed(mixed) => mixed.pick(&reader, span.items(), &mut budget, |item| {
                    span = item;
                    Ok(())
                })?,
                Form::Row(row) => row.pick(&reader, span.items(), &mut budget, |item| {
                    span = item;
                    Ok(())
                })?,
                Form::Reference { positions, indices } => {
                    span = reader.target(column.position, positions, indices, span.start)?;
                }
                Form::Coded { words, codes } => {
                    span = Span::item(*words, codes.size(&reader, span.start)?);
                }
                _ => return Ok(Self { reader, column, index: span.start }),
            }
        }
    }

    /// The column that holds the value, and its index there.
    pub(crate) fn place(&self) -> (Column, usize) {
        (self.column, self.index)
    }

    pub fn kind(&self) -> Result<Kind<'a>> {
        let (reader, item) = (&self.reader, self.index..self.index + 1);
        Ok(match self.column.form {
            Form::Bool(bits) => Kind::Bool(self.column.truth(bits.load(reader, item)?.get(0))?),
            Form::Int(ints) => Kind::Int(match ints.load(reader, item)? {
                ints if ints.is_u64() => ints.get(0).cast_unsigned().into(),
                ints => ints.get(0).into(),
            }),
            Form::Float { at } => Kind::Float(f64::from_le_bytes(reader.floats(at, item)?[0])),
            Form::Blobs(blobs) => {
                let bytes = blobs.load(reader, item)?.0;
                let wide = Wide::of(reader.header, bytes).filter(|_| blobs.kind == BlobKind::Str);
                wide.map_or(Kind::Blob(blobs.kind, bytes), Kind::Wide)
            }
            Form::Arrays(arrays) => {
                let (dtype, mut shape) = (arrays.dtype(reader)?, Shape::new());
                arrays.try_for_each(reader, item, dtype.item_size(), |dims, _| {
                    shape.extend_from_slice(dims);
                    Ok::<_, Error>(())
                })?;
                Kind::Array { style: arrays.style, dtype, shape }
            }
            Form::Sequence { kind, .. } => Kind::Sequence(kind),
            Form::Tuple(_) => Kind::Sequence(SequenceKind::Tuple),
            Form::Record(_) | Form::Map { .. } => Kind::Dict,
            Form::Custom { flavor, name, .. } => {
                Kind::Custom(flavor, reader.first_blob(name, BlobKind::Str)?)
            }
            Form::None
            | Form::Coded { .. }
            | Form::Mixed(_)
            | Form::Reference { .. }
            | Form::Row(_) => Kind::None,
        })
    }

    /// The bytes of an array, borrowed from the frame. Returns `None` for any other value.
    pub fn array_bytes(&self) -> Result<Option<&'a [u8]>> {
        let (Form::Arrays(arrays), mut bytes) = (self.column.form, None) else { return Ok(None) };
        let (item, item_size) =
            (self.index..self.index + 1, arrays.dtype(&self.reader)?.item_size());
        arrays.try_for_each(&self.reader, item, item_size, |_, range| {
            self.reader.data(range).map(|data| bytes = Some(data))
        })?;
        Ok(bytes)
    }

    /// The state from which a custom object is rebuilt. Returns `None` for any other value.
    pub fn state(&self) -> Result<Option<Self>> {
        let Form::Custom { state, .. } = self.column.form else { return Ok(None) };
        Self::at(self.reader, Span::item(state, self.index)).map(Some)
    }

    /// The keys (for a dict) and the values of a container. Returns `None` for a leaf.
    ///
    /// A dataclass, a named tuple or a built-in container such as a deque is treated as the dict or
    /// list that it holds.
    pub fn parts(&self) -> Result<Option<(Option<Values>, Values)>> {
        let mut value = *self;
        while let Some(content) = value.column.content(&self.reader)? {
            value = Self::at(self.reader, Span::item(content, value.index))?;
        }
        let Self { reader, column, index } = &value;
        let keys = match column.form {
            Form::Sequence { .. } | Form::Tuple(_) => None,
            Form::Record(links) => Some(links.count / 2),
            Form::Map { .. } => Some(1),
            _ => return Ok(None),
        };
        let mut keys_and_values =
            column.children(reader, *index..index + 1, &mut reader.budget())?;
        let values = grow::collect(keys_and_values.drain(keys.unwrap_or(0)..))?;
        // Check that the items exist, so that a damaged frame cannot report a false length.
        for span in values.iter().filter(|span| span.count() > 1) {
            reader.column(*span)?;
        }
        Ok(Some((keys.map(|_| Values::new(keys_and_values)).transpose()?, Values::new(values)?)))
    }

    /// How many items or entries a container has.
    pub fn length(&self) -> Result<Option<usize>> {
        Ok(self.parts()?.map(|(_, values)| values.len()))
    }

    /// The item at `index` of a sequence, or the value of the entry at `index` of a dict.
    pub fn index(&self, index: usize) -> Result<Option<Self>> {
        self.parts()?.map_or(Ok(None), |(_, values)| values.get(self.reader, index))
    }

    /// The value of a dict or a record under the string `key`.
    pub fn key(&self, key: &str) -> Result<Option<Self>> {
        let this = Values::new(vec![Span::item(self.column.position, self.index)])?;
        self.field_of(&this, key)?.map_or(Ok(None), |values| values.get(self.reader, 0))
    }

    /// The value under the string `key` of each item of a list of records.
    pub fn column(&self, key: &str) -> Result<Result<Values, Missing>> {
        match self.parts()? {
            Some((None, rows)) => self.field_of(&rows, key),
            _ => Ok(Err(Missing::Record(0))),
        }
    }

    fn field_of(&self, rows: &Values, key: &str) -> Result<Result<Values, Missing>> {
        let identify = |keys: &Values, budget: &mut Budget| {
            budget.charge(keys.len().saturating_mul(crate::cost::SLOT))?;
            let is_wanted = |kind| match kind {
                Kind::Wide(text) => text.to_utf8(key.len() + 1) == key.as_bytes(),
                _ => kind == Kind::Blob(BlobKind::Str, key.as_bytes()),
            };
            let keys = keys.iter(self.reader);
            grow::try_collect(keys.map(|found| Ok(is_wanted(found?.kind()?).then_some(0))))
        };
        let fields = rows.fields::<Error>(&self.reader, 1, |_| Ok(()), identify)?;
        Ok(fields.map(|mut fields| fields.swap_remove(0)))
    }
}

impl Values {
    pub fn get<'a>(&self, reader: Reader<'a>, index: usize) -> Result<Option<Value<'a>>> {
        self.item(index).map(|item| Value::at(reader, item)).transpose()
    }

    pub fn iter<'a>(&self, reader: Reader<'a>) -> impl Iterator<Item = Result<Value<'a>>> {
        (0..self.len()).filter_map(move |index| self.get(reader, index).transpose())
    }
}

impl Reader<'_> {
    /// The items of the root value, which must be a list.
    #[inline(always)]
    pub fn list(&self) -> Result<Span> {
        // A dataset looks for the list of a group in every read, and that is always the root column.
        let items = self.with_column(
            self.root(),
            #[inline(always)]
            |root| match root.form {
                Form::Row(row) => self.list_items(&self.column_in_row(row.first)?.1, 0),
                _ => self.list_items(&root.form, 0),
            },
        )?;
        match items {
            Some(items) => Ok(items),
            None => self.indirect_list(),
        }
    }

    /// [`Reader::list`] for a root column that may only lead to the list, as a mixed one does.
    #[inline(never)]
    fn indirect_list(&self) -> Result<Span> {
        let (column, index) = Value::at(*self, self.root())?.place();
        let items = self.list_items(&column.form, index)?;
        items.ok_or_else(|| Error::damaged("it does not hold a list", self.header.root))
    }

    /// The items of the list at `index` of a column, or `None` if the column holds no lists.
    #[inline(always)]
    fn list_items(&self, form: &Form, index: usize) -> Result<Option<Span>> {
        let Form::Sequence { kind: SequenceKind::List, inner, offsets } = form else {
            return Ok(None);
        };
        Ok(Some(Span::new(*inner, offsets.load(self, index..index + 1)?.extent)))
    }
}
