//! The first frame of a file, read into memory of its own and checked.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use pyo3::prelude::*;
use treepack_format::{Error, HEADER_SIZE, Header};

use crate::errors::{UnpackError, file_error, unreadable};
use crate::raw::{self, Object, Source};

pub struct FirstFrame {
    pub source: Source,
    pub header: Header,
    /// How many bytes follow it, and as many of those as a header has.
    pub rest: (usize, Vec<u8>),
}

pub fn read_first(path: &Object, max_size: Option<usize>) -> PyResult<FirstFrame> {
    let (py, name) = (path.py(), path.extract::<PathBuf>()?);
    let failed = |error: io::Error| match error.kind() {
        io::ErrorKind::UnexpectedEof => {
            UnpackError::new_err("the file was cut short while it was being read")
        }
        _ => file_error(&name, error),
    };
    let file = py.detach(|| File::open(&name)).map_err(failed)?;
    let available = file.metadata().map_err(failed)?.len() as usize;
    let header_at = |offset: usize| {
        let mut bytes = vec![0; HEADER_SIZE.min(available - offset)];
        py.detach(|| raw::read_exact_at(&file, &mut bytes, offset)).map_err(failed).map(|()| bytes)
    };
    let start = header_at(0)?;
    let size = Header::frame_length(&start).map_err(unreadable)?;
    if size > available {
        return Err(unreadable(Error::Truncated { needed: size, available }));
    }
    if let Some(limit) = max_size.filter(|&limit| size > limit) {
        let why = format!("the frame is {size} bytes long, over max_size={limit}");
        return Err(UnpackError::new_err(why));
    }
    let checksummed = Header::checksummed(&start).map_err(unreadable)?.unwrap_or_default();
    let (memory, crc) = raw::read_file(py, &file, size, checksummed, failed)?;
    let source = Source::of_memory(py, memory)?;
    if !source.bytes().starts_with(&start) {
        return Err(UnpackError::new_err("the file was changed while it was being read"));
    }
    let header = Header::parse(source.bytes()).map_err(unreadable)?;
    if header.checksum {
        header.check_trailer(source.bytes(), crc.finalize()).map_err(unreadable)?;
    }
    Ok(FirstFrame { source, header, rest: (available - size, header_at(size)?) })
}
