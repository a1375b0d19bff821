//! Files, pages and proof of life.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::ptr::{self, NonNull};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::time::{ClockId, clock_gettime};

pub const HUGE_PAGE: u64 = 2 << 20;

/// A file that ignores the size of `/dev/shm` and vanishes with its last user.
pub fn anonymous_file() -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = fs::memfd_create("treepack", flags)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK)?;
    Ok(file.into())
}

pub fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// The same file through a new open file description, which shares no locks with the old one.
pub fn reopen(file: &impl AsRawFd) -> io::Result<File> {
    File::options().read(true).write(true).open(path_of(file))
}

/// Who sees what is written through a mapping.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Writes {
    Shared,
    /// Only this process: a page is copied when it is first written to.
    Private,
}

/// Maps part of `file` at `start`, in place of what is there.
///
/// # Safety
/// The range is the caller's, and nothing in use there changes its content.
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
    // SAFETY: as the caller promises.
    unsafe { mm::mmap(start.cast(), length, access, flags | MapFlags::FIXED, file, offset)? };
    if writes == Writes::Shared {
        // SAFETY: this advice changes no contents. Dumping core would allocate every hole.
        let _ = unsafe { mm::madvise(start.cast(), length, Advice::LinuxDontDump) };
    }
    Ok(())
}

/// A writable mapping that starts on a huge page, as it must to be given any.
pub struct Mapping {
    start: *mut u8,
    /// The start and length of the address space around it.
    reserved: (*mut libc::c_void, usize),
}

// SAFETY: it only hands out an address, which belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    pub fn new(file: &File, offset: u64, length: u64) -> io::Result<Self> {
        Self::with(file, offset, length, Writes::Shared)
    }

    pub fn with(file: &File, offset: u64, length: u64, writes: Writes) -> io::Result<Self> {
        let (length, room) = (length as usize, (length + HUGE_PAGE) as usize);
        // SAFETY: a new, inaccessible mapping where the kernel chooses.
        let base = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)?
        };
        let start = base.map_addr(|address| address.next_multiple_of(HUGE_PAGE as usize));
        let mapping = Self { start: start.cast(), reserved: (base, room) };
        // SAFETY: it replaces part of the range just reserved, and nothing else.
        unsafe { map_at(mapping.start, length, file, offset, writes)? };
        Ok(mapping)
    }

    fn advise(&self, advice: Advice) -> io::Result<()> {
        // SAFETY: the range is ours, and callers pass only advice that changes no contents.
        Ok(unsafe { mm::madvise(self.reserved.0, self.reserved.1, advice) }?)
    }

    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whatever points into it borrows or owns `self`.
        let _ = unsafe { mm::munmap(self.reserved.0, self.reserved.1) };
    }
}

/// How many page faults this process has had, if the system counts them.
pub fn page_faults() -> Option<libc::c_long> {
    // SAFETY: it is all integers, so zeroes are valid.
    let mut usage: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call fills `usage`, which outlives it.
    unsafe { libc::getrusage(libc::RUSAGE_SELF, &raw mut usage) };
    Some(usage.ru_minflt + usage.ru_majflt).filter(|&count| count != 0)
}

/// Whether no page of a private file mapping has been copied. When in doubt the answer is no.
pub fn is_unwritten(start: *const u8, length: usize) -> bool {
    const PRESENT: u64 = 1 << 63;
    const SWAPPED: u64 = 1 << 62;
    const OF_FILE: u64 = 1 << 61;
    const ENTRY: usize = size_of::<u64>();
    let Ok(pagemap) = File::open("/proc/self/pagemap") else { return false };
    let page = rustix::param::page_size();
    let (first, count) = (start.addr() / page, length.div_ceil(page));
    let mut buffer = [[0; ENTRY]; 512];
    (0..count).step_by(buffer.len()).all(|done| {
        let entries = &mut buffer[..(count - done).min(512)];
        pagemap.read_exact_at(entries.as_flattened_mut(), ((first + done) * ENTRY) as u64).is_ok()
            && (entries.iter().map(|&entry| u64::from_ne_bytes(entry)))
                .all(|entry| entry & OF_FILE != 0 || entry & (PRESENT | SWAPPED) == 0)
    })
}

/// Tries to back a range, mapped at `start`, with huge pages: they are several times quicker to
/// allocate, map and free. Shared memory seldom gets them unasked, but one small page in each
/// can be collapsed into one.
pub fn prefer_huge_pages(file: &File, offset: u64, start: NonNull<u8>, length: u64) {
    const MADV_COLLAPSE: libc::c_int = 25;
    for at in (0..length / HUGE_PAGE).map(|page| page * HUGE_PAGE) {
        let page = start.as_ptr().wrapping_add(at as usize).cast();
        // The last byte, so that the file reaches past the page.
        if file.write_all_at(&[0], offset + at + HUGE_PAGE - 1).is_err()
            // SAFETY: this advice changes no contents, and fails harmlessly on kernels before 6.1.
            || unsafe { libc::madvise(page, HUGE_PAGE as usize, MADV_COLLAPSE) } != 0
        {
            return;
        }
    }
}

/// Backs a range with memory, so that touching it cannot raise SIGBUS. Extends the file.
pub fn commit(file: &File, offset: u64, length: u64) -> io::Result<()> {
    // A signal undoes the whole call, so a long one might never finish under a profiler's timer.
    for start in (0..length).step_by(HUGE_PAGE as usize) {
        let step = HUGE_PAGE.min(length - start);
        rustix::io::retry_on_intr(|| {
            fs::fallocate(file, FallocateFlags::empty(), offset + start, step)
        })?;
    }
    Ok(())
}

/// Gives a range's memory back to the system.
pub fn punch(file: &File, offset: u64, length: u64) {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    // Where this is not supported the pages stay, and the block's next use finds them.
    let _ = fs::fallocate(file, flags, offset, length);
}

/// Maps committed pages in one call, which costs far less than a fault for each.
pub fn prefault(start: NonNull<u8>, length: usize) {
    // SAFETY: this advice changes no contents, and fails harmlessly on kernels before 5.14.
    let _ = unsafe { mm::madvise(start.as_ptr().cast(), length, Advice::LinuxPopulateWrite) };
}

#[inline]
pub fn prefetch(start: *const u8, length: u64) {
    #[cfg(target_arch = "x86_64")]
    for at in (0..length as usize).step_by(64) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: a hint, which never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(at).cast()) };
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (start, length);
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Milliseconds on a clock that processes share, and that is cheap enough for every message.
#[inline]
pub fn now_ms() -> u64 {
    let time = clock_gettime(ClockId::MonotonicCoarse);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// Opens a description that holds `serial` until its last descriptor and mapping are gone.
pub fn hold_serial(file: &File, serial: u32) -> io::Result<File> {
    let holder = reopen(file)?;
    lock_byte(&holder, libc::F_OFD_SETLK, serial)?;
    Ok(holder)
}

/// A mapping to keep in place of `holder`: no stray `close` ends it and no child inherits it.
pub fn bind_to_process(holder: &File) -> io::Result<Mapping> {
    let mapping = Mapping::new(holder, 0, 1)?;
    mapping.advise(Advice::LinuxDontFork)?;
    Ok(mapping)
}

/// When in doubt the answer is yes, since the dead lose their blocks.
pub fn is_held(file: &File, serial: u32) -> bool {
    !matches!(lock_byte(file, libc::F_OFD_GETLK, serial), Ok(libc::F_UNLCK))
}

fn lock_byte(file: &File, command: libc::c_int, byte: u32) -> io::Result<libc::c_int> {
    let mut range = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: byte.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(range.l_type.into()),
    }
}
