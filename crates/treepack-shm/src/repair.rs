//! Rebuilding the derived state from the facts.

use crate::layout::PAYLOAD_START;
use crate::locked::Locked;

/// What a pool holds, for tests and diagnosis.
#[derive(Debug, PartialEq, Eq, Clone, Copy)]
pub struct Usage {
    /// The bytes counted against `max_bytes`.
    pub committed: u64,
    /// The bytes of free blocks that could be given back.
    pub idle: u64,
    pub blocks_in_use: usize,
    pub queued: u64,
    pub members: usize,
}

impl Locked<'_> {
    /// Reads only facts, so if this process dies here too the next one simply starts again.
    #[cold]
    pub fn repair(&self) {
        let (header, busy) = (self.header, &self.header.busy);
        // First, so that a block let go during the scan asks again. As an exchange, it also
        // acquires the letting go that came before the request.
        header.needs_repair.lower(1);
        let queue = [&busy.head, &busy.tail, &busy.queued, &busy.queued_bytes];
        let totals = [&busy.idle_bytes, &header.charged, &header.charged_small, &header.starved];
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
        if let Some(topic) = self.region.topic() {
            self.repair_topic(topic, &queued);
        }
        self.sweep();
    }

    pub fn usage(&self) -> Usage {
        Usage {
            committed: self.header.charged.get(),
            idle: self.header.busy.idle_bytes.get(),
            blocks_in_use: self.region.blocks().filter(|(_, block)| block.is_in_use()).count(),
            queued: self.header.busy.queued.get(),
            members: self.members().count(),
        }
    }
}
