//! The allocator: the system's, with a reserve for when that has nothing left.
//!
//! What grows with the input is allocated fallibly. But once Python's objects have taken the last
//! of the memory, even the few bytes of an error would end the process. Those come from the
//! reserve, and the call stops with `MemoryError` at its next [`check_memory`].

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use memmap2::MmapOptions;
use treepack_format::grow::{NoMemory, no_memory};

const PAGE_SIZE: usize = 64 << 10;
const PAGES: usize = 64;
/// One more allocation, in a page's state.
const ONE: u64 = 1 << 32;

/// It takes no room until it is used.
#[repr(align(64))]
struct Pages(UnsafeCell<[u8; PAGE_SIZE * PAGES]>);

// SAFETY: `STATES` gives each byte to one allocation at a time.
unsafe impl Sync for Pages {}

static RESERVE: Pages = Pages(UnsafeCell::new([0; PAGE_SIZE * PAGES]));
/// For each page: how many allocations it holds, over where the last of them ends. There is no
/// lock, which a forked child could inherit held.
static STATES: [AtomicU64; PAGES] = [const { AtomicU64::new(0) }; PAGES];
static WAS_USED: AtomicBool = AtomicBool::new(false);

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: memory is the system's, or a part of the reserve that nothing else has until it is freed.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        let first = unsafe { System.alloc(layout) };
        if first.is_null() { draw(layout) } else { first }
    }

    #[inline]
    unsafe fn dealloc(&self, first: *mut u8, layout: Layout) {
        match state_of(first) {
            Some(state) => {
                let free = |state| Some(if state < 2 * ONE { 0 } else { state - ONE });
                let _ = state.fetch_update(AcqRel, Acquire, free);
            }
            // SAFETY: it is not the reserve's, so it is the system's.
            None => unsafe { System.dealloc(first, layout) },
        }
    }

    unsafe fn realloc(&self, first: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises a live allocation of `layout`, and a valid new size.
        unsafe {
            if state_of(first).is_none() {
                let moved = System.realloc(first, layout, size);
                if !moved.is_null() {
                    return moved;
                }
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                ptr::copy_nonoverlapping(first, moved, size.min(layout.size()));
                self.dealloc(first, layout);
            }
            moved
        }
    }
}

#[inline]
fn state_of(first: *mut u8) -> Option<&'static AtomicU64> {
    STATES.get(first.addr().wrapping_sub(RESERVE.0.get().addr()) / PAGE_SIZE)
}

#[cold]
fn draw(layout: Layout) -> *mut u8 {
    WAS_USED.store(true, Relaxed);
    let start = |state: u64| ((state % ONE) as usize).next_multiple_of(layout.align());
    let take = |state: u64| {
        let end = start(state) + layout.size();
        (end <= PAGE_SIZE && layout.align() <= 64).then(|| (state / ONE + 1) * ONE + end as u64)
    };
    let offset = STATES.iter().enumerate().find_map(|(page, state)| {
        state
            .fetch_update(AcqRel, Acquire, take)
            .ok()
            .map(|before| page * PAGE_SIZE + start(before))
    });
    offset.map_or(ptr::null_mut(), |offset| RESERVE.0.get().cast::<u8>().wrapping_add(offset))
}

/// Fails if the reserve has been needed, and memory is still short.
#[inline]
pub fn check_memory() -> Result<(), NoMemory> {
    if WAS_USED.load(Relaxed) {
        check_headroom(PAGE_SIZE * PAGES)?;
        WAS_USED.store(false, Relaxed);
    }
    Ok(())
}

/// Fails unless `size` more bytes could be had now. For work that cannot report their lack.
pub fn check_headroom(size: usize) -> Result<(), NoMemory> {
    MmapOptions::new().len(size).map_anon().map(drop).map_err(no_memory)
}
