//! A frame that came in several buffers, of which the large ones are read where they lie.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crc32fast::Hasher;
use pyo3::prelude::*;
use treepack_format::grow::{self, Grow};
use treepack_format::{CHECKSUM_SIZE, Error, HEADER_SIZE, Header};

use crate::errors::{BoxedError, Result};
use crate::raw::{self, Memory, Object, Output, Source};

/// A smaller part is cheaper to copy than to keep track of.
const LENT_FROM: usize = 32 << 10;
/// The header and the longest legend.
const HEAD: usize = HEADER_SIZE + 256;

pub struct Parts {
    /// As long as the frame, and empty where a large part belongs. Such pages take no memory.
    pub joined: Source,
    large: Vec<Part>,
    pub is_writable: bool,
}

struct Part {
    /// In the frame.
    range: Range<usize>,
    source: Source,
    is_joined: AtomicBool,
}

impl Parts {
    pub fn new(parts: &Object) -> Result<Self> {
        let py = parts.py();
        let sources =
            grow::try_collect(parts.try_iter()?.map(|it| Ok::<_, BoxedError>(Source::new(&it?)?)))?;
        let head = grow::collect(sources.iter().flat_map(Source::bytes).copied().take(HEAD))?;
        let available =
            sources.iter().fold(0_usize, |sum, it| sum.saturating_add(it.bytes().len()));
        let needed = Header::frame_length(&head)?;
        if available < needed {
            return Err(Error::Truncated { needed, available }.into());
        }
        let joined = Source::of_memory(py, Memory::allocate(needed, false)?)?;
        let is_writable = sources.iter().all(Source::is_writable);
        let (mut this, mut start) = (Self { joined, large: Vec::new(), is_writable }, 0);
        this.copy(py, 0, &head[..HEAD.min(needed)]);
        let header = Header::parse(this.joined.bytes())?;
        for source in sources {
            let range = start..needed.min(start + source.bytes().len());
            start = range.end;
            // The blocks of a compressed frame are read from one buffer.
            if range.len() < LENT_FROM || header.codec.is_some() {
                this.copy(py, range.start, &source.bytes()[..range.len()]);
                py.check_signals()?;
            } else {
                this.large.add(Part { range, source, is_joined: AtomicBool::new(false) })?;
            }
        }
        // The checksum is read from there.
        let trailer = this.read(needed - CHECKSUM_SIZE..needed).to_vec();
        this.copy(py, needed - CHECKSUM_SIZE, &trailer);
        Ok(this)
    }

    pub fn has_large(&self) -> bool {
        !self.large.is_empty()
    }

    /// The bytes of `range`, which lies in the frame. Large parts that it crosses are joined.
    pub fn read(&self, range: Range<usize>) -> &[u8] {
        let first = self.large.partition_point(|part| part.range.end <= range.start);
        for part in self.large[first..].iter().take_while(|part| part.range.start < range.end) {
            if part.range.start <= range.start && range.end <= part.range.end {
                return &part.source.bytes()[range.start - part.range.start..][..range.len()];
            }
            if !part.is_joined.load(Relaxed) {
                let bytes = &part.source.bytes()[..part.range.len()];
                Python::attach(|py| self.copy(py, part.range.start, bytes));
                part.is_joined.store(true, Relaxed);
            }
        }
        &self.joined.bytes()[range]
    }

    /// What keeps alive `bytes`, which `read` gave.
    pub fn holder(&self, bytes: &[u8]) -> &Source {
        let mut sources = [&self.joined].into_iter().chain(self.large.iter().map(|it| &it.source));
        sources.find(|source| source.holds(bytes)).unwrap_or(&self.joined)
    }

    pub fn checksum(&self, py: Python, range: Range<usize>) -> PyResult<Hasher> {
        let edges = self.large.iter().flat_map(|part| [part.range.start, part.range.end]);
        let (mut crc, mut start) = (Hasher::new(), range.start);
        for end in edges.chain([range.end]).map(|edge| edge.clamp(range.start, range.end)) {
            crc.combine(&raw::checksum(py, self.read(start..end))?);
            start = end;
        }
        Ok(crc)
    }

    fn copy(&self, py: Python, at: usize, bytes: &[u8]) {
        let mut joined = self.joined.clone_ref(py);
        let mut out = joined.destination();
        out.take(at);
        out.take(bytes.len()).copy_here(bytes);
    }
}
