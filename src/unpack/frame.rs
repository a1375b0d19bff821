//! An open frame: its buffer, its checked header, and its blocks if it is compressed.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use pyo3::prelude::*;
use treepack_format::cost::{self, Budget};
use treepack_format::{Bookmarks, Header, Pager, Reader, blocks, grow};

use crate::errors::{Done, unreadable};
use crate::raw::{self, Inflated, Memory, Object, Source};

/// From this size, copying an array is a cost to avoid.
const WORTH_SHARING: usize = 1 << 20;

pub struct Frame {
    source: Source,
    pub header: Header,
    max_size: Option<usize>,
    inflated: Option<Box<Inflated>>,
    /// Set if a Python object holds the frame, and reads a little of it at a time.
    lazy: Option<Box<Lazy>>,
}

struct Lazy {
    bookmarks: Bookmarks,
    /// The sealed file that the buffer is all of.
    file: Option<Arc<File>>,
}

impl Frame {
    /// Reads the header alone, and the index if there is one.
    #[inline]
    pub fn open(buffer: &Object, max_size: Option<usize>) -> PyResult<Self> {
        let source = Source::new(buffer)?;
        let header = Header::parse(source.bytes()).map_err(unreadable)?;
        let mut frame = Self { source, header, max_size, inflated: None, lazy: None };
        if let Some(codec) = header.codec {
            let blocks = blocks::read_index(&header, frame.bytes()).map_err(unreadable)?;
            frame.budget(None).charge(blocks::inflated_size(&blocks)).map_err(unreadable)?;
            frame.inflated = Some(Box::new(Inflated::new(buffer.py(), codec, Arc::new(blocks))?));
        }
        Ok(frame)
    }

    /// For a frame that a Python object will hold.
    #[must_use]
    pub fn lazy(self, file: Option<Arc<File>>) -> Self {
        Self { lazy: Some(Box::new(Lazy { bookmarks: Bookmarks::default(), file })), ..self }
    }

    /// The same frame with nothing inflated, for one read.
    pub fn afresh(&self, py: Python) -> PyResult<Self> {
        let inflated = self.inflated.as_ref().map(|inflated| inflated.afresh(py).map(Box::new));
        let (source, inflated) = (self.source.clone_ref(py), inflated.transpose()?);
        Ok(Self { source, header: self.header, max_size: self.max_size, inflated, lazy: None })
    }

    /// What to read in place of a lazy frame that has inflated as much as it may keep.
    pub fn renewed(&self, py: Python) -> PyResult<Option<Self>> {
        let is_spent = self.inflated.as_ref().is_some_and(|inflated| inflated.is_spent());
        is_spent.then(|| Ok(self.afresh(py)?.lazy(self.file().cloned()))).transpose()
    }

    /// What comes before a full read: checks the checksum, and inflates every block.
    #[inline]
    pub fn load(&mut self, py: Python, budget: &mut Budget) -> Done {
        if let Some(inflated) = &self.inflated {
            budget.charge(blocks::inflated_size(inflated.blocks()))?;
        }
        self.check_checksum(py)?;
        match &mut self.inflated {
            Some(inflated) => Ok(inflated.inflate_all(py, self.source.bytes())?),
            None => Ok(()),
        }
    }

    /// As [`Frame::load`], but keeps nothing.
    pub fn check_blocks(&self, py: Python) -> Done {
        self.check_checksum(py)?;
        if let (Some(inflated), Some(codec)) = (&self.inflated, self.header.codec) {
            let compressed = inflated.blocks().iter().filter(|block| !block.is_raw());
            raw::in_parallel(py, compressed, |block| {
                let image = grow::filled(0, block.image.len()).map_err(Into::into);
                image
                    .and_then(|mut it| block.inflate(codec, self.bytes(), &mut it))
                    .map_err(unreadable)
            })?;
        }
        Ok(())
    }

    #[inline]
    fn check_checksum(&self, py: Python) -> Done {
        if self.header.checksum {
            let crc = raw::checksum(py, &self.bytes()[self.header.body()])?.finalize();
            self.header.check_trailer(self.bytes(), crc)?;
        }
        Ok(())
    }

    #[inline]
    pub fn reader(&self) -> Reader<'_> {
        match self.inflated {
            Some(_) => Reader::paged(&self.header, self),
            None => Reader::plain(&self.header, self.bytes()),
        }
        .with_bookmarks(self.lazy.as_ref().map(|lazy| &lazy.bookmarks))
    }

    #[inline]
    pub fn budget(&self, max_size: Option<usize>) -> Budget {
        let limit = max_size.or(self.max_size);
        Budget::new(limit.unwrap_or_else(|| cost::default_limit(self.header.length)))
    }

    #[inline]
    pub fn is_writable(&self) -> bool {
        self.source.is_writable()
    }

    pub fn file(&self) -> Option<&Arc<File>> {
        self.lazy.as_ref()?.file.as_ref()
    }

    /// What keeps alive `bytes`, which its reader gave, if an array may be a view of them.
    ///
    /// A lazy frame's inflated blocks are a cache: a small array must not hold on to all of it, and
    /// none may write to it.
    #[inline]
    pub fn holder(&self, bytes: &[u8], writable: bool) -> Option<&Source> {
        match &self.inflated {
            Some(inflated) if !self.source.holds(bytes) => {
                let may_view = self.lazy.is_none() || (bytes.len() >= WORTH_SHARING && !writable);
                may_view.then(|| inflated.image())
            }
            _ => Some(&self.source),
        }
    }

    /// A writable copy of `bytes` that takes no time to make: a new private map of them.
    pub fn remap(&self, py: Python, bytes: &[u8]) -> PyResult<Option<Source>> {
        let file = self.file().filter(|_| bytes.len() >= WORTH_SHARING && self.source.holds(bytes));
        let start = bytes.as_ptr().addr().wrapping_sub(self.source.addresses().start);
        let map = file.map(|file| Memory::of_file(file, start..start + bytes.len(), true));
        map.map(|map| Source::of_memory(py, map?)).transpose()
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
