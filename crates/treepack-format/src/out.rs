//! The bytes of a structure as they are written. Running out of memory is noted and reported once,
//! at the end, so that no step of the writer needs a result.

use crate::reader::write_varint;
use crate::{Error, Result};

#[derive(Debug)]
pub(crate) struct Out {
    bytes: Vec<u8>,
    /// How many bytes were passed over and are not in `bytes`.
    gaps: usize,
    is_whole: bool,
}

impl Out {
    /// The capacity of `bytes` is reused.
    pub fn new(mut bytes: Vec<u8>) -> Self {
        bytes.clear();
        Self { bytes, gaps: 0, is_whole: true }
    }

    #[inline]
    pub fn held(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.bytes.len() + self.gaps
    }

    pub fn skip(&mut self, size: usize) {
        self.gaps += size;
    }

    #[inline(always)]
    pub fn put(&mut self, bytes: &[u8]) {
        if self.has_room(bytes.len()) {
            self.bytes.extend_from_slice(bytes);
        }
    }

    #[inline(always)]
    pub fn put_each<const N: usize>(&mut self, values: impl ExactSizeIterator<Item = [u8; N]>) {
        if self.has_room(N * values.len()) {
            self.bytes.extend(values.flatten());
        }
    }

    #[inline(always)]
    pub fn varint(&mut self, value: usize) {
        if self.has_room(10) {
            write_varint(&mut self.bytes, value);
        }
    }

    pub fn fail(&mut self) {
        self.is_whole = false;
    }

    pub fn finish(self) -> Result<Vec<u8>> {
        if self.is_whole { Ok(self.bytes) } else { Err(Error::OutOfMemory) }
    }

    #[inline(always)]
    fn has_room(&mut self, size: usize) -> bool {
        self.bytes.capacity() - self.bytes.len() >= size || self.grow(size)
    }

    #[cold]
    fn grow(&mut self, size: usize) -> bool {
        self.is_whole = self.is_whole && self.bytes.try_reserve(size).is_ok();
        if !self.is_whole {
            self.skip(size);
        }
        self.is_whole
    }
}
