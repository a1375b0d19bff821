//! Lazy access to a frame, under `treepack.view`.

mod columns;
mod runs;
mod scattered;

use std::sync::{Arc, Mutex, PoisonError};

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;
use treepack_format::{Span, grow};

use crate::errors::{Done, Fault, unreadable};
use crate::key_work;
use crate::raw::{self, Object, Pulse};
use crate::unpack::{self, Frame, Options};

/// Some values of a frame, none of which has been read.
#[pyclass(frozen, module = "treepack._native")]
pub struct Items {
    /// Replaced when it has inflated too much. Locked only with the GIL held.
    frame: Arc<Mutex<Arc<Frame>>>,
    spans: Vec<Span>,
    /// How many values there are up to the end of each span.
    ends: Vec<usize>,
}

#[pymethods]
impl Items {
    /// The one value that is the tree.
    #[new]
    #[pyo3(signature = (buffer, max_size=None))]
    fn new(buffer: &Object, max_size: Option<&Object>) -> PyResult<Self> {
        Ok(Self::of_frame(Frame::open(buffer, unpack::limit(max_size)?)?.lazy(None)))
    }

    /// The tree in a sealed file that a trusted process wrote. The descriptor stays the caller's.
    #[cfg(target_os = "linux")]
    #[staticmethod]
    fn of_sealed(py: Python, descriptor: std::os::fd::RawFd) -> PyResult<Self> {
        let file = raw::duplicate(descriptor)?;
        let memory = raw::Memory::of_file(&file, 0..file.metadata()?.len() as usize, false)?;
        let frame = Frame::open(Bound::new(py, memory)?.as_any(), Some(usize::MAX))?;
        Ok(Self::of_frame(frame.lazy(Some(Arc::new(file)))))
    }

    /// Its own descriptor of the sealed file.
    #[cfg(target_os = "linux")]
    fn fileno(&self, py: Python) -> PyResult<Option<std::os::fd::RawFd>> {
        Ok(self.frame(py)?.file().map(std::os::fd::AsRawFd::as_raw_fd))
    }

