//! The pages behind a block of a pinned channel, for those who hand them to a device.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::member::Member;

/// A smaller block is copied sooner than a device is told about it.
const SMALLEST: u64 = 64 << 10;

/// It keeps the addresses mapped, but does not hold the block.
#[derive(Clone)]
pub struct Backing {
    member: Arc<Member>,
    index: u64,
    generation: u64,
    addresses: Range<usize>,
}

impl Backing {
    /// Of a block that this process holds.
    #[inline]
    pub(crate) fn of(member: &Arc<Member>, index: u64, start: NonNull<u8>) -> Option<Self> {
        let (header, block) = (member.region.header(), member.region.block(index));
        (header.is_pinned() && index != 0 && block.size() >= SMALLEST).then(|| Self {
            member: member.clone(),
            index,
            generation: header.generation(index).get(),
            addresses: start.addr().get()..start.addr().get() + block.charged() as usize,
        })
    }

    /// Whole pages, which may be more than the message has.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    pub fn channel(&self) -> u64 {
        self.member.region.header().id.get()
    }

    /// Whether the block still has just those pages, and the channel is open here. While this
    /// process holds the block, no pages change.
    pub fn is_current(&self) -> bool {
        self.member.region.header().generation(self.index).get() == self.generation
            && self.member.endpoints.load(Relaxed) != 0
    }
}
