//! Blocks: power-of-two sizes, reused most recent first, never merged.
//!
//! A block of a page or more is charged only for the pages that it has needed. Smaller blocks are
//! carved from slabs that stay for good, so they get only a share of `max_bytes`.

use crate::layout::{
    BACKED, Block, CLASSES, DESCRIPTOR, Field, LISTED, MAX_BLOCKS, MIN_BLOCK, PAGE, WRITING,
};
use crate::locked::Locked;
use crate::region::{descriptor_offset, place_after};
use crate::{Error, Result, sys};

const PAGE_CLASS: usize = PAGE.ilog2() as usize;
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
pub fn footprint(length: u64) -> u64 {
    length.max(1).next_multiple_of(PAGE) + DESCRIPTOR
}

impl Locked<'_> {
    /// A block for `slot` to write, if one is ready without a system call.
    #[inline]
    pub fn reuse(&self, length: u64, slot: usize) -> Option<u64> {
        let class = class_for(length);
        let list = &self.header.classes[class].warm;
        let block = (list.get() != 0).then(|| self.region.block(list.get()))?;
        (block.charge.has(BACKED) && block.charged() >= charge_for(class, length))
            .then(|| self.use_first(list, slot))
    }

    /// A block for `slot` to write, charged for `length` bytes but perhaps not `BACKED`.
    pub fn allocate(&self, length: u64, slot: usize) -> Result<u64> {
        if let Some(index) = self.reuse(length, slot) {
            return Ok(index);
        }
        let mut class = class_for(length);
        if class < PAGE_CLASS && self.header.classes[class].warm.get() == 0 && !self.carve(class)? {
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
            self.describe(place_after(self.header.extent.get(), 1 << class), class, 0)?;
        }
        let index = self.use_first(list, slot);
        if more != 0 {
            self.region.block(index).charge.set(charged + more);
            self.header.charged.add(more);
        }
        Ok(index)
    }

    /// Makes a slab of small blocks, unless that would pass a limit.
    fn carve(&self, class: usize) -> Result<bool> {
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
        sys::commit(&self.region.file, start, slab)?;
        // The highest goes on the list first, so that they are used in address order.
        for part in (0..slab / size).rev() {
            self.describe(start + part * size, class, size | BACKED)?;
        }
        Ok(true)
    }

    /// Adds a free block to the table.
    fn describe(&self, offset: u64, class: usize, charge: u64) -> Result<()> {
        let index = self.header.blocks.get() + 1;
        if index > MAX_BLOCKS {
            return Err(Error::TooManyBlocks);
        }
        let at = descriptor_offset(index);
        if index == 1 || at.is_multiple_of(PAGE) {
            sys::commit(&self.region.file, at - at % PAGE, PAGE)?;
        }
        let block = self.region.block(index);
        block.place.set(offset | class as u64);
        block.charge.set(charge);
        self.header.blocks.set(index);
        self.count(block);
        self.free_if_unused(index);
        Ok(())
    }

    /// Adds a block to the totals.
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
        self.header.classes[class].last_used.set(self.header.busy.sequence.get());
        index
    }

    #[inline]
    fn take_first(&self, list: &Field, slot: usize) -> u64 {
        let index = list.get();
        let block = self.region.block(index);
        block.hold(slot);
        block.stamp.set(WRITING);
        list.set(block.link.get() & !LISTED);
        block.link.set(0);
        if block.class() >= PAGE_CLASS {
            self.header.busy.idle_bytes.sub(block.charged());
        }
        index
    }

    /// Harmless on any block.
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
            self.header.busy.idle_bytes.add(block.charged());
        }
        if self.header.starved.get() != 0 {
            self.header.starved.set(0);
        }
    }

    /// An idle block of the size least recently wanted, for `slot` to empty without the lock.
    pub fn evict(&self, slot: usize) -> Option<u64> {
        let classes = self.header.classes[PAGE_CLASS..].iter();
        let stalest = classes
            .filter(|class| class.warm.get() != 0)
            .min_by_key(|class| class.last_used.get())?;
        Some(self.take_first(&stalest.warm, slot))
    }

    /// Whether memory is about to change hands without any holder letting go.
    pub fn has_traffic(&self) -> bool {
        self.header.busy.queued.get() != 0
            || self.region.blocks().any(|(_, block)| block.stamp.get() == WRITING)
    }
}
