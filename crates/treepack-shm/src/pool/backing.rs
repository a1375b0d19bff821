//! The pages of a pinned channel's block, for code that registers them with a GPU.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::peers::local::LocalPeer;

/// Copying a smaller block is quicker than registering it with a GPU.
const MIN_PINNED_SIZE: u64 = 64 << 10;

/// A block's pages at one moment. It keeps their addresses mapped, but does not hold the block.
#[derive(Clone)]
pub struct Backing {
    peer: Arc<LocalPeer>,
    index: u64,
    generation: u64,
    addresses: Range<usize>,
}

impl Backing {
    /// This process must hold the block. Returns `None` if the channel is not pinned, or if the
    /// block is too small to be worth registering.
    #[inline]
    pub(crate) fn of(peer: &Arc<LocalPeer>, index: u64, start: NonNull<u8>) -> Option<Self> {
        let (header, block) = (peer.region.header(), peer.region.block(index));
        (header.is_pinned() && index != 0 && block.size() >= MIN_PINNED_SIZE).then(|| Self {
            peer: peer.clone(),
            index,
            generation: header.generation(index).get(),
            addresses: start.addr().get()..start.addr().get() + block.charged() as usize,
        })
    }

    /// The range covers whole pages, so it may be longer than the message.
    pub fn addresses(&self) -> Range<usize> {
        self.addresses.clone()
    }

    pub fn channel(&self) -> u64 {
        self.peer.region.header().id.get()
    }

    /// Whether the block still has exactly these pages, and this process still has the channel
    /// open. A block's pages do not change while this process holds it.
    pub fn is_current(&self) -> bool {
        self.peer.region.header().generation(self.index).get() == self.generation
            && self.peer.endpoints.load(Relaxed) != 0
    }
}
