//! What each column says about itself, for `treepack inspect`: types, shapes and sizes, no data.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use treepack_format::cost::Budget;
use treepack_format::dtype::Dtype;
use treepack_format::{
    Arrays, BlobKind, Blobs, Column, Error, Form, Library, Links, Ranges, Reader, Role,
    SequenceKind, Span, Visit, Visitor, Walk,
};

use crate::dtypes;
use crate::errors::{Fault, text_of, tolerate, unreadable};
use crate::raw::Object;
use crate::unpack::Frame;

/// The most bytes of a string that are handed over.
const PREVIEW: usize = 200;

/// A [`Span`] as Python holds it.
type Run = (usize, usize, usize);
/// The least and the greatest of some numbers.
type Extent = (usize, usize);
const NO_EXTENT: Extent = (usize::MAX, 0);

#[pyclass(module = "treepack._native", frozen)]
pub struct Outline {
    frame: Frame,
}

#[pymethods]
impl Outline {
    /// Walks the whole structure once, so that what follows is within the limits on depth and size.
    #[new]
    fn new(buffer: &Object) -> PyResult<Self> {
        let outline = Self { frame: Frame::open(buffer, None)? };
        outline.nbytes(vec![outline.root()])?;
        Ok(outline)
    }

    #[getter]
    fn root(&self) -> Run {
        run(self.frame.reader().root())
    }

    /// The bytes of the arrays and strings in and below `runs`.
    fn nbytes(&self, runs: Vec<Run>) -> PyResult<usize> {
        let reader = self.frame.reader();
        let roots: Vec<_> = runs.into_iter().map(span).collect();
        let mut scale = Scale { reader: &reader, total: 0 };
        let walked = Walk::new().run(&reader, &roots, &mut self.frame.budget(None), &mut scale);
        walked.map(|()| scale.total).map_err(unreadable)
    }

