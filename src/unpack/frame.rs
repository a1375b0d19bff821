//! An open frame: its buffer, its checked header, and its blocks if it is compressed.

use std::ops::Range;

use pyo3::prelude::*;
use treepack_format::cost::{self, Budget};
use treepack_format::{Header, Pager, Reader, blocks};

use crate::errors::unreadable;
use crate::raw::{self, Inflated, Object, Source};

pub struct Frame {
    source: Source,
    pub header: Header,
    inflated: Option<Box<Inflated>>,
    /// Whether only the call that opened it can reach it.
    is_private: bool,
}

impl Frame {
    /// Reads the header alone, and the index if there is one.
    #[inline]
    pub fn open(buffer: &Object, max_size: Option<usize>) -> PyResult<Self> {
        let source = Source::new(buffer)?;
        let header = Header::parse(source.bytes()).map_err(unreadable)?;
        let mut frame = Self { source, header, inflated: None, is_private: true };
        if let Some(codec) = header.codec {
            let blocks = blocks::read_index(&header, frame.bytes()).map_err(unreadable)?;
            frame.budget(max_size).charge(blocks::inflated_size(&blocks)).map_err(unreadable)?;
            frame.inflated = Some(Box::new(Inflated::new(buffer.py(), codec, blocks)?));
        }
        Ok(frame)
    }

    /// For a frame that a Python object will hold.
    pub fn open_shared(buffer: &Object) -> PyResult<Self> {
        Ok(Self { is_private: false, ..Self::open(buffer, None)? })
    }

    /// What comes before a full read: checks the checksum, and inflates every block.
    #[inline]
    pub fn load(&self, py: Python) -> PyResult<()> {
        if self.header.checksum {
            let crc = raw::checksum(py, &self.bytes()[self.header.body()]).finalize();
            self.header.check_trailer(self.bytes(), crc).map_err(unreadable)?;
        }
        self.inflated
            .as_ref()
            .map_or(Ok(()), |inflated| inflated.inflate_all(py, self.bytes(), self.is_private))
            .map_err(unreadable)
    }

    #[inline]
    pub fn reader(&self) -> Reader<'_> {
        match self.inflated {
            Some(_) => Reader::paged(&self.header, self),
            None => Reader::plain(&self.header, self.bytes()),
        }
    }

    #[inline]
    pub fn budget(&self, max_size: Option<usize>) -> Budget {
        Budget::new(max_size.unwrap_or_else(|| cost::default_limit(self.header.length)))
    }

    /// The memory that a full read takes for inflated blocks.
    #[inline]
    pub fn inflated_size(&self) -> usize {
        self.inflated.as_ref().map_or(0, |inflated| blocks::inflated_size(inflated.blocks()))
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.source.is_writable()
    }

    /// What keeps alive `bytes`, which its reader gave.
    #[inline]
    pub fn holder(&self, bytes: &[u8]) -> &Source {
        match &self.inflated {
            Some(inflated) if !self.source.holds(bytes) => inflated.image(),
            _ => &self.source,
        }
    }

    #[inline]
    fn bytes(&self) -> &[u8] {
        self.source.bytes()
    }
}

impl Pager for Frame {
    fn read(&self, range: Range<usize>) -> treepack_format::Result<&[u8]> {
        match &self.inflated {
            Some(inflated) => inflated.read(self.bytes(), range),
            None => Ok(&self.bytes()[range]),
        }
    }
}
