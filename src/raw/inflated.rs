//! The image of a compressed frame, each block of which is inflated when it is first read.

use std::ops::Range;
use std::sync::OnceLock;
use std::{ptr, slice};

use pyo3::prelude::*;
use treepack_format::blocks::Block;
use treepack_format::{Codec, Result};

use super::memory::advise_huge_pages;
use super::{Memory, Source, in_parallel};

pub struct Inflated {
    codec: Codec,
    blocks: Vec<Block>,
    done: Vec<OnceLock<Result<()>>>,
    image: Source,
}

impl Inflated {
    /// # Panics
    /// If the blocks are not adjacent, as those of a checked index are.
    pub fn new(py: Python, codec: Codec, blocks: Vec<Block>) -> PyResult<Self> {
        assert!(blocks.iter().all(|block| !block.image.is_empty()));
        assert!(blocks.windows(2).all(|pair| pair[0].image.end == pair[1].image.start));
        let size = blocks.last().map_or(0, |block| block.image.end);
        let image = Source::of_memory(py, Memory::allocate(size, false)?)?;
        Ok(Self { codec, done: blocks.iter().map(|_| OnceLock::new()).collect(), blocks, image })
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    /// What holds the bytes that [`Inflated::read`] does not find in the frame itself.
    pub fn image(&self) -> &Source {
        &self.image
    }

    /// Inflates every compressed block, on several threads. The GIL is released only if nothing
    /// else can reach the image: a child forked meanwhile would wait for ever on a block in hand.
    pub fn inflate_all(&self, py: Python, frame: &[u8], is_private: bool) -> Result<()> {
        let compressed: Vec<_> =
            (0..self.blocks.len()).filter(|&index| !self.blocks[index].is_raw()).collect();
        // A few blocks take less time than starting a thread.
        if compressed.len() <= 4 {
            return compressed.into_iter().try_for_each(|index| self.inflate(frame, index));
        }
        advise_huge_pages(self.image.addresses().start, self.image.addresses().len());
        let inflate = || in_parallel(compressed, |index| self.inflate(frame, index));
        if is_private { py.detach(inflate) } else { inflate() }.into_iter().collect()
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
            block.inflate(self.codec, frame, image)
        };
        self.done[index].get_or_init(inflate).clone()
    }

    fn first_of(&self, range: &Range<usize>) -> *mut u8 {
        let addresses = self.image.addresses();
        assert!(range.start <= range.end && range.end <= addresses.len());
        ptr::with_exposed_provenance_mut(addresses.start + range.start)
    }
}
