//! Keeping what one process writes to a channel's message from every other process.
//!
//! A message has one receiver, who writes straight to its block. At a fork there come to be two, so
//! the block is then mapped copy-on-write in place.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::member::Member;
use crate::region::Region;
use crate::sys::{self, Writes};

/// Of adjacent private blocks. Each takes up to two of the 65,530 mappings that Linux allows a
/// process.
const MOST_RUNS: usize = 8192;

static RECEIVED: Mutex<Blocks> = Mutex::new(Blocks { by_address: BTreeMap::new(), runs: 0 });

/// Who holds a block, and its index.
type Hold = (Arc<Member>, u64);

struct Held {
    region: Arc<Region>,
    offset: u64,
    size: usize,
    writes: Writes,
    /// Set if its lease has ended, and it stays only so as not to split its run.
    ended: Option<Hold>,
}

impl Held {
    /// Maps `size` bytes from this block on again at `address`, where they are mapped already.
    fn remap(&self, address: usize, size: usize, writes: Writes) -> bool {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the region's mapping has the same bytes of the file there. Private pages are
        // replaced only once their lease has ended.
        unsafe { sys::map_at(start, size, &self.region.file, self.offset, writes) }.is_ok()
    }

    /// Whether one mapping can cover this block, at `address`, and the next.
    fn adjoins(&self, address: usize, (next_address, next): (usize, &Self)) -> bool {
        address + self.size == next_address
            && self.offset + self.size as u64 == next.offset
            && self.writes == next.writes
            && Arc::ptr_eq(&self.region, &next.region)
    }
}

struct Blocks {
    by_address: BTreeMap<usize, Held>,
    runs: usize,
}

impl Blocks {
    /// The addresses of the blocks before and after this one in its run.
    fn neighbours(&self, address: usize, held: &Held) -> [Option<usize>; 2] {
        let before = self.by_address.range(..address).next_back();
        let after = self.by_address.range(address + 1..).next();
        let before = before.filter(|&(&at, it)| it.adjoins(at, (address, held)));
        let after = after.filter(|&(&at, it)| held.adjoins(address, (at, it)));
        [before, after].map(|neighbour| neighbour.map(|(&at, _)| at))
    }

    /// Takes the ended blocks that follow each other from `next` on, on one `side`.
    fn take_ended(&mut self, mut next: Option<usize>, side: usize, free: &mut Vec<Hold>) {
        while let Some(address) = next.filter(|it| self.by_address[it].ended.is_some()) {
            let Some(held) = self.by_address.remove(&address) else { return };
            next = self.neighbours(address, &held)[side];
            self.runs -= usize::from(next.is_none()).min(self.runs);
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

    /// Returns whether the block is mapped as shared again, which it must be for its next use.
    /// Otherwise it stays held. Adds to `free` the blocks that were waiting for this one.
    pub fn remove(
        &mut self,
        start: NonNull<u8>,
        (member, index): (&Arc<Member>, u64),
        free: &mut Vec<Hold>,
    ) -> bool {
        let (address, blocks) = (start.addr().get(), &mut *self.0);
        let held = blocks.by_address.remove(&address);
        let Some(mut held) = held.filter(|held| held.writes == Writes::Private) else {
            return true;
        };
        let neighbours = blocks.neighbours(address, &held);
        let count = neighbours.iter().flatten().count();
        if count == 2 && blocks.runs >= MOST_RUNS {
            held.ended = Some((member.clone(), index));
            blocks.by_address.insert(address, held);
            return false;
        }
        blocks.runs = (blocks.runs + count).saturating_sub(1);
        for (side, neighbour) in neighbours.into_iter().enumerate() {
            blocks.take_ended(neighbour, side, free);
        }
        held.remap(address, held.size, Writes::Shared)
    }

    /// A device may be copying to and from a pinned channel's pages, so those stay shared in the
    /// parent, and change only `in_child`.
    pub fn make_private(&mut self, in_child: bool) {
        let (page, Blocks { by_address, runs }) = (rustix::param::page_size(), &mut *self.0);
        let mut blocks: Vec<_> = by_address.iter_mut().filter(|it| it.1.size >= page).collect();
        let (private, shared): (Vec<_>, Vec<_>) = blocks
            .chunk_by_mut(|(address, held), (at, next)| held.adjoins(**address, (**at, next)))
            .partition(|run| run[0].1.writes == Writes::Private);
        *runs = private.len();
        for run in shared {
            let (address, size) = (*run[0].0, run.iter().map(|(_, held)| held.size).sum());
            if *runs >= MOST_RUNS || run[0].1.region.header().is_pinned() != in_child {
                continue;
            }
            if run[0].1.remap(address, size, Writes::Private) {
                *runs += 1;
                for (_, held) in run {
                    held.writes = Writes::Private;
                }
            } else {
                // Linux may have removed the old mapping before it refused the new one.
                run[0].1.remap(address, size, Writes::Shared);
            }
        }
    }
}
