//! Keeping a parent and its forked child from seeing each other's writes to a received message.
//!
//! A message normally has one receiver, which writes straight to the shared block. After a fork,
//! two processes have it. So at each fork, every received block is remapped copy-on-write at the
//! same address. It is remapped as shared when its lease ends.
//!
//! Adjacent copy-on-write blocks form one *range*, which the kernel counts as one mapping.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::os::{self, Writes};
use crate::peers::local::LocalPeer;
use crate::pool::region::Region;

/// The limit on copy-on-write ranges. Each takes up to two of the 65,530 mappings that Linux allows
/// a process.
const MAX_PRIVATE_RANGES: usize = 8192;

static RECEIVED: Mutex<Blocks> = Mutex::new(Blocks { by_address: BTreeMap::new(), ranges: 0 });

/// The peer that holds a block, and the block's index.
type Hold = (Arc<LocalPeer>, u64);

struct Held {
    region: Arc<Region>,
    offset: u64,
    size: usize,
    writes: Writes,
    /// Set if the block's lease has ended, but freeing the block would split its range in two and
    /// so exceed `MAX_PRIVATE_RANGES`.
    ended: Option<Hold>,
}

impl Held {
    /// Remaps `size` bytes, starting with this block, at the `address` where they are mapped now.
    /// Returns whether that succeeded.
    fn remap(&self, address: usize, size: usize, writes: Writes) -> bool {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the region owns the range, and maps the same bytes of the file there.
        // Copy-on-write pages, whose content may differ, are replaced only after their lease has
        // ended.
        unsafe { os::map_at(start, size, &self.region.file, self.offset, writes) }.is_ok()
    }

    /// Whether a single mapping can cover both this block, which is at `address`, and `next`.
    fn adjoins(&self, address: usize, (next_address, next): (usize, &Self)) -> bool {
        address + self.size == next_address
            && self.offset + self.size as u64 == next.offset
            && self.writes == next.writes
            && Arc::ptr_eq(&self.region, &next.region)
    }
}

struct Blocks {
    by_address: BTreeMap<usize, Held>,
    ranges: usize,
}

impl Blocks {
    /// The addresses of the previous and the next block in this block's range.
    fn neighbours(&self, address: usize, held: &Held) -> [Option<usize>; 2] {
        let before = self.by_address.range(..address).next_back();
        let after = self.by_address.range(address + 1..).next();
        let before = before.filter(|&(&at, other)| other.adjoins(at, (address, held)));
        let after = after.filter(|&(&at, other)| held.adjoins(address, (at, other)));
        [before, after].map(|neighbour| neighbour.map(|(&at, _)| at))
    }

    /// Frees consecutive blocks whose leases have ended, starting at `next`. `side` is 0 to go
    /// towards lower addresses, and 1 towards higher ones. The caller releases what is added to
    /// `free`.
    fn take_ended(&mut self, mut next: Option<usize>, side: usize, free: &mut Vec<Hold>) {
        while let Some(address) = next.filter(|at| self.by_address[at].ended.is_some()) {
            let Some(held) = self.by_address.remove(&address) else { return };
            next = self.neighbours(address, &held)[side];
            self.ranges -= usize::from(next.is_none()).min(self.ranges);
            if held.remap(address, held.size, Writes::Shared) {
                free.extend(held.ended);
            }
        }
    }
}

/// The blocks of a page or more that this process has received from channels.
pub struct Received(MutexGuard<'static, Blocks>);

impl Received {
    pub fn lock() -> Self {
        Self(RECEIVED.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn add(&mut self, region: &Arc<Region>, index: u64, start: NonNull<u8>) {
        let block = region.block(index);
        let (offset, size) = (block.offset(), block.size() as usize);
        let held =
            Held { region: region.clone(), offset, size, writes: Writes::Shared, ended: None };
        self.0.by_address.insert(start.as_ptr().expose_provenance(), held);
    }

    /// Ends a block's lease. Returns true if the block is mapped as shared again, so that the
    /// caller may release it for reuse. Otherwise it must stay held. Neighbours whose release was
    /// postponed and is now possible are added to `free`.
    pub fn remove(
        &mut self,
        start: NonNull<u8>,
        (peer, index): (&Arc<LocalPeer>, u64),
        free: &mut Vec<Hold>,
    ) -> bool {
        let (address, blocks) = (start.addr().get(), &mut *self.0);
        let held = blocks.by_address.remove(&address);
        let Some(mut held) = held.filter(|held| held.writes == Writes::Private) else {
            return true;
        };
        let neighbours = blocks.neighbours(address, &held);
        let count = neighbours.iter().flatten().count();
        if count == 2 && blocks.ranges >= MAX_PRIVATE_RANGES {
            held.ended = Some((peer.clone(), index));
            blocks.by_address.insert(address, held);
            return false;
        }
        blocks.ranges = (blocks.ranges + count).saturating_sub(1);
        for (side, neighbour) in neighbours.into_iter().enumerate() {
            blocks.take_ended(neighbour, side, free);
        }
        held.remap(address, held.size, Writes::Shared)
    }

    /// Remaps the blocks copy-on-write. This is called once before a fork, and once in the child. A
    /// pinned channel's blocks are remapped only in the child, because a GPU may be copying to or
    /// from the parent's pages.
    pub fn make_private(&mut self, in_child: bool) {
        let (page, Blocks { by_address, ranges }) = (os::page_size(), &mut *self.0);
        let mut blocks: Vec<_> =
            by_address.iter_mut().filter(|(_, held)| held.size >= page).collect();
        let (private, shared): (Vec<_>, Vec<_>) = blocks
            .chunk_by_mut(|(address, held), (at, next)| held.adjoins(**address, (**at, next)))
            .partition(|range| range[0].1.writes == Writes::Private);
        *ranges = private.len();
        for range in shared {
            let (address, size) = (*range[0].0, range.iter().map(|(_, held)| held.size).sum());
            if *ranges >= MAX_PRIVATE_RANGES || range[0].1.region.header().is_pinned() != in_child {
                continue;
            }
            if range[0].1.remap(address, size, Writes::Private) {
                *ranges += 1;
                for (_, held) in range {
                    held.writes = Writes::Private;
                }
            } else {
                // Linux may have removed the old mapping before it refused the new one.
                range[0].1.remap(address, size, Writes::Shared);
            }
        }
    }
}
