//! Keeping what one process writes to a channel's message from every other process.
//!
//! A message has one receiver, who writes straight to its block. At a fork there come to be two, so
//! the block is then mapped copy-on-write in place.

use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::region::Region;
use crate::sys::{self, Writes};

/// For one fork. Each takes up to two of the 65,530 mappings that Linux allows a process.
const MOST_RUNS: usize = 8192;

static RECEIVED: Mutex<BTreeMap<usize, Held>> = Mutex::new(BTreeMap::new());

struct Held {
    region: Arc<Region>,
    offset: u64,
    size: usize,
    writes: Writes,
}

impl Held {
    /// Maps `size` bytes from this block on again at `address`, where they are mapped already.
    fn remap(&self, address: usize, size: usize, writes: Writes) -> bool {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the region's mapping has the same bytes of the file there. Private pages are
        // replaced only once their lease has ended.
        unsafe { sys::map_at(start, size, &self.region.file, self.offset, writes) }.is_ok()
    }
}

/// The blocks of a page or more that this process has received from channels, by address.
pub struct Received(MutexGuard<'static, BTreeMap<usize, Held>>);

impl Received {
    pub fn lock() -> Self {
        Self(RECEIVED.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn add(&mut self, region: &Arc<Region>, index: u64, start: NonNull<u8>) {
        let block = region.block(index);
        let (offset, size) = (block.offset(), block.size() as usize);
        let held = Held { region: region.clone(), offset, size, writes: Writes::Shared };
        self.0.insert(start.as_ptr().expose_provenance(), held);
    }

    /// Returns whether the block is mapped as shared again, which it must be for its next use.
    pub fn remove(&mut self, start: NonNull<u8>) -> bool {
        let address = start.addr().get();
        self.0.remove(&address).is_none_or(|held| {
            held.writes == Writes::Shared || held.remap(address, held.size, Writes::Shared)
        })
    }

    /// A device may be copying to and from a pinned channel's pages, so those stay shared in the
    /// parent, and change only `in_child`.
    pub fn make_private(&mut self, in_child: bool) {
        let page = rustix::param::page_size();
        let mut shared: Vec<_> = (self.0.iter_mut())
            .filter(|(_, held)| held.writes == Writes::Shared && held.size >= page)
            .filter(|(_, held)| held.region.header().is_pinned() == in_child)
            .collect();
        let runs = shared.chunk_by_mut(|(address, held), (next_address, next)| {
            **address + held.size == **next_address
                && held.offset + held.size as u64 == next.offset
                && Arc::ptr_eq(&held.region, &next.region)
        });
        for run in runs.take(MOST_RUNS) {
            let size = run.iter().map(|(_, held)| held.size).sum();
            if run[0].1.remap(*run[0].0, size, Writes::Private) {
                for (_, held) in run {
                    held.writes = Writes::Private;
                }
            }
        }
    }
}
