//! Summaries of a frame's columns for `treepack inspect`: types, shapes and sizes.

use std::collections::BTreeMap;
use std::ops::Range;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use treepack_format::cost::Budget;
use treepack_format::dtype::Dtype;
use treepack_format::text::Wide;
use treepack_format::{
    Arrays, BlobKind, Blobs, Column, Error, Extensions, Form, Kind, Ranges, Reader, Role, Scalar,
    Span, Value, Visit, Visitor, Walk,
};

use crate::callbacks;
use crate::decode::Reading;
use crate::dtypes;
use crate::errors::{BoxedError, text_of, tolerate, unreadable};
use crate::frame::Frame;
use crate::raw::Object;

/// The most bytes of a string that a summary includes.
const PREVIEW: usize = 200;

/// A [`Span`] as a Python tuple: its column, start and end.
type SpanTuple = (usize, usize, usize);
/// The least and the greatest of some numbers.
type Extent = (usize, usize);
const NO_EXTENT: Extent = (usize::MAX, 0);

#[pyclass(module = "treepack._native", frozen)]
pub struct Outline {
    frame: Reading,
}

#[pymethods]
impl Outline {
    /// Walks the whole structure once, so that later calls are known to be within the limits on
    /// depth and size.
    #[new]
    fn new(buffer: &Object) -> PyResult<Self> {
        let outline = Self { frame: Reading::new(buffer.py(), Frame::new(buffer)?, None)? };
        outline.nbytes(vec![outline.root()])?;
        Ok(outline)
    }

    #[getter]
    fn root(&self) -> SpanTuple {
        to_tuple(self.frame.reader().root())
    }

    /// The total bytes of the arrays and strings in and below `spans`.
    fn nbytes(&self, spans: Vec<SpanTuple>) -> PyResult<usize> {
        let reader = self.frame.reader();
        let roots: Vec<_> = spans.into_iter().map(from_tuple).collect();
        let mut counter = ByteCounter { reader: &reader, total: 0 };
        let walked =
            Walk::default().run(&reader, &roots, &mut self.frame.budget(None), &mut counter);
        walked.map(|()| counter.total).map_err(unreadable)
    }

    /// Replaces each span of a row by its values, and merges single scalars of one type and size, so
    /// that they are described only once. Returns, in order, each span that is left, how many values
    /// were merged into it, and the bytes of those.
    fn flatten(&self, spans: Vec<SpanTuple>) -> Result<Vec<(SpanTuple, usize, usize)>, BoxedError> {
        let reader = self.frame.reader();
        let mut pending: Vec<_> = spans.into_iter().rev().map(from_tuple).collect();
        let (mut flat, mut index_by_type) = (Vec::new(), BTreeMap::new());
        while let Some(span) = pending.pop() {
            if span.items().is_empty() {
                continue;
            }
            let column = reader.column(span)?;
            if let Form::Row(_) = column.form {
                let values = column.children(&reader, span.items(), &mut reader.budget())?;
                pending.extend(values.into_iter().rev());
                continue;
            }
            if let Some(scalar) = scalar_type(reader, &column, span)? {
                let size = scalar.size;
                let index = *index_by_type.entry(scalar).or_insert(flat.len());
                if let Some((_, merged, bytes)) = flat.get_mut(index) {
                    (*merged, *bytes) = (*merged + 1, size.saturating_add(*bytes));
                    continue;
                }
            }
            flat.push((to_tuple(span), 0, 0));
        }
        Ok(flat)
    }

    /// The type of the items in a span, their lengths or shapes, and the spans of their children.
    fn describe<'py>(
        &self,
        py: Python<'py>,
        span: SpanTuple,
    ) -> Result<Bound<'py, PyDict>, BoxedError> {
        let summary =
            Summary { reader: self.frame.reader(), span: from_tuple(span), dict: PyDict::new(py) };
        summary.of_column()?;
        Ok(summary.dict)
    }

    /// Given spans of `Ragged` offsets, the range of their row counts and of their row lengths.
    fn ragged(&self, spans: Vec<SpanTuple>) -> Result<(Extent, Extent), BoxedError> {
        let (reader, mut budget) = (self.frame.reader(), self.frame.budget(None));
        let (mut rows, mut lengths) = (NO_EXTENT, NO_EXTENT);
        for span in spans.into_iter().map(from_tuple) {
            let invalid = || Error::damaged("a Ragged has no offsets", span.column);
            let Form::Arrays(arrays) = reader.column(span)?.form else {
                return Err(invalid().into());
            };
            let item_size = arrays.dtype(&reader)?.item_size();
            arrays.try_for_each(&reader, span.items(), item_size, |_, bytes| {
                budget.charge(bytes.len())?;
                let offsets = reader.data(bytes)?.as_chunks().0;
                widen(&mut rows, offsets.len().checked_sub(1).ok_or_else(invalid)?);
                for pair in offsets.windows(2) {
                    let [start, end] = [pair[0], pair[1]].map(usize::from_le_bytes);
                    widen(&mut lengths, end.checked_sub(start).ok_or_else(invalid)?);
                }
                Ok::<_, Error>(())
            })?;
        }
        Ok((rows, lengths))
    }
}

