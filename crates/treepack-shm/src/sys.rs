//! Files, pages and proof of life.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::ptr::NonNull;

use memmap2::{Advice, MmapOptions, MmapRaw};
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm;
use rustix::time::{ClockId, clock_gettime};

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

pub fn map(file: &File, offset: u64, length: u64) -> io::Result<MmapRaw> {
    let mapping = MmapOptions::new().offset(offset).len(length as usize).map_raw(file)?;
    // Dumping core would allocate every hole.
    let _ = mapping.advise(Advice::DontDump);
    Ok(mapping)
}

/// Backs a range with memory, so that touching it cannot raise SIGBUS. Extends the file.
pub fn commit(file: &File, offset: u64, length: u64) -> io::Result<()> {
    // A signal undoes the whole call, so a long one might never finish under a profiler's timer.
    const STEP: u64 = 2 << 20;
    for start in (0..length).step_by(STEP as usize) {
        let step = STEP.min(length - start);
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
    let _ = unsafe { mm::madvise(start.as_ptr().cast(), length, mm::Advice::LinuxPopulateWrite) };
}

pub fn random() -> io::Result<u64> {
    let mut bytes = [0; 8];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(u64::from_ne_bytes(bytes))
}

/// Milliseconds on a clock that processes share.
pub fn now_ms() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1000 + time.tv_nsec as u64 / 1_000_000
}

/// Opens a description that holds `ticket` until its last descriptor and mapping are gone.
pub fn hold_ticket(file: &File, ticket: u32) -> io::Result<File> {
    let holder = reopen(file)?;
    lock_byte(&holder, libc::F_OFD_SETLK, ticket)?;
    Ok(holder)
}

/// A mapping to keep in place of `holder`: no stray `close` ends it and no child inherits it.
pub fn bind_to_process(holder: &File) -> io::Result<MmapRaw> {
    let mapping = map(holder, 0, 1)?;
    mapping.advise(Advice::DontFork)?;
    Ok(mapping)
}

/// When in doubt the answer is yes, since the dead lose their blocks.
pub fn is_held(file: &File, ticket: u32) -> bool {
    !matches!(lock_byte(file, libc::F_OFD_GETLK, ticket), Ok(libc::F_UNLCK))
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