    /// The type of the items of `run`, their lengths or shapes, and the runs that they hold.
    fn describe<'py>(&self, py: Python<'py>, run: Run) -> Result<Bound<'py, PyDict>, Fault> {
        let facts = Facts { reader: self.frame.reader(), span: span(run), dict: PyDict::new(py) };
        facts.of_column()?;
        Ok(facts.dict)
    }

    /// For `runs` of the offsets of `Ragged`s: how many rows they have, and how long those are.
    fn ragged(&self, runs: Vec<Run>) -> Result<(Extent, Extent), Fault> {
        let (reader, mut budget) = (self.frame.reader(), self.frame.budget(None));
        let (mut rows, mut lengths) = (NO_EXTENT, NO_EXTENT);
        for span in runs.into_iter().map(span) {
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

struct Facts<'a, 'py> {
    reader: Reader<'a>,
    span: Span,
    dict: Bound<'py, PyDict>,
}

impl<'py> Facts<'_, 'py> {
    fn set(&self, name: &str, value: impl IntoPyObject<'py>) -> Result<(), Fault> {
        Ok(self.dict.set_item(name, value)?)
    }

    /// A run has a value to show only if it is one item.
    fn scalar(&self, kind: &str, first: impl IntoPyObject<'py>) -> Result<(), Fault> {
        self.set("type", kind)?;
        if self.span.count() == 1 { self.set("value", first) } else { Ok(()) }
    }

    fn container(&self, kind: &str, length: Extent) -> Result<(), Fault> {
        self.set("type", kind)?;
        self.set("length", length)
    }

    fn of_column(&self) -> Result<(), Fault> {
        let (reader, items) = (&self.reader, self.span.items());
        let column = reader.column(self.span)?;
        if items.is_empty() {
            return Ok(());
        }
        let first = items.start..items.start + 1;
        let alongside = |column| (column, self.span.start, self.span.end);
        match &column.form {
            Form::None => self.scalar("None", None::<bool>),
            Form::Bool(ints) => {
                self.scalar("bool", column.truth(ints.load(reader, first)?.get(0))?)
            }
            Form::Int(ints) => match ints.load(reader, first)? {
                ints if ints.is_u64() => self.scalar("int", ints.get(0) as u64),
                ints => self.scalar("int", ints.get(0)),
            },
            Form::Float { at } => {
                self.scalar("float", f64::from_le_bytes(reader.floats(*at, first)?[0]))
            }
            Form::Blobs(blobs) => {
                self.blobs(blobs, lengths(blobs.ranges(reader, items)?)?, first.start)
            }
            Form::Coded { words, codes } => {
                let Form::Blobs(blobs) = reader.column(Span::item(*words, 0))?.form else {
                    return Err(Error::damaged("coded words are not strings", *words).into());
                };
                let (codes, mut length) = (codes.load(reader, items)?, NO_EXTENT);
                codes.try_for_each(|code| {
                    let word = blobs.ranges(reader, Span::item(*words, code as usize).items());
                    word.map(|word| widen(&mut length, word.extent.len()))
                })?;
                self.blobs(&blobs, length, codes.size(0))
            }
            Form::Arrays(arrays) => self.arrays(arrays),
            Form::Sequence { kind, inner, offsets } => {
                let ranges = offsets.load(reader, items)?;
                self.set("items", run(Span::new(*inner, ranges.extent.clone())))?;
                self.container(sequence_name(*kind), lengths(ranges)?)
            }
            Form::Tuple(links) => {
                self.set("fields", self.linked(links)?.map(alongside).collect::<Vec<_>>())?;
                self.container("tuple", (links.count, links.count))
            }
            Form::Record(links) => {
                let width = links.count / 2;
                let keys = self.linked(links)?.map(|column| (column, 0, 1));
                let values = self.linked(links)?.skip(width).map(alongside);
                self.set("record", keys.zip(values).collect::<Vec<_>>())?;
                self.container("dict", (width, width))
            }
            Form::Map { keys, values, offsets } => {
                let ranges = offsets.load(reader, items)?;
                let entries = |column| run(Span::new(column, ranges.extent.clone()));
                self.set("map", (entries(*keys), entries(*values)))?;
                self.container("dict", lengths(ranges)?)
            }
            Form::Mixed(mixed) => {
                let variants = mixed.split(reader, items)?.into_iter().map(run);
                self.set("variants", variants.collect::<Vec<_>>())
            }
            Form::Custom { flavor, name, state, extra } => {
                let name = reader.first_blob(*name, BlobKind::Str)?;
                self.set("type", String::from_utf8_lossy(name))?;
                self.set("flavor", *flavor as u8)?;
                self.set("state", alongside(*state))?;
                self.set("extra", extra.map(alongside))
            }
            Form::Reference { positions, indices } => {
                let mut uses = BTreeMap::<Run, usize>::new();
                for index in items {
                    let target = reader.target(column.position, positions, indices, index)?;
                    *uses.entry(run(target)).or_default() += 1;
                }
                self.set("targets", uses)
            }
        }
    }

    fn linked(&self, links: &Links) -> Result<std::vec::IntoIter<usize>, Error> {
        Ok(links.load(&self.reader)?.into_iter())
    }

    fn blobs(&self, blobs: &Blobs, length: Extent, first: usize) -> Result<(), Fault> {
        let kind = match blobs.kind {
            BlobKind::BigInt => "int",
            BlobKind::Str => "str",
            BlobKind::Bytes => "bytes",
            BlobKind::ByteArray => "bytearray",
        };
        self.container(kind, length)?;
        if self.span.count() > 1 {
            return Ok(());
        }
        let bytes = blobs.load(&self.reader, first..first + 1)?.0;
        self.set("value", PyBytes::new(self.dict.py(), &bytes[..bytes.len().min(PREVIEW)]))
    }

    fn arrays(&self, arrays: &Arrays) -> Result<(), Fault> {
        let dtype = arrays.dtype(&self.reader)?;
        let mut extents = vec![NO_EXTENT; arrays.style.rank.into()];
        arrays.try_for_each(&self.reader, self.span.items(), dtype.item_size(), |shape, _| {
            extents.iter_mut().zip(shape).for_each(|(extent, &dim)| widen(extent, dim));
            Ok::<_, Error>(())
        })?;
        let kind = match arrays.style.library {
            Library::NumPy => "numpy.ndarray",
            Library::CuPy => "cupy.ndarray",
            Library::Torch => "torch.Tensor",
            Library::NumPyScalar => "numpy.generic",
        };
        self.set("type", kind)?;
        self.set("shape", extents)?;
        self.set("device", arrays.style.device.map(|device| format!("cuda:{device}")))?;
        self.set("dtype", dtype_name(self.dict.py(), &dtype)?)
    }
}

/// Adds up the bytes of what a walk meets.
struct Scale<'r, 'a> {
    reader: &'r Reader<'a>,
    total: usize,
}

impl Visitor for Scale<'_, '_> {
    type Error = Error;

    fn leaf(&mut self, column: &Column, visit: Visit, _: &mut Budget) -> Result<(), Error> {
        let (reader, items) = (self.reader, visit.span.items());
        let mut add = |size: usize| {
            self.total = self.total.saturating_add(size);
            Ok(())
        };
        match &column.form {
            // Keys are not content, and an array met again is counted where it was first met.
            _ if visit.role != Role::Value => Ok(()),
            Form::Blobs(blobs) => add(blobs.ranges(reader, items)?.extent.len()),
            Form::Arrays(arrays) => {
                let item_size = arrays.dtype(reader)?.item_size();
                arrays.try_for_each(reader, items, item_size, |_, bytes| add(bytes.len()))
            }
            _ => Ok(()),
        }
    }

    fn branch(&mut self, _: &Column, _: Visit, _: &[Visit], _: &mut Budget) -> Result<(), Error> {
        Ok(())
    }

    fn again(&mut self, _: Visit, _: &mut Budget) -> Result<(), Error> {
        Ok(())
    }
}

/// Plain dtypes have their names without `ml_dtypes`.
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

fn sequence_name(kind: SequenceKind) -> &'static str {
    match kind {
        SequenceKind::List => "list",
        SequenceKind::Tuple => "tuple",
        SequenceKind::Set => "set",
        SequenceKind::FrozenSet => "frozenset",
    }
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

fn span((column, start, end): Run) -> Span {
    Span { column, start, end }
}

fn run(span: Span) -> Run {
    (span.column, span.start, span.end)
}