/// Scalars that agree in this have the same summary, apart from their values.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct ScalarType {
    name: String,
    /// The bytes of a string or a big int, and 0 for other scalars.
    size: usize,
}

/// `None` unless `span` is a single scalar. A wide string's size is not its length, so it is left out.
fn scalar_type(reader: Reader, column: &Column, span: Span) -> Result<Option<ScalarType>, Error> {
    let is_scalar = matches!(
        column.form,
        Form::None | Form::Bool(_) | Form::Int(_) | Form::Float { .. } | Form::Blobs(_)
    );
    if !is_scalar || span.count() > 1 {
        return Ok(None);
    }
    let kind = Value::at(reader, span)?.kind()?;
    let size = match kind {
        Kind::Wide(_) => return Ok(None),
        Kind::Blob(_, bytes) => bytes.len(),
        _ => 0,
    };
    Ok(Some(ScalarType { name: kind.name().into_owned(), size }))
}

struct Summary<'a, 'py> {
    reader: Reader<'a>,
    span: Span,
    dict: Bound<'py, PyDict>,
}

impl<'py> Summary<'_, 'py> {
    fn set(&self, name: &str, value: impl IntoPyObject<'py>) -> Result<(), BoxedError> {
        Ok(self.dict.set_item(name, value)?)
    }

    fn of_column(&self) -> Result<(), BoxedError> {
        let (reader, items) = (&self.reader, self.span.items());
        let column = reader.column(self.span)?;
        if items.is_empty() {
            return Ok(());
        }
        let children = || column.children(reader, items.clone(), &mut reader.budget());
        let children =
            || children().map(|spans| spans.into_iter().map(to_tuple).collect::<Vec<_>>());
        match &column.form {
            Form::Mixed(mixed) => {
                let variants = mixed.split(reader, items)?.into_iter().map(to_tuple);
                return self.set("variants", variants.collect::<Vec<_>>());
            }
            Form::Reference { .. } => {
                let mut uses = BTreeMap::<SpanTuple, usize>::new();
                for target in children()? {
                    *uses.entry(target).or_default() += 1;
                }
                return self.set("targets", uses);
            }
            Form::Blobs(blobs) => self.set("length", self.sizes(blobs, items)?)?,
            Form::Coded { words, codes } => {
                let mut uses = BTreeMap::<SpanTuple, usize>::new();
                codes.load(reader, items)?.try_for_each(|code| {
                    let word = Span::item(*words, code as usize);
                    reader.column(word).map(|_| *uses.entry(to_tuple(word)).or_default() += 1)
                })?;
                let Form::Blobs(blobs) = reader.column(Span::item(*words, 0))?.form else {
                    return self.set("words", uses);
                };
                let mut length = NO_EXTENT;
                for word in uses.into_keys().map(from_tuple) {
                    widen(&mut length, self.sizes(&blobs, word.items())?.0);
                }
                self.set("length", length)?;
            }
            Form::Arrays(arrays) => return self.arrays(arrays),
            Form::Sequence { offsets, .. } | Form::Map { offsets, .. } => {
                match children()?[..] {
                    [keys, values] => self.set("map", (keys, values))?,
                    ref inner => self.set("items", inner.first())?,
                }
                self.set("length", lengths(offsets.load(reader, items)?)?)?;
            }
            Form::Tuple(links) => {
                self.set("fields", children()?)?;
                self.set("length", (links.count, links.count))?;
            }
            Form::Record(links) => {
                let (width, children) = (links.count / 2, children()?);
                self.set("record", children.iter().zip(&children[width..]).collect::<Vec<_>>())?;
                self.set("length", (width, width))?;
            }
            Form::Custom { flavor, .. } => {
                let children = children()?;
                self.set("flavor", *flavor as u8)?;
                self.set("state", children.first())?;
                self.set("extra", children.get(1))?;
            }
            _ => {}
        }
        self.of_first()
    }

    /// Strings are measured in UTF-8, however they are stored.
    fn sizes(&self, blobs: &Blobs, items: Range<usize>) -> Result<Extent, Error> {
        let (reader, mut extent) = (&self.reader, NO_EXTENT);
        if blobs.kind != BlobKind::Str || !reader.header.extensions.has(Extensions::WIDE_TEXT) {
            return lengths(blobs.ranges(reader, items)?);
        }
        let (bytes, ranges) = blobs.load(reader, items)?;
        for range in ranges {
            let stored = &bytes[range?];
            widen(
                &mut extent,
                Wide::of(reader.header, stored).map_or(stored.len(), Wide::utf8_size),
            );
        }
        Ok(extent)
    }

    /// Records the items' type, and the value if the span is a single leaf.
    fn of_first(&self) -> Result<(), BoxedError> {
        let (py, first) = (self.dict.py(), Span::item(self.span.column, self.span.start));
        let kind = Value::at(self.reader, first)?.kind()?;
        self.set("type", kind.name())?;
        match kind {
            _ if self.span.count() > 1 => Ok(()),
            Kind::None => self.set("value", py.None()),
            Kind::Bool(truth) => self.set("value", truth),
            Kind::Int(int) => self.set("value", int),
            Kind::Float(float) => self.set("value", float),
            Kind::Blob(_, bytes) => self.preview(bytes),
            Kind::Wide(text) => self.preview(&text.to_utf8(PREVIEW + 1)),
            _ => Ok(()),
        }
    }

    fn preview(&self, bytes: &[u8]) -> Result<(), BoxedError> {
        self.set("whole", bytes.len() <= PREVIEW)?;
        self.set("value", PyBytes::new(self.dict.py(), &bytes[..bytes.len().min(PREVIEW)]))
    }

    fn arrays(&self, arrays: &Arrays) -> Result<(), BoxedError> {
        let dtype = arrays.dtype(&self.reader)?;
        let mut extents = vec![NO_EXTENT; arrays.style.rank.into()];
        arrays.try_for_each(&self.reader, self.span.items(), dtype.item_size(), |shape, _| {
            extents.iter_mut().zip(shape).for_each(|(extent, &dim)| widen(extent, dim));
            Ok::<_, Error>(())
        })?;
        self.set("type", callbacks::array_class_name(self.dict.py(), arrays.style.library)?)?;
        self.set("shape", extents)?;
        self.set("device", arrays.style.device.map(|device| format!("cuda:{device}")))?;
        self.set("dtype", dtype_name(self.dict.py(), &dtype)?)
    }
}

