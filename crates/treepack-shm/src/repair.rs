//! Rebuilding the derived state from the primary state, after a crash.

use crate::layout::PAYLOAD_START;
use crate::locked::Locked;

/// What a pool holds, for tests and diagnosis.
#[derive(Debug, PartialEq, Eq, Clone, Copy)]
pub struct Usage {
    /// The bytes counted against `max_bytes`.
    pub committed: u64,
    /// The bytes of free blocks that could be returned to the system.
    pub idle: u64,
    pub blocks_in_use: usize,
    pub queued: u64,
    pub peers: usize,
}

impl Locked<'_> {
    /// Reads only primary state. So if this process dies here too, the next one simply starts
    /// again.
    #[cold]
    pub fn repair(&self) {
        let (header, hot) = (self.header, &self.header.hot);
        // Clear the flag first, so that a block released during the scan requests another repair.
        // This read-modify-write is also an acquire, which pairs with the release that set the
        // flag: the scan sees the change for which the repair was requested.
        header.needs_repair.clear_bits(1);
        let queue = [&hot.head, &hot.tail, &hot.queued, &hot.queued_bytes];
        let totals =
            [&hot.idle_bytes, &header.charged, &header.charged_small, &header.is_out_of_memory];
        let lists = header.classes.iter().flat_map(|class| [&class.warm, &class.cold]);
        for field in queue.into_iter().chain(totals).chain(lists).filter(|field| field.get() != 0) {
            field.set(0);
        }
        header.extent.set(PAYLOAD_START);

        let mut queued = Vec::new();
        for (index, block) in self.region.blocks().rev() {
            block.link.set(0);
            self.count(block);
            self.free_if_unused(index);
            if block.is_queued() {
                queued.push((block.stamp.get(), index));
            }
        }
        queued.sort_unstable();
        for &(_, index) in &queued {
            self.append(index);
        }
        if let Some(broadcast) = self.region.broadcast() {
            self.repair_broadcast(broadcast, &queued);
        }
        self.sweep();
    }

    pub fn usage(&self) -> Usage {
        Usage {
            committed: self.header.charged.get(),
            idle: self.header.hot.idle_bytes.get(),
            blocks_in_use: self.region.blocks().filter(|(_, block)| block.is_in_use()).count(),
            queued: self.header.hot.queued.get(),
            peers: self.peers().count(),
        }
    }
}
