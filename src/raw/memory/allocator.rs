//! The global allocator: the system's, with a static reserve for when memory runs out.
//!
//! Buffers that grow with the input are allocated fallibly. But once memory is exhausted, even a
//! small allocation, such as an error message, would abort the process. Those come from the
//! reserve, and the call raises `MemoryError` at its next [`check_memory`].

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use memmap2::MmapOptions;
use treepack_format::grow::{NoMemory, no_memory};

const PAGE_SIZE: usize = 64 << 10;
const PAGES: usize = 64;
/// Added to a page's state to count one allocation.
const ONE_ALLOCATION: u64 = 1 << 32;

/// The reserve. Its pages take no physical memory until they are used.
#[repr(align(64))]
struct Pages(UnsafeCell<[u8; PAGE_SIZE * PAGES]>);

// SAFETY: `STATES` gives each byte to one allocation at a time.
unsafe impl Sync for Pages {}

static RESERVE: Pages = Pages(UnsafeCell::new([0; PAGE_SIZE * PAGES]));
/// For each page: its number of live allocations in the high 32 bits, and the byte offset at which
/// its free space starts in the low 32. There is no lock, since a forked child could inherit it
/// held.
static STATES: [AtomicU64; PAGES] = [const { AtomicU64::new(0) }; PAGES];
static WAS_USED: AtomicBool = AtomicBool::new(false);

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: memory is the system's, or a part of the reserve that nothing else has until it is freed.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller guarantees a valid layout.
        let first = unsafe { System.alloc(layout) };
        if first.is_null() { allocate_from_reserve(layout) } else { first }
    }

    #[inline]
    unsafe fn dealloc(&self, first: *mut u8, layout: Layout) {
        match state_of(first) {
            Some(state) => {
                let free = |state| {
                    Some(if state < 2 * ONE_ALLOCATION { 0 } else { state - ONE_ALLOCATION })
                };
                let _ = state.fetch_update(AcqRel, Acquire, free);
            }
            // SAFETY: a pointer outside the reserve came from the system allocator.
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
fn allocate_from_reserve(layout: Layout) -> *mut u8 {
    WAS_USED.store(true, Relaxed);
    let start = |state: u64| ((state % ONE_ALLOCATION) as usize).next_multiple_of(layout.align());
    let take = |state: u64| {
        let end = start(state) + layout.size();
        (end <= PAGE_SIZE && layout.align() <= 64)
            .then(|| (state / ONE_ALLOCATION + 1) * ONE_ALLOCATION + end as u64)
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

/// Fails unless `size` more bytes could be allocated now. Called before work that would abort if an
/// allocation failed.
pub fn check_headroom(size: usize) -> Result<(), NoMemory> {
    MmapOptions::new().len(size).map_anon().map(drop).map_err(no_memory)
}
