//! Lazy access to a frame, under `treepack.view`.

mod columns;
mod runs;

use std::sync::Arc;

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use treepack_format::Span;

use crate::errors::unreadable;
use crate::key_work;
use crate::raw::Object;
use crate::unpack::{self, Frame, Options};

/// Some values of a frame, none of which has been read.
#[pyclass(frozen, module = "treepack._native")]
pub struct Items {
    frame: Arc<Frame>,
    spans: Vec<Span>,
    /// How many values there are up to the end of each span.
    ends: Vec<usize>,
}

#[pymethods]
impl Items {
    /// The one value that is the tree.
    #[new]
    fn new(buffer: &Object) -> PyResult<Self> {
        let frame = Frame::open_shared(buffer)?;
        Ok(Self { spans: vec![frame.reader().root()], ends: vec![1], frame: Arc::new(frame) })
    }

    fn __len__(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The keys, if it has any, and the values of the container at `index`; `None` for a leaf.
    fn parts(&self, index: usize) -> PyResult<Option<(Option<Self>, Self)>> {
        let parts = runs::parts(&self.frame, self.item(index)?)?;
        Ok(parts.map(|(keys, values)| (keys.map(|keys| self.of(keys)), self.of(values))))
    }

    /// The value at `index`, as a view gives leaves.
    fn leaf<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Object<'py>> {
        Ok(self.read(py, &[self.item(index)?], &Options::viewing())?.swap_remove(0))
    }

    /// Every value, as a view gives leaves.
    fn leaves<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        self.read(py, &self.spans, &Options::viewing())
    }

    /// As `leaves`, for values that will be hashed.
    fn keys<'py>(&self, py: Python<'py>) -> PyResult<Vec<Object<'py>>> {
        let keys = self.leaves(py)?;
        key_work::charge(&keys, 1, &mut self.frame.budget(None))?;
        Ok(keys)
    }

    /// The value at `index`, or with no index a list of them all.
    #[expect(clippy::too_many_arguments, reason = "the options of `unpack`")]
    #[pyo3(signature = (index, copy, device, stream, trusted, context, max_size))]
    fn unpack<'py>(
        &self,
        py: Python<'py>,
        index: Option<usize>,
        copy: bool,
        device: Option<Object<'py>>,
        stream: Option<Object<'py>>,
        trusted: bool,
        context: Option<Object<'py>>,
        max_size: Option<&Object<'py>>,
    ) -> PyResult<Object<'py>> {
        let options = Options::new(copy, device, stream, trusted, context, max_size)?;
        match index.map(|index| self.item(index)).transpose()? {
            Some(item) if item == self.frame.reader().root() => {
                unpack::unpack_root(py, &self.frame, &options)
            }
            Some(item) => Ok(self.read(py, &[item], &options)?.swap_remove(0)),
            None => self.read(py, &self.spans, &options)?.into_pyobject(py),
        }
    }

    /// `count` values, from `start` on and `step` apart.
    fn select(&self, start: usize, step: isize, count: usize) -> PyResult<Self> {
        if step != 1 {
            self.frame.budget(None).charge(count.saturating_mul(runs::STEP)).map_err(unreadable)?;
            let item = |taken: usize| {
                self.item(start.wrapping_add_signed(step.wrapping_mul(taken as isize)))
            };
            return Ok(self.of((0..count).map(item).collect::<PyResult<_>>()?));
        }
        let clip = |(span, &end): (&Span, &usize)| {
            let first = end - span.count();
            let at = |index: usize| span.start + (index.clamp(first, end) - first);
            Span::new(span.column, at(start)..at(start.saturating_add(count)))
        };
        Ok(self.of(self.spans.iter().zip(&self.ends).map(clip).collect()))
    }

    /// What each value has under `key`.
    fn field(&self, key: &Object) -> PyResult<Self> {
        Ok(self.of(runs::field(&self.frame, &self.spans, key)?))
    }

    fn numbers<'py>(&self, py: Python<'py>) -> PyResult<Option<Object<'py>>> {
        Ok(columns::numbers(py, &self.frame, &self.spans)?)
    }

    fn stack<'py>(&self, py: Python<'py>) -> PyResult<Option<(Option<Object<'py>>, Object<'py>)>> {
        Ok(columns::stack(py, &self.frame, &self.spans)?)
    }

    fn nested<'py>(&self, py: Python<'py>) -> PyResult<Option<(Self, Object<'py>)>> {
        let nested = columns::nested(py, &self.frame, &self.spans)?;
        Ok(nested.map(|(members, offsets)| (self.of(vec![members]), offsets)))
    }

    /// Refuses to spend `size` bytes if that is over the frame's default limit.
    fn check_size(&self, size: usize) -> PyResult<()> {
        self.frame.budget(None).charge(size).map_err(unreadable)
    }

    /// Checks the whole frame.
    fn verify(&self, py: Python) -> PyResult<()> {
        unpack::verify_frame(py, &self.frame)
    }
}

impl Items {
    fn of(&self, mut spans: Vec<Span>) -> Self {
        spans.retain(|span| span.count() > 0);
        let mut end = 0;
        let count = |span: &Span| {
            end += span.count();
            end
        };
        Self { frame: Arc::clone(&self.frame), ends: spans.iter().map(count).collect(), spans }
    }

    fn item(&self, index: usize) -> PyResult<Span> {
        let at = self.ends.partition_point(|&end| end <= index);
        let span =
            self.spans.get(at).ok_or_else(|| PyIndexError::new_err("view index out of range"))?;
        Ok(Span::item(span.column, span.end - (self.ends[at] - index)))
    }

    fn read<'py>(
        &self,
        py: Python<'py>,
        spans: &[Span],
        options: &Options<'py>,
    ) -> PyResult<Vec<Object<'py>>> {
        unpack::unpack_spans(
            py,
            &self.frame,
            spans,
            options,
            &mut self.frame.budget(options.max_size),
        )
    }
}
