//! The order of published blocks, and blocks parked outside it.

use crate::layout::{PARKED, Topic, WRITING};
use crate::lock::MAX_SERIAL;
use crate::locked::Locked;
use crate::{Error, Result, sys};

const REFILL: u64 = 1 << 20;
/// A parked block's stamp has its writer's serial above this many bits of a running count.
const COUNT_BITS: u32 = 31;
const _: () = assert!((MAX_SERIAL as u64) << COUNT_BITS < WRITING);

impl Locked<'_> {
    #[inline]
    pub fn is_full(&self) -> bool {
        self.header.busy.queued_bytes.get() >= self.header.capacity.get() || self.is_gathering()
    }

    #[inline]
    fn is_gathering(&self) -> bool {
        self.region.topic().is_some_and(Topic::is_gathering)
    }

    /// Writers of small messages are woken for many at a time, and do not follow the reader into
    /// the lock for each. One that is owed less room than this finds it at the end of its slice.
    #[inline]
    pub fn is_worth_refilling(&self) -> bool {
        let capacity = self.header.capacity.get();
        self.header.busy.queued_bytes.get() < capacity - (capacity / 4).min(REFILL)
            && !self.is_gathering()
    }

    #[inline]
    fn next_in_sequence(&self) -> u64 {
        self.header.busy.sequence.add(1);
        self.header.busy.sequence.get()
    }

    /// `writer` is the slot that lets go of the block, if one does.
    #[inline]
    pub fn publish(&self, index: u64, writer: Option<usize>) {
        let block = self.region.block(index);
        block.stamp.set(self.next_in_sequence());
        if let Some(slot) = writer {
            block.let_go(slot);
        }
        self.append(index);
        if let Some(topic) = self.region.topic() {
            self.offer(topic, index);
        }
    }

    #[inline]
    pub fn append(&self, index: u64) {
        let busy = &self.header.busy;
        match busy.tail.get() {
            0 => busy.head.set(index),
            tail => self.region.block(tail).link.set(index),
        }
        busy.tail.set(index);
        busy.queued.add(1);
        busy.queued_bytes.add(self.region.block(index).weight());
    }

    /// The block that `take` would give, or zero.
    pub fn next_message(&self, slot: usize) -> u64 {
        match self.region.topic() {
            Some(topic) => topic.next_for(self.region, &topic.subscribers[slot]),
            None => self.header.busy.head.get(),
        }
    }

    /// Hands the oldest message to `slot`, once its memory is mapped here.
    #[inline]
    pub fn take(&self, slot: usize) -> Result<Option<u64>> {
        if let Some(topic) = self.region.topic() {
            return self.take_for(topic, slot);
        }
        let index = self.header.busy.head.get();
        if index == 0 {
            return Ok(None);
        }
        let block = self.region.block(index);
        self.region.payload(block)?;
        block.hold(slot);
        block.stamp.set(0);
        self.remove_head();
        Ok(Some(index))
    }

    #[inline]
    pub fn remove_head(&self) {
        let busy = &self.header.busy;
        let block = self.region.block(busy.head.get());
        busy.head.set(block.link.get());
        if busy.head.get() == 0 {
            busy.tail.set(0);
        }
        busy.queued.sub(1);
        busy.queued_bytes.sub(block.weight());
    }

    /// Keeps a written block for whoever brings the returned stamp.
    pub fn park(&self, index: u64, slot: usize, writer: u32) -> u64 {
        let count = self.next_in_sequence() % (1 << COUNT_BITS);
        let stamp = PARKED | u64::from(writer) << COUNT_BITS | count;
        let block = self.region.block(index);
        block.stamp.set(stamp);
        block.let_go(slot);
        stamp
    }

    pub fn unpark(&self, index: u64, stamp: u64, slot: usize) -> Result<()> {
        if !(1..=self.header.blocks.get()).contains(&index) {
            return Err(Error::Spent);
        }
        let block = self.region.block(index);
        if stamp & PARKED == 0 || block.stamp.get() != stamp {
            return Err(Error::Spent);
        }
        self.region.payload(block)?;
        block.hold(slot);
        block.stamp.set(0);
        Ok(())
    }

    /// Frees the parked blocks whose writers are gone, and counts them.
    pub fn discard_orphans(&self) -> usize {
        let mut count = 0;
        for (index, block) in self.region.blocks().filter(|(_, block)| block.stamp.has(PARKED)) {
            let writer = (block.stamp.get() >> COUNT_BITS) as u32 & MAX_SERIAL;
            if !sys::is_held(&self.region.file, writer) {
                block.stamp.set(0);
                self.free_if_unused(index);
                count += 1;
            }
        }
        count
    }
}
