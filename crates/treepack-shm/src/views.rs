//! Copy-on-write mappings of a broadcast's blocks, so that no subscriber sees another's writes.
//!
//! A page that has not been written to shows whatever its block holds. So a mapping with no written
//! page is kept for the block's next message, which saves mapping every page again.

use std::collections::HashMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crate::region::Region;
use crate::sys::{self, Mapping, Writes};

/// In a process. Each takes up to three of the 65,530 mappings that Linux allows.
const MOST_VIEWS: usize = 8192;
/// For a subscription.
const MOST_IDLE: usize = 64;

static COUNT: AtomicUsize = AtomicUsize::new(0);

pub struct View {
    mapping: Mapping,
    /// The process's count when the view was handed out.
    page_faults: Option<libc::c_long>,
}

impl View {
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.as_ptr()
    }

    /// Copying a page takes a fault, and counting those is far quicker than looking at each page.
    fn is_unwritten(&self, length: usize) -> bool {
        (self.page_faults.is_some() && self.page_faults == sys::page_faults())
            || sys::is_unwritten(self.as_ptr(), length)
    }
}

impl Drop for View {
    fn drop(&mut self) {
        COUNT.fetch_sub(1, Relaxed);
    }
}

/// One subscription's idle views, by block. The lock is never waited for, since a forked child may
/// inherit it taken.
#[derive(Default)]
pub struct Views(Mutex<HashMap<u64, View>>);

impl Views {
    /// `None` if the process can spare no mapping.
    pub fn take(&self, region: &Region, index: u64) -> Option<View> {
        let page_faults = sys::page_faults();
        if let Some(mut view) = self.0.try_lock().ok().and_then(|mut idle| idle.remove(&index)) {
            view.page_faults = page_faults;
            return Some(view);
        }
        if COUNT.load(Relaxed) >= MOST_VIEWS {
            return None;
        }
        let block = region.block(index);
        let mapping =
            Mapping::with(&region.file, block.offset(), block.size(), Writes::Private).ok()?;
        COUNT.fetch_add(1, Relaxed);
        Some(View { mapping, page_faults })
    }

    /// Of a view whose first `length` bytes were in use.
    pub fn give_back(&self, index: u64, view: View, length: usize) {
        if COUNT.load(Relaxed) < MOST_VIEWS / 2
            && view.is_unwritten(length)
            && let Ok(mut idle) = self.0.try_lock()
        {
            if idle.len() >= MOST_IDLE {
                idle.clear();
            }
            idle.insert(index, view);
        }
    }
}
