//! Copy-on-write mappings of a broadcast's blocks, so that no subscriber sees another's writes.
//!
//! A page that has not been written to always shows the block's current content. So a view with no
//! written page is cached for the block's next message, which saves faulting in every page again.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::os::{self, Mapping, Writes};
use crate::pool::region::Region;

/// The limit on views in one process. Each takes up to three of the 65,530 mappings that Linux
/// allows a process.
const MAX_VIEWS: usize = 8192;
/// The limit on cached views for one subscription.
const MAX_IDLE_VIEWS: usize = 64;

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct View {
    mapping: Mapping,
    /// The process's count of page faults when the view was last handed out.
    page_faults: Option<u64>,
}

impl View {
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    /// Writing to a page causes a page fault. So if the process has had no fault at all, the much
    /// slower check of each page is skipped.
    fn is_unwritten(&self, length: usize) -> bool {
        (self.page_faults.is_some() && self.page_faults == os::page_faults())
            || os::is_unwritten(self.as_ptr(), length)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

/// One subscription's cached views, by block index. The mutex is only ever tried, never waited for,
/// because a forked child may inherit it locked.
#[derive(Default)]
pub struct Views(Mutex<HashMap<u64, View>>);

impl Views {
    /// Returns a view of the block, or `None` if the process cannot afford another mapping.
    pub fn take(&self, region: &Region, index: u64) -> Option<View> {
        let page_faults = os::page_faults();
        if let Some(mut view) = self.0.try_lock().ok().and_then(|mut idle| idle.remove(&index)) {
            view.page_faults = page_faults;
            return Some(view);
        }
        if COUNT.load(Relaxed) >= MAX_VIEWS {
            return None;
        }
        let block = region.block(index);
        let mapping =
            Mapping::with(&region.file, block.offset(), block.size(), Writes::Private).ok()?;
        COUNT.fetch_add(1, Relaxed);
        Some(View { mapping, page_faults })
    }

    /// Caches `view` if none of its first `length` bytes was written to, and otherwise unmaps it.
    pub fn give_back(&self, index: u64, view: View, length: usize) {
        if COUNT.load(Relaxed) < MAX_VIEWS / 2
            && view.is_unwritten(length)
            && let Ok(mut idle) = self.0.try_lock()
        {
            if idle.len() >= MAX_IDLE_VIEWS {
                idle.clear();
            }
            idle.insert(index, view);
        }
    }
}
