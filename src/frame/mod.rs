//! One frame, and what keeps its bytes. Every read starts from here.

mod parts;

use std::fs::File;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use treepack_format::{Codec, Header};

use self::parts::Parts;
use crate::errors::unreadable;
use crate::raw::{Object, Source};

/// The frame at the start of a buffer. Only its header has been read.
#[pyclass(frozen, module = "treepack._native")]
pub struct Frame {
    pub source: Source,
    pub header: Header,
    /// The sealed file that the buffer is all of.
    pub file: Option<Arc<File>>,
    /// Set if it came in several buffers. `source` then lacks the large ones.
    pub parts: Option<Arc<Parts>>,
}

#[pymethods]
impl Frame {
    /// Of a buffer, or of another `Frame`.
    #[new]
    #[inline(always)]
    pub fn new(buffer: &Object) -> PyResult<Self> {
        if !buffer.is_exact_instance_of::<PyBytes>()
            && let Ok(frame) = buffer.cast_exact::<Self>()
        {
            return Ok(frame.get().clone_ref(buffer.py()));
        }
        let source = Source::new(buffer)?;
        Ok(Self {
            header: Header::parse(source.bytes()).map_err(unreadable)?,
            source,
            file: None,
            parts: None,
        })
    }

    #[staticmethod]
    fn of_parts(parts: &Object) -> PyResult<Self> {
        let (py, parts) = (parts.py(), Parts::new(parts)?);
        let source = parts.joined.clone_ref(py);
        let header = Header::parse(source.bytes()).map_err(unreadable)?;
        Ok(Self { source, header, file: None, parts: Some(Arc::new(parts)) })
    }

    /// In a sealed file. The descriptor stays the caller's.
    #[cfg(target_os = "linux")]
    #[staticmethod]
    fn of_sealed(py: Python, descriptor: std::os::fd::RawFd) -> PyResult<Self> {
        let file = crate::raw::duplicate(descriptor)?;
        let memory = crate::raw::Memory::of_file(&file, 0..file.metadata()?.len() as usize, false)?;
        Ok(Self { file: Some(Arc::new(file)), ..Self::new(Bound::new(py, memory)?.as_any())? })
    }

    /// Its own descriptor of the sealed file.
    #[cfg(target_os = "linux")]
    fn fileno(&self) -> Option<std::os::fd::RawFd> {
        self.file.as_ref().map(std::os::fd::AsRawFd::as_raw_fd)
    }

    /// The size of the frame that starts with `header`.
    #[staticmethod]
    fn measure(header: &Object) -> PyResult<usize> {
        Header::frame_length(Source::new(header)?.bytes()).map_err(unreadable)
    }

    #[getter]
    fn size(&self) -> usize {
        self.header.length
    }

    #[getter]
    fn checksum(&self) -> bool {
        self.header.checksum
    }

    #[getter]
    fn compress(&self) -> Option<&'static str> {
        self.header.codec.map(Codec::name)
    }
}

impl Frame {
    pub fn clone_ref(&self, py: Python) -> Self {
        Self {
            source: self.source.clone_ref(py),
            header: self.header,
            file: self.file.clone(),
            parts: self.parts.clone(),
        }
    }
}
