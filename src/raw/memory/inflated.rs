//! The image of a compressed frame, each block of which is inflated when it is first read.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::{ptr, slice};

use pyo3::prelude::*;
use treepack_format::blocks::CompressedBlock;
use treepack_format::{Codec, Error, Result, grow};

use super::buffers::advise_huge_pages;
use crate::errors::{out_of_memory, unreadable};
use crate::raw::{Memory, Source};
use crate::runtime::in_parallel;

/// How much a lazy reader keeps inflated, besides the most that one of its reads has needed.
const KEPT: usize = 16 << 20;

pub struct Inflated {
    codec: Codec,
    blocks: Arc<Vec<CompressedBlock>>,
    done: Vec<OnceLock<Result<()>>>,
    image: Source,
    /// The bytes inflated so far, those before the last read, and the most that one read took.
    total: AtomicUsize,
    before: AtomicUsize,
    most: AtomicUsize,
}

impl Inflated {
    /// # Panics
    /// If the blocks are not adjacent, as those of a checked index are.
    pub fn new(py: Python, codec: Codec, blocks: Arc<Vec<CompressedBlock>>) -> PyResult<Self> {
        assert!(blocks.iter().all(|block| !block.image.is_empty()));
        assert!(blocks.windows(2).all(|pair| pair[0].image.end == pair[1].image.start));
        let size = blocks.last().map_or(0, |block| block.image.end);
        let image = Source::of_memory(py, Memory::allocate(size, false)?)?;
        let done = grow::filled(OnceLock::new(), blocks.len()).map_err(out_of_memory)?;
        let [total, before, most] = [0; 3].map(AtomicUsize::new);
        Ok(Self { codec, blocks, done, image, total, before, most })
    }

    pub fn afresh(&self, py: Python) -> PyResult<Self> {
        Self::new(py, self.codec, self.blocks.clone())
    }

    /// Asked before each lazy read: whether to start again with nothing inflated.
    pub fn is_spent(&self) -> bool {
        let total = self.total.load(Relaxed);
        let last = total - self.before.swap(total, Relaxed);
        total == usize::MAX || total > KEPT + self.most.fetch_max(last, Relaxed).max(last)
    }

    pub fn blocks(&self) -> &[CompressedBlock] {
        &self.blocks
    }

    /// What holds the bytes that [`Inflated::read`] does not find in the frame itself.
    pub fn image(&self) -> &Source {
        &self.image
    }

    /// Inflates every compressed block, on several threads. Nothing else can reach the image, or a
    /// child forked meanwhile would wait for ever on a block in hand.
    pub fn inflate_all(&mut self, py: Python, frame: &[u8]) -> PyResult<()> {
        let mut compressed = (0..self.blocks.len()).filter(|&index| !self.blocks[index].is_raw());
        let inflate = |index| self.inflate(frame, index).map_err(unreadable);
        // A few blocks take less time than starting a thread.
        if compressed.clone().count() <= 4 {
            return compressed.try_for_each(inflate);
        }
        advise_huge_pages(self.image.addresses().start, self.image.addresses().len());
        in_parallel(py, compressed, inflate).map(drop)
    }

    /// # Panics
    /// If `range` is not inside the image.
    pub fn read<'a>(&'a self, frame: &'a [u8], range: Range<usize>) -> Result<&'a [u8]> {
        let first = self.blocks.partition_point(|block| block.image.end <= range.start);
        if let Some(block) = self.blocks.get(first).filter(|block| block.is_raw())
            && block.image.start <= range.start
            && range.end <= block.image.end
        {
            return Ok(
                &frame[block.stored.start + (range.start - block.image.start)..][..range.len()]
            );
        }
        let count = self.blocks[first..].partition_point(|block| block.image.start < range.end);
        (first..first + count).try_for_each(|index| self.inflate(frame, index))?;
        // SAFETY: the blocks under the range are complete, so nothing here writes to them again.
        Ok(unsafe { slice::from_raw_parts(self.first_of(&range), range.len()) })
    }

    fn inflate(&self, frame: &[u8], index: usize) -> Result<()> {
        let block = &self.blocks[index];
        let inflate = || {
            // SAFETY: blocks do not overlap, this runs once, and no read of the block returns before.
            let image = unsafe {
                slice::from_raw_parts_mut(self.first_of(&block.image), block.image.len())
            };
            let result = block.inflate(self.codec, frame, image);
            // A lack of memory must not be remembered as the block's own fault.
            let size = if result == Err(Error::OutOfMemory) { usize::MAX } else { image.len() };
            let _ = self.total.fetch_update(Relaxed, Relaxed, |it| Some(it.saturating_add(size)));
            result
        };
        self.done[index].get_or_init(inflate).clone()
    }

    fn first_of(&self, range: &Range<usize>) -> *mut u8 {
        let addresses = self.image.addresses();
        assert!(range.start <= range.end && range.end <= addresses.len());
        ptr::with_exposed_provenance_mut(addresses.start + range.start)
    }
}