    fn __len__(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// The keys, if it has any, and the values of the container at `index`; `None` for a leaf.
    fn parts(&self, py: Python, index: usize) -> Done<Option<(Option<Self>, Self)>> {
        let Some((keys, values)) = runs::parts(py, &*self.frame(py)?, self.item(index)?)? else {
            return Ok(None);
        };
        Ok(Some((keys.map(|keys| self.of(keys)).transpose()?, self.of(values)?)))
    }

    /// The value at `index`, as a view gives leaves.
    fn leaf<'py>(&self, py: Python<'py>, index: usize) -> Done<Object<'py>> {
        self.read(py, Some(index), &Options::viewing())
    }

    /// Every value, as a view gives leaves.
    fn leaves<'py>(&self, py: Python<'py>) -> Done<Object<'py>> {
        self.read(py, None, &Options::viewing())
    }

    /// As `leaves`, for values that will be hashed.
    fn keys<'py>(&self, py: Python<'py>) -> Done<Object<'py>> {
        let frame = self.frame(py)?;
        let keys = scattered::read(py, &frame, &self.spans, &Options::viewing())?;
        key_work::charge(&keys, 1, &mut frame.budget(None), &Pulse::new(py))?;
        Ok(raw::new_list(py, &mut keys.into_iter(), self.__len__())?)
    }

    /// The value at `index`, or with no index a list of them all, as `share` gives them.
    fn shared<'py>(&self, py: Python<'py>, index: Option<usize>) -> Done<Object<'py>> {
        self.read(py, index, &Options { trusted: true, is_lazy: true, ..Options::default() })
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
    ) -> Done<Object<'py>> {
        let options = Options::new(copy, device, stream, trusted, context, max_size)?;
        let frame = self.frame(py)?;
        if index.map(|index| self.item(index)).transpose()? == Some(frame.reader().root()) {
            return Ok(unpack::unpack_root(py, &mut frame.afresh(py)?, &options)?);
        }
        self.read(py, index, &options)
    }

    /// `count` values, from `start` on and `step` apart.
    fn select(&self, py: Python, start: usize, step: isize, count: usize) -> Done<Self> {
        if step != 1 {
            self.check_size(py, count.saturating_mul(runs::STEP))?;
            let item = |taken: usize| {
                let index = start.wrapping_add_signed(step.wrapping_mul(taken as isize));
                self.item(index).map_err(Fault::from)
            };
            return self.of(grow::try_collect((0..count).map(item))?);
        }
        let clip = |(span, &end): (&Span, &usize)| {
            let first = end - span.count();
            let at = |index: usize| span.start + (index.clamp(first, end) - first);
            Span::new(span.column, at(start)..at(start.saturating_add(count)))
        };
        self.of(grow::collect(self.spans.iter().zip(&self.ends).map(clip))?)
    }

    /// What each value has under `key`.
    fn field(&self, key: &Object) -> Done<Self> {
        self.of(runs::field(&*self.frame(key.py())?, &self.spans, key)?)
    }

    fn numbers<'py>(&self, py: Python<'py>) -> Done<Option<Object<'py>>> {
        columns::numbers(py, &*self.frame(py)?, &self.spans)
    }

    fn stack<'py>(&self, py: Python<'py>) -> Done<Option<(Option<Object<'py>>, Object<'py>)>> {
        columns::stack(py, &*self.frame(py)?, &self.spans)
    }

    fn nested<'py>(&self, py: Python<'py>) -> Done<Option<(Self, Object<'py>)>> {
        let nested = columns::nested(py, &*self.frame(py)?, &self.spans)?;
        nested.map(|(members, offsets)| Ok((self.of(members)?, offsets))).transpose()
    }

    /// Refuses to spend `size` bytes if that is over the frame's limit.
    fn check_size(&self, py: Python, size: usize) -> PyResult<()> {
        self.frame(py)?.budget(None).charge(size).map_err(unreadable)
    }

    /// Checks the whole frame.
    fn verify(&self, py: Python) -> PyResult<()> {
        unpack::verify_frame(py, &self.frame(py)?.afresh(py)?)
    }
}

impl Items {
    fn of_frame(frame: Frame) -> Self {
        let spans = vec![frame.reader().root()];
        Self { spans, ends: vec![1], frame: Arc::new(Mutex::new(Arc::new(frame))) }
    }

    fn frame(&self, py: Python) -> PyResult<Arc<Frame>> {
        let current = || self.frame.lock().unwrap_or_else(PoisonError::into_inner);
        let frame = current().clone();
        let Some(renewed) = frame.renewed(py)?.map(Arc::new) else { return Ok(frame) };
        let _spent = std::mem::replace(&mut *current(), renewed.clone());
        Ok(renewed)
    }

    fn of(&self, mut spans: Vec<Span>) -> Done<Self> {
        spans.retain(|span| span.count() > 0);
        let mut end = 0;
        let count = |span: &Span| {
            end += span.count();
            end
        };
        Ok(Self { frame: self.frame.clone(), ends: grow::collect(spans.iter().map(count))?, spans })
    }

    fn item(&self, index: usize) -> PyResult<Span> {
        let at = self.ends.partition_point(|&end| end <= index);
        let span =
            self.spans.get(at).ok_or_else(|| PyIndexError::new_err("view index out of range"))?;
        Ok(Span::item(span.column, span.end - (self.ends[at] - index)))
    }

    /// The value at `index`, or a list of them all.
    fn read<'py>(
        &self,
        py: Python<'py>,
        index: Option<usize>,
        options: &Options<'py>,
    ) -> Done<Object<'py>> {
        let frame = self.frame(py)?;
        if let Some(index) = index {
            return Ok(scattered::read(py, &frame, &[self.item(index)?], options)?.swap_remove(0));
        }
        let values = scattered::read(py, &frame, &self.spans, options)?;
        Ok(raw::new_list(py, &mut values.into_iter(), self.__len__())?)
    }
}