/// Adds up the bytes of what a walk meets.
struct ByteCounter<'r, 'a> {
    reader: &'r Reader<'a>,
    total: usize,
}

impl Visitor for ByteCounter<'_, '_> {
    type Error = Error;

    fn leaf(&mut self, column: &Column, visit: Visit, _: &mut Budget) -> Result<(), Error> {
        let (reader, items) = (self.reader, visit.span.items());
        let mut add = |size: usize| {
            self.total = self.total.saturating_add(size);
            Ok(())
        };
        match &column.form {
            // Keys are not content, and an array met again is counted where it was first met.
            _ if matches!(visit.role, Role::Key | Role::Shared) => Ok(()),
            Form::Blobs(blobs) => add(blobs.ranges(reader, items)?.extent.len()),
            Form::Arrays(arrays) => {
                let item_size = arrays.dtype(reader)?.item_size();
                arrays.try_for_each(reader, items, item_size, |_, bytes| add(bytes.len()))
            }
            _ => Ok(()),
        }
    }

    fn scalar(&mut self, scalar: Scalar, _: usize) -> Result<(), Error> {
        if let Scalar::Str(bytes) | Scalar::Bytes(bytes) | Scalar::ByteArray(bytes) = scalar {
            self.total = self.total.saturating_add(bytes.len());
        }
        Ok(())
    }
}

/// Names a plain dtype even where `ml_dtypes` is not installed.
fn dtype_name(py: Python, dtype: &Dtype) -> PyResult<String> {
    Ok(match dtype {
        Dtype::Plain(plain) if plain.is_big_endian() => format!(">{}", plain.name()),
        Dtype::Plain(plain) => plain.name().into(),
        _ => match tolerate(py, dtypes::to_numpy(py, dtype))? {
            Some(dtype) => text_of(&dtype)?,
            None => format!("|V{}", dtype.item_size()),
        },
    })
}

fn lengths(ranges: Ranges) -> Result<Extent, Error> {
    let mut extent = NO_EXTENT;
    for range in ranges {
        widen(&mut extent, range?.len());
    }
    Ok(extent)
}

fn widen(extent: &mut Extent, value: usize) {
    *extent = (extent.0.min(value), extent.1.max(value));
}

fn from_tuple((column, start, end): SpanTuple) -> Span {
    Span { column, start, end }
}

fn to_tuple(span: Span) -> SpanTuple {
    (span.column, span.start, span.end)
}
