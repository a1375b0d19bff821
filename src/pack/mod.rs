//! Trees to frames: an [`encoder`] lays out a [`Plan`], which then fills a destination once.

mod arrays;
mod classes;
mod containers;
mod customs;
mod encoder;
mod guard;
mod names;
mod numbers;
mod path;
mod plan;
mod strings;
mod vocabulary;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyList;
use treepack_format::Codec;

pub use plan::{Options, Plan};

use crate::errors::{BufferTooSmallError, caused_by, refusal};
use crate::raw::{Object, Source};

/// The most that `writev` and `sendmsg` take.
const MAX_PARTS: usize = 1024;

/// Pack `tree` into one self-delimiting frame.
///
/// What packs comes back equal and of the same type; anything else raises `PackError` with its
/// path. `checksum` adds a CRC that every full read checks. `compress` is "lz4" or "zstd".
/// `stream` is the CUDA stream that produced the tree's device arrays.
#[pyfunction]
#[pyo3(signature = (tree, *, checksum=false, compress=None, stream=None))]
pub fn pack<'py>(
    tree: &Object<'py>,
    checksum: bool,
    compress: Option<&str>,
    stream: Option<Object<'py>>,
) -> PyResult<Object<'py>> {
    Plan::build(tree, &Options::new(checksum, compress, stream)?)?.to_bytes(tree.py())
}

/// Pack `tree` at the start of a writable buffer, and return the frame's size.
///
/// If it does not fit, nothing is written and `BufferTooSmallError.needed` has that size. A buffer
/// that overlaps the tree's memory is refused. The options are those of `pack`.
#[pyfunction]
#[pyo3(signature = (tree, buffer, *, checksum=false, compress=None, stream=None))]
pub fn pack_into<'py>(
    tree: &Object<'py>,
    buffer: &Object<'py>,
    checksum: bool,
    compress: Option<&str>,
    stream: Option<Object<'py>>,
) -> PyResult<usize> {
    let (py, options) = (tree.py(), Options::new(checksum, compress, stream)?);
    let mut buffer = Source::writable(buffer).map_err(|error| {
        caused_by(py, error, |why| {
            refusal(format!("pack_into needs a writable, contiguous buffer: {why}"))
        })
    })?;
    let uncompressed = Plan::plain(tree, &options)?;
    let compressed = options.codec.map(|codec| uncompressed.compressed(py, codec)).transpose()?;
    let plan = compressed.as_ref().unwrap_or(&uncompressed);
    let (size, mut out) = (plan.size(), buffer.destination());
    if size > out.len() {
        return Err(BufferTooSmallError::new_err((size, out.len())));
    }
    let out = out.take(size);
    if uncompressed.overlaps(&out.addresses()) {
        return Err(refusal("the buffer overlaps memory that the tree uses; pack into another"));
    }
    plan.write(py, out)?;
    Ok(size)
}

/// Pack `tree` as at most 1,024 memoryviews whose concatenation is the frame, for `writev` or ZeroMQ.
///
/// Large arrays are borrowed, not copied: leave them unchanged until the parts are sent. The
/// options are those of `pack`.
#[pyfunction]
#[pyo3(signature = (tree, *, checksum=false, compress=None, stream=None))]
pub fn pack_parts<'py>(
    tree: &Object<'py>,
    checksum: bool,
    compress: Option<&str>,
    stream: Option<Object<'py>>,
) -> PyResult<Bound<'py, PyList>> {
    let parts = PyList::empty(tree.py());
    let plan = Plan::build(tree, &Options::new(checksum, compress, stream)?)?;
    plan.for_each_part(tree.py(), usize::MAX, MAX_PARTS, |part| parts.append(part))?;
    Ok(parts)
}

/// A planned frame, for the Python layers that fill their own destinations.
#[pyclass(frozen, name = "Plan", module = "treepack._native")]
pub struct PendingFrame {
    plain: Plan,
    codec: Option<Codec>,
}

#[pymethods]
impl PendingFrame {
    #[new]
    #[pyo3(signature = (tree, *, checksum=false, compress=None, stream=None))]
    fn new<'py>(
        tree: &Object<'py>,
        checksum: bool,
        compress: Option<&str>,
        stream: Option<Object<'py>>,
    ) -> PyResult<Self> {
        let options = Options::new(checksum, compress, stream)?;
        let mut plain = Plan::plain(tree, &options)?;
        plain.may_be_stale = true;
        Ok(Self { plain, codec: options.codec })
    }

    #[getter]
    fn size(&self) -> usize {
        self.plain.size()
    }

    fn holes<'py>(&self, py: Python<'py>) -> PyResult<(Object<'py>, Bound<'py, PyList>)> {
        self.plain.holes(py, 0..self.size())
    }

    fn fill(&self, buffer: &Object) -> PyResult<()> {
        self.plain.fill(buffer.py(), 0, self.room(buffer)?.destination().take(self.size()))
    }

    fn seal(&self, buffer: &Object) -> PyResult<()> {
        self.plain.seal(buffer.py(), &mut self.room(buffer)?)
    }

    #[pyo3(signature = (image=None))]
    fn to_bytes<'py>(&self, py: Python<'py>, image: Option<&Object<'py>>) -> PyResult<Object<'py>> {
        let staged = image
            .map(|image| self.room(image))
            .transpose()?
            .map(|image| self.plain.staged_in(py, &image))
            .transpose()?;
        let plain = staged.as_ref().unwrap_or(&self.plain);
        self.codec
            .map(|codec| plain.compressed(py, codec))
            .transpose()?
            .as_ref()
            .unwrap_or(plain)
            .to_bytes(py)
    }

    fn write_to(&self, callback: &Object) -> PyResult<usize> {
        let py = callback.py();
        let compressed = self.codec.map(|codec| self.plain.compressed(py, codec)).transpose()?;
        let plan = compressed.as_ref().unwrap_or(&self.plain);
        // Host bytes should stay in the cache on their way, and device bytes come in few transfers.
        let window = if plan.has_holes() { 64 << 20 } else { 1 << 20 };
        plan.for_each_part(py, window, usize::MAX, |part| callback.call1((part,)).map(drop))?;
        Ok(plan.size())
    }
}

impl PendingFrame {
    fn room(&self, buffer: &Object) -> PyResult<Source> {
        let buffer = Source::writable(buffer)?;
        if buffer.addresses().len() < self.size() {
            return Err(PyValueError::new_err("the buffer is smaller than the frame"));
        }
        Ok(buffer)
    }
}
