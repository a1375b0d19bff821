//! Trees to frames: an [`encoder`] lays out a [`Plan`], which then fills a destination once.

mod blank;
mod builder;
mod encoder;
mod forms;
mod guard;
mod job;
mod names;
mod plan;
mod singles;
mod state;
mod survey;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;

pub use blank::Blank;
pub use plan::Plan;

use crate::errors::{BufferTooSmallError, caused_by, refusal};
use crate::options::{Keywords, PackOptions, function, signature, with_options};
use crate::raw::{Object, Output, Source};

/// The most that `writev` and `sendmsg` take.
const MAX_PARTS: usize = 1024;

with_options! { packs function
    /// Pack `tree` into one self-delimiting frame.
    ///
    /// What packs comes back equal and of the same type; anything else raises `PackError` with its
    /// path. `checksum` adds a CRC that every full read checks. `compress` is "lz4" or "zstd".
    /// `stream` is the CUDA stream that produced the tree's device arrays. `allow_pickle` pickles
    /// what would be refused, and keeps every object's identity; the receiver must pass it too.
    fn pack(tree, options: PackOptions) {
        Plan::pack(tree, options)
    }
}

#[doc = with_options!(packs signature "pack_into(tree, buffer")]
/// Pack `tree` at the start of a writable buffer, and return the frame's size.
///
/// If it does not fit, nothing is written and `BufferTooSmallError.needed` has that size. A buffer
/// that overlaps the tree's memory is refused. The options are those of `pack`.
#[pyfunction]
#[pyo3(signature = (tree, buffer, **options), text_signature = None)]
pub fn pack_into<'py>(
    tree: &Object<'py>,
    buffer: &Object<'py>,
    options: Option<&Keywords<'py>>,
) -> PyResult<usize> {
    let (py, options) = (tree.py(), PackOptions::new(options)?);
    let claim = || {
        Source::writable(buffer).map_err(|error| {
            caused_by(py, error, |why| {
                refusal(format!("pack_into needs a writable, contiguous buffer: {why}"))
            })
        })
    };
    let _held = claim()?;
    let uncompressed = Plan::plain(tree, options)?;
    // Again, since a hook can resize a NumPy array even while its buffer is held.
    let (compressed, mut buffer) = (uncompressed.compressed(py)?, claim()?);
    let room = buffer.addresses();
    let plan = compressed.as_ref().unwrap_or(&uncompressed);
    if plan.size() > room.len() {
        return Err(BufferTooSmallError::new_err((plan.size(), room.len())));
    }
    if uncompressed.overlaps(&(room.start..room.start + plan.size())) {
        return Err(refusal("the buffer overlaps memory that the tree uses; pack into another"));
    }
    plan.write(py, &mut buffer).map(|()| plan.size())
}

#[doc = with_options!(packs signature "pack_parts(tree")]
/// Pack `tree` as at most 1,024 memoryviews whose concatenation is the frame, for `writev` or ZeroMQ.
///
/// Large NumPy arrays are borrowed, not copied: do not change or resize them until the parts are
/// sent. The options are those of `pack`.
#[pyfunction]
#[pyo3(signature = (tree, **options), text_signature = None)]
pub fn pack_parts<'py>(
    tree: &Object<'py>,
    options: Option<&Keywords<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let parts = PyList::empty(tree.py());
    let plan = Plan::build(tree, PackOptions::new(options)?)?;
    plan.for_each_part(tree.py(), usize::MAX, Some(MAX_PARTS), |part| parts.append(part))?;
    Ok(parts)
}

#[pymethods]
impl Plan {
    #[new]
    #[pyo3(signature = (tree, **options))]
    fn new(tree: &Object, options: Option<&Keywords>) -> PyResult<Self> {
        Self::plain(tree, PackOptions::new(options)?)
    }

    /// The plan of the final frame: compressed already, if it is to be.
    #[staticmethod]
    #[pyo3(signature = (tree, **options))]
    fn compressing(tree: &Object, options: Option<&Keywords>) -> PyResult<Self> {
        Self::build(tree, PackOptions::new(options)?)
    }

    #[getter]
    fn get_size(&self) -> usize {
        self.size()
    }

    fn all_holes<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Bound<'py, PyList>)> {
        self.holes(py, 0..self.size())
    }

    /// Writes all but the holes and the checksum.
    fn begin(&self, buffer: &Object) -> PyResult<()> {
        self.fill(buffer.py(), 0, room(self, buffer)?.destination().take(self.size()))
    }

    /// Seals what `begin` and a download wrote. Returns a new frame if it had to be compressed.
    fn end<'py>(&self, buffer: &Object<'py>) -> PyResult<Option<Object<'py>>> {
        let (py, mut frame) = (buffer.py(), room(self, buffer)?);
        match self.staged_in(py, &frame)?.compressed(py)? {
            Some(compressed) => compressed.to_bytes(py).map(Some),
            None => self.seal(py, &mut frame).map(|()| None),
        }
    }

    /// Passes the frame to `callback` in parts, or in one if it is no longer than `whole`.
    ///
    /// Each part is a copy, which the callback may keep. With `lend`, large arrays are passed as they
    /// are, unless there is a checksum: another thread could change them after it is computed.
    #[pyo3(signature = (callback, whole=0, lend=false))]
    fn write_to(&self, callback: &Object, whole: usize, lend: bool) -> PyResult<usize> {
        let py = callback.py();
        let compressed = self.compressed(py)?;
        let (plan, emit) =
            (compressed.as_ref().unwrap_or(self), |it| callback.call1((it,)).map(drop));
        if plan.size() <= whole {
            emit(pyo3::types::PyMemoryView::from(&plan.to_bytes(py)?)?)?;
        } else {
            // Host bytes should stay in the cache on their way, and device bytes come in few transfers.
            let window = if plan.has_holes() { 64 << 20 } else { 1 << 20 };
            let most_lent = (lend && !plan.has_checksum()).then_some(usize::MAX);
            plan.for_each_part(py, window, most_lent, emit)?;
        }
        Ok(plan.size())
    }
}

fn room(plan: &Plan, buffer: &Object) -> PyResult<Source> {
    let room = Some(Source::writable(buffer)?).filter(|it| it.addresses().len() >= plan.size());
    room.ok_or_else(|| PyValueError::new_err("the buffer is smaller than the frame"))
}
