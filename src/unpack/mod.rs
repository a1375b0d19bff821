//! Frames to trees: a [`Decoder`] builds what the format's walk visits.

mod arrays;
mod built;
mod containers;
mod customs;
mod decoder;
mod frame;
mod scalars;
mod upload;

use pyo3::exceptions::{PyImportError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyString;
use treepack_format::cost::Budget;
use treepack_format::{Span, Walk, grow};

pub use decoder::Decoder;
pub use frame::Frame;

use crate::errors::{Done, Fault, UnpackError, text_of};
use crate::raw::{Object, Pulse};

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "they are independent options")]
pub struct Options<'py> {
    pub copy: bool,
    /// `None` for the host.
    pub device: Option<Object<'py>>,
    pub stream: Option<Object<'py>>,
    pub trusted: bool,
    pub context: Option<Object<'py>>,
    pub max_size: Option<usize>,
    /// As a view gives leaves: arrays are read-only NumPy ones, and unknown types are their state.
    pub viewing: bool,
    /// Whether a type may leave checks that take long until its parts are used.
    pub is_lazy: bool,
}

impl<'py> Options<'py> {
    /// From the arguments of `unpack`.
    #[inline]
    pub fn new(
        copy: bool,
        device: Option<Object<'py>>,
        stream: Option<Object<'py>>,
        trusted: bool,
        context: Option<Object<'py>>,
        max_size: Option<&Object<'py>>,
    ) -> PyResult<Self> {
        // A `torch.device` prints as its name.
        let is_host = device.as_ref().map(|device| text_of(device).map(|name| name == "cpu"));
        let device = is_host.transpose()?.and_then(|is_host| device.filter(|_| !is_host));
        let max_size = limit(max_size)?;
        Ok(Self {
            copy,
            device,
            stream,
            trusted,
            context,
            max_size,
            viewing: false,
            is_lazy: false,
        })
    }

    pub fn viewing() -> Self {
        Self { viewing: true, is_lazy: true, ..Self::default() }
    }
}

/// Reads a `max_size` argument.
#[inline]
pub fn limit(max_size: Option<&Object>) -> PyResult<Option<usize>> {
    let Some(size) = max_size else { return Ok(None) };
    match size.extract::<usize>() {
        Err(error) if error.is_instance_of::<PyTypeError>(size.py()) => {
            Err(PyTypeError::new_err("max_size must be an integer or None"))
        }
        Err(error) if error.is_instance_of::<PyOverflowError>(size.py()) => {
            let negative = || PyValueError::new_err("max_size must not be negative");
            size.gt(0)?.then_some(Some(usize::MAX)).ok_or_else(negative)
        }
        size => size.map(Some),
    }
}

#[inline]
pub fn unpack<'py>(buffer: &Object<'py>, options: &Options<'py>) -> PyResult<Object<'py>> {
    unpack_root(buffer.py(), &mut Frame::open(buffer, options.max_size)?, options)
}

/// A full read of a frame.
#[inline]
pub fn unpack_root<'py>(
    py: Python<'py>,
    frame: &mut Frame,
    options: &Options<'py>,
) -> PyResult<Object<'py>> {
    let mut budget = frame.budget(options.max_size);
    frame.load(py, &mut budget)?;
    let mut decoder = Decoder::new(py, frame, options);
    decoder.run(&[decoder.reader.root()], &mut budget)?;
    Ok(decoder.values.swap_remove(0))
}

/// The items of `spans`, reading nothing else.
pub fn unpack_spans<'py>(
    py: Python<'py>,
    frame: &Frame,
    spans: &[Span],
    options: &Options<'py>,
    budget: &mut Budget,
) -> Done<Vec<Object<'py>>> {
    let mut decoder = Decoder::new(py, frame, options);
    decoder.run(spans, budget)?;
    Ok(grow::collect(decoder.values.drain(..))?)
}

/// Checks all of a frame that can be checked without its classes and libraries.
pub fn verify_frame(py: Python, frame: &Frame) -> PyResult<()> {
    frame.check_blocks(py)?;
    let (mut walk, pulse) = (Walk::new(), Pulse::new(py));
    let progress = |work| pulse.tick(work).map_err(Fault::from);
    treepack_format::verify(&frame.reader(), &mut walk, &mut frame.budget(None), progress).map_err(
        |fault| {
            if pulse.has_raised() {
                fault.into()
            } else {
                decoder::locate(py, frame, &walk, 0, fault.into())
            }
        },
    )
}

#[pyfunction]
pub fn verify(buffer: &Object) -> PyResult<()> {
    verify_frame(buffer.py(), &Frame::open(buffer, None)?)
}

/// The tree in the frame at the start of `buffer`. Its arrays are views into the buffer.
///
/// `copy` gives owned, writable arrays. `device` is "cpu", "cuda", "cuda:N" or "source", and
/// `stream` is the CUDA stream that will use the arrays. `trusted` rebuilds unregistered
/// dataclasses, named tuples and enums from modules already imported. `context` goes to the
/// `decode` hooks that ask for it. `max_size` bounds the memory that the frame may decode to.
#[pyfunction]
#[pyo3(
    name = "unpack",
    signature = (buffer, *, copy=false, device=None, stream=None, trusted=false, context=None, max_size=None),
    text_signature = "(buffer, *, copy=False, device='cpu', stream=None, trusted=False, context=None, max_size=None)"
)]
pub fn unpack_buffer<'py>(
    buffer: &Object<'py>,
    copy: bool,
    device: Option<Object<'py>>,
    stream: Option<Object<'py>>,
    trusted: bool,
    context: Option<Object<'py>>,
    max_size: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    if buffer.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err(
            "unpack takes the bytes of a frame; to open a file, use load",
        ));
    }
    unpack(buffer, &Options::new(copy, device, stream, trusted, context, max_size)?)
}

fn lacks_torch(py: Python, error: PyErr) -> PyErr {
    if !error.is_instance_of::<PyImportError>(py) {
        return error;
    }
    let lack = UnpackError::new_err(
        "a tensor needs the torch package; install it, or read the frame with view()",
    );
    lack.set_cause(py, Some(error));
    lack
}
