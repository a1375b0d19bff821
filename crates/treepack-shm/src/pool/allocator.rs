//! The block allocator. Sizes are powers of two, the most recently freed block is reused first, and
//! blocks are never split or merged.
//!
//! A block's *charge* is what it counts against `max_bytes`. A block of a page or more is charged
//! only for the pages that its messages have needed. Smaller blocks are cut from slabs, which are
//! never freed, so together they may take only a fraction of `max_bytes`.

use crate::layout::{
    BACKED, Block, CLASSES, DESCRIPTOR, Field, LISTED, MAX_BLOCKS, MIN_BLOCK, PAGE, WRITING,
};
use crate::locked::Locked;
use crate::pool::region::{descriptor_offset, place_after};
use crate::{Error, Result, os};

const PAGE_CLASS: usize = PAGE.ilog2() as usize;
/// Blocks smaller than a page may take up to `max_bytes / SMALL_SHARE`.
const SMALL_SHARE: u64 = 8;
const LARGEST_SLAB: u64 = 64 << 10;
pub const LARGEST_BLOCK: u64 = 1 << (CLASSES - 1);

fn class_for(length: u64) -> usize {
    length.max(MIN_BLOCK).next_power_of_two().ilog2() as usize
}

/// What a block of `class` must be charged to hold `length` bytes.
fn charge_for(class: usize, length: u64) -> u64 {
    length.max(1).next_multiple_of(PAGE).min(1 << class)
}

/// The smallest `max_bytes` under which an otherwise empty pool can hold `length` bytes.
pub fn min_pool_size(length: u64) -> u64 {
    length.max(1).next_multiple_of(PAGE) + DESCRIPTOR
}

impl Locked<'_> {
    /// Gives `slot` a free block to write, if there is one whose pages are already allocated.
    #[inline]
    pub fn reuse(&self, length: u64, slot: usize) -> Option<u64> {
        let class = class_for(length);
        let list = &self.header.classes[class].warm;
        if list.get() == 0 {
            return None;
        }
        let block = self.region.block(list.get());
        (block.charge.has(BACKED) && block.charged() >= charge_for(class, length))
            .then(|| self.use_first(list, slot))
    }

    /// Gives `slot` a block to write, charged for `length` bytes. If the block is not `BACKED`, the
    /// caller must still allocate its pages.
    pub fn allocate(&self, length: u64, slot: usize) -> Result<u64> {
        if let Some(index) = self.reuse(length, slot) {
            return Ok(index);
        }
        let mut class = class_for(length);
        if class < PAGE_CLASS
            && self.header.classes[class].warm.get() == 0
            && !self.add_slab(class)?
        {
            class = PAGE_CLASS;
        }
        let lists = &self.header.classes[class];
        let list = if lists.warm.get() == 0 { &lists.cold } else { &lists.warm };
        let (charged, descriptor) = match list.get() {
            0 => (0, DESCRIPTOR),
            first => (self.region.block(first).charged(), 0),
        };
        let more = charge_for(class, length).saturating_sub(charged);
        let limit = self.header.max_bytes.get();
        if self.header.charged.get() + more + descriptor > limit {
            return Err(Error::OverLimit { needed: length, limit });
        }
        if list.get() == 0 {
            self.add_descriptor(place_after(self.header.extent.get(), 1 << class), class, 0)?;
        }
        let index = self.use_first(list, slot);
        if more != 0 {
            self.region.block(index).charge.set(charged + more);
            self.header.charged.add(more);
        }
        Ok(index)
    }

    /// Adds a slab of small blocks to the free list. Returns false if that would exceed a limit.
    fn add_slab(&self, class: usize) -> Result<bool> {
        let header = self.header;
        let (size, limit) = (1 << class, header.max_bytes.get());
        let slab = if limit >= 256 * LARGEST_SLAB { LARGEST_SLAB } else { PAGE };
        let cost = slab / size * (size + DESCRIPTOR);
        if header.charged_small.get() + cost > limit / SMALL_SHARE
            || header.charged.get() + cost > limit
        {
            return Ok(false);
        }
        let start = place_after(header.extent.get(), slab);
        os::commit(&self.region.file, start, slab)?;
        // Push the highest address first, so that the blocks are used in address order.
        for number in (0..slab / size).rev() {
            self.add_descriptor(start + number * size, class, size | BACKED)?;
        }
        Ok(true)
    }

    /// Adds a free block to the table.
    fn add_descriptor(&self, offset: u64, class: usize, charge: u64) -> Result<()> {
        let index = self.header.blocks.get() + 1;
        if index > MAX_BLOCKS {
            return Err(Error::TooManyBlocks);
        }
        let at = descriptor_offset(index);
        if index == 1 || at.is_multiple_of(PAGE) {
            os::commit(&self.region.file, at - at % PAGE, PAGE)?;
        }
        let block = self.region.block(index);
        block.place.set(offset | class as u64);
        block.charge.set(charge);
        self.header.blocks.set(index);
        self.count(block);
        self.free_if_unused(index);
        Ok(())
    }

    /// Adds a block to the derived totals in the header.
    pub fn count(&self, block: &Block) {
        let header = self.header;
        header.extent.set(header.extent.get().max(block.offset() + block.size()));
        header.charged.add(block.charged() + DESCRIPTOR);
        if block.class() < PAGE_CLASS {
            header.charged_small.add(block.charged() + DESCRIPTOR);
        }
    }

    #[inline]
    fn use_first(&self, list: &Field, slot: usize) -> u64 {
        let index = self.take_first(list, slot);
        let class = self.region.block(index).class();
        self.header.classes[class].last_used.set(self.header.hot.sequence.get());
        index
    }

    #[inline]
    fn take_first(&self, list: &Field, slot: usize) -> u64 {
        let index = list.get();
        let block = self.region.block(index);
        block.add_holder(slot);
        block.stamp.set(WRITING);
        list.set(block.link.get() & !LISTED);
        block.link.set(0);
        if block.class() >= PAGE_CLASS {
            self.header.hot.idle_bytes.sub(block.charged());
        }
        index
    }

    /// Puts a block on its free list, unless it is in use or is listed already.
    #[inline]
    pub fn free_if_unused(&self, index: u64) {
        let block = self.region.block(index);
        if block.link.has(LISTED) || block.is_in_use() {
            return;
        }
        let lists = &self.header.classes[block.class()];
        let list = if block.charged() == 0 { &lists.cold } else { &lists.warm };
        block.stamp.set(0);
        block.link.set(list.get() | LISTED);
        list.set(index);
        if block.class() >= PAGE_CLASS {
            self.header.hot.idle_bytes.add(block.charged());
        }
        if self.header.is_out_of_memory.get() != 0 {
            self.header.is_out_of_memory.set(0);
        }
    }

    /// Gives `slot` a free block from the least recently used size class, so that the caller can
    /// return its pages to the system after releasing the lock.
    pub fn evict(&self, slot: usize) -> Option<u64> {
        let classes = self.header.classes[PAGE_CLASS..].iter();
        let stalest = classes
            .filter(|class| class.warm.get() != 0)
            .min_by_key(|class| class.last_used.get())?;
        Some(self.take_first(&stalest.warm, slot))
    }

    /// Whether any message is queued or being written. If so, memory may soon be freed even if no
    /// consumer drops a message that it is keeping.
    pub fn has_traffic(&self) -> bool {
        self.header.hot.queued.get() != 0
            || self.region.blocks().any(|(_, block)| block.stamp.get() == WRITING)
    }
}
