//! Frames to trees: a [`Decoder`] builds what the format's walk visits.

mod built;
mod decoder;
mod expected;
mod indexed;
mod reading;

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyString;
use treepack_format::cost::Budget;
use treepack_format::{Span, Walk, grow};

pub use decoder::Decoder;
pub use expected::Expected;
pub use reading::Reading;

use crate::annotations;
use crate::errors::{BoxedError, Result};
use crate::frame::Frame;
use crate::options::{UnpackOptions, function, signature, with_option_name, with_options};
use crate::raw::Object;
use crate::runtime::Interrupts;

#[inline(always)]
pub fn unpack_buffer<'py>(
    buffer: &Object<'py>,
    options: &UnpackOptions<'py>,
) -> PyResult<Object<'py>> {
    let py = buffer.py();
    // A short frame has no checksum and no compression, and so nothing to load.
    if let Some(frame) = Frame::short(buffer) {
        let frame = Reading::plain(frame, options.max_size);
        return unpack_loaded(py, &frame, options, frame.budget(None));
    }
    unpack_any_buffer(buffer, options)
}

#[inline(never)]
fn unpack_any_buffer<'py>(
    buffer: &Object<'py>,
    options: &UnpackOptions<'py>,
) -> PyResult<Object<'py>> {
    let py = buffer.py();
    unpack_root(py, &mut Reading::new(py, Frame::new(buffer)?, options.max_size)?, options)
}

/// Unpacks a whole frame, after verifying its checksum.
#[inline(always)]
pub fn unpack_root<'py>(
    py: Python<'py>,
    frame: &mut Reading,
    options: &UnpackOptions<'py>,
) -> PyResult<Object<'py>> {
    let mut budget = frame.budget(options.max_size);
    frame.load(py, &mut budget)?;
    unpack_loaded(py, frame, options, budget)
}

#[inline(never)]
fn unpack_loaded<'py>(
    py: Python<'py>,
    frame: &Reading,
    options: &UnpackOptions<'py>,
    mut budget: Budget,
) -> PyResult<Object<'py>> {
    Ok(Decoder::new(py, frame, options).run(None, &mut budget)?.swap_remove(0))
}

/// Unpacks only the items of `spans`.
pub fn unpack_spans<'py>(
    py: Python<'py>,
    frame: &Reading,
    spans: &[Span],
    options: &UnpackOptions<'py>,
    budget: &mut Budget,
) -> Result<Vec<Object<'py>>> {
    Ok(grow::collect(Decoder::new(py, frame, options).run(Some(spans), budget)?.drain(..))?)
}

/// Checks all of a frame that can be checked without its classes and libraries.
pub fn verify_frame(py: Python, frame: &Reading) -> PyResult<()> {
    frame.check_blocks(py)?;
    let (mut walk, interrupts) = (Walk::default(), Interrupts::new(py));
    let progress = |work| interrupts.check(work).map_err(BoxedError::from);
    treepack_format::verify(&frame.reader(), &mut walk, &mut frame.budget(None), progress).map_err(
        |error| {
            if interrupts.has_raised() {
                error.into()
            } else {
                decoder::locate(py, frame, &walk, 0, error.into())
            }
        },
    )
}

#[pyfunction]
pub fn verify(buffer: &Object) -> PyResult<()> {
    verify_frame(buffer.py(), &Reading::new(buffer.py(), Frame::new(buffer)?, None)?)
}

with_options! { unpacks("False") function
    /// Return the tree in the frame at the start of `buffer`. Its arrays are views of the buffer.
    ///
    /// A frame that is damaged, truncated or past a limit raises `UnpackError`.
    ///
    /// - `type`: an annotation that the tree must fit. Its classes need no `register`, and the
    ///   frame can build no others.
    /// - `copy`: return writable arrays that own their memory.
    /// - `device`: where the arrays go: "cpu", "cuda", "cuda:N", or "source" for where they were.
    /// - `stream`: the CUDA stream that will use the arrays.
    /// - `trusted`: also rebuild unregistered records, such as dataclasses, and enums, if their
    ///   module is already imported.
    /// - `context`: passed to the `decode` hooks that ask for it.
    /// - `max_size`: the most memory, in bytes, that the frame may decode to.
    /// - `allow_pickle`: open pickled values. This lets the frame run any code.
    /// - `arrays`: "numpy", "torch" or "jax", to return every array as that library's.
    /// - `non_blocking`: return once the copies to the device are queued, ordered on `stream`.
    fn unpack, unpack_plain(buffer, options: UnpackOptions) {
        unpack_argument(buffer, &options)
    }
}

/// `unpack` with no option but `type`.
#[pyfunction]
pub fn unpack_typed<'py>(buffer: &Object<'py>, annotation: &Object<'py>) -> PyResult<Object<'py>> {
    let expected = annotations::compile(annotation)
        .map_err(|error| with_option_name(buffer.py(), "type", error))?;
    unpack_argument(buffer, &UnpackOptions { expected, ..UnpackOptions::default() })
}

#[inline(always)]
fn unpack_argument<'py>(
    buffer: &Object<'py>,
    options: &UnpackOptions<'py>,
) -> PyResult<Object<'py>> {
    if buffer.is_instance_of::<PyString>() {
        let why = "unpack takes the bytes of a frame; to open a file, use load";
        return Err(PyTypeError::new_err(why));
    }
    unpack_buffer(buffer, options)
}
