//! One frame, and what keeps its bytes. Every read starts from here.

mod file;
mod parts;

use std::fs::File;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use treepack_format::{Codec, Error, Header};

use self::parts::Parts;
use crate::errors::unreadable;
use crate::options;
use crate::raw::{self, Object, Source};

/// The frame at the start of a buffer. Only its header has been read.
#[pyclass(frozen, module = "treepack._native")]
pub struct Frame {
    pub source: Source,
    pub header: Header,
    /// The sealed file that the buffer is all of.
    pub file: Option<Arc<File>>,
    /// Set if it came in several buffers. `source` then lacks the large ones.
    pub parts: Option<Arc<Parts>>,
    /// Its checksum has been checked already, or the caller asked to read only what is touched.
    pub skips_checksum: bool,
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
        let header = Header::parse(source.bytes()).map_err(unreadable)?;
        Ok(Self::of(source, header))
    }

    /// The first frame of a file, read and checked; how many bytes follow; and the first of those.
    #[staticmethod]
    fn read(path: &Object, max_size: Option<&Object>) -> PyResult<(Self, usize, Vec<u8>)> {
        let max_size = max_size.map(options::limit).transpose()?;
        let file::FirstFrame { source, header, rest } = file::read_first(path, max_size)?;
        Ok((Self { skips_checksum: true, ..Self::of(source, header) }, rest.0, rest.1))
    }

    /// Checks the checksum, if there is one, and gives a frame that no read checks again.
    fn checked(&self, py: Python) -> PyResult<Self> {
        self.check_checksum(py).map(|()| self.unchecked(py))
    }

    /// The same frame, whose checksum no read checks.
    fn unchecked(&self, py: Python) -> Self {
        Self { skips_checksum: true, ..self.clone_ref(py) }
    }

    /// Whether `header` is sound, but of a version or with a feature that came later.
    #[staticmethod]
    fn is_too_new(header: &Object) -> PyResult<bool> {
        let parsed = Header::parse(Source::new(header)?.bytes());
        Ok(matches!(parsed, Err(Error::NewerVersion(_) | Error::NewerFeature(_))))
    }

    #[staticmethod]
    fn of_parts(parts: &Object) -> PyResult<Self> {
        let (py, parts) = (parts.py(), Parts::new(parts)?);
        let source = parts.joined.clone_ref(py);
        let header = Header::parse(source.bytes()).map_err(unreadable)?;
        Ok(Self { parts: Some(Arc::new(parts)), ..Self::of(source, header) })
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
    #[inline(always)]
    pub fn of(source: Source, header: Header) -> Self {
        Self { source, header, file: None, parts: None, skips_checksum: false }
    }

    #[inline]
    pub fn check_checksum(&self, py: Python) -> PyResult<()> {
        if !self.header.checksum || self.skips_checksum {
            return Ok(());
        }
        let (bytes, body) = (self.source.bytes(), self.header.body());
        let crc = match &self.parts {
            Some(parts) => parts.checksum(py, body),
            None => raw::checksum(py, &bytes[body]),
        }?;
        self.header.check_trailer(bytes, crc.finalize()).map_err(unreadable)
    }

    pub fn clone_ref(&self, py: Python) -> Self {
        Self {
            source: self.source.clone_ref(py),
            header: self.header,
            file: self.file.clone(),
            parts: self.parts.clone(),
            skips_checksum: self.skips_checksum,
        }
    }
}
