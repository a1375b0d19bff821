//! Mapping a file into this process, and advice to the kernel about the mapped pages.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

pub const HUGE_PAGE: u64 = 2 << 20;

pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Who sees what is written through a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    Shared,
    /// Only this process sees the writes: the kernel copies a page when it is first written to.
    Private,
}

/// Maps part of `file` at `start`, replacing whatever is mapped there.
///
/// # Safety
/// The caller must own the address range. Bytes in it that are still in use must have the same
/// content in the new mapping.
pub unsafe fn map_at(
    start: *mut u8,
    length: usize,
    file: &File,
    offset: u64,
    writes: Writes,
) -> io::Result<()> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = match writes {
        Writes::Shared => MapFlags::SHARED,
        Writes::Private => MapFlags::PRIVATE | MapFlags::NORESERVE,
    };
    // SAFETY: the caller owns the range, and guarantees that no bytes in use change.
    unsafe { mm::mmap(start.cast(), length, access, flags | MapFlags::FIXED, file, offset)? };
    if writes == Writes::Shared {
        // Leave the range out of core dumps, which would allocate every hole in the sparse file.
        // SAFETY: this advice does not change the contents.
        let _ = unsafe { mm::madvise(start.cast(), length, Advice::LinuxDontDump) };
    }
    Ok(())
}

/// A writable mapping. It is aligned to a huge page, or the kernel could not use huge pages for it.
pub struct Mapping {
    start: *mut u8,
    /// The start and length of the larger address range that was reserved to get that alignment.
    reserved: (*mut libc::c_void, usize),
}

// SAFETY: a `Mapping` only hands out an address, which is valid on every thread.
unsafe impl Send for Mapping {}
// SAFETY: its shared methods do not modify it.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &File, offset: u64, length: u64) -> io::Result<Self> {
        Self::with(file, offset, length, Writes::Shared)
    }

    pub fn with(file: &File, offset: u64, length: u64, writes: Writes) -> io::Result<Self> {
        let (length, reserved_length) = (length as usize, (length + HUGE_PAGE) as usize);
        // SAFETY: this makes a new, inaccessible mapping at an address that the kernel chooses.
        let base = unsafe {
            mm::mmap_anonymous(
                ptr::null_mut(),
                reserved_length,
                ProtFlags::empty(),
                MapFlags::PRIVATE,
            )?
        };
        let start = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE as usize));
        let mapping = Self { start: start.cast(), reserved: (base, reserved_length) };
        // SAFETY: this replaces part of the range that was just reserved, and nothing else.
        unsafe { map_at(mapping.start, length, file, offset, writes)? };
        Ok(mapping)
    }

    pub(super) fn exclude_from_forks(&self) -> io::Result<()> {
        // SAFETY: `self` owns the range, and this advice does not change the contents.
        Ok(unsafe { mm::madvise(self.reserved.0, self.reserved.1, Advice::LinuxDontFork) }?)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `self` owns the range, and everything that points into it borrows or owns `self`.
        let _ = unsafe { mm::munmap(self.reserved.0, self.reserved.1) };
    }
}

/// Whether no page of a copy-on-write mapping has been written to. Returns false if that cannot be
/// determined.
pub fn is_unwritten(start: *const u8, length: usize) -> bool {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const OF_FILE: u64 = 1 << 61;
    const ENTRY: usize = size_of::<u64>();
    let Ok(pagemap) = File::open("/proc/self/pagemap") else { return false };
    let page = page_size();
    let (first, count) = (start.addr() / page, length.div_ceil(page));
    let mut buffer = [[0; ENTRY]; 512];
    (0..count).step_by(buffer.len()).all(|done| {
        let entries = &mut buffer[..(count - done).min(512)];
        pagemap.read_exact_at(entries.as_flattened_mut(), ((first + done) * ENTRY) as u64).is_ok()
            && (entries.iter().map(|&entry| u64::from_ne_bytes(entry)))
                .all(|entry| entry & OF_FILE != 0 || entry & (PRESENT | SWAPPED) == 0)
    })
}

/// Tries to allocate a range of the file, which is mapped at `start`, as huge pages. They are
/// several times quicker to allocate, map and free. Most systems do not use them for shared memory
/// by default, so this writes one byte in each 2 MiB and asks the kernel to collapse that part.
pub fn prefer_huge_pages(file: &File, offset: u64, start: NonNull<u8>, length: u64) {
    const MADV_COLLAPSE: libc::c_int = 25;
    for at in (0..length / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
        let page = start.as_ptr().wrapping_add(at as usize).cast();
        // Write the last byte, so that the file is long enough to contain the whole huge page.
        if file.write_all_at(&[0], offset + at + HUGE_PAGE - 1).is_err()
            // SAFETY: this advice does not change the contents. Kernels before 6.1 just refuse it.
            || unsafe { libc::madvise(page, HUGE_PAGE as usize, MADV_COLLAPSE) } != 0
        {
            return;
        }
    }
}

/// Fills in the page tables for a committed range in one call, which costs far less than a page
/// fault for each page.
pub fn prefault(start: NonNull<u8>, length: usize) {
    // SAFETY: this advice does not change the contents. Kernels before 5.14 just refuse it.
    let _ = unsafe { mm::madvise(start.as_ptr().cast(), length, Advice::LinuxPopulateWrite) };
}

/// Asks the CPU to load a range into its cache.
#[inline]
pub fn prefetch(start: *const u8, length: u64) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..length as usize).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a prefetch is only a hint, and never faults on any address.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, length);
}
